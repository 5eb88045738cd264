"""The page's charts on one sheet, as PNG or PDF."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from everlearn.console import printable
from everlearn.errors import InputError
from everlearn.palette import MUTED, save, styled
from everlearn.report import details, words
from everlearn.report.drawing import STYLE, WIDTH, Canvas, Panel, add_text, fit
from everlearn.report.groups import Group
from everlearn.report.overview import overview

_MARGIN, _GAP = 18, 30
_PIXELS_A_POINT, _MOST_PIXELS = 2.5, 40e6


def write_figure(groups: Sequence[Group], name: str, path: Path) -> None:
    blocks = [block for group in groups for block in _blocks(group, name) if block[2]]
    if not blocks:
        raise InputError(f"These runs lack the scores for the {name} figure. Choose another with --figure.")
    most = max(len(panels) for *_, panels in blocks)
    across = min(most, 2 if most <= 4 else 3 if most <= 9 else 4)
    width = 2 * _MARGIN + across * (WIDTH + _GAP) - _GAP
    rows = []
    for title, note, panels in blocks:
        rows.append([_heading(title, note, width - 2 * _MARGIN)])
        rows += [panels[start : start + across] for start in range(0, len(panels), across)]
    heights = [round(max(panel.height for panel in row)) + _MARGIN for row in rows]
    height = _MARGIN + sum(heights)
    with styled(STYLE, "The HTML page"):
        figure = Figure((width / 72, height / 72))
        points = figure.add_gridspec(height, width)
        for index, row in enumerate(rows):
            for column, panel in enumerate(row):
                left, top = _MARGIN + column * (WIDTH + _GAP), _MARGIN + sum(heights[:index])
                panel.draw(figure.add_subfigure(points[top : top + round(panel.height), left : left + WIDTH]))
        save(figure, path, 72 * min(_PIXELS_A_POINT, (_MOST_PIXELS / (width * height)) ** 0.5, 60_000 / height))


def _blocks(group: Group, name: str) -> list[tuple[str, str, list[Panel]]]:
    """A title, a note and the panels under them, for the group or for each of its orders."""
    title, conditions = words.title(group), words.conditions(group)
    if any(any(stage.estimated) for run in group.runs for stage in run.stages):
        conditions += " ~ marks an estimate."
    if name == "overview":
        return [(title, conditions, overview(group))]
    chart, heading, guide = details.CHARTS[name]
    return [
        (f"{heading}: {order}", f"{title}. {conditions} {guide}", panels)
        for order, panels in details.by_order(chart, group).items()
    ]


def _heading(title: str, note: str, room: float) -> Panel:
    lines = textwrap.wrap(printable(note), int(room / 5.6))

    def draw(canvas: Canvas) -> None:
        add_text(canvas, 0, 8, fit(title, room, 17), size=15, weight="bold")
        for index, line in enumerate(lines):
            add_text(canvas, 0, 28 + 14 * index, line, color=MUTED)

    return Panel(title, 18 + 14 * len(lines), draw)
