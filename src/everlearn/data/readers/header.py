"""Finds the header in a grid of cells, such as a CSV file or a sheet."""

from collections.abc import Iterable, Sequence
from typing import Any

from everlearn.caller import argument
from everlearn.data.cells import as_text, cell_at, filled_width, is_empty
from everlearn.data.column_names import ANSWER_NAMES, TEXT_NAMES, normalize_name
from everlearn.data.limits import MAX_COLUMNS, check_limit
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered
from everlearn.data.table import NumberedRow, Table

HEADER_SEARCH_ROWS = 50


def table_from_grid(rows: list[NumberedRow], reading: ReadOptions, unit: str) -> Table:
    """Make a table of the rows under the header. Titles above it and empty rows at the end are dropped."""
    check_limit(max((len(cells) for _, cells in rows[:HEADER_SEARCH_ROWS]), default=0), MAX_COLUMNS, "columns")
    while rows and all(map(is_empty, rows[-1][1])):
        rows.pop()
    start, n_recognised = find_header(rows, reading)
    may_be_data = not n_recognised and reading.by_number
    if reading.no_header or not rows or (may_be_data and _is_data(rows[start][1], rows[start + 1 :])):
        width = max((filled_width(cells) for _, cells in rows[:HEADER_SEARCH_ROWS]), default=0)
        return Table(columns=[f"column {index + 1}" for index in range(width)], rows=rows, unit=unit)

    header_number, header = rows[start]
    names = [as_text(cell) or f"column {index + 1}" for index, cell in enumerate(header[: filled_width(header)])]
    table = Table(columns=names, rows=[], unit=unit)
    if titles := [number for number, cells in rows[:start] if not all(map(is_empty, cells))]:
        table.notes.append(f"Skipped {numbered(unit, titles)}, above the header.")
    if may_be_data:
        table.notes.append(
            f"Took {unit} {header_number} as the header. If it is data, give {argument('no_header', True)}."
        )
    repeats = []
    for number, cells in rows[start + 1 :]:
        if len(header) > 1 and _repeats(header, cells):  # with one column, it could be an input such as "text"
            repeats.append(number)
        else:
            table.rows.append((number, cells))
    if repeats:
        table.notes.append(f"Skipped {numbered(unit, repeats)}, where the header is repeated.")
    return table


def find_header(rows: Sequence[NumberedRow], reading: ReadOptions) -> tuple[int, int]:
    """Return the header's index, and for how many of the two roles, input and answer, it has a recognised name."""
    roles = [_names(reading.text_columns, TEXT_NAMES), _names([reading.answer_column or ""], ANSWER_NAMES)]
    top = [[cell for cell in cells if not is_empty(cell)] for _, cells in rows[:HEADER_SEARCH_ROWS]]
    n_recognised = [sum(not names.isdisjoint(map(normalize_name, cells)) for names in roles) for cells in top]
    if 2 in n_recognised:
        return n_recognised.index(2), 2
    # A single usual name may be data, such as the label "question". It marks the header only if the rows above it
    # look like a title: they are narrower, or end with a blank row.
    for index, cells in enumerate(top):
        if n_recognised[index] and (all(len(above) < len(cells) for above in top[:index]) or not top[index - 1]):
            return index, 1
    # Otherwise it is the first row with two cells or, failing that, with one.
    widths = [min(len(cells), 2) for cells in top]
    return (widths.index(max(widths)) if top else 0), 0


def _names(chosen: Iterable[str], usual: Iterable[str]) -> set[str]:
    """Return the names to look for: those that the user chose, or else the usual ones."""
    return {normalize_name(name) for name in chosen if name and not name.isdecimal()} or set(usual)


def _repeats(header: Sequence[Any], cells: Sequence[Any]) -> bool:
    """Whether a row is the header again, as in concatenated files. Its first cell may have a byte-order mark."""
    return cells[1:] == header[1:] and normalize_name(cell_at(cells, 0)) == normalize_name(cell_at(header, 0))


def _is_data(first_row: Sequence[Any], later_rows: Sequence[NumberedRow]) -> bool:
    """Whether a value of the first row comes again in its column. A label does so, and a column's name does not."""
    return any(
        cell == first_cell and not is_empty(cell)
        for _, cells in later_rows
        if not _repeats(first_row, cells)
        for cell, first_cell in zip(cells, first_row, strict=False)
    )
