"""The inputs that a program gives to `predict`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from everlearn.data.examples.chat import example_from_messages
from everlearn.data.indents import as_input
from everlearn.data.task import Example
from everlearn.errors import InputError


def as_examples(inputs: str | Iterable[Any]) -> list[Example]:
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating it would give its keys
        raise InputError(
            f'Give a list of inputs, not a {type(inputs).__name__}: of a table, its column, as table["text"].'
        )
    return [_as_example(one) for one in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def _as_example(given: Any) -> Example:
    if isinstance(given, Example):
        return given
    if isinstance(given, list):
        return example_from_messages(given, need_answer=False)
    if isinstance(given, Mapping) and "messages" in given:
        return example_from_messages(given["messages"], need_answer=False, tools=given.get("tools"))
    if not isinstance(given, str):
        raise InputError(
            f'An input must be a text, a list of chat messages or a dict with "messages", not a {type(given).__name__}.'
        )
    return Example(as_input(given))
