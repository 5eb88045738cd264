"""Describing the hardware that a stage was trained on."""

import torch

from everlearn import distributed


def device_name(device: torch.device) -> str:
    """Return a name such as `cpu` or `2 x NVIDIA H100`."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{distributed.size()} x {name}" if distributed.size() > 1 else name
