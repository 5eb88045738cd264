"""A head together with the statistics that it was solved from, and the files that a stage stores them in."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from safetensors.torch import load_file

from everlearn.classifier.head import Head
from everlearn.classifier.history import ClassifierTask
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.solving import solve_head
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.classifier.stored_sums import PreviousStage, SumsReader, sums_bytes
from everlearn.classifier.weighting import SumsAfter
from everlearn.store.folder import Folder
from everlearn.store.migrate.tensors import migrate_head
from everlearn.store.records import KEYS_FILE, PROBES_FILE, STATE_FILE, SUMS_FILE, Stage
from everlearn.store.tensors import tensor_bytes


@dataclass(frozen=True)
class HeadState:
    statistics: RidgeStatistics
    head: Head | None
    """None if no label is left."""
    sums_after: SumsAfter
    """The head's statistics after each of its stages."""


def solve_state(
    model: ClassifierModel,
    statistics: RidgeStatistics,
    history: Sequence[ClassifierTask],
    earlier: SumsAfter | None = None,
) -> HeadState:
    """Solve and calibrate a head. `history` holds the stages whose rows are in the `statistics`.

    `earlier` gives the sums after the stages before the last. Only fading and split labels need it.
    """
    sums_after = _with_newest(
        earlier or dict[int, RidgeStatistics]().__getitem__,
        history[-1].stage,
        statistics := statistics.without_empty_labels(),
    )
    return HeadState(statistics, solve_head(model, history, sums_after), sums_after)


def _with_newest(earlier: SumsAfter, newest: int, statistics: RidgeStatistics) -> SumsAfter:
    return lambda number: statistics if number == newest else earlier(number)


def stage_contents(task: ClassifierTask, state: HeadState, previous: PreviousStage | None) -> dict[str, bytes]:
    """Return a stage's files by name."""
    return {
        STATE_FILE: tensor_bytes(state.head.to_tensors() if state.head else {}),
        KEYS_FILE: json.dumps({task.spec.name: task.ledger.to_json()}).encode(),
        SUMS_FILE: sums_bytes(state.statistics, previous),
        PROBES_FILE: tensor_bytes(task.ledger.to_tensors()),
    }


def read_head(folder: Folder, stage: Stage) -> Head | None:
    tensors = load_file(folder.stage_file(stage, STATE_FILE))
    return Head.from_tensors(migrate_head(tensors)) if tensors else None


def read_state(folder: Folder, stages: Sequence[Stage]) -> HeadState:
    """Read the head that these stages, which are all its own, have left."""
    read = SumsReader.of(folder, stages)
    sums_after = _with_newest(read, stages[-1].number, statistics := read(stages[-1].number))
    return HeadState(statistics, read_head(folder, stages[-1]), sums_after)
