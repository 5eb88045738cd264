"""Helpers that the report's charts share. Lengths are in points, and figures are laid out at one pixel per point."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from everlearn.console import printable
from everlearn.palette import GRID, MUTED

WIDTH = 360
"""The width of every panel. It fits a phone at full size, and panels stand side by side where there is room."""
STYLE = {
    "figure.dpi": 72,
    "font.family": "DejaVu Sans",
    "svg.fonttype": "none",  # keep text as text, for the browser to render in its own font
    "axes.axisbelow": True,
    "axes.labelsize": 11,
    "axes.labelpad": 8,
    "axes.facecolor": "none",
    "grid.color": GRID,
    "grid.linewidth": 1,
    "lines.markeredgewidth": 1.3,
    "lines.solid_capstyle": "butt",
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad"), 6),
    **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor", "axes.labelcolor"), MUTED),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    **{f"axes.spines.{side}": False for side in ("left", "top", "right", "bottom")},
}

Canvas = Figure | SubFigure


@dataclass(frozen=True)
class Panel:
    """A chart that can draw itself on a figure (for the HTML page) or on a subfigure (for a PNG or PDF)."""

    description: str
    """The alternative text, for screen readers."""
    height: float
    draw: Callable[[Canvas], None]


def add_axes(canvas: Canvas, left: float, top: float, right: float, bottom: float, **options: Any) -> Axes:
    """Add axes with fixed margins. A layout engine would take twice as long, and a page can have 100 panels."""
    width, height = canvas.bbox.size
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (top + bottom) / height
    return canvas.add_axes(box, **options)


def add_text(canvas: Canvas, left: float, top: float, text: str, **style: Any) -> None:
    """Place text at these distances from the canvas's top left corner."""
    canvas.text(left / canvas.bbox.width, 1 - top / canvas.bbox.height, text, va="center_baseline", **style)


def set_axis_range(axes: Axes, name: Literal["x", "y"], values: Sequence[float], min_span: float = 4) -> None:
    """Make an axis run between round ticks that enclose `values` and are at least `min_span` apart."""
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(values), max(*values, min(values) + min_span))
    getattr(axes, f"set_{name}ticks")(ticks, [f"{tick:g}" for tick in ticks])
    getattr(axes, f"set_{name}lim")(ticks[0], ticks[-1])
    axes.grid(axis=name)


def label_columns(axes: Axes, names: Sequence[str], size: float, vertical: bool, above: bool = False) -> None:
    """Put one name at the centre of each unit of the x axis."""
    axes.tick_params("x", labeltop=above, labelbottom=not above, labelsize=size, pad=4)
    axes.set_xticks([column + 0.5 for column in range(len(names))], names)
    if vertical:
        for label in axes.get_xticklabels():
            label.set(rotation=90, rotation_mode="anchor", va="center_baseline", ha="left" if above else "right")


def text_width(text: str, size: float = 11) -> float:
    """Estimate the width of a text in a wide sans-serif font, since the browser's font is unknown."""

    def width(char: str) -> float:
        if unicodedata.east_asian_width(char) in "WF" or char in "mwMW@%…":  # W and F: wide and full-width
            return 1.0
        if char in "iljtfr.,:;-()' /":
            return 0.37
        if char in "=+<>~#&":
            return 0.84
        return 0.72 if char.isupper() else 0.63

    return size * sum(map(width, text))


def shorten(text: str, max_width: float, size: float = 11) -> str:
    """Shorten `text` to `max_width` by cutting out its middle, because variants of a method differ at the end."""
    text = printable(text)
    if text_width(text, size) <= max_width:
        return text
    keep = min(len(text), int(3 * max_width / size))  # an upper bound: every character is over size / 3 wide
    while keep > 2 and text_width(text[: (keep + 1) // 2] + "…" + text[-(keep // 2) :], size) > max_width:
        keep -= 1
    return text[: (keep + 1) // 2] + "…" + text[len(text) - keep // 2 :]
