"""The charts of the HTML page, arranged in one PNG or PDF figure."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from everlearn.caller import argument
from everlearn.console import printable
from everlearn.errors import InputError
from everlearn.palette import MUTED, figure_style, save_figure
from everlearn.report import method_charts, prose
from everlearn.report.drawing import STYLE, WIDTH, Canvas, Panel, add_text, shorten
from everlearn.report.groups import Group
from everlearn.report.overview import overview_panels

_MARGIN, _GAP = 18, 30
_PIXELS_PER_POINT = 2.5
_MAX_PIXELS, _MAX_HEIGHT_PIXELS = 40e6, 60_000


class _Block(NamedTuple):
    """A heading and the panels under it."""

    title: str
    note: str
    panels: list[Panel]


def write_figure(groups: Sequence[Group], name: str, path: Path) -> None:
    blocks = [block for group in groups for block in _blocks(group, name) if block.panels]
    if not blocks:
        message = f"These runs lack the scores for the {name} figure. Choose another with {argument('figure')}."
        raise InputError(message, argument="figure")
    max_panels = max(len(block.panels) for block in blocks)
    n_columns = min(max_panels, 2 if max_panels <= 4 else 3 if max_panels <= 9 else 4)
    width = 2 * _MARGIN + n_columns * (WIDTH + _GAP) - _GAP
    rows = []
    for title, note, panels in blocks:
        rows.append([_heading(title, note, width - 2 * _MARGIN)])
        rows += [panels[start : start + n_columns] for start in range(0, len(panels), n_columns)]
    heights = [round(max(panel.height for panel in row)) + _MARGIN for row in rows]
    height = _MARGIN + sum(heights)
    with figure_style(STYLE, text_alternative="The HTML page"):
        figure = Figure((width / 72, height / 72))
        grid = figure.add_gridspec(height, width)  # one cell per point
        for index, row in enumerate(rows):
            for column, panel in enumerate(row):
                left, top = _MARGIN + column * (WIDTH + _GAP), _MARGIN + sum(heights[:index])
                panel.draw(figure.add_subfigure(grid[top : top + round(panel.height), left : left + WIDTH]))
        scale = min(_PIXELS_PER_POINT, (_MAX_PIXELS / (width * height)) ** 0.5, _MAX_HEIGHT_PIXELS / height)
        save_figure(figure, path, dpi=72 * scale)


def _blocks(group: Group, name: str) -> list[_Block]:
    """Return one block for the overview, or one for each task order for the other figures."""
    title, conditions = prose.title(group), prose.conditions(group)
    if group.has_estimates:
        conditions += " ~ marks an estimate."
    if name == "overview":
        return [_Block(title, conditions, overview_panels(group))]
    chart, heading, guide = method_charts.CHARTS[name]
    return [
        _Block(f"{heading}: {order}", f"{title}. {conditions} {guide}", panels)
        for order, panels in method_charts.panels_by_order(chart, group).items()
    ]


def _heading(title: str, note: str, max_width: float) -> Panel:
    lines = textwrap.wrap(printable(note), int(max_width / 5.6))

    def draw(canvas: Canvas) -> None:
        add_text(canvas, 0, 8, shorten(title, max_width, 17), size=15, weight="bold")
        for index, line in enumerate(lines):
            add_text(canvas, 0, 28 + 14 * index, line, color=MUTED)

    return Panel(title, 18 + 14 * len(lines), draw)
