"""ELLA (arXiv 2601.02232). We know of no code from its authors, so λ follows JumpLoRA's re-implementation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from everlearn.components.adapters import Factors
from everlearn.config import option
from everlearn.methods.lora import LoraMethod, LoraOptions


@dataclass(frozen=True, kw_only=True)
class EllaOptions(LoraOptions):
    penalty: float = option(300.0, "λ, the weight of the mean over layers of ‖new update ⊙ earlier updates‖²", low=0)


class Ella(LoraMethod):
    """Trains a new LoRA for each task, and penalises changing the weights that earlier tasks changed most."""

    Options = EllaOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (300.0, 3e4, 3e3)}

    def penalty(self) -> Tensor | None:
        # Checkpointed, so that only one layer's dense updates are in memory at a time.
        terms = [
            checkpoint(_overlap, lora.A, lora.B, lora.earlier, use_reentrant=False, preserve_rng_state=False)
            for lora in self.loras
            if lora.earlier
        ]
        return self.options.penalty * self.options.scale**2 * torch.stack(terms).mean() if terms else None


def _overlap(A: Tensor, B: Tensor, earlier: Factors) -> Tensor:
    return ((B @ A) * (earlier.B @ earlier.A)).square().sum()
