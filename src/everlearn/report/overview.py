"""The two charts that show all the methods of a group. Both show forgetting together with learning."""

import numpy as np

from everlearn.palette import BLUE, INK, MUTED, ORANGE
from everlearn.report.drawing import WIDTH, Canvas, Panel, add_axes, add_text, set_axis_range, shorten, text_width
from everlearn.report.formatting import format_score, mark_estimate
from everlearn.report.groups import Group, MethodRuns
from everlearn.report.point_labels import label_points

_MAX_NAMED_POINTS = 8  # with more methods, a point is labelled with its rank instead of its name
_MIN_AXIS_SPAN = 5  # in score points, so that a tiny difference does not look large
_ADVANTAGE_MARK = "*"


def overview_panels(group: Group) -> list[Panel]:
    """Return the ranking and, if at least two methods have a forgetting score, the trade-off chart."""
    methods = [method for method in group.methods if method.metrics["fp"]]
    if not methods:
        return []
    numbered = len(group.methods) > _MAX_NAMED_POINTS
    ranking = _ranking(methods, numbered)
    by_rank = {rank: method for rank, method in enumerate(methods, 1) if method.metrics["forget"]}
    if len(by_rank) < 2:
        return [ranking]
    return [ranking, _trade_off(by_rank, numbered, height=min(max(ranking.height, 250), 420))]


def _ranking(methods: list[MethodRuns], numbered: bool) -> Panel:
    """Draw a row for each method, with a line from its learned score (AP) to its final score (FP)."""
    names = [_short_name(method, 128 if numbered else 140) for method in methods]
    if numbered:
        names = [f"{rank}. {name}" for rank, name in enumerate(names, 1)]
    rows, final, learned = range(len(methods)), _means(methods, "fp"), _means(methods, "ap")
    runs = [(run.summary()["fp"], row) for row in rows if len(methods[row].runs) > 1 for run in methods[row].runs]
    has_footnote = any(method.advantages for method in methods)
    left, bottom = max(map(text_width, names)) + 14, 42 if has_footnote else 24
    row_height = max(21, min(160 // len(methods), 36))
    height = 50 + row_height * len(methods) + bottom

    def draw(canvas: Canvas) -> None:
        add_text(canvas, 0, 10, "Final score, and what was lost", size=13, weight="bold")
        axes = add_axes(canvas, left, 50, 46, bottom, ylim=(len(methods) - 0.5, -0.5))
        axes.plot(final, rows, "o", color=BLUE, markersize=6.8, zorder=4, clip_on=False, label="final")
        axes.plot(learned, rows, "o", color=MUTED, mfc="white", markersize=9, clip_on=False, label="just learned")
        axes.hlines(rows, final, np.maximum(final, learned), ORANGE, linewidth=2.5, zorder=1, label="forgot")
        axes.hlines(rows, final, np.minimum(final, learned), MUTED, linewidth=2.5, zorder=1)
        if runs:
            axes.plot(*np.array(runs).T, "|", color=BLUE, ms=13, mew=0.8, clip_on=False, label="one run's final")
        set_axis_range(axes, "x", _with_min_span(*axes.dataLim.intervalx))
        axes.set_yticks(rows, names, ha="left", size=11, color=INK)
        axes.tick_params("y", pad=left, gridOn=True, grid_linestyle=(0, (3, 3)))
        for row, method in enumerate(methods):
            score = mark_estimate(format_score(method.mean("fp")), method.estimated)
            add_text(canvas, WIDTH, 50 + row_height * (row + 0.5), score, size=11, weight="bold", ha="right")
        spacing = {"borderpad": 0, "handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1.1}
        canvas.legend(loc=(0, 1 - 37 / height), ncols=4, fontsize=11, labelcolor=MUTED, **spacing)
        if has_footnote:
            footnote = f"{_ADVANTAGE_MARK} given old examples, or told each input's task"
            add_text(canvas, 0, height - 10, footnote, color=MUTED)

    return Panel("The final and the learned score of each method", height, draw)


def _trade_off(by_rank: dict[int, MethodRuns], numbered: bool, height: float) -> Panel:
    """Plot forgetting against learning, which exposes a method that forgets little only because it learns little."""
    methods = list(by_rank.values())
    learned, forgot = _means(methods, "ap"), _means(methods, "forget")
    names = []
    for rank, method in by_rank.items():
        name = _mark_advantage(str(rank), method) if numbered else _short_name(method, 130, 10)
        names.append(mark_estimate(name, method.estimated))
    guide = "Lower right is best."
    if numbered:
        guide += " Numbers are ranks by final score."

    def draw(canvas: Canvas) -> None:
        add_text(canvas, 0, 10, "Learning against forgetting", size=13, weight="bold")
        add_text(canvas, 0, 31, guide, size=11, color=MUTED)
        axes = add_axes(canvas, 44, 47, 12, 42, xlabel="Learned (AP)", ylabel="Forgot")
        axes.axhline(0, color=MUTED, linewidth=0.6, clip_on=False)
        axes.plot(learned, forgot, "o", color=BLUE, markersize=6.8, zorder=4, clip_on=False)
        set_axis_range(axes, "x", _with_headroom(*_with_min_span(*learned)))
        set_axis_range(axes, "y", _with_headroom(0, _MIN_AXIS_SPAN, *forgot))
        label_points(axes, np.column_stack([learned, forgot]), names)

    return Panel("Each method's learned score against how much it forgot", height, draw)


def _means(methods: list[MethodRuns], metric: str) -> np.ndarray:
    return np.array([method.mean(metric) for method in methods], dtype=float)


def _short_name(method: MethodRuns, max_width: float, size: float = 11) -> str:
    return _mark_advantage(shorten(method.label, max_width, size), method)


def _mark_advantage(text: str, method: MethodRuns) -> str:
    return text + _ADVANTAGE_MARK if method.advantages else text


def _with_min_span(*scores: float) -> list[float]:
    """Add a value below the scores, so that an axis that includes them all is not too short."""
    return [*scores, max(0, max(scores) - _MIN_AXIS_SPAN)]


def _with_headroom(*values: float) -> list[float]:
    """Add a value above the highest, to leave space for its label."""
    return [*values, max(values) + 0.04 * (max(values) - min(values))]
