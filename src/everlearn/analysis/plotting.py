"""The look that the figures share, and their two building blocks: a grid of panels and a heat map."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from everlearn.console import printable
from everlearn.palette import GRID, INK, MUTED

MARKERS = "os^DvPX*"  # one more than the colours, so that 56 tasks each get a pair of their own
SHADES = colormaps["Blues"].with_extremes(bad="#d9d9d9")
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
_LEAST_WIDTH, _MOST_NUMBERED = 6.5, 20


def short(name: str, most: int = 22) -> str:
    """A long name loses its middle, because names often differ only at the end."""
    name = printable(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def room(names: Sequence[str]) -> float:
    """Inches that the longest of these takes as a tick's label."""
    return 0.075 * max(len(short(name)) for name in names)


def sheet(
    title: str,
    note: str,
    panels: int,
    size: tuple[float, float],
    *,
    across: int = 4,
    margin: tuple[float, float] = (0.6, 0.5),
) -> tuple[Figure, list[Any]]:
    """Panels of about `size` inches under a title and a note, with a `margin` for their labels."""
    down = math.ceil(panels / across)
    across = math.ceil(panels / down)
    width = max(_LEAST_WIDTH, across * size[0] + margin[0])
    lines = textwrap.wrap(note, int(width * 14.5))
    head = 0.45 + 0.16 * len(lines)
    height = down * size[1] + margin[1] + head
    figure = Figure((width, height))
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - head / height))
    figure.text(0.1 / width, 1 - 0.12 / height, title, size=12, weight="bold", va="top")
    figure.text(0.1 / width, 1 - 0.38 / height, "\n".join(lines), color=MUTED, va="top")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(panels)]


def heat_map(
    axes: Any,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    top: float,
    number: Callable[[float], str] | None = None,
    upright: bool = False,
) -> Any:
    """Shaded from 0 to `top`, and grey for NaN. A name labels one cell, or an equal run of cells."""
    image = axes.imshow(values, cmap=SHADES, vmin=0, vmax=top or 1, aspect="auto", interpolation="nearest")
    axes.spines[:].set(visible=True, color=GRID)
    axes.tick_params(which="both", length=0)
    for axis, names, cells in ((axes.yaxis, rows, values.shape[0]), (axes.xaxis, columns, values.shape[1])):
        run = cells / max(1, len(names))
        axis.set_ticks((np.arange(len(names)) + 0.5) * run - 0.5, [short(name) for name in names])
        if names and run > 1:
            axis.set_ticks(np.arange(1, len(names)) * run - 0.5, minor=True)
            axis.grid(which="minor", color=MUTED, linewidth=0.5)
    for label in () if upright else axes.get_xticklabels():
        label.set(rotation=45, ha="right", rotation_mode="anchor")
    for (row, column), value in np.ndenumerate(values):
        if number and max(values.shape) <= _MOST_NUMBERED and not math.isnan(value):
            colour = "white" if value > 0.6 * (top or 1) else INK
            axes.text(column, row, number(value), ha="center", va="center", size=7.5, color=colour)
    return image


def highest(values: np.ndarray) -> float:
    return float(np.nan_to_num(values).max())
