"""Converts the inputs that a program passes to `predict` into examples."""

from collections.abc import Iterable, Mapping
from typing import Any

from everlearn.data.examples.chat import example_from_messages
from everlearn.data.indents import as_input
from everlearn.data.task import Example
from everlearn.errors import InputError


def as_examples(inputs: str | Iterable[Any]) -> list[Example]:
    """Accept one text, or a list of texts, chats or Examples. Texts are cleaned just as a file's inputs are."""
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating over it would give its keys
        raise InputError(
            f'Give a list of inputs, not a {type(inputs).__name__}: of a table, its column, as table["text"].'
        )
    if isinstance(inputs, str) or not isinstance(inputs, Iterable):
        inputs = [inputs]
    return [_as_example(item) for item in inputs]


def _as_example(item: Any) -> Example:
    if isinstance(item, Example):
        return item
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
