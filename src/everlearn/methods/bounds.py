"""The two reference points for continual learning: a separate model for each task, and joint training on all tasks."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from everlearn.caller import method_option
from everlearn.components.adapters import Factors
from everlearn.config import option
from everlearn.errors import InputError
from everlearn.methods.base import Method, Traits
from everlearn.methods.lora import LoraOptions, SeqLora
from everlearn.methods.selected import TaskLoras
from everlearn.methods.seq_ft import SeqFt
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row


@dataclass(frozen=True, kw_only=True)
class BoundOptions(LoraOptions):
    weights: Literal["full", "lora"] = option(
        "full", "train all weights, or a LoRA; targets, rank, scale and dropout apply only to the LoRA"
    )


class PerTaskLora(TaskLoras):
    """Implements per-task with `weights=lora`."""

    Options = BoundOptions
    small_t5_rate = small_decoder_rate = 3e-3
    needs_task_id = True
    mixes_routes = True
    traits = Traits(tasks="separate")


class MtlLora(SeqLora):
    """Implements mtl with `weights=lora`."""

    Options = BoundOptions
    small_t5_rate = small_decoder_rate = 3e-3
    traits = Traits(tasks="joint")


class Bound(SeqFt):
    """Trains all weights. With the option `weights=lora`, the class `lora_variant` is used instead."""

    Options = BoundOptions
    small_t5_rate = 1e-3
    lora_variant: ClassVar[type[Method]]

    @classmethod
    def variant(cls, options: Any) -> type[Method]:
        return cls if options.weights == "full" else cls.lora_variant


class Mtl(Bound):
    """Trains one model on all of a stream's tasks at once. This is the usual upper bound."""

    traits = Traits(trains="weights", tasks="joint")
    lora_variant = MtlLora


class PerTask(Bound):
    """Trains a separate model for each task, starting each time from the pretrained weights."""

    needs_task_id = True
    traits = Traits(trains="weights", tasks="separate")
    mergeable = False
    lora_variant = PerTaskLora

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.loaded_task: str | None = None
        """The task whose weights are in the model now. None stands for the pretrained weights."""
        self.offloaded: dict[str | None, Tensor] = {}
        """Flat, memory-mapped copies of tasks' weights. A copy is dropped when its task's weights change."""

    def add_task(self) -> None:
        task = self.tasks[-1]
        self._load_weights(task if task in self.tasks[:-1] else None)  # a repeated task continues from its own weights
        self._offload_weights()
        self.loaded_task = task
        self.offloaded.pop(task, None)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        (task,) = {row.task for row in rows}
        self._load_weights(task)
        return rows

    def after_step(self, step: int, steps: int) -> None:
        self.offloaded.pop(self.loaded_task, None)

    def state(self) -> dict[str, Tensor]:
        self._load_weights(self.tasks[-1])
        return super().state()

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        super().restore(saved)
        self.offloaded.pop(self.loaded_task, None)

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        raise InputError(
            "per-task trained a whole model for each task, which has no low-rank form. "
            f"To get an adapter for each task, create the learner with {method_option('weights', 'lora')}."
        )

    def _load_weights(self, task: str | None) -> None:
        if task == self.loaded_task:
            return
        self._offload_weights()
        weights = list(self.weights().values())
        chunks = self.offloaded[task].split([weight.numel() for weight in weights])
        for weight, values in zip(weights, chunks, strict=True):
            weight.detach().copy_(values.view_as(weight))
        self.loaded_task = task

    def _offload_weights(self) -> None:
        """Copy the loaded weights to an unnamed temporary file, so that only one model is ever held in memory."""
        if self.loaded_task in self.offloaded:
            return
        with tempfile.TemporaryFile() as file:
            for weight in self.weights().values():
                file.write(weight.detach().cpu().contiguous().numpy().data)
            file.flush()
            self.offloaded[self.loaded_task] = torch.from_numpy(np.memmap(file, np.float32, mode="c"))
