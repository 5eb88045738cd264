"""Storing a head's statistics. A small stage stores only what it adds to the Gram matrix of the stage before."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import torch
from safetensors.torch import load

from everlearn.classifier.gram import Block, Gram
from everlearn.classifier.statistics import RidgeStatistics, labels_from_tensor, labels_to_tensor
from everlearn.store.folder import Folder
from everlearn.store.records import SUMS_FILE, Stage
from everlearn.store.tensors import tensor_bytes


class PreviousStage(NamedTuple):
    """The head's stage before the one that is being written."""

    number: int
    gram: Gram


def sums_bytes(statistics: RidgeStatistics, previous: PreviousStage | None) -> bytes:
    """Return the content of a stage's `SUMS_FILE`."""
    total = statistics.without_empty_labels()
    tensors = {
        "targets": total.feature_sums.float(),
        "vectors": total.vector_sums.float(),
        "counts": total.counts.long(),
        "labels": labels_to_tensor(total.labels),
    }
    if previous and (added := total.gram.difference(previous.gram)):
        return tensor_bytes(tensors | added.to_tensors() | {"previous": torch.tensor(previous.number)})
    return tensor_bytes(tensors | total.gram.to_block().to_tensors())


class SumsReader:
    """Returns a head's statistics after the stage with a given number.

    The Gram matrices that one reader returns share their blocks, so they can be subtracted exactly and cheaply.
    """

    def __init__(self, read: Callable[[int], bytes]) -> None:
        """`read` returns a stage's `SUMS_FILE`."""
        self._read, self._previous = read, dict[int, int | None]()
        self._blocks = WeakValueDictionary[int, Block]()
        self._newest: Gram | None = None  # keeps its blocks in memory, since the next stage is likely to need them

    @classmethod
    def of(cls, folder: Folder, stages: Iterable[Stage]) -> Self:
        by_number = {stage.number: stage for stage in stages}
        return cls(lambda number: folder.read(by_number[number], SUMS_FILE))

    def __call__(self, number: int) -> RidgeStatistics:
        tensors, blocks = load(self._read(number)), []
        current: int | None = number
        while current is not None:
            if (block := self._blocks.get(current)) is None:
                stored = tensors if current == number else load(self._read(current))
                block = self._blocks[current] = Block.from_tensors(stored)
                self._previous[current] = int(stored["previous"]) if "previous" in stored else None
            blocks.append(block)
            current = self._previous[current]
        self._newest = Gram(tensors["targets"].shape[1], dict.fromkeys(blocks, 1.0))
        sums = (tensors[name].double() for name in ("targets", "vectors", "counts"))
        return RidgeStatistics(labels_from_tensor(tensors["labels"]), self._newest, *sums)
