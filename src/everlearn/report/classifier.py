"""The content of a classifier's page: how each head does on its held-out rows, and which labels to improve."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes

from everlearn.metrics.labels import calibration_bins, calibration_error, confusions, label_sets, per_label_scores
from everlearn.metrics.uncertainty import ScoreSummary, score_summary
from everlearn.palette import BLUE, MUTED, ORANGE
from everlearn.report.drawing import Canvas, Panel, add_axes, add_text, set_axis_range, shorten
from everlearn.report.formatting import format_count
from everlearn.report.tables import ReportTable
from everlearn.results import Group
from everlearn.store.folder import Folder
from everlearn.store.records import Score, Stage

_MAX_TABLE_ROWS = 15
_MAX_TASKS_IN_TITLE = 3
_PANEL_HEIGHT = 280
_MAX_THRESHOLD_PANELS = 3


@dataclass(frozen=True)
class HeadSection:
    """The part of the page that describes one head."""

    title: str
    headline: str
    verdict: str
    panels: list[Panel]
    tables: list[ReportTable]
    threshold_panels: list[Panel]


class _HeldOutRows:
    """The held-out rows of all of a head's tasks, as scored after one stage."""

    def __init__(self, scores: Sequence[Score]) -> None:
        self.scores, self.multilabel = scores, scores[0].multilabel
        self.labels = [label for score in scores for label in score.labels or ()]
        self.answers = [answer for score in scores for answer in score.answers or ()]
        self.confidences = [value for score in scores for value in score.confidences or ()]
        self.familiarities = [value for score in scores for value in score.familiarities or ()]
        self.probabilities = [row for score in scores for row in score.probabilities or ()]
        self.correct = [label == answer for label, answer in zip(self.labels, self.answers, strict=True)]

    @property
    def metric_title(self) -> str:
        return "Micro F1" if self.multilabel else "Accuracy"

    def label_sets(self) -> tuple[list[list[str]], list[list[str]]]:
        """Return the true labels and the predicted labels of each row."""
        return label_sets(self.labels, self.multilabel), label_sets(self.answers, self.multilabel)

    def summary(self) -> ScoreSummary:
        metric = "f1" if self.multilabel else "accuracy"
        row_scores = [100.0 if correct else 0.0 for correct in self.correct]
        distinct_rows = sum(score.distinct_rows or 0 for score in self.scores)
        return score_summary(metric, row_scores, self.labels, self.answers, distinct_rows, self.multilabel)


def head_sections(folder: Folder) -> list[HeadSection]:
    """Return a section for each head whose latest stage has scores."""
    stages_by_head: dict[int | None, list[Stage]] = {}
    for stage in folder.stages():
        stages_by_head.setdefault(stage.head, []).append(stage)
    return [section for stages in stages_by_head.values() if (section := _head_section(folder, stages))]


def _head_section(folder: Folder, stages: Sequence[Stage]) -> HeadSection | None:
    tasks = list(dict.fromkeys(stage.names[0] for stage in stages))
    by_stage = {}
    for stage in stages:
        stored = folder.scores(stage.number)
        if scores := [stored[task] for task in tasks if task in stored]:
            by_stage[stage.number] = _HeldOutRows(scores)
    latest = by_stage.get(stages[-1].number)
    if latest is None:
        return None

    summary = latest.summary()
    score = f"{latest.metric_title} is {summary['score']:.1f}"
    macro_f1 = f"Macro F1 is {summary['macro_f1']:.1f}"
    interval = "{:.1f} to {:.1f}".format(*summary["interval"])
    if summary.get("skewed"):  # accuracy would hide the rare labels
        headline, details = macro_f1, f"{score}, with a 95% interval of {interval}"
    else:
        headline, details = score, f"The 95% interval is {interval}. {macro_f1}"
    error = calibration_error(latest.confidences, latest.correct)
    labels = {label for stage in stages for label in stage.tasks[0].spec.labels or ()}
    listed = tasks if len(tasks) <= _MAX_TASKS_IN_TITLE else [*tasks[:_MAX_TASKS_IN_TITLE], "…"]
    stage_names = {stage.number: stage.names[0] for stage in stages}
    tables = _weakest_labels(latest, labels), _confused_pairs(latest), _task_scores(by_stage)
    return HeadSection(
        title=f"{format_count(len(labels), 'label')} from {format_count(len(tasks), 'task')}: {', '.join(listed)}",
        headline=f"{headline} on {format_count(summary['rows'], 'held-out row')}.",
        verdict=f"{details}, and confidences are off by {error:.1f} points on average.",
        panels=[
            _score_history(by_stage, latest.metric_title, stage_names),
            _reliability_diagram(latest),
            _accuracy_by_coverage(latest),
        ],
        tables=[table for table in tables if table.rows],
        threshold_panels=_threshold_curves(latest),
    )


