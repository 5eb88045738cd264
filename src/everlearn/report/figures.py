"""The page's charts as PNG or PDF, painted by matplotlib."""

import logging
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from everlearn.errors import InputError, require
from everlearn.palette import MUTED, WHITE
from everlearn.report import details, words
from everlearn.report.drawing import WIDTH, Box, Dot, Line, Panel, Shape, Text, fit
from everlearn.report.groups import Group
from everlearn.report.overview import overview
from everlearn.terminal import printable

log = logging.getLogger(__name__)

_MARGIN, _GAP = 18, 30
_PIXELS_A_UNIT, _MOST_PIXELS = 2.5, 40e6


def write_figure(groups: Sequence[Group], name: str, path: Path) -> None:
    """One sheet, with a block for each group or order. A unit of the drawing is a point."""
    matplotlib = require("matplotlib", "figures", "Writing a figure")
    blocks = [block for group in groups for block in _blocks(group, name) if block[2]]
    if not blocks:
        raise InputError(f"These runs lack the scores for the {name} figure. Choose another with --figure.")
    most = max(len(panels) for *_, panels in blocks)
    across = min(most, 2 if most <= 4 else 3 if most <= 9 else 4)
    width = 2 * _MARGIN + across * (WIDTH + _GAP) - _GAP
    placed, height = _lay_out(blocks, across, width)

    figure = require("matplotlib.figure", "figures", "Writing a figure").Figure((width / 72, height / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    for layer, shape in enumerate(placed):
        _paint(axes, shape, layer)
    dpi = 72 * min(_PIXELS_A_UNIT, (_MOST_PIXELS / (width * height)) ** 0.5, 60_000 / height)
    # Publishers refuse Type 3 fonts, and without a date the same runs give the same file.
    metadata = {"CreationDate": None} if path.suffix.lower() == ".pdf" else None
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure.savefig(path, dpi=dpi, facecolor=WHITE, metadata=metadata)
    if any("missing from" in str(warning.message) for warning in caught):
        log.warning("matplotlib's font lacks some characters of the names. The HTML page shows them all.")


Block = tuple[str, str, list[Panel]]  # a title, a note and the panels under them


def _blocks(group: Group, name: str) -> list[Block]:
    title, conditions = words.title(group), words.conditions(group)
    if any(any(stage.estimated) for run in group.runs for stage in run.stages):
        conditions += " ~ marks an estimate."
    if name == "overview":
        return [(title, conditions, overview(group))]
    chart, heading, guide = details.CHARTS[name]
    return [
        (f"{heading}: {order}", f"{title}. {conditions} {guide}", details.panels(chart, group, order))
        for order in group.orders
    ]


def _lay_out(blocks: Sequence[Block], across: int, width: float) -> tuple[list[Shape], float]:
    placed: list[Shape] = []
    room, y = width - 2 * _MARGIN, float(_MARGIN)
    for title, note, panels in blocks:
        placed.append(Text(_MARGIN, y + 8, fit(title, room, 17), size=15, bold=True))
        y += 28
        for line in textwrap.wrap(printable(note), int(room / 5.6)):
            placed.append(Text(_MARGIN, y, line, size=10, colour=MUTED))
            y += 14
        y += 8
        for start in range(0, len(panels), across):
            row = panels[start : start + across]
            for column, panel in enumerate(row):
                placed += [_moved(shape, _MARGIN + column * (WIDTH + _GAP), y) for shape in panel.shapes]
            y += max(panel.height for panel in row) + _MARGIN
    return placed, y


def _moved(shape: Shape, right: float, down: float) -> Shape:
    if isinstance(shape, Line):
        return replace(shape, points=[(x + right, y + down) for x, y in shape.points])
    return replace(shape, x=shape.x + right, y=shape.y + down)


def _paint(axes: Any, shape: Shape, layer: int) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Circle, Rectangle

    style: dict[str, Any] = {"zorder": layer, "color": shape.colour}
    if isinstance(shape, Line):
        xs, ys = [x for x, _ in shape.points], [y for _, y in shape.points]
        dashes: Any = (0, (3 / shape.width,) * 2) if shape.dashed else "-"
        axes.add_artist(Line2D(xs, ys, linewidth=shape.width, linestyle=dashes, solid_capstyle="butt", **style))
    elif isinstance(shape, Box):
        axes.add_artist(Rectangle((shape.x, shape.y), shape.width, shape.height, linewidth=0, **style))
    elif isinstance(shape, Dot):
        dot = Circle((shape.x, shape.y), shape.radius, linewidth=1.3, **style)
        dot.set_facecolor(WHITE if shape.hollow else shape.colour)
        axes.add_artist(dot)
    else:
        axes.text(
            shape.x,
            shape.y,
            shape.text,
            size=shape.size,
            weight="bold" if shape.bold else "normal",
            ha={"start": "left", "middle": "center", "end": "right"}[shape.anchor],
            va="center_baseline",
            rotation=shape.angle,
            rotation_mode="anchor",
            parse_math=False,  # a name with two dollar signs is still a name
            usetex=False,
            **style,
        )
