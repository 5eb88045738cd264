"""Renaming, merging and splitting a label in every stage, without its rows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from everlearn.caller import argument, command
from everlearn.classifier.erasure_request import head_with_label
from everlearn.classifier.history import ClassifierTask, current_rows, labels_of
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.rewriting import Change, rewritten_stages
from everlearn.classifier.split_labels import candidates, is_split, one_of
from everlearn.classifier.statistics import Labels
from everlearn.classifier.stored_sums import SumsReader
from everlearn.data.phrases import counted, quoted
from everlearn.data.task import label_set, labels_in
from everlearn.errors import InputError
from everlearn.store.edits import StageEdit
from everlearn.store.files import sha256_of_json
from everlearn.store.folder import Folder
from everlearn.store.records import Stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Relabelling:
    old: str
    new: Sequence[str]

    def label(self, label: str) -> str:
        return one_of(new for old in candidates(label) for new in (self.new if old == self.old else [old]))

    def labels(self, labels: Labels) -> Labels:
        """A row that had both of two merged labels has the new one twice, as it then does in the sums."""
        return tuple(sorted(map(self.label, labels)))

    def apply(self, task: ClassifierTask) -> ClassifierTask:
        def answer(text: str) -> str:
            return label_set(self.labels(tuple(labels_in(text)))) if task.spec.multilabel else self.label(text)

        learned = {row_id: row._replace(labels=self.labels(row.labels)) for row_id, row in task.ledger.learned.items()}
        tested = [row._replace(labels=tuple(dict.fromkeys(self.labels(row.labels)))) for row in task.ledger.tested]
        tested = [row for row in tested if not any(map(is_split, row.labels))]  # their right answer is unknown
        record = replace(
            task.record, train_sha256=sha256_of_json(sorted(learned.items())), test_sha256=sha256_of_json(tested)
        )
        replaces = {number: sorted(set(map(answer, answers))) for number, answers in task.replaces.items()}
        ledger = replace(task.ledger, learned=learned, tested=tested)
        return ClassifierTask.from_ledger(task.stage, record, task.head, ledger, replaces, task.half_life)


def plan_relabelling(
    old: str,
    new: Sequence[str],
    task: str | None,
    model: ClassifierModel,
    folder: Folder,
    stages: Sequence[Stage],
    history: Sequence[ClassifierTask],
) -> Iterator[StageEdit]:
    """Check the request, and return the edits. `history` has one task for each of the `stages`."""
    tasks, relabelling = head_with_label(history, task, old), _Relabelling(old, new)
    _describe(old, new, [task for task in tasks if task.stage not in folder.config().undone])
    head, first = tasks[0].head, min(task.stage for task in tasks if old in (task.spec.labels or ()))
    is_changed = [task.head == head and task.stage >= first for task in history]
    remaining = [
        relabelling.apply(task) if changed else task for task, changed in zip(history, is_changed, strict=True)
    ]
    old_sums = SumsReader.of(folder, stages)

    def changes() -> Iterator[Change]:
        for stage, task, changed in zip(stages, remaining, is_changed, strict=True):
            yield stage, task, old_sums(stage.number).renamed(relabelling.label) if changed else None

    return rewritten_stages(model, folder, old_sums, remaining, changes())


def _describe(old: str, new: Sequence[str], tasks: Sequence[ClassifierTask]) -> None:
    """Say what will happen, or raise for a split that cannot be made."""
    known = labels_of(tasks) - {old}
    if len(new) > 1:
        if old in new and (learned := known.intersection(new)):
            raise InputError(
                f"The learner already has {quoted(sorted(learned))}, so it cannot tell which rows of {old!r} are from "
                f"before the split. Use {command('rollback')} with {argument('erase', True)} to undo the stages that "
                "have both, split the label, and then learn them again.",
                argument="new",
            )
        log.info("Splitting %r into %s. Its old rows count equally for each.", old, quoted(new))
        if missing := [label for label in new if label not in known]:
            log.info("Now learn rows of %s, so that the learner can tell them apart.", quoted(missing))
    elif new[0] in known:
        log.info("Merging %r into %r.", old, new[0])
        rows = (row for rows in current_rows(tasks).values() for row in rows.values())
        if count := sum({old, new[0]}.issubset(row.labels) for row in rows):
            log.warning("%s had both labels, and will count twice for %r.", counted(count, "row"), new[0])
    else:
        log.info("Renaming %r to %r.", old, new[0])
