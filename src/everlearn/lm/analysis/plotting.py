"""The style that the analysis figures share, and their two building blocks: a grid of panels and a heat map."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from everlearn.console import printable
from everlearn.palette import GRID, INK, MUTED

MARKERS = "os^DvPX*"  # one more than the colours, so that 56 tasks each get a different combination
SHADES = colormaps["Blues"].with_extremes(bad="#d9d9d9")
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
_MIN_WIDTH, _MAX_ANNOTATED_SIZE = 6.5, 20


def short_name(name: str, max_length: int = 22) -> str:
    """Cut out the middle of a long name, because names often differ only at the end."""
    name = printable(name)
    return name if len(name) <= max_length else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"


def label_width(names: Sequence[str]) -> float:
    """Estimate the width, in inches, of the longest name as a tick label."""
    return 0.075 * max(len(short_name(name)) for name in names)


def panel_grid(
    title: str,
    note: str,
    n_panels: int,
    size: tuple[float, float],
    *,
    max_columns: int = 4,
    margin: tuple[float, float] = (0.6, 0.5),
) -> tuple[Figure, list[Any]]:
    """Create a figure with a title, a note and a grid of axes of about `size` inches. `margin` is for their labels."""
    n_rows = math.ceil(n_panels / max_columns)
    n_columns = math.ceil(n_panels / n_rows)
    width = max(_MIN_WIDTH, n_columns * size[0] + margin[0])
    lines = textwrap.wrap(note, int(width * 14.5))
    header_height = 0.45 + 0.16 * len(lines)
    height = n_rows * size[1] + margin[1] + header_height
    figure = Figure((width, height))
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - header_height / height))
    figure.text(0.1 / width, 1 - 0.12 / height, title, size=12, weight="bold", va="top")
    figure.text(0.1 / width, 1 - 0.38 / height, "\n".join(lines), color=MUTED, va="top")
    return figure, [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]


def heat_map(
    axes: Any,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    vmax: float,
    format_cell: Callable[[float], str] | None = None,
    horizontal_labels: bool = False,
) -> Any:
    """Draw `values` shaded from 0 to `vmax`, with NaN in grey, and return the image.

    If an axis has fewer names than cells, each name labels an equal span of cells. `format_cell` annotates the cells
    of a small map.
    """
    image = axes.imshow(values, cmap=SHADES, vmin=0, vmax=vmax or 1, aspect="auto", interpolation="nearest")
    axes.spines[:].set(visible=True, color=GRID)
    axes.tick_params(which="both", length=0)
    for axis, names, cells in ((axes.yaxis, rows, values.shape[0]), (axes.xaxis, columns, values.shape[1])):
        cells_per_name = cells / max(1, len(names))
        axis.set_ticks((np.arange(len(names)) + 0.5) * cells_per_name - 0.5, [short_name(name) for name in names])
        if names and cells_per_name > 1:
            axis.set_ticks(np.arange(1, len(names)) * cells_per_name - 0.5, minor=True)
            axis.grid(which="minor", color=MUTED, linewidth=0.5)
    if not horizontal_labels:
        for label in axes.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")
    for (row, column), value in np.ndenumerate(values):
        if format_cell and max(values.shape) <= _MAX_ANNOTATED_SIZE and not math.isnan(value):
            colour = "white" if value > 0.6 * (vmax or 1) else INK
            axes.text(column, row, format_cell(value), ha="center", va="center", size=7.5, color=colour)
    return image


def max_value(values: np.ndarray) -> float:
    return float(np.nan_to_num(values).max())
