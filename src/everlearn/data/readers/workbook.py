"""Reads Excel workbooks."""

import io
import zipfile
import zlib
from typing import Any

from everlearn.caller import argument
from everlearn.data.cells import filled_width
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.readers.header import HEADER_SEARCH_ROWS, find_header, table_from_grid
from everlearn.data.readers.workbook_limits import check_size
from everlearn.data.table import NumberedRow, Table
from everlearn.errors import InputError, UnknownNameError, require


def read_workbook(data: bytes, reading: ReadOptions) -> Table:
    calamine = require("python_calamine", "files", "Reading a workbook")
    notes: list[str] = []
    try:
        check_size(data)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        if reading.sheet is not None:
            name = _find_sheet(book.sheet_names, reading.sheet)
        else:
            visible = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            name = _guess_sheet(book, visible, reading, notes)
        rows = _sheet_rows(book, name)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"The workbook is damaged or locked ({error}). Save it again, or as CSV.") from None
    table = table_from_grid(rows, reading, unit="row")
    # Unlike in a CSV file, cells beyond the header cannot be a sign of a misplaced separator, so they become columns.
    width = max((filled_width(cells) for _, cells in table.rows), default=0)
    table.columns += [f"column {index + 1}" for index in range(len(table.columns), width)]
    table.details = {"format": "xlsx", "sheet": name}
    table.notes = notes + table.notes
    return table


def _sheet_rows(book: Any, name: str, max_rows: int | None = None) -> list[NumberedRow]:
    sheet = book.get_sheet_by_name(name)
    first_number = sheet.start[0] + 1 if sheet.start else 1  # calamine skips the empty rows at the top
    return list(enumerate(sheet.to_python(nrows=max_rows), first_number))


def _find_sheet(names: list[str], requested: str) -> str:
    """Look a sheet up by its name, or else by its number from 1."""
    for name in names:
        if name.strip().casefold() == requested.casefold():
            return name
    if requested.isdecimal() and 1 <= int(requested) <= len(names):
        return names[int(requested) - 1]
    raise UnknownNameError("sheet", requested, names, argument="sheet")


def _guess_sheet(book: Any, names: list[str], reading: ReadOptions, notes: list[str]) -> str:
    """Choose the sheet whose header has the most recognised column names. A tie is an error.

    If several sheets have data, a note that names the choice is appended to `notes`.
    """
    if len(names) == 1:
        return names[0]
    n_recognised = {}
    for name in names:
        if first_rows := _sheet_rows(book, name, HEADER_SEARCH_ROWS):
            _, n_recognised[name] = find_header(first_rows, reading)
    if not n_recognised:
        raise InputError(
            f"The workbook is empty, or its data is on a hidden sheet: name that with {argument('sheet')}.",
            argument="sheet",
        )
    best = [name for name, count in n_recognised.items() if count == max(n_recognised.values())]
    if len(best) > 1:
        raise InputError(
            f"It has several sheets with data: {quoted(best)}. Choose one with {argument('sheet')}.", argument="sheet"
        )
    if len(n_recognised) > 1:
        notes.append(f"Read the sheet {best[0]!r} of {quoted(n_recognised)}. Choose another with {argument('sheet')}.")
    return best[0]
