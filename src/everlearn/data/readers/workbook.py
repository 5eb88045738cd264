"""Excel workbooks."""

import io
import zipfile
import zlib
from typing import Any

from everlearn.data.cells import filled_width
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.readers.header import HEADER_SEARCH, find_header, with_header
from everlearn.data.readers.workbook_limits import check_size
from everlearn.data.table import NumberedRow, Table
from everlearn.errors import InputError, UnknownNameError, require


def read_workbook(data: bytes, reading: ReadOptions) -> Table:
    calamine = require("python_calamine", "files", "Reading a workbook")
    try:
        check_size(data)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        shown = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        notes: list[str] = []
        name = _given(book.sheet_names, reading.sheet) or _sheet_with_data(book, shown, reading, notes)
        rows = _rows(book, name)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"The workbook is damaged or locked ({error}). Save it again, or as CSV.") from None
    table = with_header(rows, reading, "row")
    width = max((filled_width(cells) for _, cells in table.rows), default=0)
    table.columns += [f"column {n + 1}" for n in range(len(table.columns), width)]
    table.how = {"format": "xlsx", "sheet": name}
    table.notes[:0] = notes
    return table


def _rows(book: Any, name: str, count: int | None = None) -> list[NumberedRow]:
    sheet = book.get_sheet_by_name(name)
    first = sheet.start[0] + 1 if sheet.start else 1
    return list(enumerate(sheet.to_python(nrows=count), first))


def _given(names: list[str], wanted: str | None) -> str | None:
    if wanted is None:
        return None
    for name in names:
        if name.strip().casefold() == wanted.casefold():
            return name
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    raise UnknownNameError("sheet", wanted, names)


def _sheet_with_data(book: Any, names: list[str], reading: ReadOptions, notes: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    tops = {name: top for name in names if (top := _rows(book, name, HEADER_SEARCH))}
    if not tops:
        raise InputError("The workbook is empty, or its data is on a hidden sheet: name that with --sheet.")
    named = {name: find_header(top, reading)[1] for name, top in tops.items()}
    best = [name for name in named if named[name] == max(named.values())]
    if len(best) > 1:
        raise InputError(f"It has several sheets with data: {quoted(best)}. Choose one with --sheet.")
    if len(tops) > 1:
        notes.append(f"Read the sheet {best[0]!r} of {quoted(tops)}. Choose another with --sheet.")
    return best[0]
