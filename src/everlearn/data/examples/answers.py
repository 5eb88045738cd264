"""What the rows' answers are: free text, one label each, or a set of labels each."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from everlearn.data.column_names import ANSWER_NAMES, LABEL_NAMES, PLURAL_NAMES, normalize_name
from everlearn.data.examples.label_lists import (
    are_indicators,
    are_written_lists,
    labels_of,
    likely_separator,
    separator_hint,
)
from everlearn.data.examples.labels import are_labels, respell
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered
from everlearn.data.table import Table
from everlearn.data.task import Example, label_set
from everlearn.errors import InputError

Lists = dict[str, list[str]]
"""The labels in each distinct answer."""


def find_lists(
    table: Table, examples: Mapping[int, Example], reading: ReadOptions, known: Collection[str], multilabel: bool
) -> Lists | None:
    """None where each answer is to be taken whole."""
    given = reading.label_separator
    separator = None if given == "none" else given
    certain = multilabel or table.has_lists or bool(separator)
    if not certain and (given or reading.answers == "text"):
        return None
    answers = {example.answer for example in examples.values()}.difference(known, [""])
    written = are_written_lists(answers)
    if not (certain or reading.answers == "labels" or _name(table) in (*LABEL_NAMES, *PLURAL_NAMES)):
        if written:
            table.notes.append("Left lists in the answers as text. If they hold labels, give --answers labels.")
        return None
    guess, sure = (None, False) if given or written else likely_separator(answers, known)
    if guess and not sure:
        if multilabel:
            raise InputError(separator_hint(guess))
        if all(len(part.split()) <= 3 for answer in answers for part in answer.split(guess)):  # not the commas of prose
            table.notes.append(separator_hint(guess))
        guess = None
    if not (certain or written or guess):
        return None
    lists = _split(table, examples, separator or guess, known)
    if problem := _not_labels(table, examples, lists, reading, known):
        if certain:
            raise InputError(problem)
        return None
    if guess or not certain:
        how = f"Split the labels at '{guess}'" if guess else "Took the answers as lists of labels"
        table.notes.append(f"{how}. If each answer is one label, give --label-separator none.")
    return lists


def _name(table: Table) -> str:
    return normalize_name(table.how.get("answer column", ""))


def _split(table: Table, examples: Mapping[int, Example], separator: str | None, known: Collection[str]) -> Lists:
    lists, whole = {}, set(known)
    for number, example in examples.items():
        try:
            if (answer := example.answer) not in lists:
                lists[answer] = [answer] if answer in whole else labels_of(answer, separator)
        except InputError as error:
            raise InputError(f"{table.unit.capitalize()} {number}: {error}") from None
    return lists


def _not_labels(
    table: Table, examples: Mapping[int, Example], lists: Lists, reading: ReadOptions, known: Collection[str]
) -> str | None:
    if reading.answers == "text":
        return "Its answers are read as lists of labels, and free text is one text a row. Write each as text."
    if are_indicators(lists.values()):
        return "Its lists hold a 0 or a 1 for each label. List the names of a row's labels instead."
    each = [(number, replace(one, answer=label)) for number, one in examples.items() for label in lists[one.answer]]
    if reading.answers == "auto" and not are_labels(each, table.unit, True, known):
        return (
            "Its answers are read as lists of labels, but are too long or varied for labels. "
            "If they are labels, give --answers labels; if not, write each row's answer as one text."
        )
    return None


def whole_labels(
    table: Table, examples: Mapping[int, Example], reading: ReadOptions, known: Collection[str]
) -> Lists | None:
    """Each answer as its row's one label, or None where the answers are free text."""
    named, closed = _name(table) in LABEL_NAMES, reading.answers == "labels"
    if reading.answers == "auto":
        named_as_text, in_chat = _name(table) in ANSWER_NAMES, "answer column" not in table.how
        closed = are_labels(examples.items(), table.unit, named, known, named_as_text, in_chat)
        if closed != named:
            table.notes.append(
                "Took the answers as labels, being short and recurring. If not, give --answers text."
                if closed
                else "Took the answers as free text, being long or varied. If not, give --answers labels."
            )
    return {example.answer: [example.answer] for example in examples.values()} if closed else None


def settle_labels(
    table: Table,
    examples: dict[int, Example],
    lists: Lists,
    reading: ReadOptions,
    known: Collection[str],
    multilabel: bool,
) -> dict[str, int]:
    """The rows of each label. `examples` is changed to use its spellings."""
    written = Counter(label for example in examples.values() for label in lists[example.answer])
    spellings = respell(written, reading, known, table.notes)
    lists = {answer: list({spellings.get(label, label) for label in labels}) for answer, labels in lists.items()}
    counts = Counter(label for example in examples.values() for label in lists[example.answer])
    rare = {label for label, count in counts.items() if count == 1}.difference(known)
    if lone := [number for number, example in examples.items() if not rare.isdisjoint(lists[example.answer])]:
        table.notes.append(f"No other row shares {'a' if multilabel else 'the'} label of {numbered(table.unit, lone)}.")
    if bare := [number for number, example in examples.items() if not lists[example.answer]]:
        table.notes.append(f"Kept {numbered(table.unit, bare)} as having no label.")
    settled = {answer: label_set(labels) if multilabel else "".join(labels) for answer, labels in lists.items()}
    for number, example in examples.items():
        if settled[example.answer] != example.answer:
            examples[number] = replace(example, answer=settled[example.answer])
    return dict(sorted(counts.items()))
