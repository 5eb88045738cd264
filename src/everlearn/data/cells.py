"""Converts a cell to text, in the same way for every file format."""

import datetime
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal

from everlearn.data.limits import MAX_FIELD, too_long_error
from everlearn.errors import InputError

_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
_MANY_COMBINING_MARKS = re.compile(r"[^\w\s\x00-\x7f]{64}")
_ZERO_WIDTH = "\ufeff\u200b"


def as_text(cell: Any) -> str:
    """Return the cell as trimmed, NFC-normalised text. A missing value becomes the empty string."""
    if not isinstance(cell, str):
        return _format_value(cell)
    if len(cell) > MAX_FIELD:
        raise too_long_error()
    if match := _NUL_OR_SURROGATE.search(cell):
        problem = "a NUL character" if match[0] == "\0" else "half of a character (a lone surrogate)"
        raise InputError(f"The text is damaged: it holds {problem}, U+{ord(match[0]):04X}. Remove it.")
    text = normalized("NFC", unix_lines(cell)).replace("\xa0", " ").replace("\u202f", " ")
    return text.strip().strip(_ZERO_WIDTH).strip()


def _format_value(cell: Any) -> str:
    """Format a cell that is not a string, so that a workbook's 3.0 and a CSV file's 3 give the same text."""
    if hasattr(cell, "tolist"):  # NumPy's scalars and arrays
        cell = cell.tolist()
    if isinstance(cell, list | tuple | dict | set):
        kind = "an object" if isinstance(cell, dict) else "a list"
        raise InputError(f"It holds {kind} where one text or number is needed. Write it as text.")
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float | Decimal):
        is_nan = cell != cell
        return "" if is_nan else str(float(cell)).removesuffix(".0")
    if isinstance(cell, bytes):
        try:
            return as_text(cell.decode())
        except UnicodeDecodeError:
            raise InputError("It holds bytes that are not UTF-8 text. Choose a column of text.") from None
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Apply Unicode normalisation, unless the text has a long run of combining marks, which takes quadratic time."""
    if len(text) > 1000 and not text.isascii() and _MANY_COMBINING_MARKS.search(text):
        return text
    return unicodedata.normalize(form, text)


def unix_lines(text: str) -> str:
    """Convert every line end to LF."""
    if "\r" not in text:
        return text
    # CR CR LF is what Python's csv module writes on Windows to a file opened without newline="".
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def cell_at(cells: Sequence[Any], index: int | None) -> Any:
    """Return a row's cell, or the empty string if there is no such column or the row is too short."""
    return cells[index] if index is not None and index < len(cells) else ""


def is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None


def filled_width(cells: Sequence[Any]) -> int:
    """Count a row's cells up to the last one that is not empty."""
    width = len(cells)
    while width and is_empty(cells[width - 1]):
        width -= 1
    return width
