"""Terminal output: progress bars, tables, and escaping of users' text."""

import os
import sys
from collections.abc import Sequence
from typing import Any

# Persian, the Indic scripts and emoji need the zero-width joiners, which only affect how adjacent characters connect.
_JOINERS = "\u200c\u200d"


def is_printable(text: str) -> bool:
    """Return whether `text` is one line, with no character that could control a terminal or reorder its display."""
    return all(char.isprintable() or char in _JOINERS for char in text)


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that `text` is one line and cannot control a terminal."""
    return "".join(char if is_printable(char) else repr(char)[1:-1] for char in text)


def csv_cell(text: str) -> str:
    """Prefix an apostrophe to text that starts like a formula, so that a spreadsheet does not run it."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> str:
    """Format rows as aligned columns. With `numbers`, all columns but the first are right-aligned."""
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    alignments = ["right" if numbers and index else "left" for index in range(max(map(len, rows), default=0))]
    return tabulate(cells, tablefmt="plain", colalign=alignments, disable_numparse=True, preserve_whitespace=True)


def progress(description: str | None, total: int, unit: str, done: int = 0) -> Any:
    """Return a tqdm bar on standard error. It shows after a second, on rank 0 only, and only with a description.

    It is drawn only in a terminal or a notebook, since it would fill a log with lines.
    """
    from tqdm import tqdm

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=printable(description or ""),
        total=total,
        initial=done,
        unit=unit,
        leave=False,
        delay=1,
        mininterval=0.2,
        disable=not interactive or description is None or os.environ.get("RANK", "0") != "0",
    )
