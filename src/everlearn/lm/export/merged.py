"""A whole model with the learner's update in its weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.lm.export.adapter import Update
from everlearn.lm.live import batch_tokenizer, generation_config
from everlearn.lm.predictor import Predictor
from everlearn.models import Generator, loading
from everlearn.models.chat.portable import portable_template
from everlearn.store.records import LearnerConfig


@torch.no_grad()
def write_merged(
    folder: Path, update: Update | None, predictor: Predictor, config: LearnerConfig, hardware: Hardware, thinks: bool
) -> None:
    """In the learner's precision, from a fresh copy on the CPU. With no `update`, of its present weights."""
    backbone = predictor.backbone
    model, _ = loading.load(config.model, config.revision, hardware, backbone.dtype, four_bit=False)
    if getattr(model.config, "quantization_config", None):
        raise InputError(f"{config.model} is stored quantised, so it takes no merge. Use --format peft.")
    if update is None:
        model.load_state_dict(backbone.model.state_dict())
    changes = {layer.name: factors for layer, factors in (update or {}).items()}
    for name, module in backbone.model.named_modules():
        # The update was trained on top of the quantised weights, some of which lie outside the blocks.
        quantised = hasattr(getattr(module, "weight", None), "quant_state")
        if not (quantised or name in changes):
            continue
        target = model.get_submodule(name)
        weight = target.weight.T if isinstance(target, Conv1D) else target.weight
        total = _dequantised(backbone, module) if quantised else weight.float()
        if factors := changes.get(name):
            total = total + (factors.B.float() @ factors.A.float()).cpu()
        weight.copy_(total)  # rounded once
    model.generation_config = generation_config(predictor)
    model.save_pretrained(folder)
    tokenizer = batch_tokenizer(backbone)
    if backbone.tokens.uses_chat_template:
        tokenizer.chat_template = portable_template(backbone.tokens, thinks)
    tokenizer.save_pretrained(folder)


def _dequantised(backbone: Generator, linear: Any) -> Tensor:
    """Read off the layer's own outputs, since bitsandbytes packs the weights in a layout of its own."""
    width = linear.in_features
    inputs = torch.eye(width + 1, width, dtype=backbone.dtype, device=backbone.device)  # the last row is 0
    with backbone.unadapted():
        outputs = linear(inputs[None])[0].float().cpu()
    return (outputs[:-1] - outputs[-1]).T
