"""The few shapes that charts are made of, so that one chart serves the page and the figures alike."""

import math
import unicodedata
from dataclasses import dataclass, field
from html import escape
from typing import Literal

from everlearn.palette import BLUE, GRID, INK, WHITE
from everlearn.terminal import printable

WIDTH = 360
"""Of every panel. It fits a phone at full size, and panels stand side by side where there is room."""

Point = tuple[float, float]


@dataclass(frozen=True)
class Text:
    x: float
    y: float
    """The middle of the line, counted down from the top."""
    text: str
    anchor: Literal["start", "middle", "end"] = "start"
    size: float = 11
    colour: str = INK
    bold: bool = False
    angle: float = 0
    """Degrees anticlockwise about (x, y)."""


@dataclass(frozen=True)
class Line:
    points: list[Point]
    colour: str = GRID
    width: float = 1
    dashed: bool = False


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float
    height: float
    colour: str


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    radius: float = 4
    colour: str = BLUE
    hollow: bool = False


Shape = Text | Line | Box | Dot


@dataclass
class Panel:
    description: str
    """For a reader who cannot see it."""
    height: float
    shapes: list[Shape] = field(default_factory=list)

    def add(self, *shapes: Shape) -> None:
        self.shapes += shapes


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto positions from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    step: float = 0

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    @property
    def ticks(self) -> list[float]:
        return [round(self.low + k * self.step, 10) for k in range(round((self.high - self.low) / self.step) + 1)]

    @classmethod
    def around(cls, values: list[float], start: float, end: float, least: float = 4) -> "Axis":
        """An axis with round ticks that holds `values`. They are at least a fifth of `least` apart."""
        low, high = min(values), max(values)
        wanted = max(high - low, least) / 5
        power = 10 ** math.floor(math.log10(wanted))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
        first, last = math.floor(low / step), math.ceil(high / step)
        return cls(first * step, max(last, first + 2) * step, start, end, step)


def text_width(text: str, size: float = 11) -> float:
    """An estimate for a wide sans-serif font, since the reader's own is unknown."""

    def width(char: str) -> float:
        if unicodedata.east_asian_width(char) in "WF" or char in "mwMW@%…":
            return 1.0
        return 0.37 if char in "iljtfr.,:;-()' /" else 0.84 if char in "=+<>~#&" else 0.72 if char.isupper() else 0.63

    return size * sum(map(width, text))


def fit(text: str, room: float, size: float = 11) -> str:
    """`text` within `room`. It loses its middle, because variants of a method differ at the end."""
    text = printable(text)
    if text_width(text, size) <= room:
        return text
    keep = min(len(text), int(3 * room / size))
    while keep > 2 and text_width(text[: (keep + 1) // 2] + "…" + text[-(keep // 2) :], size) > room:
        keep -= 1
    return text[: (keep + 1) // 2] + "…" + text[len(text) - keep // 2 :]


def svg(panel: Panel) -> str:
    label = escape(printable(panel.description))
    shapes = "".join(map(_element, panel.shapes))
    return f'<svg viewBox="0 0 {WIDTH} {panel.height:.0f}" role="img" aria-label="{label}">{shapes}</svg>'


def _element(shape: Shape) -> str:
    if isinstance(shape, Line):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points)
        dashes = ' stroke-dasharray="3 3"' * shape.dashed
        return f'<polyline points="{points}" stroke="{shape.colour}" stroke-width="{shape.width:g}"{dashes}/>'
    x, y = f"{shape.x:.1f}", f"{shape.y:.1f}"
    if isinstance(shape, Box):
        size = f'width="{shape.width:.1f}" height="{shape.height:.1f}"'
        return f'<rect x="{x}" y="{y}" {size} fill="{shape.colour}"/>'
    if isinstance(shape, Dot):
        fill = WHITE if shape.hollow else shape.colour
        return f'<circle cx="{x}" cy="{y}" r="{shape.radius:g}" fill="{fill}" stroke="{shape.colour}"/>'
    style = ' font-weight="600"' * shape.bold + f' transform="rotate({-shape.angle:g} {x} {y})"' * bool(shape.angle)
    return (
        f'<text x="{x}" y="{y}" font-size="{shape.size:g}" text-anchor="{shape.anchor}" '
        f'fill="{shape.colour}"{style}>{escape(shape.text)}</text>'
    )
