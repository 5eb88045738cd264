"""Charts of one method on one order, each the mean over its seeds."""

from collections.abc import Callable

from everlearn.palette import BLUE, GRID, MUTED, WHITE
from everlearn.report.drawing import WIDTH, Axis, Box, Dot, Line, Panel, Text, fit, text_width
from everlearn.report.groups import Group, mean
from everlearn.report.runs import Run
from everlearn.report.words import points

# ColorBrewer's YlGnBu. It darkens steadily, so it reads the same under every colour vision, and in grey.
_SHADES = [
    bytes.fromhex(shade) for shade in ("ffffd9", "edf8b1", "c7e9b4", "7fcdbb", "41b6c4", "1d91c0", "225ea8", "253494")
]
_WHITE_TEXT_ABOVE = 77

Chart = Callable[[str, list[Run]], Panel | None]


def panels(chart: Chart, group: Group, order: str) -> list[Panel]:
    made = (chart(entry.label, _alike(entry.on(order))) for entry in group.entries if entry.on(order))
    return [panel for panel in made if panel]


def _alike(runs: list[Run]) -> list[Run]:
    """Those with the stages of the first: one that learned a task twice has more."""
    layouts = [[stage.tasks for stage in run.stages] for run in runs]
    return [run for run, layout in zip(runs, layouts, strict=True) if layout == layouts[0]]


def _score(runs: list[Run], row: int, column: int) -> tuple[float | None, bool]:
    """The mean score and whether it is estimated. Row -1 is the untrained model."""
    if row < 0:
        return mean(run.tasks[column].base for run in runs), False
    stages = [run.stages[row] for run in runs]
    return mean(stage.scores[column] for stage in stages), any(stage.estimated[column] for stage in stages)


def _stage_names(run: Run) -> list[str]:
    return [stage.tasks[0] if len(stage.tasks) == 1 else "all tasks" for stage in run.stages]


def _start(label: str, runs: list[Run], what: str, height: float) -> Panel:
    panel = Panel(f"{what} of {label} on {runs[0].order}", height)
    fp, ap = (mean(run.summary()[key] for run in runs) for key in ("fp", "ap"))
    figures = {"learned ": ap, "final " + "~" * any(run.estimated for run in runs): fp}
    outcome = ", ".join(name + points(value) for name, value in figures.items() if value is not None)
    panel.add(Text(0, 10, fit(label, WIDTH - text_width(outcome) - 8, 13.8), size=12, bold=True))
    panel.add(Text(WIDTH, 10, outcome, "end", colour=MUTED))
    return panel


def matrix(label: str, runs: list[Run]) -> Panel:
    """The score matrix as a heat map: a row after each stage, a column for each task."""
    run = runs[0]
    rows = dict(enumerate(_stage_names(run)))
    if any(task.base is not None for task in run.tasks):
        rows = {-1: "untrained"} | rows
    small = len(run.tasks) > 8
    size = 9 if small else 11
    names = {row: fit(name, 62 if small else 90, size) for row, name in rows.items()}
    left = max(text_width(name, size) for name in names.values()) + 8
    width, height = (WIDTH - left) / len(run.tasks), 17 if small else 26
    upright = any(text_width(name, size) > width - 3 for name in run.names) and width < 60
    heads = [fit(name, 70 if upright else width - 3, size) for name in run.names]
    top = 28 + (max(text_width(head, size) for head in heads) if upright else 14)
    panel = _start(label, runs, "The score matrix", top + height * len(rows) + 4)
    for column, head in enumerate(heads):
        centre = left + width * (column + 0.5)
        if upright:
            panel.add(Text(centre, top - 4, head, "start", size, MUTED, angle=90))
        else:
            panel.add(Text(centre, top - 9, head, "middle", size, MUTED))
    for index, row in enumerate(rows):
        y = top + height * index
        panel.add(Text(left - 6, y + height / 2, names[row], "end", size, MUTED))
        for column, name in enumerate(run.names):
            score, estimated = _score(runs, row, column)
            if score is None:
                continue
            x, own = left + width * column, row >= 0 and name in run.stages[row].tasks
            text = "~" * estimated + (points(score) if width > 42 else f"{score:.0f}")
            fitting = min(size, (width - 2) / text_width(text, 1.12 if own else 1))
            panel.add(Box(x + 0.5, y + 0.5, width - 1, height - 1, _shade(score)))
            ink = WHITE if score > _WHITE_TEXT_ABOVE else "#000000"
            panel.add(Text(x + width / 2, y + height / 2, text, "middle", round(fitting, 1), ink, bold=own))
    return panel


