"""Activation checkpointing that leaves a block in evaluation mode.

Transformers' own needs a block in training mode, which also turns on the dropout of BART, OPT, Falcon and others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


@dataclass
class Recomputed:
    """Stands in for a block's `forward`, so that the block's hooks, such as FSDP's, do not run again."""

    forward: Callable[..., Any]
    on: bool = False
    """Only while learning, when there is no cache that a second run would write to again."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self.on and torch.is_grad_enabled():
            return checkpoint(self.forward, *args, use_reentrant=False, **keywords)
        return self.forward(*args, **keywords)
