"""Writing the user's table back with more columns, row by row, as CSV, JSON Lines, Parquet or a workbook."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from everlearn.caller import argument
from everlearn.console import csv_cell
from everlearn.data.cells import as_text, filled_width
from everlearn.data.table import Table
from everlearn.errors import InputError, require
from everlearn.store import files

Columns = dict[str, type]
"""The name and the type of each column: str, float, int or bool."""
Rows = Iterable[Sequence[Any]]

_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_SHEET_CELL = 2**20, 2**14, 2**15 - 1
_PARQUET_GROUP_ROWS = 20_000
_NUMBER = re.compile(r"[-+]?[\d .,]*")  # which a spreadsheet cannot run


class AnswersFile:
    """Checks its destination when it is created, so that no work is lost to a bad name."""

    def __init__(self, path: str | Path, table: Table, source: Any, learner: Path) -> None:
        self.path, self._table = Path(path), table
        resolved, self._suffix = self.path.resolve(), self.path.suffix.lower()
        if self._suffix not in _WRITERS or resolved.is_dir():
            raise InputError(
                f"{argument('output')} takes a file that ends in one of {', '.join(_WRITERS)}, not {path}.",
                argument="output",
            )
        files.check_can_be_folder(resolved.parent)
        is_source = isinstance(source, str | os.PathLike) and Path(source).resolve() == resolved
        if is_source or resolved.is_relative_to(learner.resolve()):
            raise InputError(
                f"{argument('output')} would write into {path}, which is in use. Choose a new file.", argument="output"
            )
        self._width = max(chain([len(table.columns)], (filled_width(cells) for _, cells in table.rows)))
        if self._suffix == ".parquet":
            require("pyarrow", "files", "Writing Parquet")
        if self._suffix == ".xlsx":
            require("xlsxwriter", "files", "Writing a workbook")
            self._check_fits_a_sheet()

    def _check_fits_a_sheet(self) -> None:
        rows = self._table.rows
        is_too_long = any(len(_text(cell)) > _MAX_SHEET_CELL for _, cells in rows for cell in cells)
        if is_too_long or len(rows) >= _MAX_SHEET_ROWS or self._width > _MAX_SHEET_COLUMNS // 2:
            raise InputError(
                f"This table is too large for a workbook, which has {_MAX_SHEET_ROWS:,} rows and "
                f"{_MAX_SHEET_CELL:,} characters in a cell. Write a .csv file.",
                argument="output",
            )

    def write(self, added_columns: Columns, added_rows: Rows) -> None:
        """Write each row of the table, followed by its added cells. The file appears whole or not at all."""
        table, width = self._table, self._width
        own = [*table.columns, *(f"column {index + 1}" for index in range(len(table.columns), width))]
        columns: Columns = {}
        for name, cell_type in [*((name, str) for name in own), *added_columns.items()]:
            numbered = (f"{name}.{count}" for count in range(1, len(columns) + 1))  # as pandas names a repeat
            columns[next(free for free in chain([name], numbered) if free not in columns)] = cell_type
        rows = (
            [*cells[:width], *[None] * (width - len(cells)), *added]
            for (_, cells), added in zip(table.rows, added_rows, strict=True)
        )
        with files.replacing(self.path) as draft:
            _WRITERS[self._suffix](draft, columns, rows, table)


def _text(cell: Any) -> str:
    """Return a text as it is, a list or an object as JSON, and any other value as the readers spell it."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return cell if isinstance(cell, str) else as_text(cell)


def _typed(columns: Columns, rows: Rows) -> Iterator[list[Any]]:
    is_text = [cell_type is str for cell_type in columns.values()]
    for row in rows:
        yield [_text(cell) if text and cell is not None else cell for cell, text in zip(row, is_text, strict=True)]


def _write_delimited(path: Path, columns: Columns, rows: Rows, table: Table) -> None:
    separator = "\t" if path.suffix.lower() == ".tsv" else ";" if table.details.get("separator") == ";" else ","
    # Excel reads a CSV file as UTF-8 only after a byte order mark, which a plain file does not need.
    is_ascii = all(
        str(cell).isascii() for cells in chain([columns], (cells for _, cells in table.rows)) for cell in cells
    )
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for row in chain([list(columns)], rows):
            writer.writerow(text if _NUMBER.fullmatch(text) else csv_cell(text) for text in map(_text, row))


def _write_json_lines(path: Path, columns: Columns, rows: Rows, _: Table) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            cells = (None if isinstance(cell, float) and cell != cell else cell for cell in row)  # JSON has no NaN
            file.write(json.dumps(dict(zip(columns, cells, strict=True)), default=_text) + "\n")


def _write_parquet(path: Path, columns: Columns, rows: Rows, _: Table) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    types = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
    schema, typed = pa.schema({name: types[cell_type] for name, cell_type in columns.items()}), _typed(columns, rows)
    with ParquetWriter(path, schema) as writer:
        while group := list(islice(typed, _PARQUET_GROUP_ROWS)):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))


def _write_workbook(path: Path, columns: Columns, rows: Rows, _: Table) -> None:
    from xlsxwriter import Workbook

    with Workbook(path, {"constant_memory": True, "tmpdir": path.parent}) as book:
        sheet = book.add_worksheet()
        sheet.add_write_handler(str, type(sheet).write_string)  # or some texts would become formulas and links
        for index, row in enumerate(chain([list(columns)], _typed(columns, rows))):
            sheet.write_row(index, 0, row)


_WRITERS: dict[str, Callable[[Path, Columns, Rows, Table], None]] = {
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
