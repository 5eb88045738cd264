"""The look of every figure, in reports and analyses alike."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

INK, MUTED, GRID, BAND = "#1c2430", "#5b6675", "#e2e6ec", "#f3f5f8"
# Okabe and Ito's palette, for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
BLUE, ORANGE = COLOURS[:2]
_SHARED: Any = {
    "text.parse_math": False,  # a name with two dollar signs is still a name
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.color": INK,
    "legend.frameon": False,
}


@contextmanager
def styled(style: Any, all_characters_in: str | None = None) -> Iterator[None]:
    """Draw in `style`, whatever the user's matplotlibrc says, with at most one warning of missing characters."""
    with matplotlib.style.context(["default", _SHARED, style]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if all_characters_in and any("missing from" in str(warning.message) for warning in caught):
        message = "matplotlib's font lacks some characters of the names. %s has them all."
        logging.getLogger(__name__).warning(message, all_characters_in)


def save(figure: Figure, path: Path, dpi: float) -> None:
    # Without a date, the same numbers give the same file.
    figure.savefig(path, dpi=dpi, metadata={"CreationDate": None} if path.suffix.lower() == ".pdf" else None)
