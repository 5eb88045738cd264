"""The figure of an item. Our values are filled or solid, and the paper's are hollow or dashed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from everlearn.lm.analysis.figures import FIGURES
from everlearn.lm.analysis.plotting import MARKERS, STYLE, heat_map, max_value, panel_grid
from everlearn.palette import BLUE, COLOURS, GRID, ORANGE, figure_style, save_figure
from everlearn.papers.items import Item
from everlearn.papers.measures import MeasuredPart, Results
from everlearn.store.files import replacing

Parts = Sequence[MeasuredPart]
_MARKS_NOTE = "A filled mark is ours, and a hollow one is the paper's."


def write_chart(item: Item, title: str, parts: Parts, results: Results, paths: Sequence[Path]) -> None:
    with figure_style(STYLE):
        if item.chart in CHARTS:
            figure = CHARTS[item.chart](item, title, parts)
        else:  # one of `analyze`'s figures, of the first run
            key, draw = FIGURES[item.chart]
            figure = draw(results.analysis(results.plan.jobs([item])[0])[key])
        for path in paths:
            with replacing(path) as temporary:
                save_figure(figure, temporary, dpi=150)


def _arrays(measured: MeasuredPart) -> tuple[np.ndarray, np.ndarray]:
    """Return our values and the paper's, each of shape (rows, columns), with NaN where one is missing."""
    published = [[cell.published for cell in row] for row in measured.part.cells]
    return np.array(measured.values, dtype=float), np.array(published, dtype=float)


def _note(item: Item, text: str) -> str:
    return text if any(cell.published is not None for cell in item.cells) else ""


def _series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": 6}


def _dots(item: Item, title: str, parts: Parts) -> Figure:
    """Draw a panel for each column, with a line for each row."""
    columns = [name for name in parts[0].part.columns if name in item.plotted or not item.plotted]
    n_rows = [len(measured.part.rows) for measured in parts]
    margin = (0.3 + 0.07 * max(len(row) for measured in parts for row in measured.part.rows), 0.1)
    note = _note(item, "A filled blue dot is ours, and an orange ring is the paper's.")
    size = (2.4, 0.9 + 0.22 * max(n_rows))
    figure, panels = panel_grid(title, note, len(parts) * len(columns), size, max_columns=len(columns), margin=margin)
    for axes, (measured, column) in zip(panels, [(part, name) for part in parts for name in columns], strict=True):
        rows = measured.part.rows
        ours, published = (values[:, measured.part.columns.index(column)] for values in _arrays(measured))
        axes.plot(ours, range(len(rows)), "o", color=BLUE)
        axes.plot(published, range(len(rows)), "o", color=ORANGE, markerfacecolor="none")
        is_first = column == columns[0]
        axes.set_yticks(range(len(rows)), rows if is_first else [])
        axes.set(xlabel=column, ylim=(len(rows) - 0.5, -0.5), xmargin=0.1)
        axes.set_title(measured.title if is_first else "", loc="left")
        axes.grid(axis="y", color=GRID)
    return figure


def _lines(item: Item, title: str, parts: Parts) -> Figure:
    """Draw a line for each row, across the columns."""
    note = _note(item, _MARKS_NOTE)
    figure, panels = panel_grid(title, note, len(parts), (4.6, 3.2), max_columns=2, margin=(1.8, 0.3))
    for axes, measured in zip(panels, parts, strict=True):
        columns = measured.part.columns
        for index, (row, ours, published) in enumerate(zip(measured.part.rows, *_arrays(measured), strict=True)):
            measured_at = np.flatnonzero(~np.isnan(ours))  # the line continues across a column that was not run
            axes.plot(measured_at, ours[measured_at], label=row, **_series_style(index))
            axes.plot(published, linestyle="--", markerfacecolor="none", **_series_style(index))
        is_crowded = sum(map(len, columns)) > 45
        axes.set_xticks(range(len(columns)), columns, **({"rotation": 45, "ha": "right"} if is_crowded else {}))
        axes.set(title=measured.title, xlabel=item.axes[0], ylabel=item.axes[1])
        axes.grid(axis="y", color=GRID)
    _add_legend(panels[min(len(panels), 2) - 1])
    return figure


def _scatter(item: Item, title: str, parts: Parts) -> Figure:
    """Draw a point for each row, at its first two columns."""
    note = _note(item, _MARKS_NOTE)
    figure, panels = panel_grid(title, note, len(parts), (4.6, 3.6), max_columns=2, margin=(1.8, 0.3))
    for axes, measured in zip(panels, parts, strict=True):
        for index, (row, ours, published) in enumerate(zip(measured.part.rows, *_arrays(measured), strict=True)):
            axes.plot(*ours[:2], linestyle="", label=row, **_series_style(index))
            axes.plot(*published[:2], linestyle="", markerfacecolor="none", **_series_style(index))
        axes.set(title=measured.title, xlabel=measured.part.columns[0], ylabel=measured.part.columns[1])
        axes.grid(color=GRID)
    _add_legend(panels[min(len(panels), 2) - 1])
    return figure


def _add_legend(axes: Any) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _heat(item: Item, title: str, parts: Parts) -> Figure:
    """Draw our values as heat maps with one colour scale."""
    figure, panels = panel_grid(title, "", len(parts), (4.2, 3.4), max_columns=2)
    vmax = max(max_value(_arrays(measured)[0]) for measured in parts)
    for axes, measured in zip(panels, parts, strict=True):
        part, format_cell = measured.part, measured.part.cells[0][0].format.format
        heat_map(
            axes,
            _arrays(measured)[0],
            part.rows,
            part.columns,
            vmax=vmax,
            format_cell=format_cell,
            horizontal_labels=True,
        )
        axes.set(title=measured.title, xlabel=item.axes[0], ylabel=item.axes[1])
    return figure


CHARTS: dict[str, Callable[[Item, str, Parts], Figure]] = {
    "dots": _dots,
    "lines": _lines,
    "scatter": _scatter,
    "heat": _heat,
}