def _shade(score: float) -> str:
    position = min(max(score, 0), 99.99) / 100 * (len(_SHADES) - 1)
    ends, share = zip(*_SHADES[int(position) : int(position) + 2], strict=True), position % 1
    return "#" + "".join(f"{round(low + share * (high - low)):02x}" for low, high in ends)


def curves(label: str, runs: list[Run]) -> Panel | None:
    """Each task's score over the stages, in a small frame of its own: nobody tells 15 colours apart."""
    run = runs[0]
    if len(run.stages) == 1:
        return None
    across = min(len(run.tasks), 4 if len(run.tasks) not in (5, 6, 9) else 3)
    width, height = (WIDTH + 8) / across, 92 if len(run.tasks) <= 4 else 68
    panel = _start(label, runs, "Each task's score over the stages", 24 + height * -(-len(run.tasks) // across))
    for column, name in enumerate(run.names):
        left, top = width * (column % across), 24 + height * (column // across)
        x = Axis(-1, len(run.stages) - 1, left + 5, left + width - 13)
        y = Axis(0, 100, top + height - 10, top + 20)
        scores = {row: _score(runs, row, column) for row in range(-1, len(run.stages))}
        spots = {row: (x(row), y(score)) for row, (score, _) in scores.items() if score is not None}
        own = max(row for row, stage in enumerate(run.stages) if name in stage.tasks)
        final, estimated = scores[len(run.stages) - 1]
        ending = "" if final is None else f"{'~' * estimated}{final:.0f}"
        panel.add(Box(left, y.end - 4, width - 8, y.start - y.end + 8, "#f3f5f8"))
        panel.add(Line([(left, y(50)), (left + width - 8, y(50))], GRID))
        panel.add(Text(left, top + 8, fit(name, width - 14 - text_width(ending, 11), 10), size=10, colour=MUTED))
        panel.add(Text(left + width - 8, top + 8, ending, "end", 10, bold=True))
        before = [spot for row, spot in spots.items() if row < own]
        if before and own in spots:  # level until its own stage, since no earlier rise was measured
            panel.add(Line([*before, (x(own - 1), before[-1][1]), spots[own]], MUTED, 1, dashed=True))
        later = [row for row in spots if row >= own]
        for start, end in zip(later, later[1:], strict=False):
            panel.add(Line([spots[start], spots[end]], BLUE, 2, dashed=scores[end][1] or end > start + 1))
        if own in spots:
            panel.add(Dot(*spots[own], 2.6, hollow=True))
    return panel


def losses(label: str, runs: list[Run]) -> Panel | None:
    """The training loss, with an equal width for each stage."""
    run = runs[0]
    series = [
        [mean(values) or 0 for values in zip(*(member.stages[row].losses for member in runs), strict=False)]
        for row in range(len(run.stages))
    ]
    if not any(series):
        return None
    y = Axis.around([0, *(value for values in series for value in values)], 122, 30, least=0.01)
    width = (WIDTH - 34) / len(series)
    upright = width < 50
    names = [fit(name, 56 if upright else width - 4, 9 if upright else 10) for name in _stage_names(run)]
    panel = _start(label, runs, "The training loss", y.start + (64 if upright else 22))
    for row in range(0, len(series), 2):
        panel.add(Box(34 + width * row, y.end, width, y.start - y.end, "#f3f5f8"))
    for tick in y.ticks:
        panel.add(Line([(34, y(tick)), (WIDTH, y(tick))]), Text(29, y(tick), f"{tick:g}", "end", 10, MUTED))
    for row, values in enumerate(series):
        left = 34 + width * row
        spots = [(left + width * (k + 0.5) / len(values), y(value)) for k, value in enumerate(values)]
        panel.add(Dot(*spots[0], 1.5) if len(spots) == 1 else Line(spots, BLUE, 1.5))
        if upright:
            panel.add(Text(left + width / 2, y.start + 4, names[row], "end", 9, MUTED, angle=90))
        else:
            panel.add(Text(left + width / 2, y.start + 11, names[row], "middle", 10, MUTED))
    return panel


CHARTS: dict[str, tuple[Chart, str, str]] = {
    "matrix": (
        matrix,
        "Score matrices",
        "A row holds the scores after one stage; darker is higher. Bold marks the task just learned, "
        "so a column that pales below it is being forgotten.",
    ),
    "curves": (
        curves,
        "Each task over the stages",
        "Each frame runs from 0 to 100, and from the untrained model to the last stage. "
        "The ring is where the task was learned, and the number is its final score. A dashed part was not measured.",
    ),
    "losses": (losses, "Training loss", "Without any penalty. Each stage has the same width, whatever its steps."),
}
"""By name: the chart, its heading and how to read it."""
