"""What the page of a learner of labels shows: how each head does on its held-out rows, and what to fix."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes

from everlearn.metrics import labels as metrics
from everlearn.metrics.uncertainty import score_summary
from everlearn.palette import BLUE, MUTED, ORANGE
from everlearn.report.drawing import Canvas, Panel, add_axes, add_text, cover, fit
from everlearn.report.tables import Table
from everlearn.report.words import count
from everlearn.store.folder import Folder
from everlearn.store.records import Score

_LISTED, _HEIGHT = 15, 280


@dataclass(frozen=True)
class Section:
    title: str
    headline: str
    verdict: str
    panels: list[Panel]
    tables: list[Table]


@dataclass(frozen=True)
class _Rows:
    """The held-out rows of a head's tasks after one stage."""

    scores: Sequence[Score]

    def column(self, name: str) -> list[Any]:
        return [value for score in self.scores for value in getattr(score, name) or ()]

    def sets(self, name: str) -> list[list[str]]:
        return metrics.label_sets(self.column(name), self.scores[0].multilabel)

    @property
    def right(self) -> list[bool]:
        return [ours == theirs for ours, theirs in zip(self.column("labels"), self.column("answers"), strict=True)]

    @property
    def summary(self) -> dict[str, Any]:
        multilabel, (labels, answers) = self.scores[0].multilabel, map(self.column, ("labels", "answers"))
        scores, distinct = [100.0 * one for one in self.right], sum(one.distinct_rows or 0 for one in self.scores)
        return score_summary("f1" if multilabel else "accuracy", scores, labels, answers, distinct, multilabel)


def sections(folder: Folder) -> list[Section]:
    """One for each head that has scores."""
    stages, found = folder.stages(), []
    for head in dict.fromkeys(stage.head for stage in stages):
        own = [stage for stage in stages if stage.head == head]
        tasks = list(dict.fromkeys(stage.names[0] for stage in own))
        recorded = {stage.number: folder.scores(stage.number) for stage in own}
        by_stage = {
            number: _Rows([scores[task] for task in tasks if task in scores]) for number, scores in recorded.items()
        }
        by_stage = {number: rows for number, rows in by_stage.items() if rows.scores}
        if own[-1].number not in by_stage:
            continue
        now = by_stage[own[-1].number]
        summary, labels = now.summary, {label for stage in own for label in stage.tasks[0].spec.labels or ()}
        metric = "Micro F1" if now.scores[0].multilabel else "Accuracy"
        error = metrics.calibration_error(now.column("confidences"), now.right)
        figures = [f"{metric} is {summary['score']:.1f}", f"Macro F1 is {summary['macro_f1']:.1f}"]
        interval = "{:.1f} to {:.1f}".format(*summary["interval"])
        if summary.get("skewed"):
            headline, details = figures[1], f"{figures[0]}, with a 95% interval of {interval}"
        else:
            headline, details = figures[0], f"The 95% interval is {interval}. {figures[1]}"
        section = Section(
            title=f"{count(len(labels), 'label')} from {count(len(tasks), 'task')}: {', '.join(tasks[:3])}"
            + ", …" * bool(tasks[3:]),
            headline=f"{headline} on {count(summary['rows'], 'held-out row')}.",
            verdict=f"{details}, and confidences are off by {error:.1f} points on average.",
            panels=[
                _by_month(by_stage, metric, {stage.number: stage.names[0] for stage in own}),
                _calibration(now),
                _answered(now),
            ],
            tables=[table for table in (_weakest(now, labels), _confused(now), _tasks(by_stage)) if table.rows],
        )
        found.append(section)
    return found


def _axes(canvas: Canvas, title: str, x: str, y: str) -> Axes:
    add_text(canvas, 0, 8, title, size=13, weight="bold")
    return add_axes(canvas, 48, 58, 12, 44, xlabel=x, ylabel=y)


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(-0.15, 1.06), ncols=2, fontsize=10, borderpad=0, borderaxespad=0.3)


def _cover_scores(axes: Axes, values: Sequence[float]) -> None:
    cover(axes, "y", [min(*values, 96), max(values)], least=0)


