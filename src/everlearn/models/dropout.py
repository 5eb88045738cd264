"""Dropout for the adapters and for the packed T5 pass."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16  # the values of an int16


def drop(x: Tensor, p: float) -> Tensor:
    """Apply dropout with probability `p`, like `torch.nn.functional.dropout`, but faster on a CPU.

    There torch draws one random number per entry, which takes longer than T5's matrix products. This splits each
    64-bit random number into four 16-bit ones.
    """
    if not p:
        return x
    dropped_levels = round(p * _LEVELS)
    if x.device.type != "cpu" or dropped_levels == _LEVELS:
        return nn.functional.dropout(x, p)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: x.numel()].view(x.shape) >= dropped_levels - _LEVELS // 2
    return x * kept.view(torch.uint8).to(x.dtype).mul_(1 / (1 - p))
