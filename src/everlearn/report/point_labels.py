"""Placement of the labels of a scatter plot.

adjustText is not used, because in a cluster it leaves labels beside the wrong point with no line to the right one.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from everlearn.palette import MUTED
from everlearn.report.drawing import text_width

_AMBIGUOUS_DISTANCE = 12  # a label that is closer than this to another point could be read as that point's
_ANGLES = np.radians([0, 180, 90, 270, 45, 135, 315, 225, 20, 160, 70, 110, 200, 340])  # in order of preference


def label_points(axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Greedily put each label in the nearest box with the fewest conflicts. A distant label gets a leader line."""
    anchors, to_data = axes.transData.transform(points), axes.transData.inverted().transform
    frame = Bbox(axes.bbox.get_points() + [[0, 0], [12, 6]])
    zero_y = axes.transData.transform((0, 0))[1]
    obstacles = [Bbox([anchor - 5, anchor + 5]) for anchor in anchors]  # markers, the zero line and leader lines
    obstacles.append(Bbox([[frame.x0, zero_y], [frame.x1, zero_y]]))
    placed: list[Bbox] = []

    def conflicts(box: Bbox, anchor: np.ndarray) -> tuple[bool, ...]:
        """Return one flag for each kind of conflict, the worst first, so that the tuples sort by severity."""
        other_points = anchors[(anchors != anchor).any(axis=1)]
        distances = np.hypot(*(other_points - other_points.clip(box.min, box.max)).T)
        return (
            frame.count_contains(box.corners()) < 4,
            box.count_overlaps(placed) > 0,
            box.count_overlaps(obstacles) > 0,
            any(distances < _AMBIGUOUS_DISTANCE),
            any(label.count_contains(_leader_line(anchor, box)) for label in placed),
        )

    for anchor, name in zip(anchors, names, strict=True):
        candidates = list(_candidate_boxes(anchor, text_width(name, 10) + 2))
        box = next((box for box in candidates if not any(conflicts(box, anchor))), None)
        if box is None:
            box = min(candidates, key=lambda box: conflicts(box, anchor))
        x, y = to_data(box.get_points().mean(axis=0))
        axes.text(x, y, name, ha="center", va="center_baseline")
        leader = _leader_line(anchor, box)
        if len(leader):
            axes.plot(*to_data([anchor, leader[0]]).T, color=MUTED, linewidth=0.6, clip_on=False)
        placed.append(box)
        obstacles += [Bbox([point, point]) for point in leader]


def _candidate_boxes(anchor: np.ndarray, width: float) -> Iterator[Bbox]:
    """Yield boxes for a label on rings around its point, the nearest first."""
    for distance, angle in product(range(6, 110, 8), _ANGLES):
        side = max(-1, min(1, 2 * math.cos(angle)))
        x, y = anchor + (distance * math.cos(angle) + side * width / 2, (distance + 6) * math.sin(angle))
        yield Bbox.from_bounds(x - width / 2, y - 6, width, 12)


def _leader_line(anchor: np.ndarray, box: Bbox) -> np.ndarray:
    """Sample points along the line from a label to its point. There are none if the label is too close to need one."""
    start = anchor.clip(box.min, box.max)
    length = math.dist(anchor, start)
    return np.linspace(start, anchor, int(length / 4) if length > 8 else 0, endpoint=False)
