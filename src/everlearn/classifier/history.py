"""A classifier's history: each stage's task, with its head and its ledger."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from safetensors.torch import load
from torch import Tensor

from everlearn.backend.history import LearnedTask, ScoredRow
from everlearn.classifier.ledger import LearnedRow, Ledger
from everlearn.classifier.split_labels import all_candidates
from everlearn.data.task import TaskSpec, known_labels, label_set
from everlearn.store.folder import Folder
from everlearn.store.records import KEYS_FILE, PROBES_FILE, Stage, TaskRecord


@dataclass(frozen=True, kw_only=True)
class ClassifierTask(LearnedTask):
    head: int
    """The head that learned it. A head is known by the number of the stage that began it."""
    ledger: Ledger
    half_life: float | None = None
    """From this stage on, the head's rows count half after this many stages."""

    @classmethod
    def from_ledger(
        cls,
        stage: int,
        record: TaskRecord,
        head: int,
        ledger: Ledger,
        replaces: Mapping[int, Sequence[str]],
        half_life: float | None,
    ) -> Self:
        """Derive the task's labels and its training and test rows from the ledger."""
        spec, rows, test_keys = record.spec, ledger.learned.values(), {row.key for row in ledger.tested}
        labels = tuple(sorted(all_candidates({label for row in rows for label in row.labels})))
        return cls(
            stage=stage,
            record=replace(
                record, spec=replace(spec, labels=labels), train_rows=len(rows), test_rows=len(ledger.tested)
            ),
            trained={row.key: _answer(spec, row.labels) for row in rows if row.key not in test_keys},
            tested=[ScoredRow(stage, i, row.key, _answer(spec, row.labels)) for i, row in enumerate(ledger.tested)],
            replaces=replaces,
            former_keys=ledger.former_keys,
            head=head,
            ledger=ledger,
            half_life=half_life,
        )

    @property
    def all_learned(self) -> Mapping[str, str]:
        return {row.key: _answer(self.spec, row.labels) for row in self.ledger.learned.values()}


def _answer(spec: TaskSpec, labels: Sequence[str]) -> str:
    return label_set(labels) if spec.multilabel else min(labels, default="")


def read_task_record(folder: Folder, stage: Stage, can_read_rows: bool) -> ClassifierTask:
    """Read what a stage remembers. If private/ is absent or locked, its ledger is empty."""
    [record], head = stage.tasks, stage.head or 0
    if not can_read_rows:
        return ClassifierTask(
            stage=stage.number, record=record, trained={}, tested=(), head=head, ledger=Ledger({}, [], {})
        )
    ledger = Ledger.from_stored(
        json.loads(folder.read(stage, KEYS_FILE))[record.spec.name], load(folder.read(stage, PROBES_FILE))
    )
    return ClassifierTask.from_ledger(
        stage.number, record, head, ledger, stage.replaces, stage.details.get("half_life")
    )


def in_head(history: Sequence[ClassifierTask], head: int) -> list[ClassifierTask]:
    return [task for task in history if task.head == head]


def labels_of(history: Sequence[ClassifierTask]) -> set[str]:
    return set(known_labels(task.spec for task in history))


def current_rows(history: Sequence[ClassifierTask]) -> dict[str, dict[str, LearnedRow]]:
    """Return, by task and row id, each row that is in the statistics after these stages, with its newest labels."""
    rows: dict[str, dict[str, LearnedRow]] = defaultdict(dict)
    for task in history:
        for row_id in task.ledger.retired:
            rows[task.spec.name].pop(row_id, None)
        rows[task.spec.name].update(task.ledger.learned)
    return rows


def stored_vectors(history: Sequence[ClassifierTask]) -> dict[str, Tensor]:
    return {row_id: vector for task in history for row_id, vector in task.ledger.vectors.items()}
