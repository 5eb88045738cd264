"""The base class of methods that keep a separate LoRA for each task and choose among them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from everlearn.caller import argument
from everlearn.components.adapters import Factors, SelectedLora, Selection
from everlearn.errors import InputError
from everlearn.methods.lora import LoraMethod
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row


class TaskLoras(LoraMethod):
    """Applies to each row the LoRA of its own task. A row with no task gets the base model."""

    mergeable = False
    loras: list[Any]

    def __init__(self, backbone: Generator, options: Any) -> None:
        self.selection = Selection()
        super().__init__(backbone, options)

    def new_lora(self, layer: Layer) -> SelectedLora:
        return SelectedLora(layer, self.options.scale, self.options.dropout, self.selection)

    def adapter_key(self, task: str, version: int | None = None) -> Hashable:
        """Return the key under which a task's factors are kept in each `SelectedLora`."""
        return task

    def add_task(self) -> None:
        for lora in self.loras:
            lora.begin(self.adapter_key(self.tasks[-1]), self.options.rank)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        row_keys = [None if row.task is None else self.adapter_key(row.task, row.version) for row in rows]
        distinct_keys = dict.fromkeys(row_keys)
        self.selection.tasks = active_keys = [key for key in distinct_keys if key is not None]
        self.selection.weights = None
        self.backbone.rowwise = len(distinct_keys) > 1
        if self.backbone.rowwise:
            one_hot = [[float(row_key == key) for key in active_keys] for row_key in row_keys]
            self.selection.weights = torch.tensor(one_hot, device=self.backbone.device)
        return rows

    def flops(self, rows: Sequence[Row]) -> float:
        with torch.no_grad():
            self.condition(rows[:1])  # which selects the LoRAs that training runs
        return super().flops(rows)

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        if task is None:
            raise InputError(
                f"This method has an adapter for each task, not one for all. Name a task with {argument('task')}.",
                argument="task",
            )
        key = self.adapter_key(task, version)
        return {lora.layer: Factors(*(factor.detach() for factor in lora.factors_of(key))) for lora in self.loras}
