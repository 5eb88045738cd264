"""The table that every file format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from everlearn.errors import InputError

NumberedRow = tuple[int, Sequence[Any]]
"""A row's number, as the user would count it in the file, and its cells."""


@dataclass(kw_only=True)
class Table:
    """Named columns of raw cells, which may be of any type. A row may have fewer cells than there are columns."""

    columns: list[str]
    rows: list[NumberedRow]
    unit: str = "row"
    """What messages call a row, as in "line 7": row, line, record or example."""
    details: dict[str, str] = field(default_factory=dict)
    """How it was read: the format and, where they apply, the encoding, separator, sheet or split."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each guess that was made, to be shown to the user."""
    unannotated: set[int] = field(default_factory=set)
    """The rows that an annotation tool has no decision for. This differs from a decision that no label applies."""


def row_error(unit: str, number: int, error: InputError) -> InputError:
    """Return a copy of `error` that says which row it is about."""
    return InputError(
        f"{unit.capitalize()} {number}: {error}", argument=error.argument, line=number if unit == "line" else None
    )