def _by_month(by_stage: dict[int, _Rows], metric: str, names: dict[int, str]) -> Panel:
    places = {number: place for place, number in enumerate(by_stage)}

    def draw(canvas: Canvas) -> None:
        axes, lines = _axes(canvas, "Scores by month", "After learning", metric), dict[str, dict[int, float]]()
        for number, rows in by_stage.items():
            for score in rows.scores:
                lines.setdefault(score.task, {})[number] = score.score
        for index, line in enumerate(lines.values()):
            style: dict[str, Any] = {"color": MUTED, "alpha": 0.45, "linewidth": 1, "marker": ".", "clip_on": False}
            axes.plot(
                [places[number] for number in line],
                list(line.values()),
                label="Each task" if not index else None,
                **style,
            )
        whole = [rows.summary["score"] for rows in by_stage.values()]
        axes.plot(
            list(places.values()), whole, color=BLUE, linewidth=2.5, marker="o", clip_on=False, label="All rows so far"
        )
        _cover_scores(axes, [*whole, *(value for line in lines.values() for value in line.values())])
        axes.set_xlim(-0.5, len(places) - 0.5)
        step = -(-len(places) // 6)
        room = 290 * step / len(places)
        axes.set_xticks(range(0, len(places), step), [fit(names[number], room, 10) for number in list(places)[::step]])
        _legend(axes)

    return Panel("The score of each task, and of all rows, after each stage", _HEIGHT, draw)


def _calibration(rows: _Rows) -> Panel:
    def draw(canvas: Canvas) -> None:
        axes = _axes(canvas, "Calibration", "Confidence (%)", "Right (%)")
        sure, right, counts = zip(*metrics.calibration_bins(rows.column("confidences"), rows.right), strict=True)
        axes.plot([0, 100], [0, 100], color=MUTED, linewidth=1, linestyle="--", label="Perfect")
        sizes = [12 + 160 * (one / max(counts)) ** 0.5 for one in counts]
        x, y = ([100 * one for one in side] for side in (sure, right))
        axes.scatter(x, y, s=sizes, color=BLUE, clip_on=False, zorder=3, label="Larger has more rows")
        for name in ("x", "y"):
            cover(axes, name, [0, 100])  # type: ignore[arg-type]
        _legend(axes)

    return Panel("The share of right answers at each confidence", _HEIGHT, draw)


def _answered(rows: _Rows) -> Panel:
    def draw(canvas: Canvas) -> None:
        axes, shown = _axes(canvas, "Accuracy against the share answered", "Answered (%)", "Right (%)"), []
        for name, label, colour in (("familiarities", "By --abstain", BLUE), ("confidences", "By confidence", ORANGE)):
            ordered = sorted(zip(rows.column(name), rows.right, strict=True), key=lambda pair: -pair[0])
            totals = list(accumulate(right for _, right in ordered))
            counts = sorted({max(1, round(share * len(totals) / 100)) for share in range(50, 101)})
            shown += (values := [100 * totals[one - 1] / one for one in counts])
            axes.plot([100 * one / len(totals) for one in counts], values, color=colour, label=label, clip_on=False)
        cover(axes, "x", [100 * counts[0] / len(totals), 100])
        _cover_scores(axes, shown)
        _legend(axes)

    return Panel("The share of right answers as the least sure rows go unanswered", _HEIGHT, draw)


def _weakest(rows: _Rows, labels: set[str]) -> Table:
    found = metrics.per_label_scores(rows.sets("labels"), rows.sets("answers"))
    weak = sorted((pair for pair in found.items() if pair[1]["f1"] < 100), key=lambda pair: pair[1]["f1"])
    body = [
        [label, *(f"{one[key]:.1f}" for key in ("f1", "precision", "recall")), str(one["rows"])] for label, one in weak
    ]
    notes = [f"{len(weak)} of {count(len(labels), 'label')} have a mistake. Few test rows make a label's score rough."]
    if untested := labels.difference(label for label, one in found.items() if one["rows"]):
        notes.append(f"No test row has {count(len(untested), 'label')}, such as {min(untested)}.")
    return Table("The weakest labels", ["Label", "F1", "Precision", "Recall", "Test rows"], body[:_LISTED], notes)


def _confused(rows: _Rows) -> Table:
    truth = rows.sets("labels")
    pairs = metrics.confusions(truth, rows.sets("answers")).most_common(_LISTED)
    body = [
        [label, str(times), f"{100 * times / sum(label in one for one in truth):.0f}%", taken]
        for (label, taken), times in pairs
    ]
    note = "Add rows that tell the two apart. evaluate --errors lists such rows of a file."
    return Table("The pairs most confused", ["Label", "Rows", "Of its rows", "Taken for"], body, [note], text_columns=1)


def _tasks(by_stage: dict[int, _Rows]) -> Table:
    first = {score.task: score.score for rows in reversed(by_stage.values()) for score in rows.scores}
    body = [
        [one.task, f"{first[one.task]:.1f}", f"{one.score:.1f}", str(len(one.row_scores))]
        for one in list(by_stage.values())[-1].scores
    ]
    note = "A score moves as later rows and labels come. It is what learning all the rows at once would give."
    return Table("Tasks", ["Task", "When learned", "Now", "Test rows"], body, [note])
