"""routed: a LoRA for each task that never changes again, and a router that needs no old data."""

from dataclasses import dataclass
from typing import Any

import torch

from everlearn import world
from everlearn.backbone import Backbone, Row
from everlearn.config import option
from everlearn.methods.base import labels_of
from everlearn.methods.lora import LoraOptions
from everlearn.methods.selected import TaskLoras
from everlearn.routing import Router

_MOST_ROWS = 4000


@dataclass(frozen=True, kw_only=True)
class RoutedOptions(LoraOptions):
    blocks: int = option(2, "of the frozen model that the router reads", low=0)
    tolerance: float | None = option(
        3.0, "deviations from every task past which an input goes to the base model; none for never", low=0
    )


class Routed(TaskLoras):
    """A LoRA for each task, and a router that sends an input to its task, or else to the untouched model."""

    Options = RoutedOptions
    small_t5_rate = 3e-3
    routes = True
    isolated = True
    router: Router

    def __init__(self, backbone: Backbone, options: Any) -> None:
        super().__init__(backbone, options)
        self.router = Router(backbone, options.blocks, options.tolerance)

    def add_task(self) -> None:
        super().add_task()
        self.profile = self.router.add(self.tasks[-1])

    def end_task(self, rows: list[Row]) -> None:
        rows = [rows[index] for index in torch.randperm(len(rows))[:_MOST_ROWS]]
        # A task of labels is a union of clusters, so each label gets a mean. Free text gets one in all.
        labels = {label: index for index, label in enumerate(labels_of(rows))}
        classes = torch.tensor([labels.get(row.answer, 0) for row in rows])
        self.profile.fit(self.router.features(rows), classes)
        world.agree(list(self.profile.buffers()))

    def keeps(self) -> list[str]:
        return ["router statistics: counts, means and covariances of each task's features"]
