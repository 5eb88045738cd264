"""Charts of one method on one task order, averaged over its seeds."""

import math
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from everlearn.palette import BAND, BLUE, GRID, MUTED
from everlearn.report.drawing import (
    WIDTH,
    Canvas,
    Panel,
    add_axes,
    add_text,
    label_columns,
    set_axis_range,
    shorten,
    text_width,
)
from everlearn.report.formatting import format_score, mark_estimate
from everlearn.report.groups import Group, mean_or_none
from everlearn.report.runs import Run

_WHITE_TEXT_ABOVE = 77  # the cells of higher scores are too dark for black text

ChartFunction = Callable[[str, list[Run]], Panel | None]
"""Takes a method's label and its runs on one order. Returns None if there is nothing to show."""


def panels_by_order(chart: ChartFunction, group: Group) -> dict[str, list[Panel]]:
    """Make the chart for every method on every task order. Orders that have no panel are left out."""
    panels: dict[str, list[Panel]] = {}
    for order in group.orders:
        for method in group.methods:
            runs = method.runs_on(order)
            if runs and (panel := chart(method.label, _with_same_stages(runs))):
                panels.setdefault(order, []).append(panel)
    return panels


def _with_same_stages(runs: list[Run]) -> list[Run]:
    """Keep the runs whose stages match the first run's. A run that learned a task twice has more stages."""
    layouts = [[stage.tasks for stage in run.stages] for run in runs]
    return [run for run, layout in zip(runs, layouts, strict=True) if layout == layouts[0]]


