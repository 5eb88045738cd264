"""What the stages remember of their rows. A row is known by its key, a hash that its near-duplicates share."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from everlearn.data.keys import key_of, reply_keys
from everlearn.data.splits import KnownRows
from everlearn.data.task import TEXT_RULE, Example, Task, TaskSpec, digest
from everlearn.store.files import sha256_of_json
from everlearn.store.records import Score, Stage, TaskRecord, TestSource

log = logging.getLogger(__name__)

FREE_TEXT = ""
"""The label that is recorded for a row of free text, whose answer must not be stored."""
_REPLACING_SHARE = 0.9  # of a label's rows. A later stage that repeats this many takes over the label


@dataclass(frozen=True)
class ScoredRow:
    """A test row. Its key and label are None if the stage did not record them, as in a benchmark run."""

    stage: int
    index: int
    """Its position among the stage's test rows."""
    key: str | None = None
    label: str | None = None
    example: Example | None = None
    """None if its text is no longer available."""


@dataclass(frozen=True, kw_only=True)
class LearnedTask:
    """One task as one stage learned it. A learner's history is a list of these, oldest first."""

    stage: int
    record: TaskRecord
    trained: Mapping[str, str]
    """The label of each training row, by its key."""
    tested: Sequence[ScoredRow]
    replaces: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """For each earlier stage of the task, the labels whose rows this stage learned again."""
    former_keys: Collection[tuple[str, str]] = ()
    """As in `Task`."""

    @classmethod
    def from_rows(cls, stage: int, record: TaskRecord, task: Task) -> Self:
        """Hash the task's rows. A published benchmark's rows are not hashed."""
        spec = record.spec
        if task.published:
            tested = [ScoredRow(stage, index, example=row) for index, row in enumerate(task.test)]
            return cls(stage=stage, record=record, trained={}, tested=tested)
        trained = {key: spec.label_of(row) for row in task.train for key in reply_keys(row, spec)}
        tested = [
            ScoredRow(stage, index, key_of(row, spec.numbers), spec.label_of(row), row)
            for index, row in enumerate(task.test)
        ]
        return cls(stage=stage, record=record, trained=trained, tested=tested, former_keys=task.former_keys)

    @classmethod
    def for_new_stage(
        cls,
        stage: int,
        task: Task,
        history: Sequence["LearnedTask"],
        *,
        test_source: TestSource | None = None,
        test_learned: bool = False,
    ) -> Self:
        """Describe a task that is about to be learned on top of `history`."""
        record = TaskRecord(
            spec=replace(task.spec, text_rule=TEXT_RULE),
            train_rows=len(task.train),
            train_sha256=digest(task.train),
            test_rows=len(task.test),
            test_sha256=digest(task.test),
            test_source=test_source,
            test_learned=test_learned,
        )
        earlier = [old for old in history if old.spec.name == task.name]
        if not all(old.all_learned for old in earlier):
            log.warning(
                "%s has a stage that did not record its rows, so rows that it trained on may now be held out for "
                "testing.",
                task.name,
            )
        new = cls.from_rows(stage, record, task)
        return replace(new, replaces=_replaced_labels(earlier, new))

    @property
    def spec(self) -> TaskSpec:
        return self.record.spec

    @property
    def labels_by_key(self) -> dict[str, str]:
        """The label of every training and test row."""
        tested = {row.key: row.label or FREE_TEXT for row in self.tested if row.key}
        return self.with_former_keys(tested | dict(self.trained))

    @property
    def all_learned(self) -> Mapping[str, str]:
        """Like `trained`, but including held-out rows that were learned after they had been scored."""
        return self.labels_by_key if self.record.test_learned else self.trained

    @property
    def answers(self) -> Collection[str]:
        """The distinct answers of its rows: labels, sets of labels, or just `FREE_TEXT`."""
        return set(self.labels_by_key.values()) if self.spec.multilabel else self.spec.labels or [FREE_TEXT]

    def with_former_keys(self, labels: Mapping[str, str]) -> dict[str, str]:
        """Return these labels by key, repeated under the keys by which older stages know the same rows."""
        return {former: labels[key] for key, former in self.former_keys if key in labels} | dict(labels)


