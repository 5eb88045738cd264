"""The last step from a table to examples: drops unusable rows, and reads the answers as free text or as labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from everlearn.caller import argument, either
from everlearn.data.column_names import ANSWER_NAMES, LABEL_NAMES, PLURAL_NAMES
from everlearn.data.examples.draft import Draft
from everlearn.data.examples.label_lists import are_multi_hot, are_written_lists, guess_separator, split_labels
from everlearn.data.examples.labels import are_labels
from everlearn.data.examples.spelling import respell
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered
from everlearn.data.table import row_error
from everlearn.data.task import Example, label_set
from everlearn.errors import InputError

_LabelsByAnswer = dict[str, list[str]]
"""The labels in each distinct answer."""


@dataclass(frozen=True)
class Answers:
    """The finished examples, and the kind of answer that they have. The fields are as in `Dataset`."""

    examples: list[Example]
    label_counts: dict[str, int] | None = None
    multilabel: bool = False


def finish_answers(draft: Draft, reading: ReadOptions, known: Collection[str], multilabel: bool) -> Answers:
    """Return the examples that can be learned from. With `multilabel`, the answers must be sets of labels."""
    # Lists come first, because an empty answer is missing in a single-label file and "no label" in a multi-label one.
    labels_by_answer = _split_into_lists(draft, reading, known, multilabel)
    if labels_by_answer is None:
        multilabel = False
    elif any(len(set(labels)) > 1 for labels in labels_by_answer.values()):
        multilabel = True
    examples = _usable_examples(draft, labels_by_answer, multilabel)

    if labels_by_answer is None:
        if not _are_single_labels(draft, examples, reading, known):
            return Answers(_with_indents(examples, draft))
        labels_by_answer = {example.answer: [example.answer] for example in examples.values()}
    return _with_labels(draft, examples, labels_by_answer, reading, known, multilabel)


def keep_all_rows(draft: Draft) -> Answers:
    """Return an example for every row, so that predictions line up with the rows."""
    if no_input := [number for number, example in draft.examples.items() if not example.prompt]:
        draft.notes.append(f"There is no input to answer in {numbered(draft.unit, no_input)}.")
    return Answers(_with_indents(draft.examples, draft))


def _split_into_lists(
    draft: Draft, reading: ReadOptions, known: Collection[str], multilabel: bool
) -> _LabelsByAnswer | None:
    """Split each answer into its labels, or return None if the answers are to be taken whole.

    They must be lists if the caller or the file format says so. Otherwise lists are looked for only where labels are
    expected, since free text is full of commas and brackets.
    """
    separator = None if reading.label_separator == "none" else reading.label_separator
    must_be_lists = multilabel or draft.has_list_answers or bool(separator)
    if not must_be_lists and (reading.label_separator or reading.answers == "text"):
        return None
    examples = {number: row for number, row in draft.examples.items() if row.prompt and number not in draft.unusable}
    new_answers = {example.answer for example in examples.values()}.difference(known, [""])
    are_written = are_written_lists(new_answers)
    if not (must_be_lists or reading.answers == "labels" or draft.answer_column in (*LABEL_NAMES, *PLURAL_NAMES)):
        if are_written:
            draft.notes.append(
                f"Left lists in the answers as text. If they hold labels, give {argument('answers', 'labels')}."
            )
        return None

    guessed = None
    if not (reading.label_separator or are_written):
        guessed = _safe_separator(new_answers, known, multilabel, draft.notes)
    if not (must_be_lists or are_written or guessed):
        return None
    labels_by_answer = _split_answers(examples, separator or guessed, known, draft.unit)
    if error := _why_not_labels(examples, labels_by_answer, reading, known, draft.unit):
        if must_be_lists:
            raise error
        return None
    if guessed or not must_be_lists:
        action = f"Split the labels at '{guessed}'" if guessed else "Read the answers as lists of labels"
        draft.notes.append(f"{action}. If each answer is one label, give {argument('label_separator', 'none')}.")
    return labels_by_answer


def _safe_separator(answers: Collection[str], known: Collection[str], multilabel: bool, notes: list[str]) -> str | None:
    """Return the separator between labels if there is no doubt about it. A doubtful one is reported and not used."""
    separator, is_safe = guess_separator(answers, known)
    if separator is None or is_safe:
        return separator
    # Always in quotes, or a comma would look like part of the sentence.
    split_there = either(shell=f"--label-separator '{separator}'", python=argument("label_separator", separator))
    hint = (
        f"Some answers look like several labels with '{separator}' between them. If they are, give "
        f"{split_there}; if not, give {argument('label_separator', 'none')}."
    )
    if multilabel:
        raise InputError(hint, argument="label_separator")
    if all(len(part.split()) <= 3 for answer in answers for part in answer.split(separator)):  # or else it is prose
        notes.append(hint)
    return None


def _split_answers(
    examples: Mapping[int, Example], separator: str | None, known: Collection[str], unit: str
) -> _LabelsByAnswer:
    """Split each distinct answer. One that is already a known label stays whole, even if it holds the separator."""
    labels_by_answer, known = {}, set(known)
    for number, example in examples.items():
        answer = example.answer
        if answer not in labels_by_answer:
            try:
                labels_by_answer[answer] = [answer] if answer in known else split_labels(answer, separator)
            except InputError as error:
                raise row_error(unit, number, error) from None
    return labels_by_answer


def _why_not_labels(
    examples: Mapping[int, Example],
    labels_by_answer: _LabelsByAnswer,
    reading: ReadOptions,
    known: Collection[str],
    unit: str,
) -> InputError | None:
    """Return an error that says why the items of these lists are not labels, or None if they are."""
    if reading.answers == "text":
        return InputError(
            "Its answers are read as lists of labels, and free text is one text a row. Write each as text."
        )
    if are_multi_hot(labels_by_answer.values()):
        return InputError("Its lists hold a 0 or a 1 for each label. List the names of a row's labels instead.")
    if reading.answers == "labels":
        return None
    one_per_label = [
        (number, replace(example, answer=label))
        for number, example in examples.items()
        for label in labels_by_answer[example.answer]
    ]
    if are_labels(one_per_label, known, unit, named_as_labels=True, are_replies=False):
        return None
    return InputError(
        "Its answers are read as lists of labels, but are too long or varied for labels. "
        f"If they are labels, give {argument('answers', 'labels')}; if not, write each row's answer as one text.",
        argument="answers",
    )


def _usable_examples(draft: Draft, labels_by_answer: _LabelsByAnswer | None, multilabel: bool) -> dict[int, Example]:
    """Return the rows that have an input and an answer, and add a note about the others."""

    def has_answer(example: Example) -> bool:
        if multilabel:  # having no label is an answer too
            return True
        return bool(example.answer if labels_by_answer is None else labels_by_answer[example.answer])

    usable, skipped = {}, defaultdict(list)
    for number, example in draft.examples.items():
        if number in draft.unusable:
            skipped[draft.unusable[number]].append(number)
        elif not example.prompt:
            skipped["no input"].append(number)
        elif number in draft.unannotated or not has_answer(example):
            skipped["no answer"].append(number)
        else:
            usable[number] = example
    for reason, numbers in skipped.items():
        draft.notes.append(f"Skipped {numbered(draft.unit, numbers)}: {reason}.")
    if not usable:
        advice = (
            f"Fill them in, or choose other columns with {argument('text_column')} and {argument('answer_column')}."
        )
        raise InputError(" ".join(["No row has both an input and an answer.", *draft.notes, advice]))
    return usable


def _are_single_labels(
    draft: Draft, examples: Mapping[int, Example], reading: ReadOptions, known: Collection[str]
) -> bool:
    """Decide between labels and free text, and add a note if the column's name suggests the other."""
    if reading.answers != "auto":
        return reading.answers == "labels"
    if any(row.chat.tools or row.chat.later or row.chat.reasoning for row in examples.values()):
        return False  # these train more than a label could hold
    named_as_labels = draft.answer_column in LABEL_NAMES
    are_replies = draft.answer_column is None or draft.answer_column in ANSWER_NAMES
    result = are_labels(examples.items(), known, draft.unit, named_as_labels=named_as_labels, are_replies=are_replies)
    if result and not named_as_labels:
        draft.notes.append(
            "Read the answers as labels, because they are short and repeat. If they are free text, give "
            f"{argument('answers', 'text')}."
        )
    elif named_as_labels and not result:
        draft.notes.append(
            "Read the answers as free text, because they are long or varied. If they are labels, give "
            f"{argument('answers', 'labels')}."
        )
    return result


