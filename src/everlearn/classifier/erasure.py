"""Rewriting a classifier's stages as if some rows, a label or a task had never been learned."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from everlearn.backend.values import Removal
from everlearn.classifier.gram import Gram
from everlearn.classifier.history import ClassifierTask, current_rows, in_head
from everlearn.classifier.ledger import Ledger
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.rewriting import Change, as_lists, rewritten_stages
from everlearn.classifier.split_labels import candidates, one_of
from everlearn.classifier.statistics import Labels, RidgeStatistics
from everlearn.classifier.stored_sums import SumsReader
from everlearn.store.files import sha256_of_json
from everlearn.store.folder import Folder
from everlearn.store.records import Stage


@dataclass(frozen=True)
class Erasure:
    """What is to be taken out of the `tasks`: one `label`, the rows in `texts`, or else everything."""

    tasks: Collection[str]
    label: str | None = None
    texts: Mapping[str, str] = field(default_factory=dict)
    """The text of each row to erase, by id. It is encoded again so that it can be subtracted."""
    ids_by_stage: Mapping[int, Collection[str]] = field(default_factory=dict)
    """Which of those ids leave each stage. Stages with different text rules give one row different ids."""

    @property
    def removes_tasks(self) -> bool:
        return self.label is None and not self.texts

    def apply(self, task: ClassifierTask) -> ClassifierTask | None:
        """Return what is left of a stage: None if nothing is, and the very same object if nothing changes."""
        if task.spec.name not in self.tasks:
            return task
        old, erased = task.ledger, self.ids_by_stage.get(task.stage, ())
        learned = {
            row_id: row._replace(labels=self._remaining(row.labels))
            for row_id, row in old.learned.items()
            if row_id not in erased
        }
        if self.removes_tasks or not learned:
            return None
        tested = [row._replace(labels=self._remaining(row.labels)) for row in old.tested if row.id not in erased]
        tested = [row for row in tested if row.labels or task.spec.multilabel]
        retired = [row_id for row_id in old.retired if row_id not in self.texts]
        if (learned, tested, retired) == (old.learned, old.tested, list(old.retired)):
            return task
        vectors = {row_id: vector for row_id, vector in old.vectors.items() if row_id not in erased}
        keys = {row.key for row in learned.values()} | {row.key for row in tested}
        former_keys = [(key, former) for key, former in old.former_keys if key in keys]
        record = replace(
            task.record, train_sha256=sha256_of_json(sorted(learned.items())), test_sha256=sha256_of_json(tested)
        )
        replaces = {number: self._remaining(labels) for number, labels in task.replaces.items()}
        ledger = Ledger(learned, tested, vectors, retired, former_keys)
        return ClassifierTask.from_ledger(task.stage, record, task.head, ledger, replaces, task.half_life)

    def _remaining(self, labels: Sequence[str]) -> tuple[str, ...]:
        return tuple(sorted(filter(None, map(self.remaining_label, labels))))

    def remaining_label(self, label: str) -> str:
        """Return a row's label without the one that is erased, which is empty if it was just that."""
        return one_of(candidate for candidate in candidates(label) if candidate != self.label)


def plan_removal(
    erasure: Erasure, model: ClassifierModel, folder: Folder, stages: Sequence[Stage], history: Sequence[ClassifierTask]
) -> Removal:
    """Return the stages that go, and the edits to those that stay. `history` has one task for each of the `stages`."""
    remaining = _without_stale_replacements([erasure.apply(task) for task in history])
    pairs = list(zip(stages, history, remaining, strict=True))
    old_sums = SumsReader.of(folder, stages)
    changes = _changes(erasure, model, old_sums, stages, history, remaining)
    return Removal(
        deleted=[stage.number for stage, _, after in pairs if after is None],
        erased_from=[stage for stage, before, after in pairs if after is not before],
        edits=rewritten_stages(model, folder, old_sums, [task for task in remaining if task], changes),
    )


def _without_stale_replacements(tasks: Sequence[ClassifierTask | None]) -> list[ClassifierTask | None]:
    """A stage lists the labels of earlier stages that it replaced. A label that no row has would be a trace."""
    answers = {task.stage: task.answers for task in tasks if task}

    def cleaned(task: ClassifierTask) -> ClassifierTask:
        kept = {
            number: present
            for number, labels in task.replaces.items()
            if (present := [label for label in labels if label in answers.get(number, ())])
        }
        return task if kept == as_lists(task.replaces) else replace(task, replaces=kept)

    return [cleaned(task) if task else None for task in tasks]


def _changes(
    erasure: Erasure,
    model: ClassifierModel,
    old_sums: SumsReader,
    stages: Sequence[Stage],
    history: Sequence[ClassifierTask],
    remaining: Sequence[ClassifierTask | None],
) -> Iterator[Change]:
    """Walk through the stages in order. Once a head has changed, each of its later stages gets new sums."""
    vectors = dict(zip(erasure.texts, model.encode(list(erasure.texts.values())), strict=True))
    erased: dict[int, RidgeStatistics] = {}  # by changed head, what its stages so far must no longer contain
    erased_rows: dict[int, list[tuple[str, Labels]]] = {}  # by head, the rows that those are the sums of
    previous_stage: dict[int, Stage] = {}  # by head
    previous_grams: dict[int, tuple[Gram, Gram]] = {}  # by head: the old and the new one of its last rewritten stage
    for index, (stage, before, after) in enumerate(zip(stages, history, remaining, strict=True)):
        head, kept = before.head, [task for task in remaining[: index + 1] if task]
        erased_before = erased.get(head)
        if after is not before and head not in erased:
            erased[head] = RidgeStatistics.empty(model.features)
        if erasure.texts and head in erased:
            rows = _leaving_rows(vectors, in_head(history[: index + 1], head), in_head(kept, head))
            if rows != erased_rows.get(head):
                erased_rows[head], erased[head] = rows, _row_statistics(model, vectors, rows)
        elif after is None:
            added = old_sums(stage.number)
            erased[head] += added - old_sums(previous_stage[head].number) if head in previous_stage else added
        previous_stage[head], grams = stage, previous_grams.pop(head, None)
        if after is None:
            continue
        statistics = None
        if head in erased:
            old = old_sums(stage.number)
            statistics = (old - erased[head]).renamed(erasure.remaining_label).without({""})
            # A stage that loses nothing more keeps its own factors, so that it is not stored as a whole matrix.
            if grams and erased[head] is erased_before and (factors := old.gram.difference(grams[0])):
                statistics = replace(statistics, gram=grams[1] + Gram.of(factors))
            previous_grams[head] = old.gram, statistics.gram
        # The identity of a stage that has lost rows moves to `erased_calls`.
        yield stage if after is before else replace(stage, identity=""), after, statistics


def _leaving_rows(
    row_ids: Collection[str], before: Sequence[ClassifierTask], after: Sequence[ClassifierTask]
) -> list[tuple[str, Labels]]:
    """Return the id and labels of each of these rows that is in the stages `before` but not in those `after`."""
    staying = current_rows(after)
    return [
        (row_id, rows[row_id].labels)
        for name, rows in current_rows(before).items()
        for row_id in row_ids
        if row_id in rows and row_id not in staying[name]
    ]


def _row_statistics(
    model: ClassifierModel, vectors: Mapping[str, Tensor], rows: Sequence[tuple[str, Labels]]
) -> RidgeStatistics:
    if not rows:
        return RidgeStatistics.empty(model.features)
    return model.statistics(torch.stack([vectors[row_id] for row_id, _ in rows]), [labels for _, labels in rows])
