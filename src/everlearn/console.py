"""Progress bars, and users' text made safe for a terminal."""

import os
import sys
from collections.abc import Sequence
from typing import Any

# Persian, the Indic scripts and emoji are spelled with these. They change only how their neighbours join.
_JOINERS = "\u200c\u200d"


def is_printable(text: str) -> bool:
    """Whether `text` is one line with nothing in it that could drive a terminal or reorder what it shows."""
    return all(char.isprintable() or char in _JOINERS for char in text)


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out so that they cannot drive a terminal."""
    return "".join(char if is_printable(char) else repr(char)[1:-1] for char in text)


def csv_cell(text: str) -> str:
    """`text` for a CSV file. A spreadsheet would run a cell that opens like a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> str:
    """Aligned columns. With `numbers`, all but the first are set to the right."""
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    sides = ["right" if numbers and index else "left" for index in range(max(map(len, rows), default=0))]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True)


def progress(description: str | None, total: int, unit: str, done: int = 0) -> Any:
    """A bar on standard error with the time left. Only the first process shows one, and not for quick work."""

    from tqdm import tqdm

    interactive = sys.stderr.isatty()
    return tqdm(
        desc=printable(description or ""),
        total=total,
        initial=done,
        unit=unit,
        leave=False,
        delay=1,
        mininterval=0.2 if interactive else 10,
        disable=description is None or os.environ.get("RANK", "0") != "0",
    )
