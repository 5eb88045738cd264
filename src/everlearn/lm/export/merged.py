"""Writes a whole model with the learner's update merged into its weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from everlearn.caller import argument
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.lm.export.adapter import Update
from everlearn.lm.live import batch_tokenizer, generation_config
from everlearn.lm.predictor import Predictor
from everlearn.models import loading
from everlearn.models.chat.portable import portable_template
from everlearn.models.generator import Generator
from everlearn.store.records import LearnerConfig


@torch.no_grad()
def write_merged(
    folder: Path, update: Update | None, predictor: Predictor, config: LearnerConfig, hardware: Hardware, thinks: bool
) -> None:
    """Merge into a fresh copy of the base model on the CPU, and save it in the learner's precision.

    `update` is None for a method that trains the model's own weights, which are then saved as they are.
    """
    backbone = predictor.backbone
    model, _ = loading.load(config.model, config.revision, hardware, backbone.dtype, four_bit=False)
    if getattr(model.config, "quantization_config", None):
        raise InputError(
            f"{config.model} is stored quantised, so nothing can be merged into it. Use {argument('format', 'peft')}.",
            argument="format",
        )
    if update is None:
        model.load_state_dict(backbone.model.state_dict())
    factors_by_name = {layer.name: factors for layer, factors in (update or {}).items()}
    for name, module in backbone.model.named_modules():
        # The update was trained on top of the quantised weights, so they are used everywhere, even outside the blocks.
        quantised = hasattr(getattr(module, "weight", None), "quant_state")
        if not (quantised or name in factors_by_name):
            continue
        target = model.get_submodule(name)
        weight = target.weight.T if isinstance(target, Conv1D) else target.weight
        merged = _dequantised(backbone, module) if quantised else weight.float()
        if factors := factors_by_name.get(name):
            merged = merged + (factors.B.float() @ factors.A.float()).cpu()
        weight.copy_(merged)  # the sum is in float32, so it is rounded only here
    model.generation_config = generation_config(predictor)
    model.save_pretrained(folder)
    tokenizer = batch_tokenizer(backbone)
    if backbone.tokens.uses_chat_template:
        tokenizer.chat_template = portable_template(backbone.tokens, thinks)
    tokenizer.save_pretrained(folder)


def _dequantised(backbone: Generator, linear: Any) -> Tensor:
    """Recover a 4-bit layer's weight from its outputs on the identity matrix, whatever layout bitsandbytes uses."""
    width = linear.in_features
    inputs = torch.eye(width + 1, width, dtype=backbone.dtype, device=backbone.device)  # a last zero row gives the bias
    with backbone.unadapted():
        outputs = linear(inputs[None])[0].float().cpu()
    return (outputs[:-1] - outputs[-1]).T
