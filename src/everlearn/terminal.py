"""Progress bars, and users' text made safe for a terminal."""

import os
import sys
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out so that they cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> str:
    """Aligned columns. With `numbers`, all but the first are set to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if numbers and index else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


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
