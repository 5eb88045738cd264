"""The tables of a report on a group. Cells are plain text, which each output format escapes in its own way."""

from collections.abc import Callable
from dataclasses import dataclass, field

from everlearn.report.formatting import (
    MISSING,
    format_count,
    format_duration,
    format_range,
    format_score,
    format_setting,
    format_short,
    format_with_unit,
    mark_estimate,
)
from everlearn.report.groups import Average, Group, MethodRuns, average, mean_or_none
from everlearn.report.published import published_scores
from everlearn.report.runs import Run, SuiteResult

_METRIC_TITLES = {"fp": "Final (FP)", "ap": "Learned (AP)", "forget": "Forgot", "bwt": "BWT", "fwt": "FWT"}


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 0
    """The number of columns at the right that hold text. The first column does too, and the others hold numbers."""

    def is_text(self, column: int) -> bool:
        return column == 0 or column >= len(self.header) - self.text_columns


def all_tables(group: Group) -> list[ReportTable]:
    """Return every table that applies to the group. The first is always `scores`."""
    builders = (scores, by_order, by_task, general_ability, settings, cost, beside_published)
    return [table for build in builders if (table := build(group))]


def scores(group: Group) -> ReportTable:
    metrics = [key for key in _METRIC_TITLES if key == "fp" or any(method.metrics[key] for method in group.methods)]
    header = ["Method", *(_METRIC_TITLES[key] for key in metrics)]
    notes = [
        "Scores run from 0 to 100. Final is the mean over tasks after the last stage, Learned the mean of "
        "each task's score just after its own stage, and Forgot is Learned minus Final."
    ]
    if any(len(method.runs) > 1 for method in group.methods):
        notes.append("± is the standard deviation over runs.")
    taught = {
        method: mean_or_none(task.taught for run in method.runs for task in run.tasks) for method in group.methods
    }
    if has_taught := any(score is not None for score in taught.values()):
        header.append("As taught")
        notes.append("As taught is the final score on the training rows themselves.")
    if group.baseline:
        header.append(f"Final vs {group.baseline.label}")
        notes.append("The difference has a 95% paired bootstrap interval in brackets.")
    rows = []
    for method in group.methods:
        row = [method.label]
        row += [_format_average(method.metrics[key], method.estimated and key != "ap") for key in metrics]
        if has_taught:
            row.append(format_score(taught[method]))
        if group.baseline:
            row.append(_format_difference(group, method))
        advantages = list(method.advantages)
        if method.first_run.options.get("anchor"):
            advantages.append("anchor text")
        if method.first_run.trials:
            advantages.append(format_count(method.first_run.trials, "trial"))
        rows.append([*row, str(len(method.runs)), ", ".join(advantages) or MISSING])
    return ReportTable("Scores", [*header, "Runs", "Given"], rows, notes, text_columns=1)


def _format_average(value: Average | None, estimated: bool) -> str:
    if value is None:
        return MISSING
    text = mark_estimate(format_score(value.mean), estimated)
    return text if value.std is None else f"{text} ± {value.std:.1f}"


def _format_difference(group: Group, method: MethodRuns) -> str:
    if method is group.baseline:
        return "baseline"
    difference = group.differences[method]
    if difference is None:
        return MISSING
    interval = f"[{format_score(difference.low)}, {format_score(difference.high)}]"
    return f"{format_score(difference.mean, signed=True)} {interval}"


def by_order(group: Group) -> ReportTable | None:
    if len(group.orders) == 1:
        return None

    def cell(runs: list[Run]) -> str:
        return _format_average(average(run.summary()["fp"] for run in runs), any(run.estimated for run in runs))

    rows = [[method.label, *(cell(method.runs_on(order)) for order in group.orders)] for method in group.methods]
    return ReportTable("Final score by order", ["Method", *group.orders], rows)


def by_task(group: Group) -> ReportTable:
    def cell(method: MethodRuns, task: str) -> str:
        finals = [(run.stages[-1], run.names.index(task)) for run in method.runs]
        score = mean_or_none(stage.scores[column] for stage, column in finals)
        return mark_estimate(format_score(score), any(stage.estimated[column] for stage, column in finals))

    rows = [[method.label, *(cell(method, task) for task in group.tasks)] for method in group.methods]
    base_scores = [group.base_score(task) for task in group.tasks]
    if any(score is not None for score in base_scores):
        rows.append(["untrained model", *map(format_score, base_scores)])
    metrics = ", ".join(sorted({task.metric for task in group.first_run.tasks}))
    return ReportTable("Final score by task", ["Method", *group.tasks], rows, [f"Scored by {metrics}."])


