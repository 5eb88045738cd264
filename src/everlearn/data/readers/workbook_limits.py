"""Measures a workbook before calamine opens it, because calamine aborts the process when memory runs out.

An xlsx file is a zip archive of XML parts. A small one can be huge in three ways: by compression, by one cell far from
the rest (sheets are loaded as dense grids), and by many cells that refer to one long text in the shared strings.
"""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator

from everlearn.data.limits import MAX_BYTES, MAX_CELLS, MAX_COLUMNS, MAX_FIELD, MAX_ROWS, check_limit, too_long_error
from everlearn.errors import InputError

# A cell is written <c r="B7" t="s"><v>3</v></c>. The address r is optional, and t="s" makes v a shared string's index.
_FILLED_CELL_ADDRESS = re.compile(rb'<(?:\w+:)?c\s[^<>]*?\br="([A-Z]{1,3})(\d{1,10})"[^<>]*(?<!/)>(?!\s*</)')
_CELL_WITHOUT_ADDRESS = re.compile(rb'<(?:\w+:)?c(?=[\s/>])(?![^<>]*\br=")')
_ROW_START = re.compile(rb"<(?:\w+:)?row\b")
_ROW_NUMBER = re.compile(rb'<(?:\w+:)?row\s[^<>]*?\br="(\d{1,10})"[^<>]*(?<!/)>')
_SHARED_STRING_INDEX = re.compile(rb't="s"[^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,10})<')
_SHARED_STRING_END = re.compile(rb"</(?:\w+:)?si>")
_CHUNK = 1 << 20
_MAX_CELL_BYTES = 10 * MAX_FIELD  # a character may be written as &#x10FFFF;


def check_size(data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError("It is a zip archive but no xlsx workbook. Unpack it, or save it as xlsx or CSV.")
        parts = archive.infolist()
        check_limit(sum(part.file_size for part in parts), MAX_BYTES, "bytes once unpacked")
        for part in parts:
            if part.file_size > len("<row/>") * MAX_ROWS:  # counting rows is much quicker than locating cells
                _check_row_count(archive, part)
        string_lengths: list[int] = []
        for part in filter(_is_shared_strings, parts):
            pieces = _whole_elements(archive, part, b"si")
            string_lengths = [len(text) for piece in pieces for text in _SHARED_STRING_END.split(piece)[:-1]]
        for part in parts:
            if not _is_shared_strings(part):
                _check_cells(_whole_elements(archive, part, b"c"), string_lengths)


def _is_shared_strings(part: zipfile.ZipInfo) -> bool:
    return "sharedstrings" in part.filename.lower()


def _check_row_count(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> None:
    n_rows = 0
    for chunk in _chunks(archive, part):
        n_rows += chunk.count(b"<row") + chunk.count(b":row ")
        check_limit(n_rows, MAX_ROWS, "rows")


def _check_cells(pieces: Iterator[bytes], string_lengths: list[int]) -> None:
    """Check the size of a sheet's grid, and the total length of the shared strings that its cells refer to."""
    height = width = string_bytes = n_rows = cells_in_open_row = 0
    for xml in pieces:
        uses = Counter(map(int, _SHARED_STRING_INDEX.findall(xml)))
        string_bytes += sum(string_lengths[index] * n for index, n in uses.items() if index < len(string_lengths))
        check_limit(string_bytes, MAX_BYTES, "bytes once unpacked")
        if addresses := _FILLED_CELL_ADDRESS.findall(xml):
            column_letters, row_numbers = map(set, zip(*addresses, strict=True))
            height = max(height, *map(int, row_numbers))
            width = max(width, *map(_column_number, column_letters))
        if _CELL_WITHOUT_ADDRESS.search(xml):  # such a cell follows the one before it
            row_widths = [len(_CELL_WITHOUT_ADDRESS.findall(row)) for row in _ROW_START.split(xml)]
            row_widths[0] += cells_in_open_row  # this row began in the previous piece
            cells_in_open_row = row_widths[-1]
            n_rows += len(row_widths) - 1
            height = max(height, n_rows, *map(int, _ROW_NUMBER.findall(xml)))
            width = max(width, *row_widths)
            check_limit(width, MAX_COLUMNS, "columns")
        if height * width > MAX_CELLS:
            raise InputError(
                f"A sheet reaches to column {_column_letters(width)} and row {height:,}, past the limit of "
                f"{MAX_CELLS:,} cells. Delete stray cells far from the data, or save the sheet as CSV."
            )
        check_limit(height - 1, MAX_ROWS, "rows")  # less the header


def _chunks(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(part) as file:  # if the archive understates the part's size, its checksum fails
        while chunk := file.read(_CHUNK):
            yield chunk


def _whole_elements(archive: zipfile.ZipFile, part: zipfile.ZipInfo, tag: bytes) -> Iterator[bytes]:
    """Yield the part's XML in pieces that end by closing `tag`, so that no cell or shared string is cut in two."""
    up_to_last_close = re.compile(rb"(?s).*</(?:\w+:)?" + tag + b">")
    pending = b""
    for chunk in _chunks(archive, part):
        pending += chunk
        if tag + b">" in pending and (match := up_to_last_close.match(pending)):
            yield match[0]
            pending = pending[match.end() :]
        elif len(pending) > _MAX_CELL_BYTES:
            is_one_text = tag == b"si" or (part.filename.endswith(".xml") and b"<" not in pending[_CHUNK:])
            if is_one_text:
                raise too_long_error()
            # These are empty cells, or the part is not a sheet. Cut before the last tag, if there is one.
            last_tag = pending.rfind(b"<", -_CHUNK)
            cut = last_tag if last_tag > 0 else len(pending)
            yield pending[:cut]
            pending = pending[cut:]
    yield pending


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _column_letters(number: int) -> str:
    return _column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""
