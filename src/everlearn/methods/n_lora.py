"""N-LoRA (Yang et al. 2025). By default the penalty follows its published code, which differs from its paper."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from everlearn.caller import method_option
from everlearn.components.adapters import grouped
from everlearn.config import option
from everlearn.errors import InputError
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models.generator import Generator

_PAPER_FORM_DIVISOR = 4096  # B·A has this many times the entries of A·B, at rank 8 on t5-small


@dataclass(frozen=True, kw_only=True)
class NLoraOptions(LoraOptions):
    penalty: float = option(0.04, "λ, the weight of the L1 norm; with form=paper it is divided by 4,096", low=0)
    form: Literal["auto", "code", "paper"] = option(
        "auto", "penalise A·B (the published code) or B·A (the paper); auto picks code if all layers are square"
    )


class NLora(LoraMethod):
    """Trains a new LoRA for each task, with an L1 penalty meant to keep the updates sparse and disjoint."""

    Options = NLoraOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.04, 0.4, 0.004)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        non_square = [layer for layer in backbone.layers(options.targets) if layer.d_in != layer.d_out]
        if non_square and options.form == "code":
            raise InputError(
                f"n-lora's published code needs square layers, and {non_square[0].name} is not. "
                f"Use {method_option('form', 'paper')}.",
                argument="options",
            )
        super().__init__(backbone, options)
        self.form = "paper" if non_square or options.form == "paper" else "code"

    def penalty(self) -> Tensor:
        if self.form == "code":
            terms = [
                _product_l1_norm(torch.stack([lora.A for lora in loras]), torch.stack([lora.B for lora in loras]))
                for loras in grouped(self.loras, lambda lora: lora.A.shape)
            ]
        else:  # checkpointed, so that only one layer's dense update is in memory at a time
            terms = [
                checkpoint(_product_l1_norm, lora.B, lora.A, use_reentrant=False, preserve_rng_state=False)
                for lora in self.loras
            ]
        return self.options.penalty * torch.stack(terms).sum() / (1 if self.form == "code" else _PAPER_FORM_DIVISOR)

    def details(self) -> dict[str, Any]:
        return {"form": self.form}


def _product_l1_norm(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right).abs().sum()
