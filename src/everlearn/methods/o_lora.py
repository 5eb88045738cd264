"""O-LoRA (Wang et al. 2023). By default the penalty follows its published code, which produced the paper's results."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from everlearn.components.adapters import grouped
from everlearn.config import option
from everlearn.methods.lora import LoraMethod, LoraOptions


@dataclass(frozen=True, kw_only=True)
class OLoraOptions(LoraOptions):
    penalty: float = option(0.5, "λ₁, the weight of the overlap of the new A with the earlier ones", low=0)
    norm_penalty: float = option(0.0, "λ₂, the weight of the norms of the new A and B", low=0)
    form: Literal["absolute", "squared"] = option(
        "absolute", "sum absolute overlaps (the published code) or squared ones (the paper)"
    )


class OLora(LoraMethod):
    """Trains a new LoRA for each task, with a penalty that keeps its A orthogonal to the earlier ones."""

    Options = OLoraOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.5, 0.05, 5.0)}

    def add_task(self) -> None:
        super().add_task()
        # Each group has the LoRAs of one shape, and their earlier A's stacked: (layers, earlier ranks, d_in).
        pairs = [(lora, lora.earlier.A) for lora in self.loras if lora.earlier]
        self.groups = [
            ([lora for lora, _ in group], torch.stack([earlier_A for _, earlier_A in group]))
            for group in grouped(pairs, lambda pair: pair[1].shape)
        ]

    def penalty(self) -> Tensor | None:
        terms = []
        for loras, earlier_A in self.groups:
            overlap = earlier_A @ torch.stack([lora.A for lora in loras]).mT  # (layers, earlier ranks, rank)
            magnitudes = overlap.abs() if self.options.form == "absolute" else overlap.square()
            terms.append(self.options.penalty * magnitudes.sum())
        if self.options.norm_penalty:
            for factors in grouped(self.parameters(), lambda factor: factor.shape):
                terms.append(self.options.norm_penalty * torch.stack([*factors]).norm(dim=(1, 2)).sum())
        return torch.stack(terms).sum() if terms else None
