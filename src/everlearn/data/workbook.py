"""Excel workbooks."""

import io
import re
import zipfile
import zlib
from typing import Any

from everlearn.data.columns import HEADER_SEARCH, filled_width, find_header, with_header
from everlearn.data.table import MAX_BYTES, MAX_CELLS, ReadOptions, Row, Table, quoted, within
from everlearn.errors import InputError, require, unknown

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^<>]*?\br="([A-Z]{1,3})(\d{1,10})"[^<>]*(?<!/)>(?!\s*</)')
_SHARED_TEXT_USE = re.compile(rb'\bt="s"[^<>]*>\s*<(?:\w+:)?v>(\d{1,10})<')
_SHARED_TEXT_END = re.compile(rb"</(?:\w+:)?si>")


def read_workbook(data: bytes, reading: ReadOptions) -> Table:
    calamine = require("python_calamine", "files", "Reading a workbook")
    try:
        _check_size(data)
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


def _rows(book: Any, name: str, count: int | None = None) -> list[Row]:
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
    raise unknown("sheet", wanted, names)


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


def _check_size(data: bytes) -> None:
    """Measure the workbook before calamine unpacks it, as that aborts the process when memory runs out.

    A small file can be huge in three ways: by compression, by one far cell, and by cells that share a text.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError("It is a zip archive but no xlsx workbook. Unpack it, or save it as xlsx or CSV.")
        parts = archive.infolist()
        within(sum(part.file_size for part in parts), MAX_BYTES, "bytes once unpacked")
        shared: list[int] = []
        for part in sorted(parts, key=lambda part: "sharedstrings" not in part.filename.lower()):
            with archive.open(part) as file:
                xml = file.read(part.file_size + 1)  # fails its checksum if the stated size is false
            if "sharedstrings" in part.filename.lower():
                shared = [len(text) for text in _SHARED_TEXT_END.split(xml)]
                continue
            uses = (int(use[1]) for use in _SHARED_TEXT_USE.finditer(xml))
            within(sum(shared[use] for use in uses if use < len(shared)), MAX_BYTES, "bytes once unpacked")
            _check_extent(xml)


def _check_extent(xml: bytes) -> None:
    height, letters = 0, set()
    for cell in _FILLED_CELL.finditer(xml):
        height = max(height, int(cell[2]))
        letters.add(cell[1])
    last = max(letters, key=lambda column: (len(column), column), default=b"")
    width = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(last)))
    if height * width > MAX_CELLS:
        raise InputError(
            f"A sheet reaches to column {last.decode()} and row {height:,}, past the limit of "
            f"{MAX_CELLS:,} cells. Delete stray cells far from the data, or save the sheet as CSV."
        )
