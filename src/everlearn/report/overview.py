"""The two charts that hold all the methods of a group. Each shows forgetting only beside learning."""

import math

from everlearn.palette import BLUE, GRID, INK, MUTED, ORANGE
from everlearn.report.drawing import WIDTH, Axis, Dot, Line, Panel, Point, Text, fit, text_width
from everlearn.report.groups import Entry, Group
from everlearn.report.words import points

_ROW = 21
_MOST_NAMED = 8
"""With more methods than this, points carry their rank instead of their name."""
_LEAST_SPAN = 5
"""Points along an axis, so that a tenth of a point never looks like a gulf."""
_HELPED = "*"
_BESIDE = 12
"""A label this near to a point is read as that point's."""

Rectangle = tuple[float, float, float, float]  # left, top, right, bottom


def overview(group: Group) -> list[Panel]:
    first = ranking(group)
    panels = (first, trade_off(group, min(max(first.height, 250), 420)) if first else None)
    return [panel for panel in panels if panel]


def ranking(group: Group) -> Panel | None:
    """For each method, a line from what it learned to what it kept."""
    finals = {entry: fp for entry in group.entries if (fp := entry.mean("fp")) is not None}
    if not finals:
        return None
    numbered = len(group.entries) > _MOST_NAMED
    room = 150 if numbered else 140
    labels = [f"{rank}. " * numbered + _name(entry, room - 22 * numbered) for rank, entry in enumerate(finals, 1)]
    row = max(_ROW, min(160 / len(finals), 36))
    top, bottom = 50, 50 + row * len(finals)
    runs = {entry: [run.summary()["fp"] or 0 for run in entry.runs] for entry in finals}
    values = [*(fp for fps in runs.values() for fp in fps), *(e.mean("ap") or fp for e, fp in finals.items())]
    values.append(max(0, max(values) - _LEAST_SPAN))
    x = Axis.around(values, max(map(text_width, labels)) + 14, WIDTH - 46)
    helped = any(entry.help for entry in finals)
    panel = Panel("The final and the learned score of each method", bottom + 24 + 18 * helped)
    panel.add(Text(0, 10, "Final score, and what was lost", size=13, bold=True))
    panel.add(Dot(5, 31), Text(14, 31, "final", colour=MUTED))
    panel.add(Dot(55, 31, colour=MUTED, hollow=True), Text(64, 31, "just learned", colour=MUTED))
    panel.add(Line([(144, 31), (160, 31)], ORANGE, 2.5), Text(166, 31, "forgot", colour=MUTED))
    if any(len(fps) > 1 for fps in runs.values()):
        panel.add(Line([(217, 26), (217, 36)], BLUE), Text(224, 31, "one run's final", colour=MUTED))
    for tick in x.ticks:
        panel.add(Line([(x(tick), top - 3), (x(tick), bottom)]))
        panel.add(Text(x(tick), bottom + 11, f"{tick:g}", "middle", 10, MUTED))
    for index, (entry, fp) in enumerate(finals.items()):
        y = top + row * (index + 0.5)
        panel.add(Text(0, y, labels[index]), Line([(x.start, y), (x.end, y)], GRID, dashed=True))
        if (learned := entry.mean("ap")) is not None:
            panel.add(Line([(x(fp), y), (x(learned), y)], ORANGE if learned > fp else MUTED, 2.5))
            panel.add(Dot(x(learned), y, 4.5, MUTED, hollow=True))
        if len(entry.runs) > 1:
            panel.add(*(Line([(x(one), y - 6.5), (x(one), y + 6.5)], BLUE, 0.8) for one in runs[entry]))
        panel.add(Dot(x(fp), y, 3.4), Text(WIDTH, y, "~" * entry.estimated + points(fp), "end", bold=True))
    if helped:
        note = f"{_HELPED} given old examples, or told each input's task"
        panel.add(Text(0, bottom + 32, note, size=10, colour=MUTED))
    return panel


def _name(entry: Entry, room: float, size: float = 11) -> str:
    return fit(entry.label, room, size) + _HELPED * bool(entry.help)


