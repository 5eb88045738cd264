"""A head together with the statistics that it was solved from, and the files that a stage stores them in."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from safetensors.torch import load, load_file

from everlearn.classifier.calibration import is_calibration_row
from everlearn.classifier.head import CalibrationRow, Head
from everlearn.classifier.history import ClassifierTask, current_rows, stored_vectors
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.keys import key_fraction
from everlearn.store.folder import Folder
from everlearn.store.migrate.tensors import migrate_head
from everlearn.store.records import KEYS_FILE, PROBES_FILE, STATE_FILE, SUMS_FILE, Stage
from everlearn.store.tensors import tensor_bytes


@dataclass(frozen=True)
class HeadState:
    statistics: RidgeStatistics
    head: Head | None
    """None if no label is left."""


def solve_state(model: ClassifierModel, statistics: RidgeStatistics, history: Sequence[ClassifierTask]) -> HeadState:
    """Solve and calibrate a head. `history` holds the stages whose rows are in the `statistics`."""
    rows_by_task, vectors = current_rows(history).values(), stored_vectors(history)
    n_rows = sum(map(len, rows_by_task))
    calibration_rows = []
    for row_id in sorted(vectors):
        labels = [rows[row_id].labels for rows in rows_by_task if row_id in rows]
        if labels and is_calibration_row(key_fraction(row_id), n_rows):
            calibration_rows.append(CalibrationRow(vectors[row_id], labels))
    multilabel = any(task.spec.multilabel for task in history)
    return HeadState(statistics.without_empty_labels(), model.solve(statistics, multilabel, calibration_rows))


def stage_contents(task: ClassifierTask, state: HeadState) -> dict[str, bytes]:
    """Return a stage's files by name."""
    return {
        STATE_FILE: tensor_bytes(state.head.to_tensors() if state.head else {}),
        KEYS_FILE: json.dumps({task.spec.name: task.ledger.to_json()}).encode(),
        SUMS_FILE: tensor_bytes(state.statistics.to_tensors()),
        PROBES_FILE: tensor_bytes(task.ledger.to_tensors()),
    }


def read_statistics(folder: Folder, stage: Stage) -> RidgeStatistics:
    return RidgeStatistics.from_tensors(load(folder.read(stage, SUMS_FILE)))


def read_head(folder: Folder, stage: Stage) -> Head | None:
    tensors = load_file(folder.stage_file(stage, STATE_FILE))
    return Head.from_tensors(migrate_head(tensors)) if tensors else None


def read_state(folder: Folder, stage: Stage) -> HeadState:
    return HeadState(read_statistics(folder, stage), read_head(folder, stage))
