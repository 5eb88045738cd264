"""Activation checkpointing that leaves a block in evaluation mode.

Transformers' own checkpointing needs training mode, which also turns on dropout in BART, OPT, Falcon and others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


@dataclass
class CheckpointedForward:
    """Replaces a block's `forward`. Wrapping the block itself would run its hooks, such as FSDP's, a second time."""

    forward: Callable[..., Any]
    enabled: bool = False
    """True only during training, when there is no key-value cache that the recomputation would append to again."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self.enabled and torch.is_grad_enabled():
            return checkpoint(self.forward, *args, use_reentrant=False, **keywords)
        return self.forward(*args, **keywords)