def _mean_scores(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean scores (NaN where missing) and a mask of the estimated ones.

    Both have the shape (1 + stages, tasks), and row 0 is the untrained model.
    """
    scores = [[[task.base for task in run.tasks], *(stage.scores for stage in run.stages)] for run in runs]
    estimated = [[[False] * len(run.tasks), *(stage.estimated for stage in run.stages)] for run in runs]
    return np.apply_along_axis(fmean, 0, np.array(scores, dtype=float)), np.any(estimated, axis=0)


def _stage_names(run: Run) -> list[str]:
    return [stage.tasks[0] if len(stage.tasks) == 1 else "all tasks" for stage in run.stages]


def _add_title(canvas: Canvas, label: str, runs: list[Run]) -> None:
    fp, ap = (mean_or_none(run.summary()[key] for run in runs) for key in ("fp", "ap"))
    parts = []
    if ap is not None:
        parts.append(f"learned {format_score(ap)}")
    if fp is not None:
        parts.append(f"final {mark_estimate(format_score(fp), any(run.estimated for run in runs))}")
    outcome = ", ".join(parts)
    add_text(canvas, 0, 10, shorten(label, WIDTH - text_width(outcome) - 8, 13.8), size=12, weight="bold")
    add_text(canvas, WIDTH, 10, outcome, size=11, ha="right", color=MUTED)


def matrix(label: str, runs: list[Run]) -> Panel:
    """Draw the score matrix as a heat map, with a row for each stage and a column for each task."""
    run, (scores, estimated) = runs[0], _mean_scores(runs)
    first_row = 0 if any(task.base is not None for task in run.tasks) else 1
    size, max_width, row_height = (9, 62, 17) if len(run.tasks) > 8 else (11, 90, 26)
    names = [shorten(name, max_width, size) for name in ["untrained", *_stage_names(run)][first_row:]]
    left = max(text_width(name, size) for name in names) + 8
    width = (WIDTH - left) / len(run.tasks)
    vertical = any(text_width(name, size) > width - 3 for name in run.names) and width < 60
    column_names = [shorten(name, 70 if vertical else width - 3, size) for name in run.names]
    top = 28 + round(max(text_width(head, size) for head in column_names) if vertical else 14)

    def draw(canvas: Canvas) -> None:
        _add_title(canvas, label, runs)
        axes = add_axes(canvas, left, top, 0, 4, ylim=(len(scores), first_row))
        # YlGnBu darkens steadily, which suits colour-blind readers. `vmax` skips its nearly black last eighth.
        axes.pcolor(scores, cmap="YlGnBu", vmin=0, vmax=100 * 8 / 7, edgecolors="white", linewidth=1, snap=False)
        label_columns(axes, column_names, size, vertical, above=True)
        axes.set_yticks(np.arange(first_row, len(scores)) + 0.5, names, size=size)
        for (row, column), score in np.ndenumerate(scores):
            if not math.isnan(score):
                learned = row > 0 and run.names[column] in run.stages[row - 1].tasks
                number = format_score(float(score)) if width > 42 else f"{score:.0f}"
                text = mark_estimate(number, bool(estimated[row, column]))
                axes.text(column + 0.5, row + 0.5, text, ha="center", va="center_baseline").set(
                    size=round(min(size, (width - 2) / text_width(text, 1.12 if learned else 1)), 1),
                    color="white" if score > _WHITE_TEXT_ABOVE else "black",
                    weight="bold" if learned else "normal",
                )

    return Panel(f"The score matrix of {label} on {run.order}", top + row_height * len(names) + 4, draw)


def curves(label: str, runs: list[Run]) -> Panel | None:
    """Plot each task's score over the stages in its own small axes, since 15 colours would be hard to tell apart."""
    run, (scores, estimated) = runs[0], _mean_scores(runs)
    if len(run.stages) == 1:
        return None
    n_columns = min(len(run.tasks), 4 if len(run.tasks) not in (5, 6, 9) else 3)
    width, cell_height = (WIDTH + 8) / n_columns, 92 if len(run.tasks) <= 4 else 68
    height = 24 + cell_height * math.ceil(len(run.tasks) / n_columns)

    def draw(canvas: Canvas) -> None:
        _add_title(canvas, label, runs)
        for column, name in enumerate(run.names):
            left, top = width * (column % n_columns), 24 + cell_height * (column // n_columns)
            final = scores[-1, column]
            final_text = "" if math.isnan(final) else mark_estimate(f"{final:.0f}", estimated[-1, column])
            add_text(canvas, left, top + 8, shorten(name, width - 14 - text_width(final_text), 10), color=MUTED)
            add_text(canvas, left + width - 8, top + 8, final_text, ha="right", weight="bold")
            axes = add_axes(canvas, left, top + 16, WIDTH + 8 - left - width, height - top - cell_height + 6)
            learned = max(row for row, stage in enumerate(run.stages, 1) if name in stage.tasks)
            _draw_curve(axes, scores[:, column], estimated[:, column], learned)

    return Panel(f"Each task's score over the stages of {label} on {run.order}", height, draw)


def _draw_curve(axes: Axes, scores: np.ndarray, estimated: np.ndarray, learned: int) -> None:
    """Draw the scores of a task that was learned at stage `learned`. Unmeasured parts are dashed."""
    last = len(scores) - 1
    axes.set(xlim=(-0.07 * last, 1.07 * last), ylim=(-10, 110), xticks=[], yticks=[], facecolor=BAND)
    axes.axhline(50, color=GRID, linewidth=1)
    measured = np.flatnonzero(~np.isnan(scores))
    before = measured[measured < learned]
    if before.size and learned in measured:  # stay flat until its stage, since no earlier rise was measured
        axes.plot([*before, learned - 1, learned], scores[[*before, before[-1], learned]], MUTED, lw=1, dashes=(3, 3))
    for start, end in pairwise(measured[measured >= learned]):
        style = (0, (1.5, 1.5)) if estimated[end] or end > start + 1 else "-"
        axes.plot([start, end], scores[[start, end]], color=BLUE, linewidth=2, linestyle=style)
    axes.plot(learned, scores[learned], "o", color=BLUE, markerfacecolor="white", markersize=5.2)


def losses(label: str, runs: list[Run]) -> Panel | None:
    """Plot the training loss, with an equal width for each stage."""
    run = runs[0]
    series = [
        [fmean(values) for values in zip(*(member.stages[row].losses for member in runs), strict=False)]
        for row in range(len(run.stages))
    ]
    if not any(series):
        return None
    width = (WIDTH - 34) / len(series)
    vertical = width < 50
    size, max_width, bottom = (9, 56, 64) if vertical else (10, width - 4, 22)

    def draw(canvas: Canvas) -> None:
        _add_title(canvas, label, runs)
        axes = add_axes(canvas, 34, 30, 0, bottom, xlim=(0, len(series)))
        for row, values in enumerate(series):
            if row % 2 == 0:
                axes.axvspan(row, row + 1, color=BAND, linewidth=0, zorder=0)
            positions = row + (np.arange(len(values)) + 0.5) / len(values)
            axes.plot(positions, values, "." if len(values) == 1 else "-", color=BLUE, clip_on=False)
        set_axis_range(axes, "y", [0, *(value for values in series for value in values)], min_span=0.01)
        label_columns(axes, [shorten(name, max_width, size) for name in _stage_names(run)], size, vertical)

    return Panel(f"The training loss of {label} on {run.order}", 122 + bottom, draw)


CHARTS: dict[str, tuple[ChartFunction, str, str]] = {
    "matrix": (
        matrix,
        "Score matrices",
        "A row holds the scores after one stage; darker is higher. Bold marks the task just learned, so a task is "
        "being forgotten if its column gets paler below the bold score.",
    ),
    "curves": (
        curves,
        "Each task over the stages",
        "Each frame runs from 0 to 100, and from the untrained model to the last stage. "
        "The ring is where the task was learned, and the number is its final score. A dashed part was not measured.",
    ),
    "losses": (losses, "Training loss", "Without any penalty. Each stage has the same width, whatever its steps."),
}
"""For each figure's name: the function that makes a panel, the heading, and a note on how to read it."""
