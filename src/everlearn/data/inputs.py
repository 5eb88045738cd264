"""Converts the inputs that a program passes to `predict` into examples."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from everlearn.data.examples.chat import example_from_messages
from everlearn.data.indents import as_input
from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.data.table import Table
from everlearn.data.task import Example
from everlearn.errors import InputError


class DataFile(NamedTuple):
    """Marks a string as the name of a file, where it could also be a text."""

    path: str | os.PathLike[str]


@dataclass(frozen=True)
class Inputs:
    examples: Sequence[Example]
    table: Table
    """The inputs as the caller gave them, with a row for each example."""
    missing: Collection[int]
    """The indices of the missing values and of a table's empty cells."""


def read_inputs(source: Any, reading: ReadOptions, joined: Callable[[], Sequence[Sequence[str]]]) -> Inputs:
    """Read a file, a table or what `as_examples` accepts. `joined` gives the tasks' named input columns."""
    if hasattr(source, "itertuples") and not len(source):  # such as a day with no tickets
        return Inputs([], Table(columns=list(map(str, source.columns)), rows=[]), ())
    if isinstance(source, DataFile | os.PathLike) or hasattr(source, "itertuples") or hasattr(source, "with_format"):
        data = source.path if isinstance(source, DataFile) else source
        dataset = read_examples(data, reading, need_answers=False, joined=joined())
        dataset.warn()
        assert dataset.table is not None
        return Inputs(dataset.examples, dataset.table, {i for i, row in enumerate(dataset.examples) if not row.prompt})
    items = _as_list(source)
    examples = as_examples(items)
    cells = [
        [example.prompt if isinstance(item, Example) else item] for item, example in zip(items, examples, strict=True)
    ]
    missing = {index for index, item in enumerate(items) if is_missing(item)}
    rows = [(index + 1, [None] if index in missing else row) for index, row in enumerate(cells)]
    return Inputs(examples, Table(columns=["text"], rows=list(rows)), missing)


def is_missing(value: Any) -> bool:
    """Return whether a value is None, NaN, or pandas' NA or NaT."""
    return (
        value is None or type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    )


def as_examples(inputs: str | Iterable[Any]) -> list[Example]:
    """Accept one text, or a list of texts, chats or Examples. Texts are cleaned just as a file's inputs are."""
    examples = list(map(_as_example, _as_list(inputs)))
    if len(examples) == 1:
        return examples
    return [replace(example, place=example.place or ("input", number)) for number, example in enumerate(examples, 1)]


def _as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating over it would give its keys
        raise InputError(
            f'Give a list of inputs, not a {type(inputs).__name__}: of a table, its column, as table["text"].'
        )
    return [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else list(inputs)


def _as_example(item: Any) -> Example:
    if isinstance(item, Example):
        return item
    if is_missing(item):
        return Example("")
    if isinstance(item, list):
        return example_from_messages(item, need_answer=False)
    if isinstance(item, Mapping) and "messages" in item:
        return example_from_messages(item["messages"], need_answer=False, tools=item.get("tools"))
    if isinstance(item, Mapping) and "role" in item:
        raise InputError(
            "Each input is a whole chat, so put this list of messages inside another list.", argument="inputs"
        )
    if not isinstance(item, str):
        raise InputError(
            f'An input must be a text, a list of chat messages or a dict with "messages", not a {type(item).__name__}.'
        )
    return Example(as_input(item))
