"""O-LoRA (Wang et al. 2023). The default penalty is that of its published code, which made its figures."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from everlearn.components.adapters import grouped
from everlearn.config import option
from everlearn.methods.lora import LoraMethod, LoraOptions


@dataclass(frozen=True, kw_only=True)
class OLoraOptions(LoraOptions):
    penalty: float = option(0.5, "λ₁, on the overlap of the new A with the earlier ones", low=0)
    norm_penalty: float = option(0.0, "λ₂, on the norms of the new A and B", low=0)
    form: Literal["absolute", "squared"] = option("absolute", "overlap as in the published code, or the paper")


class OLora(LoraMethod):
    """A new LoRA for each task, whose input directions are pushed away from the earlier ones'."""

    Options = OLoraOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.5, 0.05, 5.0)}

    def add_task(self) -> None:
        super().add_task()
        with_past = [(lora, lora.earlier.A) for lora in self.loras if lora.earlier]
        self.groups = [
            ([lora for lora, _ in group], torch.stack([old for _, old in group]))
            for group in grouped(with_past, lambda pair: pair[1].shape)
        ]

    def penalty(self) -> Tensor | None:
        terms = []
        for loras, old in self.groups:
            overlap = old @ torch.stack([lora.A for lora in loras]).mT  # (layers, earlier ranks, rank)
            size = overlap.abs() if self.options.form == "absolute" else overlap.square()
            terms.append(self.options.penalty * size.sum())
        if self.options.norm_penalty:
            for same in grouped(self.parameters(), lambda factor: factor.shape):
                terms.append(self.options.norm_penalty * torch.stack([*same]).norm(dim=(1, 2)).sum())
        return torch.stack(terms).sum() if terms else None