def general_ability(group: Group) -> ReportTable | None:
    suites = sorted({(result.suite, result.rows) for run in group.runs for result in run.general})
    if not suites:
        return None

    def results_on(suite: tuple[str, int], runs: list[Run]) -> list[SuiteResult]:
        return [result for run in runs for result in run.general if (result.suite, result.rows) == suite]

    def cell(runs: list[Run], suite: tuple[str, int]) -> str:
        results = [result for result in results_on(suite, runs) if result.after is not None]
        before = mean_or_none(result.before for result in results)
        after = mean_or_none(result.after for result in results)
        if after is None or before is None:
            return format_score(after)
        return f"{format_score(after)} ({format_score(after - before, signed=True)})"

    def untrained(suite: tuple[str, int]) -> str:
        results = results_on(suite, group.runs)
        return format_score(mean_or_none(result.before for result in results if result.before is not None))

    rows = [["untrained model", *map(untrained, suites)]]
    rows += [[method.label, *(cell(method.runs, suite) for suite in suites)] for method in group.methods]
    header = ["Method", *(f"{suite} ({format_count(size, 'row')})" for suite, size in suites)]
    note = "Scores after the last task, over the runs that were scored on the suite. The change is in brackets."
    return ReportTable("General ability", header, rows, [note])


def settings(group: Group) -> ReportTable:
    """Tabulate each method's tuning budget, advantages and settings. Settings that all share go in a note."""
    runs = [method.first_run for method in group.methods]
    shared = {
        key: value for key, value in runs[0].settings.items() if all(run.settings.get(key) == value for run in runs)
    }
    any_tuned = any(run.tuned for run in runs)
    header = ["Method", "Tuning trials", "Told the task", "Old examples"]
    if any_tuned:
        header.append("Tuning chose")
    header.append("Settings and options")
    rows = []
    for method, run in zip(group.methods, runs, strict=True):
        row = [method.label, str(run.trials), "yes" if run.needs_task_id else "no", _old_examples(run)]
        if any_tuned:
            row.append(_format_settings(run.tuned))
        specific = {key: value for key, value in run.settings.items() if key not in shared} | run.options
        rows.append([*row, _format_settings(specific)])
    notes = []
    if _format_settings(shared) != MISSING:
        notes.append(f"Shared settings: {_format_settings(shared)}.")
    if group.first_run.task_names:
        notes.append("Prompts were left as the stream gives them. Those of the published benchmarks name their task.")
    elif group.first_run.task_names is not None:
        notes.append("Task names were left out of the prompts.")
    return ReportTable("What each method was given", header, rows, notes, text_columns=len(header) - 2)


def _old_examples(run: Run) -> str:
    if run.joint:
        return "all, at once"
    if not run.keeps_examples:
        return "none"
    share = run.options.get("replay")
    return f"{100 * share:g}%" if isinstance(share, float) and 0 < share <= 1 else "yes"


def _format_settings(values: dict) -> str:
    return ", ".join(f"{key}={format_setting(value)}" for key, value in values.items() if value is not None) or MISSING


def cost(group: Group) -> ReportTable:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "Trainable": ("trainable_share", lambda share: f"{share:.3g}%"),
        "FLOPs": ("flops", lambda flops: f"{flops:.1e}".replace("e+", "e")),
        "Training time": ("seconds", format_duration),
        "Stored": (
            "stored_bytes",
            lambda size: format_with_unit(size / 1e3, ["kB", "MB", "GB"], factor=1e3, limit=999),
        ),
        "Prediction": ("ms_per_row", lambda milliseconds: f"{format_short(milliseconds)} ms"),
    }
    if has_ranks := any(run.cost.mean_rank for run in group.runs):
        columns["Mean rank"] = ("mean_rank", lambda rank: f"{rank:.1f}")

    def cell(method: MethodRuns, name: str, format_value: Callable[[float], str]) -> str:
        value = mean_or_none(getattr(run.cost, name) for run in method.runs)
        return format_value(value) if value else MISSING

    rows = [[method.label, *(cell(method, *column) for column in columns.values())] for method in group.methods]
    devices = "; ".join(sorted({run.cost.device for run in group.runs} - {""})) or "an unrecorded device"
    note = (
        "For one run. Trainable is a share of the model, Stored counts every stage, and Prediction is per "
        f"row, in batches. Times are on {devices}, and include the effect of whatever else ran there."
    )
    notes = [note, "Mean rank is over the layers, and the tasks after the first."] if has_ranks else [note]
    return ReportTable("Cost", ["Method", *columns], rows, notes)


def beside_published(group: Group) -> ReportTable | None:
    published = published_scores(group)
    if published is None:
        return None
    run = group.first_run
    here = f"Here: {run.model}, {format_range(task.train_rows for task in run.tasks)} rows a task"
    rows = [
        [method.label, mark_estimate(format_score(method.mean("fp")), method.estimated), *map(format_score, fps)]
        for method, fps in published.fp.items()
    ]
    header = ["Method", here, *published.sources]
    return ReportTable("Final score beside published figures", header, rows, published.notes)
