"""InfLoRA (Liang and Li 2024). Here each layer's second moment comes from its own input, and excludes padding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from everlearn.components.moments import Basis, LayerStatistics, measure_layers, sample_rows
from everlearn.config import option
from everlearn.methods.base import TrainedMap
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row

_ROW_NORM = 1 / math.sqrt(3)  # the norm of a row of a standard LoRA's random A


@dataclass(frozen=True, kw_only=True)
class InfLoraOptions(LoraOptions):
    energy: float = option(
        0.995, "ε, the fraction of a task's squared moment that later tasks may not use", low=0, high=1
    )
    horizon: int = option(15, "N, the number of tasks over which ε rises towards 1", low=1)
    start: Literal["inputs", "random"] = option(
        "inputs", "initialise A with the task's main input directions, or random ones"
    )
    moment_rows: int = option(
        256, "rows of each task on which the second moments of the layers' inputs are measured", low=1
    )


class InfLora(LoraMethod):
    """Trains a new LoRA for each task, with a frozen A that is orthogonal to earlier tasks' inputs."""

    Options = InfLoraOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "energy": (0.995, 0.9999, 0.95)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.basis_of = {lora.layer.input: Basis(lora.layer.d_in) for lora in self.loras}
        self.bases = nn.ModuleList(self.basis_of.values()).to(backbone.device)

    def add_task(self) -> None:
        super().add_task()
        for lora in self.loras:
            lora.A.requires_grad_(False)

    def begin_task(self, rows: list[Row]) -> None:
        if any(lora.B.any() for lora in self.loras):  # an adopted LoRA keeps its A
            return
        if self.options.start == "inputs":
            directions = {
                name: self.basis_of[name].top_free_directions(moment, self.options.rank)
                for name, moment, _ in self._measure(rows)
            }
            for lora in self.loras:
                lora.A.copy_(_ROW_NORM * directions[lora.layer.input])
        elif len(self.tasks) > 1:
            for lora in self.loras:
                # If only rounding error is left of a row, `eps` keeps it near 0 instead of scaling it up.
                projected = self.basis_of[lora.layer.input].project_out(lora.A)
                lora.A.copy_(_ROW_NORM * nn.functional.normalize(projected, dim=1, eps=1e-3))

    def end_task(self, rows: list[Row]) -> None:
        for name, moment, _ in self._measure(rows):
            self.basis_of[name].grow(moment, self.energy_threshold())

    def energy_threshold(self) -> float:
        """Return ε for the newest task. It stays below 1, where no free direction would be left."""
        energy, horizon = self.options.energy, self.options.horizon
        return energy + (1 - energy) * (min(len(self.tasks), horizon) - 1) / horizon

    def _measure(self, rows: list[Row]) -> Iterator[LayerStatistics]:
        layers = [lora.layer for lora in self.loras]
        return measure_layers(self.backbone, layers, sample_rows(rows, self.options.moment_rows), self.condition)

    def trained_maps(self) -> list[TrainedMap]:
        return [TrainedMap(lora.layer, lora.B) for lora in self.loras]

    def state(self) -> dict[str, Tensor]:
        """Include A, which is frozen but depends on the task's rows, so `add_task` cannot rebuild it."""
        return super().state() | {f"layers.{index}.A": lora.A for index, lora in enumerate(self.loras)}

    def details(self) -> dict[str, Any]:
        fractions = [basis.M.shape[1] / len(basis.M) for basis in self.basis_of.values()]
        return {"directions_taken": round(sum(fractions) / len(fractions), 4)}

    def keeps(self) -> list[str]:
        return ["the main directions of each adapted layer's inputs"]
