"""Measures a workbook before calamine unpacks it, as that aborts the process when memory runs out.

A small file can be huge in three ways: by compression, by one far cell, and by cells that share a text.
"""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator

from everlearn.data.limits import MAX_BYTES, MAX_CELLS, MAX_COLUMNS, MAX_FIELD, MAX_ROWS, check_limit, too_long_error
from everlearn.errors import InputError

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^<>]*?\br="([A-Z]{1,3})(\d{1,10})"[^<>]*(?<!/)>(?!\s*</)')
_UNPLACED_CELL = re.compile(rb'<(?:\w+:)?c(?=[\s/>])(?![^<>]*\br=")')
_ROW_START = re.compile(rb"<(?:\w+:)?row\b")
_ROW_NUMBER = re.compile(rb'<(?:\w+:)?row\s[^<>]*?\br="(\d{1,10})"[^<>]*(?<!/)>')
_SHARED_TEXT_USE = re.compile(rb't="s"[^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,10})<')
_SHARED_TEXT_END = re.compile(rb"</(?:\w+:)?si>")
_CHUNK = 1 << 20
_MOST_BYTES_A_CELL = 10 * MAX_FIELD  # a character may be written as &#x10FFFF;


def check_size(data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError("It is a zip archive but no xlsx workbook. Unpack it, or save it as xlsx or CSV.")
        parts = archive.infolist()
        check_limit(sum(part.file_size for part in parts), MAX_BYTES, "bytes once unpacked")
        for part in parts:
            if part.file_size > len("<row/>") * MAX_ROWS:  # counting rows is much quicker than placing cells
                _check_rows(archive, part)
        shared: list[int] = []
        for part in sorted(parts, key=lambda part: "sharedstrings" not in part.filename.lower()):
            if "sharedstrings" in part.filename.lower():
                pieces = _pieces(archive, part, b"si>")
                shared = [len(text) for piece in pieces for text in _SHARED_TEXT_END.split(piece)[:-1]]
            else:
                _check_cells(_pieces(archive, part, b"c>"), shared)


def _chunks(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(part) as file:  # it fails its checksum if the stated size is false
        while chunk := file.read(_CHUNK):
            yield chunk


def _pieces(archive: zipfile.ZipFile, part: zipfile.ZipInfo, tag_end: bytes) -> Iterator[bytes]:
    """The part in pieces that end with a closing tag, so that no cell or shared text is cut in two."""
    closing = re.compile(rb"(?s).*</(?:\w+:)?" + tag_end)
    rest = b""
    for chunk in _chunks(archive, part):
        rest += chunk
        if tag_end in rest and (whole := closing.match(rest)):
            yield whole[0]
            rest = rest[whole.end() :]
        elif len(rest) > _MOST_BYTES_A_CELL:
            is_text = tag_end == b"si>" or part.filename.endswith(".xml") and b"<" not in rest[_CHUNK:]
            if is_text:
                raise too_long_error()
            cut = start if (start := rest.rfind(b"<", -_CHUNK)) > 0 else len(rest)  # empty cells, or no sheet at all
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _check_rows(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> None:
    rows = 0
    for chunk in _chunks(archive, part):
        check_limit(rows := rows + chunk.count(b"<row") + chunk.count(b":row "), MAX_ROWS, "rows")


def _check_cells(pieces: Iterator[bytes], shared: list[int]) -> None:
    height = width = shared_bytes = rows = run = 0
    for xml in pieces:
        uses = Counter(map(int, _SHARED_TEXT_USE.findall(xml)))
        shared_bytes += sum(shared[use] * count for use, count in uses.items() if use < len(shared))
        check_limit(shared_bytes, MAX_BYTES, "bytes once unpacked")
        if cells := _FILLED_CELL.findall(xml):
            letters, numbers = map(set, zip(*cells, strict=True))
            height, width = max(height, *map(int, numbers)), max(width, *map(_column_number, letters))
        if _UNPLACED_CELL.search(xml):  # such a cell follows the one before it
            counts = [len(_UNPLACED_CELL.findall(row)) for row in _ROW_START.split(xml)]
            counts[0] += run
            rows, run = rows + len(counts) - 1, counts[-1]
            height, width = max(height, rows, *map(int, _ROW_NUMBER.findall(xml))), max(width, *counts)
            check_limit(width, MAX_COLUMNS, "columns")
        if height * width > MAX_CELLS:
            raise InputError(
                f"A sheet reaches to column {_column_letters(width)} and row {height:,}, past the limit of "
                f"{MAX_CELLS:,} cells. Delete stray cells far from the data, or save the sheet as CSV."
            )
        check_limit(height - 1, MAX_ROWS, "rows")  # less the header


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _column_letters(number: int) -> str:
    return _column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""
