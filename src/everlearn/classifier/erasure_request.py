"""Turning the arguments of `forget` into an `Erasure`. Anything that was never learned is rejected first."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from everlearn.backend.values import ForgetRequest
from everlearn.caller import argument, command, either
from everlearn.classifier.erasure import Erasure
from everlearn.classifier.history import ClassifierTask, in_head, labels_of
from everlearn.classifier.split_labels import all_candidates
from everlearn.data.inputs import as_examples
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered, quoted
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, TaskSpec, joined_columns, known_labels, label_set, labels_in
from everlearn.errors import InputError, UnknownNameError
from everlearn.store.migrate.text import text_rules

log = logging.getLogger(__name__)


def resolve_erasure(request: ForgetRequest, history: Sequence[ClassifierTask]) -> Erasure:
    if request.task is not None and request.task not in _names(history):
        if request.task in labels_of(history):
            raise InputError(
                f"{request.task!r} is a label, not a task. To forget it, give {argument('label', request.task)}.",
                argument="label",
            )
        raise UnknownNameError("task", request.task, _names(history), argument="task")
    if request.rows is not None:
        examples = _read_rows(request.rows, request.reading, [task.spec for task in history])
        return _row_erasure(history, request.task, examples)
    if request.label is not None:
        return _label_erasure(history, request.task, request.label)
    return Erasure([request.task or ""])


def _names(history: Sequence[ClassifierTask]) -> list[str]:
    return list(dict.fromkeys(task.spec.name for task in history))


def head_with_label(history: Sequence[ClassifierTask], name: str | None, label: str) -> list[ClassifierTask]:
    """Return the stages of the one head that has the label. The task `name` may say which head is meant."""
    if name is not None and name not in _names(history):
        raise UnknownNameError("task", name, _names(history), argument="task")
    heads = [in_head(history, head) for head in sorted({t.head for t in history if name in (None, t.spec.name)})]
    if not (with_label := [tasks for tasks in heads if label in labels_of(tasks)]):
        labels = sorted(set().union(*map(labels_of, heads)))
        raise UnknownNameError("label", label, labels, f"Choose from: {quoted(labels, 10)}.", argument="label")
    owners = _names([task for task in history if label in (task.spec.labels or ())])
    if name and name not in owners:
        raise InputError(f"{name} has no label {label!r}. Name {owners[0]}, which has it, or no task.", argument="task")
    if len(with_label) > 1:
        choices = " or ".join(tasks[0].spec.name for tasks in with_label)
        raise InputError(f"Several heads have the label {label!r}. Name the task too: {choices}.", argument="task")
    return with_label[0]


def _label_erasure(history: Sequence[ClassifierTask], name: str | None, label: str) -> Erasure:
    """A label leaves every task of its head, or another month's rows would still give it."""
    tasks = head_with_label(history, name, label)
    if labels_of(tasks) == {label}:
        raise InputError(
            f"{label!r} is the only label of {tasks[0].spec.name}. Forget the task, without {argument('label')}.",
            argument="label",
        )
    log.info(
        "%s will no longer be predicted. Its rows remain in the stored sums, as negative examples for the other "
        "labels. Their hashes and kept vectors remain too. To erase those too, use %s. If other labels take its "
        "place, %s works better.",
        *(label, either(shell="`forget --rows`", python="`forget(rows=...)`"), command("relabel")),
    )
    return Erasure(_names(tasks), label=label)


class _Match(NamedTuple):
    """A place in the ledgers where one of the rows to forget was found."""

    task: ClassifierTask
    row_id: str
    text: str
    labels: set[str]


