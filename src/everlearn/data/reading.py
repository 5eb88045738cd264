"""Reads examples from a user's file. The same data gives the same examples in every format, or an error says why."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from everlearn.data.examples.answers import finish_answers, keep_all_rows
from everlearn.data.examples.chat_columns import find_chat_columns
from everlearn.data.examples.columns import choose_columns, with_joined_columns
from everlearn.data.examples.describe import describe_columns
from everlearn.data.examples.draft import Draft
from everlearn.data.examples.rows import add_examples
from everlearn.data.limits import MAX_ROWS
from everlearn.data.options import DEFAULT_READING, ReadOptions
from everlearn.data.readers.decoding import decode
from everlearn.data.readers.file_bytes import read_bytes
from everlearn.data.readers.json_limits import JsonCounter
from everlearn.data.readers.json_text import parse_json_values
from everlearn.data.readers.sources import read_table
from everlearn.data.table import Table
from everlearn.data.task import Example
from everlearn.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The examples of one file, and an account of how they were read."""

    examples: list[Example]
    skipped: int
    """The number of rows that could not be used, such as those with no answer. Blank rows do not count."""
    labels: dict[str, int] | None
    """The number of rows with each label, sorted by label. None if the answers are free text."""
    multilabel: bool = False
    """Whether each answer is a `label_set`. Rows with no label are then kept, and `labels` counts single labels."""
    notes: list[str]
    """A sentence for each guess made and each row left out, for the caller to show. They never quote a row."""
    details: dict[str, str]
    """The format, encoding, separator, sheet, split and columns, as far as they apply."""
    joined: tuple[str, ...] = ()
    """The normalised names of the input's columns, if the user named them."""
    answer_and_unused_columns: tuple[str, ...] = ()
    """The normalised names of the answer column and then of the unused ones."""
    table: Table | None = None
    """The file's rows and columns as they are, if no answers were needed. It has a row for each example."""

    @property
    def replies(self) -> int:
        """The number of answers that will be trained on. A chat may have several."""
        if self.labels is not None:
            return len(self.examples)
        return sum(len(example.replies()) for example in self.examples)

    def warn(self, name: str | None = None) -> None:
        """Log each note as a warning, after the `name` of the task if there is one."""
        for note in self.notes:
            log.warning("%s", f"{name}: {note}" if name else note)


def read_examples(
    source: Any,
    reading: ReadOptions = DEFAULT_READING,
    *,
    need_answers: bool = True,
    known: Collection[str] = (),
    multilabel: bool = False,
    joined: Sequence[Sequence[str]] = (),
    learned_columns: Collection[str] = (),
) -> Dataset:
    """Read a path, `hf:NAME[:CONFIG]`, a list of dicts or Examples, a DataFrame or a `datasets.Dataset`.

    Without `need_answers`, no row is left out, so that predictions line up with the rows.
    `known` are the labels that a learner already has: an answer that looks like one is given its spelling.
    With `multilabel`, each answer is a `label_set`, even if no row has two labels.
    `joined` are lists of column names. The first list that the file has is its input, unless `reading` names one.
    `learned_columns` are the hashed names of the answer columns of earlier files, which count as usual names.
    """
    table = None
    with _name_source_in_errors(source):
        if isinstance(source, Iterator) and not hasattr(source, "read"):
            source = list(islice(source, MAX_ROWS + 1))
        if isinstance(source, list | tuple) and source and all(isinstance(item, Example) for item in source):
            draft = Draft(unit="example", details={"format": "examples"}, examples=dict(enumerate(source, 1)))
        else:
            table = read_table(source, reading, need_answers)
            reading = with_joined_columns(reading, table, joined)
            columns = choose_columns(table, reading, need_answers, learned_columns)
            chat_columns = find_chat_columns(table, columns)
            draft = describe_columns(table, columns, chat_columns, reading)
            add_examples(draft, table, columns, chat_columns, need_answers, known)
        answers = finish_answers(draft, reading, known, multilabel) if need_answers else keep_all_rows(draft)
    return Dataset(
        examples=answers.examples,
        skipped=len(draft.examples) - len(answers.examples),
        labels=answers.label_counts,
        multilabel=answers.multilabel,
        notes=draft.notes,
        details=draft.details,
        joined=draft.joined_columns,
        answer_and_unused_columns=draft.answer_and_unused_columns,
        table=None if need_answers else table,
    )


def read_records(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read the objects in a JSON list or a JSON Lines file, with their keys and values as written."""
    with _name_source_in_errors(path):
        text, _ = decode(read_bytes(Path(path), JsonCounter().feed), None, [])
        values, unit = parse_json_values(text), "Line"
        if len(values) == 1 and isinstance(values[0][1], list):
            values, unit = list(enumerate(values[0][1], 1)), "Record"
        for number, value in values:
            if not isinstance(value, dict):
                raise InputError(
                    f"{unit} {number} is not a JSON object. Fix it.", line=number if unit == "Line" else None
                )
        return [value for _, value in values]


@contextmanager
def _name_source_in_errors(source: Any) -> Iterator[None]:
    """Put the source's name before each message, which can therefore call the source "it"."""
    try:
        yield
    except InputError as error:
        if isinstance(source, str | os.PathLike):
            error.path = os.fspath(source)
        error.args = (f"{'The data' if error.path is None else error.path}: {error}",)
        raise
