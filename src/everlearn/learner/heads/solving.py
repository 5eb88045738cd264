"""A head as some stages left it: its sums, its rows, and the head that answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from safetensors.torch import load, load_file
from torch import Tensor

from everlearn.classifier.calibration import is_probe
from everlearn.classifier.head import CalibrationRow, Head
from everlearn.classifier.model import Analytic
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.keys import key_fraction
from everlearn.learner.history import LearnedTask, live_rows
from everlearn.store.folder import Folder
from everlearn.store.records import STATE, SUMS, Stage


@dataclass(frozen=True)
class Solved:
    sums: RidgeStatistics
    head: Head | None
    """None once no label is left."""

    def state(self) -> dict[str, Tensor]:
        return self.head.packed() if self.head else {}


def read_sums(folder: Folder, stage: Stage) -> RidgeStatistics:
    return RidgeStatistics.unpacked(load(folder.read(stage, SUMS)))


def read_solved(folder: Folder, stages: Sequence[Stage], head: int) -> Solved:
    last = [stage for stage in stages if stage.head == head][-1]
    state = load_file(folder.stage_file(last, STATE))
    return Solved(read_sums(folder, last), Head.unpacked(state) if state else None)


def of_head(history: Sequence[LearnedTask], head: int) -> list[LearnedTask]:
    return [one for one in history if one.rows.head == head]


def kept_vectors(history: Sequence[LearnedTask]) -> dict[str, Tensor]:
    return {id: vector for one in history for id, vector in one.rows.vectors.items()}


def calibrated(method: Analytic, sums: RidgeStatistics, history: Sequence[LearnedTask]) -> Solved:
    """`history` is the stages whose rows are in the `sums`."""
    tasks, vectors = live_rows(history).values(), kept_vectors(history)
    count = sum(map(len, tasks))
    probes = [
        CalibrationRow(vectors[id], copies)
        for id in sorted(vectors)
        if (copies := [rows[id].labels for rows in tasks if id in rows]) and is_probe(key_fraction(id), count)
    ]
    return Solved(sums.without_empty_labels(), method.solve(sums, any(one.spec.multilabel for one in history), probes))
