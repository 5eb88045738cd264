"""Finds the columns that add context to a chat or an instruction: a system prompt, earlier turns and tools."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from everlearn.data.cells import cell_at, is_empty
from everlearn.data.column_names import CHAT_NAMES, LABEL_NAMES, MEDIA_NAMES, normalize_name
from everlearn.data.examples.columns import Columns, holds_chats
from everlearn.data.table import Table
from everlearn.errors import InputError

_PROMPT_NAMES = ("instruction", "prompt", "input", "question", "query")


@dataclass(frozen=True)
class ChatColumns:
    """The index of the column for each role."""

    system: int | None = None
    history: int | None = None
    tools: int | None = None


def find_chat_columns(table: Table, columns: Columns) -> ChatColumns:
    """Find the system, history and tools columns, but only in a table of chats or prompts.

    In a classification table, a column called `system` is ordinary data.
    """
    names = [normalize_name(name) for name in table.columns]
    unused = {name: index for index, name in enumerate(names) if index not in columns.used}
    has_chats = holds_chats(table, columns.text) or names[columns.text] in CHAT_NAMES
    if has_chats or any("<image>" in str(cell) for cell in _filled_cells(table, columns.text)):
        _reject_media(table, unused)
    has_labels = columns.answer is not None and names[columns.answer] in LABEL_NAMES
    has_prompts = names[columns.text] in _PROMPT_NAMES and not has_labels
    if not (has_chats or has_prompts):
        return ChatColumns()
    structured = {
        name: unused[name]
        for name in ("history", "tools", "functions")
        if name in unused and all(map(_is_structured, _filled_cells(table, unused[name])))
    }
    return ChatColumns(
        system=unused.get("system", unused.get("system_prompt")),
        history=structured.get("history"),
        tools=structured.get("tools", structured.get("functions")),
    )


def _reject_media(table: Table, unused: dict[str, int]) -> None:
    for name in MEDIA_NAMES:
        if name in unused and any(str(cell) != "[]" for cell in _filled_cells(table, unused[name])):
            raise InputError(f"Its rows have {name}, and only text can be learned. Remove those rows, or that column.")


def _is_structured(cell: Any) -> bool:
    """Whether the cell is anything but prose: a list or a dict, or the text of one."""
    return not isinstance(cell, str) or cell.lstrip().startswith(("[", "{"))


def _filled_cells(table: Table, column: int) -> Iterator[Any]:
    cells = (cell_at(row, column) for _, row in table.rows)
    return (cell for cell in cells if not (is_empty(cell) or isinstance(cell, float)))  # pandas fills gaps with NaN
