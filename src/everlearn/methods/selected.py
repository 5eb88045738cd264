"""The base of methods that keep each task's LoRA apart and choose among them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from everlearn.components.adapters import Factors, SelectedLora, Selection
from everlearn.errors import InputError
from everlearn.methods.lora import LoraMethod
from everlearn.models import Generator, Layer, Row


class TaskLoras(LoraMethod):
    """Each row gets the LoRA of its own task, and a row with no task gets the base model."""

    mergeable = False
    loras: list[Any]

    def __init__(self, backbone: Generator, options: Any) -> None:
        self.selection = Selection()
        super().__init__(backbone, options)

    def new_lora(self, layer: Layer) -> SelectedLora:
        return SelectedLora(layer, self.options.scale, self.options.dropout, self.selection)

    def adapter(self, task: str, version: int | None = None) -> Hashable:
        return task

    def add_task(self) -> None:
        for lora in self.loras:
            lora.begin(self.adapter(self.tasks[-1]), self.options.rank)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        wanted = [None if row.task is None else self.adapter(row.task, row.version) for row in rows]
        routes = dict.fromkeys(wanted)
        self.selection.tasks = tasks = [task for task in routes if task is not None]
        self.selection.weights = None
        self.backbone.rowwise = len(routes) > 1
        if self.backbone.rowwise:
            chosen = [[float(one == task) for task in tasks] for one in wanted]
            self.selection.weights = torch.tensor(chosen, device=self.backbone.device)
        return rows

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        if task is None:
            raise InputError("This method has an adapter for each task, not one for all. Name a task with --task.")
        adapter = self.adapter(task, version)
        return {lora.layer: Factors(*(factor.detach() for factor in lora.of(adapter))) for lora in self.loras}
