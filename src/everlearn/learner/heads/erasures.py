"""What `forget` is asked to take out of the heads: a task, a label or some rows."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from everlearn.data.inputs import as_examples
from everlearn.data.message import plain_text
from everlearn.data.reading import ReadOptions, read_examples
from everlearn.data.table import numbered, quoted
from everlearn.data.task import Example, TaskSpec, joined_columns, known_labels, labels_in
from everlearn.errors import InputError, unknown
from everlearn.learner.heads.ledger import Ledger, id_of
from everlearn.learner.heads.solving import of_head
from everlearn.learner.history import LearnedTask, with_ledger
from everlearn.store import files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Erasure:
    """What leaves the `tasks`: all of them, one `label`, or the rows with these `texts`, by id."""

    tasks: Collection[str]
    label: str | None = None
    texts: Mapping[str, str] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return self.label is None and not self.texts

    def applied(self, one: LearnedTask) -> LearnedTask | None:
        """None if nothing is left of the stage. It is the same object if nothing changes."""
        if one.spec.name not in self.tasks:
            return one
        old, several = one.rows, one.spec.several

        def rest(labels: Sequence[str]) -> tuple[str, ...]:
            return tuple(label for label in labels if label != self.label)

        learned = {id: row._replace(labels=rest(row.labels)) for id, row in old.learned.items() if id not in self.texts}
        tested = [row._replace(labels=rest(row.labels)) for row in old.tested if row.id not in self.texts]
        tested = [row for row in tested if row.labels or several]
        if self.whole or not learned:
            return None
        if (learned, tested) == (old.learned, old.tested):
            return one
        vectors = {id: vector for id, vector in old.vectors.items() if id not in self.texts}
        changed = with_ledger(one, Ledger(old.head, learned, tested, vectors))
        hashes = {
            "train_sha256": files.sha256_of_json(sorted(learned.items())),
            "test_sha256": files.sha256_of_json(tested),
        }
        replaces = {number: list(rest(labels)) for number, labels in one.replaces.items()}
        return replace(changed, record=replace(changed.record, **hashes), replaces=replaces)  # type: ignore[arg-type]


def asked_for(
    history: Sequence[LearnedTask], task: str | None, label: str | None, rows: Any, reading: ReadOptions
) -> Erasure:
    names = dict.fromkeys(one.spec.name for one in history)
    if task is not None and task not in names:
        raise unknown("task", task, names)
    if rows is not None:
        return _of_rows(history, task, _read(rows, reading, [one.spec for one in history]))
    if label is None:
        return Erasure([task or ""])
    erasure = _of_label(history, task, label)
    log.info(
        "%s will not be given again. Its rows stay in the sums, as rows that have none of the other labels, and so "
        "do their hashes and kept vectors. To erase those too, use `forget --rows`.",
        label,
    )
    return erasure


def _of_label(history: Sequence[LearnedTask], task: str | None, label: str) -> Erasure:
    """A label leaves its whole head, or another month's rows would still give it."""
    heads = {one.rows.head for one in history if task in (None, one.spec.name)}
    labels = {head: set(known_labels(one.spec for one in of_head(history, head))) for head in heads}
    if not (having := [head for head in sorted(heads) if label in labels[head]]):
        every = sorted(set().union(*labels.values()))
        raise unknown("label", label, every, f"Choose from: {quoted(every, 10)}.")
    owners = list(dict.fromkeys(one.spec.name for one in history if label in (one.spec.labels or ())))
    if task and task not in owners:
        raise InputError(f"{task} has no label {label!r}. Name {owners[0]}, which has it, or no task.")
    if len(having) > 1:
        tasks = " or ".join(of_head(history, head)[0].spec.name for head in having)
        raise InputError(f"Several heads have the label {label!r}. Name the task too: {tasks}.")
    names = list(dict.fromkeys(one.spec.name for one in of_head(history, having[0])))
    if labels[having[0]] == {label}:
        raise InputError(f"{label!r} is the only label of {names[0]}. Forget the task, without --label.")
    return Erasure(names, label=label)


def _of_rows(history: Sequence[LearnedTask], task: str | None, examples: Sequence[Example]) -> Erasure:
    """An example's answer is a `label_set`, or empty if it was not given. One row that was not learned refuses all."""
    texts = [plain_text(example) for example in examples]
    ids, given = [*map(id_of, texts)], defaultdict(list)
    for id, example in zip(ids, examples, strict=True):
        given[id].append(set(labels_in(example.answer or "[]")))
    held: dict[str, dict[str, list[Sequence[str]]]] = defaultdict(lambda: defaultdict(list))  # by task and id
    for one in history:
        rows = [
            *((id, row.labels) for id, row in one.rows.learned.items()),
            *((row.id, row.labels) for row in one.rows.tested),
        ]
        for id, labels in (pair for pair in rows if pair[0] in given):
            held[one.spec.name][id].append(labels)
    tasks = [name for name in held if task in (None, name)]
    had = {id: [labels for name in tasks for labels in held[name].get(id, ())] for id in given}
    where = f" by {task}" if task else ""
    # As `learn` does, pass over the rows of a labelled file that have no label.
    unlabelled = [id for id, example in zip(ids, examples, strict=True) if example.answer == "[]" and not had[id]]
    if unlabelled and len(unlabelled) < len(ids):
        log.warning("Passed over rows with no label that were never learned: %d.", len(unlabelled))
        given = {id: labels for id, labels in given.items() if id not in unlabelled}  # type: ignore[assignment]
    if never := [number for number, id in enumerate(ids, 1) if id in given and not had[id]]:
        raise InputError(
            f"{len(never)} of the {len(ids)} rows were never learned{where}, or are already forgotten: "
            f"{numbered('row', never)}. Nothing was changed. Leave them out, or give their text as it was learned."
        )
    # A label that was forgotten by itself has left its rows with fewer than the file has.
    wrong = {
        id
        for id in given
        if not any(not ours or set(theirs) <= ours or ours <= set(theirs) for ours in given[id] for theirs in had[id])
    }
    if wrong:
        raise InputError(
            f"Some rows were learned{where} with other labels than these: "
            f"{numbered('row', [number for number, id in enumerate(ids, 1) if id in wrong])}. Nothing was changed. "
            "Give the labels that they were learned with, or only their text."
        )
    if others := [name for name in held if name not in tasks]:
        log.warning("Some of these rows stay in %s. To erase them everywhere, name no task.", quoted(others, 5))
    log.info("Erasing %d of the rows of %s.", len(given), quoted(tasks, 5))
    return Erasure(tasks, texts={id: text for id, text in zip(ids, texts, strict=True) if id in given})


def _read(source: Any, reading: ReadOptions, specs: Sequence[TaskSpec]) -> list[Example]:
    """A file of rows to forget need not have their labels."""
    source = list(source) if isinstance(source, Iterator) else source
    if isinstance(source, list | tuple) and source and all(isinstance(one, str) for one in source):
        return as_examples(source)
    rows = read_examples(source, reading, need_answers=False, joined=joined_columns(specs)).examples
    if any(row.answer for row in rows):
        how: dict[str, Any] = {"known": known_labels(specs), "several": True, "joined": joined_columns(specs)}
        return read_examples(source, replace(reading, answers="labels"), **how).examples
    return [row for row in rows if row.prompt]
