"""Labels for the points of a scatter plot, each where it covers nothing."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from everlearn.palette import MUTED
from everlearn.report.drawing import text_width

_BESIDE = 12
"""A label this near to a point is read as that point's."""
_ANGLES = np.radians([0, 180, 90, 270, 45, 135, 315, 225, 20, 160, 70, 110, 200, 340])


def label_points(axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Each label takes the nearest place with the least trouble, and gets a line to its point if that is far."""
    spots, to_data = axes.transData.transform(points), axes.transData.inverted().transform
    frame = Bbox(axes.bbox.get_points() + [[0, 0], [12, 6]])
    zero = axes.transData.transform((0, 0))[1]
    marks = [Bbox([spot - 5, spot + 5]) for spot in spots] + [Bbox([[frame.x0, zero], [frame.x1, zero]])]
    labels: list[Bbox] = []

    def trouble(box: Bbox, spot: np.ndarray) -> tuple[bool, ...]:
        others = spots[(spots != spot).any(axis=1)]
        return (
            frame.count_contains(box.corners()) < 4,
            box.count_overlaps(labels) > 0,
            box.count_overlaps(marks) > 0,
            any(np.hypot(*(others - others.clip(box.min, box.max)).T) < _BESIDE),
            any(label.count_contains(_leader(spot, box)) for label in labels),
        )

    for spot, name in zip(spots, names, strict=True):
        places = list(_places(spot, text_width(name, 10) + 2))
        box = next((box for box in places if not any(trouble(box, spot))), None)
        box = box or min(places, key=lambda box: trouble(box, spot))
        x, y = to_data(box.get_points().mean(axis=0))
        axes.text(x, y, name, ha="center", va="center_baseline")
        if len(leader := _leader(spot, box)):
            axes.plot(*to_data([spot, leader[0]]).T, color=MUTED, linewidth=0.6, clip_on=False)
        labels.append(box)
        marks += [Bbox([point, point]) for point in leader]


def _places(spot: np.ndarray, width: float) -> Iterator[Bbox]:
    for distance, angle in product(range(6, 110, 8), _ANGLES):
        side = max(-1, min(1, 2 * math.cos(angle)))
        x, y = spot + (distance * math.cos(angle) + side * width / 2, (distance + 6) * math.sin(angle))
        yield Bbox.from_bounds(x - width / 2, y - 6, width, 12)


def _leader(spot: np.ndarray, box: Bbox) -> np.ndarray:
    """Points along the line from a label to its `spot`. A close label needs no line."""
    end = spot.clip(box.min, box.max)
    length = math.dist(spot, end)
    return np.linspace(end, spot, int(length / 4) if length > 8 else 0, endpoint=False)
