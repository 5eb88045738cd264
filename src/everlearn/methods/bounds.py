"""The two reference points: a model for each task, and one model trained on all tasks at once."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from everlearn.components.adapters import Factors
from everlearn.config import option
from everlearn.errors import InputError
from everlearn.methods.base import Method, Traits
from everlearn.methods.lora import LoraOptions, SeqLora
from everlearn.methods.selected import TaskLoras
from everlearn.methods.seq_ft import SeqFt
from everlearn.models import Generator, Layer, Row


@dataclass(frozen=True, kw_only=True)
class BoundOptions(LoraOptions):
    weights: Literal["full", "lora"] = option(
        "full", "train all weights, or a LoRA; targets, rank, scale and dropout are the LoRA's"
    )


class PerTaskLora(TaskLoras):
    Options = BoundOptions
    small_t5_rate = small_decoder_rate = 3e-3
    needs_task_id = True
    mixes_routes = True
    traits = Traits(tasks="separate")


class MtlLora(SeqLora):
    Options = BoundOptions
    small_t5_rate = small_decoder_rate = 3e-3
    traits = Traits(tasks="joint")


class Bound(SeqFt):
    """Trains all weights. With `weights=lora`, its `with_lora` stands in."""

    Options = BoundOptions
    small_t5_rate = 1e-3
    with_lora: ClassVar[type[Method]]

    @classmethod
    def variant(cls, options: Any) -> type[Method]:
        return cls if options.weights == "full" else cls.with_lora


class Mtl(Bound):
    """One model trained on all of a stream's tasks at once: the usual upper bound."""

    traits = Traits(trains="weights", tasks="joint")
    with_lora = MtlLora


class PerTask(Bound):
    """A separate model for each task, each starting from the pretrained weights."""

    needs_task_id = True
    traits = Traits(trains="weights", tasks="separate")
    mergeable = False
    with_lora = PerTaskLora

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.present: str | None = None
        """Whose weights the model holds. None stands for the pretrained ones."""
        self.parked: dict[str | None, Tensor] = {}

    def add_task(self) -> None:
        task = self.tasks[-1]
        self._bring(task if task in self.tasks[:-1] else None)  # a task learned before goes on from its own
        self._park()
        self.present = task
        self.parked.pop(task, None)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        (task,) = {row.task for row in rows}
        self._bring(task)
        return rows

    def after_step(self, step: int, steps: int) -> None:
        self.parked.pop(self.present, None)

    def state(self) -> dict[str, Tensor]:
        self._bring(self.tasks[-1])
        return super().state()

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        super().restore(saved)
        self.parked.pop(self.present, None)

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        raise InputError(
            "per-task trained a whole model for each task, which has no low-rank form. "
            "To get an adapter for each task, create the learner with --set weights=lora."
        )

    def _bring(self, task: str | None) -> None:
        if task == self.present:
            return
        self._park()
        weights = list(self.weights().values())
        for weight, values in zip(weights, self.parked[task].split([*map(torch.numel, weights)]), strict=True):
            weight.detach().copy_(values.view_as(weight))
        self.present = task

    def _park(self) -> None:
        """Into a nameless temporary file, so that memory holds one model however many tasks there are."""
        if self.present in self.parked:
            return
        with tempfile.TemporaryFile() as file:
            for weight in self.weights().values():
                file.write(weight.detach().cpu().contiguous().numpy().data)
            file.flush()
            self.parked[self.present] = torch.from_numpy(np.memmap(file, np.float32, mode="c"))