def _replaced_labels(earlier: Sequence[LearnedTask], new: LearnedTask) -> dict[int, list[str]]:
    """For each earlier stage of the task, return the labels whose rows nearly all come again in the new one.

    Each row of free text may be a fact of its own, so such a stage is replaced only if all its rows come again.
    """
    replaced, new_rows = {}, new.labels_by_key
    for old in earlier:
        learned, share = (old.trained, _REPLACING_SHARE) if old.spec.labels else (old.all_learned, 1.0)
        counts = Counter(learned.values())
        repeated = Counter(label for key, label in learned.items() if key in new_rows)
        if labels := sorted(label for label in counts if repeated[label] >= share * counts[label]):
            replaced[old.stage] = labels
    return replaced


def scored_rows(history: Sequence[LearnedTask], name: str) -> list[ScoredRow]:
    """Return a task's test set: the test rows of all its stages, except those that a later stage made unusable."""
    rows = []
    for position, task in enumerate(history):
        if task.spec.name != name:
            continue
        later = history[position + 1 :]
        updates = [other for other in later if other.spec.name == name]
        superseded = set().union(*(update.labels_by_key for update in updates))
        replaced = {label for update in updates for label in update.replaces.get(task.stage, ())}
        dropped_labels = replaced.difference(*(update.answers for update in updates))
        wholly_replaced = replaced.issuperset(task.spec.labels or [FREE_TEXT])
        trained_later = [other.with_former_keys(other.trained) for other in later if other.spec.labels]
        rows += [
            row
            for row in task.tested
            if row.key not in superseded and row.label not in dropped_labels
            if not any(row.key and trained.get(row.key) == row.label for trained in trained_later)
            if row.key or not wholly_replaced
        ]
    return rows


def last_accepted_index(stages: Sequence[Stage], limit: float) -> int:
    """Return the index of the last stage whose losses the user accepted with a limit above `limit`, or else 0."""
    return max((index for index, stage in enumerate(stages) if stage.max_forget > limit), default=0)


def score_when_learned(
    stages: Sequence[Stage], name: str, scores_after: Callable[[int], Mapping[str, Score]]
) -> Score | None:
    """Return a task's score just after the newest of its own stages that has one."""
    own_scores = (scores_after(stage.number).get(name) for stage in reversed(stages) if name in stage.names)
    return next(filter(None, own_scores), None)


def hash_test_rows(history: Sequence[LearnedTask], name: str, rows: Sequence[ScoredRow]) -> str:
    """Hash a selection of a task's test rows, so that two scores can be known to come from the same rows."""
    records = {task.stage: task.record for task in history if task.spec.name == name}
    first = records[rows[0].stage]
    if len({row.stage for row in rows}) == 1 and len(rows) == first.test_rows:
        return first.test_sha256
    return sha256_of_json([[records[row.stage].test_sha256, row.index] for row in rows])


def related_tasks(history: Sequence[LearnedTask], spec: TaskSpec) -> list[LearnedTask]:
    """Return the task's own stages, and those that learned some of the same answers under another name."""
    labels = set(spec.labels or [FREE_TEXT])
    return [old for old in history if old.spec.name == spec.name or labels.intersection(old.spec.labels or [FREE_TEXT])]


def known_rows(history: Sequence[LearnedTask], spec: TaskSpec) -> KnownRows:
    """Return what splitting a new file must respect, so that no row that was ever trained on becomes a test row."""
    related, own_stages = related_tasks(history, spec), [old for old in history if old.spec.name == spec.name]
    held_out = {row.key: True for old in related for row in old.tested if row.key}
    held_out |= {key: False for old in related for key in old.trained}
    tested_labels = {row.label for row in scored_rows(history, spec.name)}
    if None in tested_labels:  # a stage that recorded no labels is taken to have tested them all
        tested_labels.update(*(old.spec.labels or [FREE_TEXT] for old in own_stages))
    newest_labels = {key: label for old in own_stages for key, label in old.labels_by_key.items()}
    return KnownRows(held_out, newest_labels, {label for label in tested_labels if label is not None})