def trade_off(group: Group, height: float) -> Panel | None:
    """Learning against forgetting. A method that learns nothing forgets nothing, and this shows it."""
    found = [
        (rank, entry, learned, forgot)
        for rank, entry in enumerate(group.entries, 1)
        if (learned := entry.mean("ap")) is not None and (forgot := entry.mean("forget")) is not None
    ]
    if len(found) < 2:
        return None
    scores = [learned for _, _, learned, _ in found]
    x = _padded([*scores, max(0, max(scores) - _LEAST_SPAN)], 44, WIDTH - 12)
    y = _padded([0, _LEAST_SPAN, *(forgot for *_, forgot in found)], height - 42, 47)
    numbered = len(group.entries) > _MOST_NAMED
    panel = Panel("Each method's learned score against how much it forgot", height)
    panel.add(Text(0, 10, "Learning against forgetting", size=13, bold=True))
    panel.add(Text(0, 31, "Lower right is best." + " Numbers are ranks by final score." * numbered, colour=MUTED))
    for tick in x.ticks:
        panel.add(Line([(x(tick), y.start), (x(tick), y.end)]))
        panel.add(Text(x(tick), y.start + 13, f"{tick:g}", "middle", 10, MUTED))
    for tick in y.ticks:
        panel.add(Line([(x.start, y(tick)), (x.end, y(tick))], GRID if tick else MUTED, 1 if tick else 0.6))
        panel.add(Text(x.start - 7, y(tick), f"{tick:g}", "end", 10, MUTED))
    panel.add(Text((x.start + x.end) / 2, height - 10, "Learned (AP)", "middle", colour=MUTED))
    panel.add(Text(8, (y.start + y.end) / 2, "Forgot", "middle", colour=MUTED, angle=90))
    spots = [(x(learned), y(forgot)) for *_, learned, forgot in found]
    taken = [(left - 5, top - 5, left + 5, top + 5) for left, top in spots]
    taken.append((x.start, y(0), x.end, y(0)))  # the line of no forgetting would strike a label through
    labels: list[Rectangle] = []
    for (rank, entry, *_), spot in zip(found, spots, strict=True):
        label = "~" * entry.estimated + (f"{rank}{_HELPED * bool(entry.help)}" if numbered else _name(entry, 130, 10))
        box = _free_place(spot, spots, text_width(label, 10) + 2, taken, labels, (x.start, y.end - 6, WIDTH, y.start))
        labels.append(box)
        if leader := _leader(spot, box):
            panel.add(Line([spot, leader[-1][:2]], MUTED, 0.6))
        taken += [box, *leader]
        panel.add(Text((box[0] + box[2]) / 2, (box[1] + box[3]) / 2, label, "middle", 10, INK))
    panel.add(*(Dot(*spot, 3.4) for spot in spots))
    return panel


def _padded(values: list[float], start: float, end: float) -> Axis:
    """An axis that leaves room for labels above its highest value."""
    return Axis.around([*values, max(values) + 0.04 * (max(values) - min(values))], start, end)


def _nearest(spot: Point, box: Rectangle) -> Point:
    return min(max(spot[0], box[0]), box[2]), min(max(spot[1], box[1]), box[3])


def _leader(spot: Point, box: Rectangle) -> list[Rectangle]:
    """Points along the line from `spot` to its label, as empty rectangles. A close label needs no line."""
    end = _nearest(spot, box)
    steps = int(math.dist(spot, end) / 4) if math.dist(spot, end) > 8 else 0
    along = (
        (spot[0] + (end[0] - spot[0]) * k / steps, spot[1] + (end[1] - spot[1]) * k / steps)
        for k in range(1, steps + 1)
    )
    return [(*point, *point) for point in along]


def _overlap(one: Rectangle, other: Rectangle) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _free_place(
    spot: Point, spots: list[Point], width: float, taken: list[Rectangle], labels: list[Rectangle], frame: Rectangle
) -> Rectangle:
    """The box nearest to `spot` that lies in `frame`, covers nothing, is plainly its own and has a clear line."""

    def candidate(distance: float, angle: float) -> Rectangle:
        across, up = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        side = max(-1, min(1, 2 * across))
        centre, middle = spot[0] + distance * across + side * width / 2, spot[1] - (distance + 6) * up
        return centre - width / 2, middle - 6, centre + width / 2, middle + 6

    def trouble(box: Rectangle) -> tuple[bool, ...]:
        return (
            box[0] < frame[0] or box[1] < frame[1] or box[2] > frame[2] or box[3] > frame[3],
            any(_overlap(box, label) for label in labels),
            any(_overlap(box, other) for other in taken),
            any(math.dist(other, _nearest(other, box)) < _BESIDE for other in spots if other != spot),
            any(_overlap(point, label) for point in _leader(spot, box) for label in labels),
        )

    angles = (0, 180, 90, 270, 45, 135, 315, 225, 20, 160, 70, 110, 200, 340)
    boxes = [candidate(distance, angle) for distance in range(6, 110, 8) for angle in angles]
    return next((box for box in boxes if not any(trouble(box))), None) or min(boxes, key=trouble)
