"""The table that every format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

NumberedRow = tuple[int, Sequence[Any]]
"""A row's number, as the user would count it in the file, and its cells."""


@dataclass(kw_only=True)
class Table:
    """Named columns of cells that are not yet text. A row may have fewer cells than there are columns."""

    columns: list[str]
    rows: list[NumberedRow]
    unit: str = "row"
    """What the rows' numbers count: row, line or record."""
    how: dict[str, str] = field(default_factory=dict)
    """Its format and, where they apply, its encoding, separator, sheet or split."""
    notes: list[str] = field(default_factory=list)
    has_lists: bool = False
    """Whether some answer was a list, and not only a text that looks like one."""
    joined: tuple[str, ...] = ()
    """The names of the input's columns, if it has several."""
    asked: tuple[str, ...] = ()
    """The names of the answers' column and then of the unused ones."""
    unusable: dict[int, str] = field(default_factory=dict)
    """By number, why a row cannot be learned from."""
    unanswered: set[int] = field(default_factory=set)
    """Rows that nobody has labelled yet, which is not the same as having no label."""
    indents: dict[int, str] = field(default_factory=dict)
    """By number, the indent that was trimmed from a row's answer. Free text gets it back, and labels do not."""
