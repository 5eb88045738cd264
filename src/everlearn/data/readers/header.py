"""Finds the header in a grid of cells."""

from collections.abc import Sequence
from typing import Any

from everlearn.data.cells import as_text, filled_width, is_empty
from everlearn.data.column_names import ANSWER_NAMES, TEXT_NAMES, normalize_name
from everlearn.data.limits import MAX_COLUMNS, check_limit
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered
from everlearn.data.table import NumberedRow, Table

HEADER_SEARCH = 50
"""The header is among this many first rows."""


def find_header(rows: Sequence[NumberedRow], reading: ReadOptions) -> tuple[int, int]:
    """The header's position, and how many of the input and answer columns it names: 0, 1 or 2."""
    wanted = [
        {normalize_name(name) for name in given if name and not name.isdecimal()} or set(usual)
        for given, usual in ((reading.text_columns, TEXT_NAMES), ([reading.answer_column or ""], ANSWER_NAMES))
    ]
    top = [[cell for cell in cells if not is_empty(cell)] for _, cells in rows[:HEADER_SEARCH]]
    named = [sum(not names.isdisjoint(map(normalize_name, cells)) for names in wanted) for cells in top]
    if 2 in named:
        return named.index(2), 2
    # One usual name may be a label that happens to be "question", so only a title may stand above it.
    for index, cells in enumerate(top):
        if named[index] and (all(len(above) < len(cells) for above in top[:index]) or not top[index - 1]):
            return index, 1
    widths = [min(len(cells), 2) for cells in top]
    return (widths.index(max(widths)) if top else 0), 0


def with_header(rows: list[NumberedRow], reading: ReadOptions, unit: str) -> Table:
    """The table in a grid of cells: what lies under its header, down to the last row that holds anything."""
    check_limit(max((len(cells) for _, cells in rows[:HEADER_SEARCH]), default=0), MAX_COLUMNS, "columns")
    while rows and all(map(is_empty, rows[-1][1])):
        rows.pop()
    start, named = find_header(rows, reading)
    by_number = not named and reading.by_number
    if reading.no_header or not rows or (by_number and _is_data(rows[start][1], rows[start + 1 :])):
        width = max((filled_width(cells) for _, cells in rows[:HEADER_SEARCH]), default=0)
        return Table(columns=[f"column {n + 1}" for n in range(width)], rows=rows, unit=unit)
    number, header = rows[start]
    names = [as_text(cell) for cell in header[: filled_width(header)]]
    table = Table(columns=[name or f"column {n + 1}" for n, name in enumerate(names)], rows=[], unit=unit)
    if title := [above for above, cells in rows[:start] if not all(map(is_empty, cells))]:
        table.notes.append(f"Passed over {numbered(unit, title)}, above the header.")
    if by_number:
        table.notes.append(f"Took {unit} {number} as the header. If it is data, give --no-header.")
    repeats = []
    for row in rows[start + 1 :]:
        cells = row[1]
        # Files joined end to end repeat their header, each perhaps with its byte-order mark.
        if len(header) > 1 and cells[1:] == header[1:] and normalize_name(cells[0]) == normalize_name(header[0]):
            repeats.append(row[0])
        else:
            table.rows.append(row)
    if repeats:
        table.notes.append(f"Passed over {numbered(unit, repeats)}: the header again.")
    return table


def _is_data(first: Sequence[Any], rows: Sequence[NumberedRow]) -> bool:
    """A column's name does not come again among its values, as a label does."""
    return any(
        cell == above and not is_empty(cell)
        for _, cells in rows
        if cells[1:] != first[1:]
        or normalize_name(cells[0] if cells else "") != normalize_name(first[0] if first else "")
        for cell, above in zip(cells, first, strict=False)
    )
