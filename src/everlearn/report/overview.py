"""The two charts that hold all the methods of a group. Each shows forgetting only beside learning."""

import numpy as np

from everlearn.palette import BLUE, INK, MUTED, ORANGE
from everlearn.report.drawing import WIDTH, Canvas, Panel, add_axes, add_text, cover, fit, text_width
from everlearn.report.groups import Entry, Group
from everlearn.report.labels import label_points
from everlearn.report.words import points

_MOST_NAMED = 8
"""With more methods than this, points carry their rank instead of their name."""
_LEAST_SPAN = 5
"""Points along an axis, so that a tenth of a point never looks like a gulf."""
_HELPED = "*"


def overview(group: Group) -> list[Panel]:
    entries = [entry for entry in group.entries if entry.figures["fp"]]
    if not entries:
        return []
    numbered = len(group.entries) > _MOST_NAMED
    first = ranking(entries, numbered)
    staged = {rank: entry for rank, entry in enumerate(entries, 1) if entry.figures["forget"]}
    return [first, trade_off(staged, numbered, min(max(first.height, 250), 420))] if len(staged) > 1 else [first]


def ranking(entries: list[Entry], numbered: bool) -> Panel:
    """For each method, a line from its learned score to its final one."""
    names = [f"{rank}. " * numbered + _name(entry, 128 if numbered else 140) for rank, entry in enumerate(entries, 1)]
    rows, final, learned = range(len(entries)), _means(entries, "fp"), _means(entries, "ap")
    runs = [(run.summary()["fp"], row) for row in rows if len(entries[row].runs) > 1 for run in entries[row].runs]
    helped = any(entry.help for entry in entries)
    left, bottom = max(map(text_width, names)) + 14, 24 + 18 * helped
    row_height = max(21, min(160 // len(entries), 36))
    height = 50 + row_height * len(entries) + bottom

    def draw(canvas: Canvas) -> None:
        add_text(canvas, 0, 10, "Final score, and what was lost", size=13, weight="bold")
        axes = add_axes(canvas, left, 50, 46, bottom, ylim=(len(entries) - 0.5, -0.5))
        axes.plot(final, rows, "o", color=BLUE, markersize=6.8, zorder=4, clip_on=False, label="final")
        axes.plot(learned, rows, "o", color=MUTED, mfc="white", markersize=9, clip_on=False, label="just learned")
        axes.hlines(rows, final, np.maximum(final, learned), ORANGE, linewidth=2.5, zorder=1, label="forgot")
        axes.hlines(rows, final, np.minimum(final, learned), MUTED, linewidth=2.5, zorder=1)
        if runs:
            axes.plot(*np.array(runs).T, "|", color=BLUE, ms=13, mew=0.8, clip_on=False, label="one run's final")
        cover(axes, "x", _wide(*axes.dataLim.intervalx))
        axes.set_yticks(rows, names, ha="left", size=11, color=INK)
        axes.tick_params("y", pad=left, gridOn=True, grid_linestyle=(0, (3, 3)))
        for row, entry in enumerate(entries):
            score = "~" * entry.estimated + points(entry.mean("fp"))
            add_text(canvas, WIDTH, 50 + row_height * (row + 0.5), score, size=11, weight="bold", ha="right")
        spacing = {"borderpad": 0, "handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1.1}
        canvas.legend(loc=(0, 1 - 37 / height), ncols=4, fontsize=11, labelcolor=MUTED, **spacing)
        if helped:
            add_text(canvas, 0, height - 10, f"{_HELPED} given old examples, or told each input's task", color=MUTED)

    return Panel("The final and the learned score of each method", height, draw)


def trade_off(by_rank: dict[int, Entry], numbered: bool, height: float) -> Panel:
    """Learning against forgetting. A method that learns nothing forgets nothing, and this shows it."""
    learned, forgot = (_means(list(by_rank.values()), key) for key in ("ap", "forget"))
    names = [
        "~" * entry.estimated + (f"{rank}{_HELPED * bool(entry.help)}" if numbered else _name(entry, 130, 10))
        for rank, entry in by_rank.items()
    ]

    def draw(canvas: Canvas) -> None:
        add_text(canvas, 0, 10, "Learning against forgetting", size=13, weight="bold")
        guide = "Lower right is best." + " Numbers are ranks by final score." * numbered
        add_text(canvas, 0, 31, guide, size=11, color=MUTED)
        axes = add_axes(canvas, 44, 47, 12, 42, xlabel="Learned (AP)", ylabel="Forgot")
        axes.axhline(0, color=MUTED, linewidth=0.6, clip_on=False)
        axes.plot(learned, forgot, "o", color=BLUE, markersize=6.8, zorder=4, clip_on=False)
        cover(axes, "x", _padded(*_wide(*learned)))
        cover(axes, "y", _padded(0, _LEAST_SPAN, *forgot))
        label_points(axes, np.column_stack([learned, forgot]), names)

    return Panel("Each method's learned score against how much it forgot", height, draw)


def _means(entries: list[Entry], key: str) -> np.ndarray:
    return np.array([entry.mean(key) for entry in entries], dtype=float)


def _name(entry: Entry, room: float, size: float = 11) -> str:
    return fit(entry.label, room, size) + _HELPED * bool(entry.help)


def _wide(*scores: float) -> list[float]:
    return [*scores, max(0, max(scores) - _LEAST_SPAN)]


def _padded(*values: float) -> list[float]:
    """With room for a label beyond the highest."""
    return [*values, max(values) + 0.04 * (max(values) - min(values))]
