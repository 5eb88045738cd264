"""CSV, TSV and their kin."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from everlearn.data.cells import filled_width
from everlearn.data.column_names import TEXT_NAMES, normalize_name
from everlearn.data.limits import MAX_CELLS, MAX_COLUMNS, MAX_FIELD, MAX_ROWS, check_limit
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered
from everlearn.data.quotes import check_quotes
from everlearn.data.readers.header import HEADER_SEARCH, find_header, with_header
from everlearn.data.table import NumberedRow, Table
from everlearn.errors import InputError

SEPARATOR_NAMES = {"\t": "tab", " ": "space"}
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_USUAL = "\t,;|"
_RARE = ":^~#\x1f\x01 "
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_MARKDOWN_RULE = re.compile(r"[ :]*---[ :-]*")  # the line under a Markdown table's header
_SAMPLE = 200_000


def read_delimited(text: str, reading: ReadOptions) -> Table:
    separator = find_separator(text[:_SAMPLE], reading)
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() - 1 :]  # its line end stays, so that lines keep their numbers
    with _long_fields():
        check_limit(text.count(separator), MAX_CELLS, "cells")
        if text.count("\n") > MAX_ROWS:  # counting rows is much quicker than keeping them
            check_limit(sum(1 for _ in islice(_rows(text, separator), MAX_ROWS + 2)) - 1, MAX_ROWS, "rows")
        for _, cells in _first_rows(text, separator):
            check_limit(len(cells), MAX_COLUMNS, "columns")
        rows, notes = _parse(text, separator, _is_padded(text, separator, reading))
    table = with_header(rows, reading, "line")
    if separator == "|" and table.rows and _MARKDOWN_RULE.fullmatch("".join(table.rows[0][1])):
        del table.rows[0]
    table.how = {
        "format": "TSV" if separator == "\t" else "CSV",
        "separator": SEPARATOR_NAMES.get(separator, separator),
    }
    table.notes += notes + check_quotes(text, rows, separator, len(table.columns))
    if len(table.columns) > 1:  # with one column, an empty line is a row whose cell is empty
        table.rows = [row for row in table.rows if len(row[1]) > 1 or "".join(row[1]).strip(" ")]
    return table


def find_separator(sample: str, reading: ReadOptions) -> str:
    hint = _EXCEL_HINT.match(sample)
    given = reading.separator if reading.separator is not None else hint and hint[1]
    return _detect(sample, reading) if given is None else _checked(given)


def has_columns(text: str) -> bool:
    """Whether the text is a table and not prose: it has a header, or nearly all its rows have as many cells."""
    sample = text[:_SAMPLE]
    rows = [cells for _, cells in _first_rows(sample, _detect(sample, ReadOptions())) if any(map(str.strip, cells))]
    if not sample.strip() or _EXCEL_HINT.match(sample) or rows and rows[0][0].strip().casefold() in TEXT_NAMES:
        return True
    if any(len(cells) > 1 and not set(TEXT_NAMES).isdisjoint(map(normalize_name, cells)) for cells in rows):
        return True
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values(), default=0) > 0.8 * len(rows)


def check_widths(table: Table) -> None:
    """Refuse rows that are wider than the header, as their cells may lie under the wrong names."""
    width = len(table.columns)
    if wide := [number for number, cells in table.rows if len(cells) > width and filled_width(cells) > width]:
        raise InputError(
            f"There are more cells than its {width} column{'s' * (width > 1)} on {numbered('line', wide)}. "
            f"Put double quotes around a text that holds the separator ({table.how['separator']}), "
            "or give each column a name."
        )
    if short := [number for number, cells in table.rows if 0 < len(cells) < width]:
        table.notes.append(
            f"There are fewer cells than columns on {numbered('line', short)}. "
            "A text with a line break needs double quotes around it."
        )


def _checked(given: str) -> str:
    separator = _SPELLINGS.get(given.lower(), given)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"The separator must be one character, or the word tab or space, not {given!r}.")
    return separator


def _detect(sample: str, reading: ReadOptions) -> str:
    """The separator that reveals a header, and otherwise the one that splits the most rows alike."""

    def merit(separator: str) -> tuple[int, bool, int]:
        rows = _first_rows(sample, separator)
        start, named = (0, 0) if reading.no_header else find_header(rows, reading)
        widths = Counter(len(cells) for _, cells in rows[start:] if cells)
        if separator in _RARE and not (named == 2 and len(widths) == 1):  # these are common in prose too
            return -1, False, 0
        if named:
            width = len(rows[start][1])
            return named, width > 1, widths[width]
        return 0, True, max((count for width, count in widths.items() if width > 1), default=0)

    return max((one for one in _USUAL + _RARE if one == "," or one in sample), key=merit)


def _first_rows(sample: str, separator: str, padded: bool = True) -> list[NumberedRow]:
    rows: list[NumberedRow] = []
    with suppress(InputError), _long_fields():
        for row in islice(_rows(sample, separator, padded, strict=False), HEADER_SEARCH):
            rows.append(row)
            if len(row[1]) > MAX_COLUMNS:  # the file will be refused
                break
    return rows


@contextmanager
def _long_fields() -> Iterator[None]:
    """The csv module's own limit is the whole process's, and lower than ours."""
    limit_before = csv.field_size_limit(MAX_FIELD)
    try:
        yield
    finally:
        csv.field_size_limit(limit_before)


def _is_padded(text: str, separator: str, reading: ReadOptions) -> bool:
    """Whether spaces that start a cell are padding. They may be an indent, unless a name or a quote has them too."""
    if separator == " " or not any(f"{start}  " in text for start in (separator, "\n")):
        return True
    rows = _first_rows(text[:_SAMPLE], separator, padded=False)
    header = rows[find_header(rows, reading)[0]][1] if rows else []
    before_quote = any(re.search(f'{re.escape(start)} +"(?!")', text) for start in (separator, "\n"))
    return before_quote or any(name.startswith(" ") for name in header)


def _parse(text: str, separator: str, padded: bool) -> tuple[list[NumberedRow], list[str]]:
    if separator == "\t" and '"' in text:
        # Many programs write TSV with no quoting, where a text may begin with a quotation mark.
        # Where every line is then a whole row, that is likelier than a quoted cell that holds such lines.
        bare = list(_rows(text, separator, padded, quoting=csv.QUOTE_NONE))
        widths = {len(cells) for _, cells in bare if cells}
        if len(widths) == 1 and widths != {1}:
            with suppress(InputError):
                rows = list(_rows(text, separator, padded, strict=True))
                indented = sum(cell.count("\n\t") for _, cells in rows for cell in cells)  # as code is
                if len(rows) + indented == len(bare):
                    return rows, []
            return bare, ["Kept double quotes as part of the text, as they do not enclose whole cells."]
    return list(_rows(text, separator, padded, strict=True)), []


def _rows(text: str, separator: str, padded: bool = True, **dialect: Any) -> Iterator[NumberedRow]:
    lines = (line[0] for line in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, **dialect)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"Line {start} has a field longer than the limit of {MAX_FIELD:,} characters. "
                "Shorten it, or close its double quote if that was left open."
            ) from None
        raise InputError(
            f"A double quote on line {start} is not closed at the end of its cell, so the rows after it "
            'cannot be told apart. Close it, and write a quote inside a quoted text twice: "a ""b"" c".'
        ) from None
