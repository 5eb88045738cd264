"""Reads CSV, TSV and other text with a separator between columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from everlearn.data.column_names import TEXT_NAMES, normalize_name
from everlearn.data.limits import MAX_CELLS, MAX_COLUMNS, MAX_FIELD, MAX_ROWS, check_limit
from everlearn.data.options import DEFAULT_READING, ReadOptions
from everlearn.data.quotes import check_quotes
from everlearn.data.readers.header import HEADER_SEARCH_ROWS, find_header, table_from_grid
from everlearn.data.table import NumberedRow, Table
from everlearn.errors import InputError

SAMPLE_LENGTH = 200_000  # of the start of a file, from which its dialect is detected

_SEPARATOR_NAMES = {"\t": "tab", " ": "space"}
_SEPARATOR_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_USUAL_SEPARATORS = "\t,;|"
_RARE_SEPARATORS = ":^~#\x1f\x01 "
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)  # a first line such as sep=;
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_MARKDOWN_RULE = re.compile(r"[ :]*---[ :-]*")  # the line under a Markdown table's header


def read_delimited(text: str, reading: ReadOptions) -> Table:
    separator = find_separator(text[:SAMPLE_LENGTH], reading)
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() - 1 :]  # its line end stays, so that lines keep their numbers
    with _allow_long_fields():
        _check_size(text, separator)
        rows, notes = _parse(text, separator, _is_padded(text, separator, reading))
    table = table_from_grid(rows, reading, unit="line")
    if separator == "|" and table.rows and _MARKDOWN_RULE.fullmatch("".join(table.rows[0][1])):
        del table.rows[0]
    table.details = {
        "format": "TSV" if separator == "\t" else "CSV",
        "separator": _SEPARATOR_NAMES.get(separator, separator),
    }
    table.notes += notes + check_quotes(text, rows, separator, len(table.columns))
    if len(table.columns) > 1:  # drop empty lines; with one column, such a line is a row whose cell is empty
        table.rows = [(number, cells) for number, cells in table.rows if len(cells) > 1 or "".join(cells).strip(" ")]
    return table


def has_columns(text: str) -> bool:
    """Whether the text is a table and not prose: it has a header, or nearly all its rows have the same width."""
    sample = text[:SAMPLE_LENGTH]
    if not sample.strip() or _EXCEL_HINT.match(sample):
        return True
    separator = _detect_separator(sample, DEFAULT_READING)
    rows = [cells for _, cells in _first_rows(sample, separator) if any(map(str.strip, cells))]
    if rows and rows[0][0].strip().casefold() in TEXT_NAMES:
        return True
    if any(len(cells) > 1 and not set(TEXT_NAMES).isdisjoint(map(normalize_name, cells)) for cells in rows):
        return True
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values(), default=0) > 0.8 * len(rows)


def find_separator(sample: str, reading: ReadOptions) -> str:
    """Return the separator that the user gave, or that the file declares, or else detect it."""
    if reading.separator is not None:
        return _parse_separator(reading.separator)
    if hint := _EXCEL_HINT.match(sample):
        return _parse_separator(hint[1])
    return _detect_separator(sample, reading)


def _parse_separator(name: str) -> str:
    separator = _SEPARATOR_BY_NAME.get(name.lower(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(
            f"The separator must be one character, or the word tab or space, not {name!r}.", argument="separator"
        )
    return separator


def _detect_separator(sample: str, reading: ReadOptions) -> str:
    """Choose the separator that reveals a header, or else the one that gives the most rows of the same width."""

    def score(separator: str) -> tuple[int, bool, int]:
        """Return (recognised names in the header, whether the header is split at all, rows of the expected width)."""
        rows = _first_rows(sample, separator)
        start, n_recognised = (0, 0) if reading.no_header else find_header(rows, reading)
        widths = Counter(len(cells) for _, cells in rows[start:] if cells)
        if separator in _RARE_SEPARATORS and not (n_recognised == 2 and len(widths) == 1):  # prose has these too
            return -1, False, 0
        if n_recognised:
            header_width = len(rows[start][1])
            return n_recognised, header_width > 1, widths[header_width]
        return 0, True, max((count for width, count in widths.items() if width > 1), default=0)

    candidates = [char for char in _USUAL_SEPARATORS + _RARE_SEPARATORS if char == "," or char in sample]
    return max(candidates, key=score)


def _check_size(text: str, separator: str) -> None:
    check_limit(text.count(separator), MAX_CELLS, "cells")
    if text.count("\n") > MAX_ROWS:  # quoted cells may span lines, and counting rows is much quicker than keeping them
        n_rows = sum(1 for _ in islice(_iter_rows(text, separator), MAX_ROWS + 2))
        check_limit(n_rows - 1, MAX_ROWS, "rows")  # less the header
    for _, cells in _first_rows(text, separator):
        check_limit(len(cells), MAX_COLUMNS, "columns")


def _is_padded(text: str, separator: str, reading: ReadOptions) -> bool:
    """Whether spaces at the start of a cell are padding to be dropped.

    Two or more may instead be the indent of code, unless a column's name or an opening quote has spaces before it too.
    """
    cell_starts = (separator, "\n")
    if separator == " " or not any(f"{start}  " in text for start in cell_starts):
        return True
    rows = _first_rows(text[:SAMPLE_LENGTH], separator, padded=False)
    header = rows[find_header(rows, reading)[0]][1] if rows else []
    has_padded_quote = any(re.search(f'{re.escape(start)} +"(?!")', text) for start in cell_starts)
    return has_padded_quote or any(name.startswith(" ") for name in header)


def _parse(text: str, separator: str, padded: bool) -> tuple[list[NumberedRow], list[str]]:
    """Return all the rows, and any notes."""
    if separator == "\t" and '"' in text:
        # Many programs write TSV without quoting, so a text may simply begin with a quotation mark. If every line
        # is then a whole row, that is likelier than a quoted cell whose lines all happen to look like rows.
        unquoted = list(_iter_rows(text, separator, padded, quoting=csv.QUOTE_NONE))
        widths = {len(cells) for _, cells in unquoted if cells}
        if len(widths) == 1 and widths != {1}:
            with suppress(InputError):
                rows = list(_iter_rows(text, separator, padded, strict=True))
                n_indented_lines = sum(cell.count("\n\t") for _, cells in rows for cell in cells)  # as in code
                if len(rows) + n_indented_lines == len(unquoted):
                    return rows, []
            return unquoted, ["Kept double quotes as part of the text, as they do not enclose whole cells."]
    return list(_iter_rows(text, separator, padded, strict=True)), []


def _first_rows(sample: str, separator: str, padded: bool = True) -> list[NumberedRow]:
    """Parse the rows among which the header could be, stopping quietly at the first error."""
    rows: list[NumberedRow] = []
    with suppress(InputError), _allow_long_fields():
        for number, cells in islice(_iter_rows(sample, separator, padded, strict=False), HEADER_SEARCH_ROWS):
            rows.append((number, cells))
            if len(cells) > MAX_COLUMNS:  # the file will be rejected
                break
    return rows


def _iter_rows(text: str, separator: str, padded: bool = True, **dialect: Any) -> Iterator[NumberedRow]:
    """Yield each row, numbered by the line that it starts on."""
    lines = (match[0] for match in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, **dialect)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"Line {line} has a field longer than the limit of {MAX_FIELD:,} characters. "
                "Shorten it, or close its double quote if that was left open.",
                line=line,
            ) from None
        raise InputError(
            f"A double quote on line {line} is not closed at the end of its cell, so the rows after it "
            'cannot be told apart. Close it, and write a quote inside a quoted text twice: "a ""b"" c".',
            line=line,
        ) from None


@contextmanager
def _allow_long_fields() -> Iterator[None]:
    """Raise the csv module's field limit to ours, and restore it afterwards, since it applies to the whole process."""
    previous = csv.field_size_limit(MAX_FIELD)
    try:
        yield
    finally:
        csv.field_size_limit(previous)