def _row_erasure(history: Sequence[ClassifierTask], name: str | None, examples: Sequence[Example]) -> Erasure:
    """Each example's answer is a `label_set`, or empty if it has none. One row that was not learned rejects all."""
    everywhere = _find_rows(history, examples)
    matches = {
        number: [match for match in everywhere[number] if name in (None, match.task.spec.name)]
        for number in range(1, len(examples) + 1)
    }
    # As `learn` does, skip the rows of a labelled file that have no label.
    unlabelled = {number for number in matches if examples[number - 1].answer == label_set([]) and not matches[number]}
    if 0 < len(unlabelled) < len(examples):
        log.warning("Skipped rows with no label that were never learned: %d.", len(unlabelled))
        matches = {number: matches[number] for number in matches if number not in unlabelled}
    by_task = f" by {name}" if name else ""
    if unknown := [number for number in matches if not matches[number]]:
        raise InputError(
            f"Some rows were never learned{by_task}, or are already forgotten: "
            f"{numbered('row', unknown)}. Nothing was changed. Leave them out, or give their text as it was learned.",
            argument="rows",
        )
    # A text may come several times with different labels, of which only the most common was learned.
    ids = {number: frozenset(match.row_id for match in matches[number]) for number in matches}
    known = labels_of(history)
    agreeing = set().union(*(ids[n] for n in matches if _labels_agree(examples[n - 1], matches[n], known)))
    if mislabelled := [number for number in matches if agreeing.isdisjoint(ids[number])]:
        raise InputError(
            f"Some rows were learned{by_task} with other labels than these: {numbered('row', mislabelled)}. Nothing "
            "was changed. Give the labels that they were learned with, or only their text.",
            argument="rows",
        )
    holders = {match.task.spec.name for row_matches in everywhere.values() for match in row_matches}
    tasks = [task for task in _names(history) if task in holders and name in (None, task)]
    if others := [task for task in _names(history) if task in holders and task not in tasks]:
        log.warning(
            "Some of these rows are also in %s, and remain there. To erase them everywhere, leave out the task.",
            quoted(others, 5),
        )
    log.info("Erasing %d of the rows of %s.", len(set(ids.values())), quoted(tasks, 5))
    texts, ids_by_stage = {}, defaultdict(set)
    for match in (match for row_matches in matches.values() for match in row_matches):
        texts[match.row_id] = match.text
        ids_by_stage[match.task.stage].add(match.row_id)
    return Erasure(tasks, texts=texts, ids_by_stage=ids_by_stage)


def _find_rows(history: Sequence[ClassifierTask], examples: Sequence[Example]) -> dict[int, list[_Match]]:
    """Look for each example, numbered from 1, among the training and test rows of every stage."""
    matches: dict[int, list[_Match]] = defaultdict(list)
    identified: dict[tuple[int, bool], list[tuple[str, str]]] = {}  # an id depends on how the stage read its rows
    for task in history:
        spec = task.spec
        if (reading := (spec.text_rule, spec.history)) not in identified:
            identified[reading] = [text_rules(spec).id_and_text(example, spec) for example in examples]
        labels_by_id = defaultdict(list, {row_id: [row.labels] for row_id, row in task.ledger.learned.items()})
        for row in task.ledger.tested:
            labels_by_id[row.id].append(row.labels)
        for number, (row_id, text) in enumerate(identified[reading], 1):
            matches[number] += [
                _Match(task, row_id, text, all_candidates(labels)) for labels in labels_by_id.get(row_id, ())
            ]
    return matches


def _labels_agree(example: Example, matches: Sequence[_Match], known: set[str]) -> bool:
    """Compare only labels that are still `known`, since the file may be older than a `relabel` or a `forget`."""
    labels = known.intersection(labels_in(example.answer or label_set([])))
    return any(match.labels <= labels or labels <= match.labels for match in matches)


def _read_rows(source: Any, reading: ReadOptions, specs: Sequence[TaskSpec]) -> list[Example]:
    """Read the rows to forget, which may be plain texts or a file with or without labels."""
    source = list(source) if isinstance(source, Iterator) else source
    if isinstance(source, list | tuple) and source and all(isinstance(item, str) for item in source):
        return as_examples(source)
    joined = joined_columns(specs)
    rows = read_examples(source, reading, need_answers=False, joined=joined).examples
    if not any(row.answer for row in rows):
        return [row for row in rows if row.prompt]
    reading = replace(reading, answers="labels")
    return read_examples(source, reading, known=known_labels(specs), multilabel=True, joined=joined).examples
