"""The columns beside a chat or an instruction that change what it teaches: system, history, tools and KTO's label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from everlearn.data.cells import as_text, is_empty
from everlearn.data.column_names import CHAT_NAMES, LABEL_NAMES, normalize_name
from everlearn.data.examples.chat import MEDIA, OddChatError, example_from_messages, items
from everlearn.data.examples.columns import Columns, holds_chats
from everlearn.data.table import Table
from everlearn.data.task import Example
from everlearn.errors import InputError

_PROMPTS = ("instruction", "prompt", "input", "question", "query")


@dataclass(frozen=True)
class ChatColumns:
    """Positions in a row."""

    system: int | None = None
    history: int | None = None
    tools: int | None = None


def find(table: Table, columns: Columns) -> ChatColumns:
    """In a table of tickets and their labels, a column called system or history is just a column."""
    names = [normalize_name(name) for name in table.columns]
    chats = holds_chats(table, columns.text) or names[columns.text] in CHAT_NAMES
    labelled = columns.answer is not None and names[columns.answer] in LABEL_NAMES
    free = {name: place for place, name in enumerate(names) if place not in columns.used}
    marked = any("<image>" in str(cell) for cell in _cells(table, columns.text))
    for name in (name for name in MEDIA if name in free and (chats or marked)):
        if any(str(cell) != "[]" for cell in _cells(table, free[name])):
            raise InputError(f"Its rows have {name}, and only text can be learned. Remove those rows, or that column.")
    if not (chats or names[columns.text] in _PROMPTS and not labelled):
        return ChatColumns()
    lists = {
        name: place
        for name, place in free.items()
        if name in ("history", "tools", "functions")
        if all(not isinstance(cell, str) or cell.lstrip().startswith(("[", "{")) for cell in _cells(table, place))
    }
    system = free.get("system", free.get("system_prompt"))
    return ChatColumns(system, lists.get("history"), lists.get("tools", lists.get("functions")))


def _cells(table: Table, place: int) -> list[Any]:
    cells = (cells[place] for _, cells in table.rows if place < len(cells))
    return [cell for cell in cells if not (is_empty(cell) or isinstance(cell, float))]  # pandas' gap is NaN


def as_chat(messages: Sequence[Any], beside: Sequence[Any], need_answer: bool) -> Example:
    """`beside` is the row's system, history and tools."""
    system, history, tools = beside
    opening = [{"role": "system", "content": text}] if (text := as_text(system)) else []
    for exchange in items(history):
        if isinstance(exchange, list) and len(exchange) == 2:
            opening += [
                {"role": role, "content": said} for role, said in zip(("user", "assistant"), exchange, strict=True)
            ]
        elif isinstance(exchange, dict):
            opening.append(exchange)
        else:
            raise OddChatError("Its history must be a list of [question, answer] pairs. Mend it.")
    return example_from_messages([*opening, *messages], need_answer=need_answer, tools=tools)


def with_turns(example: Example, beside: Sequence[Any]) -> Example:
    """An instruction and its answer, after the row's system prompt and history."""
    chat = as_chat([{"role": "user", "content": example.prompt}], beside, need_answer=False)
    return replace(example, history=chat.history, chat=chat.chat)
