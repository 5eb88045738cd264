"""The colours and matplotlib settings of every figure, in both reports and analyses."""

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
_SHARED_STYLE: Any = {
    "text.parse_math": False,  # a name with two dollar signs must not be read as a formula
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts
    "text.color": INK,
    "legend.frameon": False,
}


@contextmanager
def figure_style(style: Any, text_alternative: str | None = None) -> Iterator[None]:
    """Apply `style` and ignore the user's matplotlibrc.

    matplotlib's warnings are suppressed. If its font lacks some characters, one message refers the user to
    `text_alternative`, an output that shows them all.
    """
    with matplotlib.style.context(["default", _SHARED_STYLE, style]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if text_alternative and any("missing from" in str(warning.message) for warning in caught):
        message = "matplotlib's font lacks some characters of the names. %s has them all."
        logging.getLogger(__name__).warning(message, text_alternative)


def save_figure(figure: Figure, path: Path, dpi: float) -> None:
    # Without a date, the same numbers give the same file.
    figure.savefig(path, dpi=dpi, metadata={"CreationDate": None} if path.suffix.lower() == ".pdf" else None)