def _add_titled_axes(canvas: Canvas, title: str, xlabel: str, ylabel: str) -> Axes:
    add_text(canvas, 0, 8, title, size=13, weight="bold")
    return add_axes(canvas, 48, 58, 12, 44, xlabel=xlabel, ylabel=ylabel)


def _add_legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(-0.15, 1.06), ncols=2, fontsize=10, borderpad=0, borderaxespad=0.3)


def _set_score_range(axes: Axes, scores: Sequence[float]) -> None:
    """Fit the y axis to the scores. If they are close together, it extends downwards, so that it never passes 100."""
    set_axis_range(axes, "y", [max(0, min(*scores, max(scores) - 4)), max(scores)])


def _score_history(by_stage: dict[int, _HeldOutRows], metric: str, stage_names: dict[int, str]) -> Panel:
    n_stages = len(by_stage)
    curves: dict[str, dict[int, float]] = {}  # for each task, its score at each x position
    for position, rows in enumerate(by_stage.values()):
        for score in rows.scores:
            curves.setdefault(score.task, {})[position] = score.score
    overall = [rows.summary()["score"] for rows in by_stage.values()]

    def draw(canvas: Canvas) -> None:
        axes = _add_titled_axes(canvas, "Scores by month", "After learning", metric)
        style: dict[str, Any] = {"color": MUTED, "alpha": 0.45, "linewidth": 1, "marker": ".", "clip_on": False}
        for index, curve in enumerate(curves.values()):
            axes.plot(list(curve), list(curve.values()), label="Each task" if index == 0 else None, **style)
        axes.plot(overall, color=BLUE, linewidth=2.5, marker="o", clip_on=False, label="All rows so far")
        _set_score_range(axes, [*overall, *(value for curve in curves.values() for value in curve.values())])
        axes.set_xlim(-0.5, n_stages - 0.5)
        step = math.ceil(n_stages / 6)  # at most six ticks
        tick_labels = [shorten(stage_names[number], 290 * step / n_stages, 10) for number in list(by_stage)[::step]]
        axes.set_xticks(range(0, n_stages, step), tick_labels)
        _add_legend(axes)

    return Panel("The score of each task, and of all rows, after each stage", _PANEL_HEIGHT, draw)


def _reliability_diagram(rows: _HeldOutRows) -> Panel:
    def draw(canvas: Canvas) -> None:
        axes = _add_titled_axes(canvas, "Calibration", "Confidence (%)", "Accuracy (%)")
        confidences, accuracies, counts = zip(*calibration_bins(rows.confidences, rows.correct), strict=True)
        axes.plot([0, 100], [0, 100], color=MUTED, linewidth=1, linestyle="--", label="Perfect")
        sizes = [12 + 160 * (count / max(counts)) ** 0.5 for count in counts]
        x, y = [100 * confidence for confidence in confidences], [100 * accuracy for accuracy in accuracies]
        axes.scatter(x, y, s=sizes, color=BLUE, clip_on=False, zorder=3, label="Larger has more rows")
        set_axis_range(axes, "x", [0, 100])
        set_axis_range(axes, "y", [0, 100])
        _add_legend(axes)

    return Panel("The accuracy at each level of confidence", _PANEL_HEIGHT, draw)


def _accuracy_by_coverage(rows: _HeldOutRows) -> Panel:
    """Plot the accuracy of a classifier that abstains on up to half of the rows, by either of two criteria."""
    n_rows = len(rows.correct)
    n_answered = sorted({max(1, round(percent * n_rows / 100)) for percent in range(50, 101)})
    coverage = [100 * count / n_rows for count in n_answered]
    criteria = (rows.familiarities, "By familiarity (abstain)", BLUE), (rows.confidences, "By confidence", ORANGE)

    def draw(canvas: Canvas) -> None:
        axes = _add_titled_axes(canvas, "Accuracy against the share answered", "Answered (%)", "Accuracy (%)")
        plotted = []
        for values, label, colour in criteria:
            ranked = sorted(zip(values, rows.correct, strict=True), key=lambda pair: -pair[0])
            n_correct = list(accumulate(correct for _, correct in ranked))
            accuracies = [100 * n_correct[count - 1] / count for count in n_answered]
            axes.plot(coverage, accuracies, color=colour, label=label, clip_on=False)
            plotted += accuracies
        set_axis_range(axes, "x", [coverage[0], 100])
        _set_score_range(axes, plotted)
        _add_legend(axes)

    return Panel("The accuracy as the classifier abstains on more of its least certain rows", _PANEL_HEIGHT, draw)


