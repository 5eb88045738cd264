"""What every format is read into, the options and limits that all of them obey, and a cell as text."""

import datetime
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from everlearn.config import option
from everlearn.console import printable
from everlearn.errors import InputError

MAX_BYTES = 500_000_000
MAX_ROWS = 2_000_000
MAX_CELLS = 50_000_000
MAX_COLUMNS = 100_000
MAX_CONTAINERS = 10_000_000
MAX_YAML_BYTES = 50_000_000
MAX_YAML_VALUES = 500_000
MAX_FIELD = 1_000_000
MAX_DEPTH = 50

Row = tuple[int, Sequence[Any]]
"""A row's number as its owner would count it, and its cells."""

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_PILED_MARKS = re.compile(r"[^\w\s\x00-\x7f]{64}")
_INVISIBLE = "\ufeff\u200b"
_LISTED_RANGES = 50


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a data file. Whatever is left out is recognised from the file."""

    text_column: str | list[str] | None = option(
        None, "the column of inputs, by name or number; repeat it to join some"
    )
    answer_column: str | None = option(None, "the column of answers, by name or by number from 1")
    encoding: str | None = option(None, "a text file's encoding, such as cp1251 or shift_jis")
    separator: str | None = option(None, "the character between columns, or tab, or space")
    sheet: str | None = option(None, "a workbook's sheet, by name or by number from 1")
    split: str | None = option(None, "a data set's split (default: train)")
    no_header: bool = option(False, "the first row is data: an input, then its answer")
    answers: Literal["auto", "labels", "text"] = option("auto", "a closed set of labels, or free text")
    label_separator: str | None = option(None, "what stands between a cell's labels, such as '|', or space, or none")
    label_case: Literal["refuse", "merge", "keep"] = option("refuse", "for labels that differ only in case")

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column] if isinstance(self.text_column, str) else list(self.text_column or ())

    @property
    def by_number(self) -> bool:
        return any(name.isdecimal() for name in self.text_columns)


@dataclass(kw_only=True)
class Table:
    """Named columns of cells that are not yet text. A row may have fewer cells than there are columns."""

    columns: list[str]
    rows: list[Row]
    unit: str = "row"
    """What the rows' numbers count: row, line or record."""
    how: dict[str, str] = field(default_factory=dict)
    """Its format and, where they apply, its encoding, separator, sheet or split."""
    notes: list[str] = field(default_factory=list)
    has_lists: bool = False
    """Whether some answer was a list, and not only a text that looks like one."""
    joined: tuple[str, ...] = ()
    """The names of the input's columns, if it has several."""
    asked: tuple[str, ...] = ()
    """The names of the answers' column and then of the unused ones."""
    unusable: dict[int, str] = field(default_factory=dict)
    """By number, why a row cannot be learned from."""
    unanswered: set[int] = field(default_factory=set)
    """Rows that nobody has labelled yet, which is not the same as having no label."""
    indents: dict[int, str] = field(default_factory=dict)
    """By number, the indent that was trimmed from a row's answer. Free text gets it back, and labels do not."""


def within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"It has more than {limit:,} {what}, which is the limit. Use a part of the data.")


def too_deep() -> InputError:
    return InputError(f"It is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def too_long() -> InputError:
    return InputError(f"A field is longer than the limit of {MAX_FIELD:,} characters. Shorten or remove it.")


def as_text(cell: Any) -> str:
    """The one spelling of a cell, whichever format held it. A missing value is the empty text."""
    if not isinstance(cell, str):
        return _spell(cell)
    if len(cell) > MAX_FIELD:
        raise too_long()
    if found := _NOT_TEXT.search(cell):
        what = "a NUL character" if found[0] == "\0" else "half of a character (a lone surrogate)"
        raise InputError(f"The text is damaged: it holds {what}, U+{ord(found[0]):04X}. Remove it.")
    text = normalized("NFC", unix_lines(cell)).replace("\xa0", " ").replace("\u202f", " ")
    return text.strip().strip(_INVISIBLE).strip()


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Text with a pile of accents on one letter stays as it is, as sorting them takes quadratic time."""
    piled = len(text) > 1000 and not text.isascii() and _PILED_MARKS.search(text)
    return text if piled else unicodedata.normalize(form, text)


def _spell(cell: Any) -> str:
    if hasattr(cell, "tolist"):  # NumPy's scalars and arrays
        cell = cell.tolist()
    if isinstance(cell, list | tuple | dict | set):
        kind = "an object" if isinstance(cell, dict) else "a list"
        raise InputError(f"It holds {kind} where one text or number is needed. Write it as text.")
    if cell is None or (isinstance(cell, float | Decimal) and cell != cell):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float | Decimal):
        return str(float(cell)).removesuffix(".0")
    if isinstance(cell, bytes):
        try:
            return as_text(cell.decode())
        except UnicodeDecodeError:
            raise InputError("It holds bytes that are not UTF-8 text. Choose a column of text.") from None
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def unix_lines(text: str) -> str:
    # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def cell_at(cells: Sequence[Any], place: int | None) -> Any:
    return cells[place] if place is not None and place < len(cells) else ""


def is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None


def numbered(unit: str, numbers: Sequence[int]) -> str:
    """Such as "lines 2, 5-9"."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    listed = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in ranges[:_LISTED_RANGES])
    more = sum(b - a + 1 for a, b in ranges[_LISTED_RANGES:])
    return f"{unit}{'s' * (len(numbers) > 1)} {listed}" + (f" and {more:,} more" if more else "")


def quoted(names: Iterable[str], most: int = 12) -> str:
    """Names for a message, kept short however many and long they are."""
    shown = [f"'{printable(name if len(name) <= 40 else name[:37] + '...')}'" for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")
