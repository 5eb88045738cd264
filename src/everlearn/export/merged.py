"""A whole model with the learner's update in its weights."""

from pathlib import Path

import torch
from torch import Tensor

from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.export.adapter import Update
from everlearn.inference.live import batch_tokenizer, generation_config
from everlearn.inference.predictor import Predictor
from everlearn.models import Generator, Layer, loading
from everlearn.store.records import LearnerConfig


@torch.no_grad()
def write_merged(
    folder: Path, update: Update | None, predictor: Predictor, config: LearnerConfig, hardware: Hardware
) -> None:
    """In the learner's precision, from a fresh copy on the CPU. With no `update`, of its present weights."""
    backbone = predictor.backbone
    model, _ = loading.load(config.model, config.revision, hardware, backbone.dtype, four_bit=False)
    if getattr(model.config, "quantization_config", None):
        raise InputError(f"{config.model} is stored quantised, so it takes no merge. Use --format peft.")
    if update is None:
        model.load_state_dict(backbone.model.state_dict())
    for layer in backbone.all_layers if update else ():
        weight = model.get_submodule(layer.name).weight
        weight = weight.T if layer.transposed else weight
        # The update was trained on top of the quantised weights, and not of the original ones.
        total = _dequantised(backbone, layer) if backbone.four_bit else weight.float()
        if update and (factors := update.get(layer)):
            total = total + (factors.B.float() @ factors.A.float()).cpu()
        weight.copy_(total)  # rounded once
    model.generation_config = generation_config(predictor)
    model.save_pretrained(folder)
    batch_tokenizer(backbone).save_pretrained(folder)


def _dequantised(backbone: Generator, layer: Layer) -> Tensor:
    """Read off the layer's own outputs, since bitsandbytes packs the weights in a layout of its own."""
    weight = layer.module.weight
    dtype = weight.dtype if weight.is_floating_point() else backbone.dtype
    inputs = torch.eye(layer.d_in + 1, layer.d_in, dtype=dtype, device=backbone.device)  # the last row is 0
    with backbone.unadapted():
        outputs = layer.module(inputs[None])[0].float().cpu()
    return (outputs[:-1] - outputs[-1]).T