def _threshold_curves(rows: _HeldOutRows) -> list[Panel]:
    """Plot the labels with the most mistakes. Scores from before probabilities were recorded have no curves."""
    y_true, y_pred = rows.label_sets()
    if len(rows.probabilities) != len(y_true):
        return []
    mistakes = Counter(
        label for true, given in zip(y_true, y_pred, strict=True) for label in sorted({*true} ^ {*given})
    )
    labels = [label for label, _ in mistakes.most_common() if any(label in true for true in y_true)]
    return [
        _threshold_curve(label, [label in true for true in y_true], [row.get(label, 0.0) for row in rows.probabilities])
        for label in labels[:_MAX_THRESHOLD_PANELS]
    ]


def _threshold_curve(label: str, has_label: Sequence[bool], probabilities: Sequence[float]) -> Panel:
    thresholds = [percent / 100 for percent in range(5, 100)]
    given = [[has for has, value in zip(has_label, probabilities, strict=True) if value >= low] for low in thresholds]
    precisions = [100 * sum(rows) / len(rows) if rows else math.nan for rows in given]
    recalls = [100 * sum(rows) / sum(has_label) for rows in given]

    def draw(canvas: Canvas) -> None:
        title = f"{shorten(label, 200, 13)} ({format_count(sum(has_label), 'test row')})"
        axes = _add_titled_axes(canvas, title, "Threshold", "%")
        axes.plot(thresholds, precisions, color=BLUE, label="Precision", clip_on=False)
        axes.plot(thresholds, recalls, color=ORANGE, label="Recall", clip_on=False)
        axes.set_xlim(0, 1)
        set_axis_range(axes, "y", [0, 100])
        _add_legend(axes)

    return Panel(f"The precision and recall of {label} at each threshold", _PANEL_HEIGHT, draw)


def groups_table(groups: Sequence[Group]) -> ReportTable:
    body = [
        [str(number), str(len(group["rows"])), group["nearest_label"], ", ".join(group["keywords"])]
        for number, group in enumerate(groups, 1)
    ]
    note = "Each group of inputs fits no label, and may need a new one." if groups else "No group was found."
    header = ["Group", "Rows", "Nearest label", "Keywords"]
    return ReportTable("Candidates for new labels", header, body, [note], text_columns=2)


def _weakest_labels(rows: _HeldOutRows, labels: set[str]) -> ReportTable:
    scores = per_label_scores(*rows.label_sets())
    imperfect = sorted((label for label in scores if scores[label]["f1"] < 100), key=lambda label: scores[label]["f1"])
    body = [
        [label, *(f"{scores[label][key]:.1f}" for key in ("f1", "precision", "recall")), str(scores[label]["rows"])]
        for label in imperfect[:_MAX_TABLE_ROWS]
    ]
    notes = [
        f"{len(imperfect)} of {format_count(len(labels), 'label')} have a mistake. "
        "The scores of a label with few test rows are noisy."
    ]
    if untested := labels.difference(label for label in scores if scores[label]["rows"]):
        notes.append(f"There are no test rows for {format_count(len(untested), 'label')}, such as {min(untested)}.")
    return ReportTable("The weakest labels", ["Label", "F1", "Precision", "Recall", "Test rows"], body, notes)


def _confused_pairs(rows: _HeldOutRows) -> ReportTable:
    y_true, y_pred = rows.label_sets()
    body = []
    for (label, predicted), count in confusions(y_true, y_pred).most_common(_MAX_TABLE_ROWS):
        support = sum(label in row_labels for row_labels in y_true)
        body.append([label, str(count), f"{100 * count / support:.0f}%", predicted])
    header = ["Label", "Rows", "Of its rows", "Predicted as"]
    note = "Add rows that tell the two apart. To list a file's misclassified rows, use the errors option of evaluate."
    return ReportTable("The pairs most confused", header, body, [note], text_columns=1)


def _task_scores(by_stage: dict[int, _HeldOutRows]) -> ReportTable:
    first_scores: dict[str, float] = {}
    for rows in by_stage.values():
        for score in rows.scores:
            first_scores.setdefault(score.task, score.score)
    body = [
        [score.task, f"{first_scores[score.task]:.1f}", f"{score.score:.1f}", str(len(score.row_scores))]
        for score in by_stage[max(by_stage)].scores
    ]
    note = "A score changes as later rows and labels are added."
    return ReportTable("Tasks", ["Task", "When learned", "Now", "Test rows"], body, [note])