def _with_indents(examples: Mapping[int, Example], draft: Draft) -> list[Example]:
    indents = draft.answer_indents
    return [
        replace(example, answer=indents[number] + example.answer) if number in indents else example
        for number, example in examples.items()
    ]


def _with_labels(
    draft: Draft,
    examples: Mapping[int, Example],
    labels_by_answer: _LabelsByAnswer,
    reading: ReadOptions,
    known: Collection[str],
    multilabel: bool,
) -> Answers:
    """Give each label one spelling, and rewrite each answer as its label or its `label_set`."""
    written_counts = Counter(label for example in examples.values() for label in labels_by_answer[example.answer])
    spellings = respell(written_counts, reading, known, draft.notes)
    labels_of = {
        answer: {spellings.get(label, label) for label in labels} for answer, labels in labels_by_answer.items()
    }
    counts = Counter(label for example in examples.values() for label in labels_of[example.answer])

    one_offs = {label for label, count in counts.items() if count == 1}.difference(known)
    if numbers := [number for number, example in examples.items() if labels_of[example.answer] & one_offs]:
        draft.notes.append(
            f"No other row shares {'a' if multilabel else 'the'} label of {numbered(draft.unit, numbers)}."
        )
    if numbers := [number for number, example in examples.items() if not labels_of[example.answer]]:
        draft.notes.append(f"Kept {numbered(draft.unit, numbers)} as having no label.")

    final = {
        answer: label_set(labels) if multilabel else min(labels, default="") for answer, labels in labels_of.items()
    }
    finished = [
        example if final[example.answer] == example.answer else replace(example, answer=final[example.answer])
        for example in examples.values()
    ]
    return Answers(finished, dict(sorted(counts.items())), multilabel)
