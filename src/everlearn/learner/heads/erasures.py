"""What `forget` is asked to take out of the heads: a task, a label or some rows."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from everlearn.data.inputs import as_examples
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered, quoted
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, TaskSpec, joined_columns, known_labels, labels_in
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner.heads.ledger import Ledger
from everlearn.learner.heads.solving import of_head
from everlearn.learner.history import LearnedTask, with_ledger
from everlearn.store import files
from everlearn.store.migrate.text import text_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Erasure:
    """What leaves the `tasks`: all of them, one `label`, or the rows with these `texts`, by id."""

    tasks: Collection[str]
    label: str | None = None
    texts: Mapping[str, str] = field(default_factory=dict)
    ids: Mapping[int, Collection[str]] = field(default_factory=dict)
    """Which of those leave each stage, by its number. Stages with different text rules give a row different ids."""

    @property
    def whole(self) -> bool:
        return self.label is None and not self.texts

    def applied(self, one: LearnedTask) -> LearnedTask | None:
        """None if nothing is left of the stage. It is the same object if nothing changes."""
        if one.spec.name not in self.tasks:
            return one
        old, multilabel, erased = one.rows, one.spec.multilabel, self.ids.get(one.stage, ())

        def rest(labels: Sequence[str]) -> tuple[str, ...]:
            return tuple(label for label in labels if label != self.label)

        learned = {id: row._replace(labels=rest(row.labels)) for id, row in old.learned.items() if id not in erased}
        tested = [row._replace(labels=rest(row.labels)) for row in old.tested if row.id not in erased]
        tested = [row for row in tested if row.labels or multilabel]
        if self.whole or not learned:
            return None
        retired = [id for id in old.retired if id not in self.texts]
        if (learned, tested, retired) == (old.learned, old.tested, list(old.retired)):
            return one
        vectors = {id: vector for id, vector in old.vectors.items() if id not in erased}
        keys = {row.key for row in learned.values()} | {row.key for row in tested}
        former_keys = [(key, former) for key, former in old.former_keys if key in keys]
        changed = with_ledger(one, Ledger(old.head, learned, tested, vectors, retired, former_keys))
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
        raise UnknownNameError("task", task, names)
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
        raise UnknownNameError("label", label, every, f"Choose from: {quoted(every, 10)}.")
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
    texts, stage_ids, row_ids = dict[str, str](), defaultdict(set), defaultdict(set)
    held: dict[str, dict[int, list[Sequence[str]]]] = defaultdict(lambda: defaultdict(list))  # labels, by task and row
    for stage, identified in zip(history, _identified(history, examples), strict=True):
        labels = defaultdict(list, {id: [row.labels] for id, row in stage.rows.learned.items()})
        for row in stage.rows.tested:
            labels[row.id].append(row.labels)
        for number, (id, text) in enumerate(identified, 1):
            if id in labels:
                held[stage.spec.name][number] += labels[id]
                if task in (None, stage.spec.name):
                    texts[id] = text
                    stage_ids[stage.stage].add(id)
                    row_ids[number].add(id)
    tasks = [name for name in held if task in (None, name)]
    rows = dict(enumerate(examples, 1))
    had = {number: [set(labels) for name in tasks for labels in held[name].get(number, ())] for number in rows}
    where = f" by {task}" if task else ""
    # As `learn` does, pass over the rows of a labelled file that have no label.
    unlabelled = {number for number, row in rows.items() if row.answer == "[]" and not had[number]}
    if unlabelled and len(unlabelled) < len(rows):
        log.warning("Passed over rows with no label that were never learned: %d.", len(unlabelled))
        rows = {number: row for number, row in rows.items() if number not in unlabelled}
    if never := [number for number in rows if not had[number]]:
        raise InputError(
            f"{len(never)} of the {len(examples)} rows were never learned{where}, or are already forgotten: "
            f"{numbered('row', never)}. Nothing was changed. Leave them out, or give their text as it was learned."
        )
    # One row may come several times with different labels, of which only the commonest was learned.
    matching = {id for number, row in rows.items() if _agrees(row, had[number]) for id in row_ids[number]}
    if wrong := [number for number in rows if matching.isdisjoint(row_ids[number])]:
        raise InputError(
            f"Some rows were learned{where} with other labels than these: {numbered('row', wrong)}. Nothing was "
            "changed. Give the labels that they were learned with, or only their text."
        )
    if others := [name for name in held if name not in tasks]:
        log.warning("Some of these rows stay in %s. To erase them everywhere, name no task.", quoted(others, 5))
    log.info("Erasing %d of the rows of %s.", len({frozenset(row_ids[number]) for number in rows}), quoted(tasks, 5))
    return Erasure(tasks, texts=texts, ids=stage_ids)


def _identified(history: Sequence[LearnedTask], examples: Sequence[Example]) -> Iterator[list[tuple[str, str]]]:
    """For each stage, the ids that it would give these rows and the texts that it would encode."""
    by_rule: dict[tuple[int, bool], list[tuple[str, str]]] = {}
    for spec in (stage.spec for stage in history):
        if (rule := (spec.text_rule, spec.history)) not in by_rule:
            by_rule[rule] = [text_rules(spec).id_and_text(example, spec) for example in examples]
        yield by_rule[rule]


def _agrees(row: Example, learned: Sequence[set[str]]) -> bool:
    """A label that was forgotten by itself has left its rows with fewer labels than the file has."""
    given = set(labels_in(row.answer or "[]"))
    return any(labels <= given or given <= labels for labels in learned)


def _read(source: Any, reading: ReadOptions, specs: Sequence[TaskSpec]) -> list[Example]:
    """A file of rows to forget need not have their labels."""
    source = list(source) if isinstance(source, Iterator) else source
    if isinstance(source, list | tuple) and source and all(isinstance(one, str) for one in source):
        return as_examples(source)
    rows = read_examples(source, reading, need_answers=False, joined=joined_columns(specs)).examples
    if any(row.answer for row in rows):
        how: dict[str, Any] = {"known": known_labels(specs), "multilabel": True, "joined": joined_columns(specs)}
        return read_examples(source, replace(reading, answers="labels"), **how).examples
    return [row for row in rows if row.prompt]
