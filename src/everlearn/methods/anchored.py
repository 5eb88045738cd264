"""anchored: each task's LoRA is penalised for changing the layers' outputs on earlier tasks' inputs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from everlearn.components.adapters import Factors
from everlearn.config import option
from everlearn.methods.anchoring import DIRECTIONS, MOMENT_ROWS, Anchoring
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row


@dataclass(frozen=True, kw_only=True)
class AnchoredOptions(LoraOptions):
    rehearsal: float | None = option(
        None,
        "rehearsal examples of the base model's replies per training example (default: 0.5 on a chat model)",
        low=0,
        high=4,
    )
    strength: float = option(3.0, "λ, the weight of the relative squared change in the layers' outputs", low=0)
    directions: int = option(DIRECTIONS, "eigenvectors to keep of each input's second moment", low=1)
    moment_rows: int = option(
        MOMENT_ROWS, "rows of each task on which the second moments of the layers' inputs are measured", low=1
    )


class Anchored(LoraMethod, Anchoring):
    """Trains one model, and penalises each update for changing the layers' outputs on earlier inputs."""

    Options = AnchoredOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "strength": (3.0, 10.0, 1.0)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.anchor_layers([lora.layer for lora in self.loras], options.directions, options.moment_rows)

    def penalty(self) -> Tensor | None:
        if not self.options.strength or not self.is_anchored():
            return None
        updates = {lora.layer: Factors(lora.A, lora.B) for lora in self.loras}
        return self.options.strength * self.options.scale**2 * self.output_change(updates)

    def protect(self, rows: list[Row]) -> None:
        self.add_anchor(rows)
