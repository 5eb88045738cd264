"""A group's tables, as cells of plain text that each format then escapes in its own way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from everlearn.report.groups import Average, Entry, Group, mean, over, shown
from everlearn.report.published import published
from everlearn.report.runs import Run
from everlearn.report.words import MISSING, count, points, span


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 0
    """How many of the last columns hold words. The first always does, and the rest hold numbers."""

    def holds_words(self, column: int) -> bool:
        return column == 0 or column >= len(self.header) - self.text_columns


def all_tables(group: Group) -> list[Table]:
    makers = (scores, by_order, by_task, general_ability, given, cost, beside_published)
    return [table for make in makers if (table := make(group))]


def scores(group: Group) -> Table:
    keys = {"fp": "Final (FP)", "ap": "Learned (AP)", "forget": "Forgot", "bwt": "BWT", "fwt": "FWT"}
    keys = {key: name for key, name in keys.items() if key == "fp" or any(e.figures[key] for e in group.entries)}
    header = ["Method", *keys.values()]
    rows = [
        [entry.label, *(_figure(entry.figures[key], entry.estimated and key != "ap") for key in keys)]
        for entry in group.entries
    ]
    notes = [
        "Scores run from 0 to 100. Final is the mean over tasks after the last stage, Learned the mean of "
        "each task's score just after its own stage, and Forgot is Learned minus Final."
    ]
    if any(len(entry.runs) > 1 for entry in group.entries):
        notes.append("± is the standard deviation over runs.")
    if group.baseline:
        header.append(f"Final vs {group.baseline.label}")
        notes.append("The difference has a 95% paired bootstrap interval in brackets.")
        for row, entry in zip(rows, group.entries, strict=True):
            row.append(_difference(group, entry))
    for row, entry in zip(rows, group.entries, strict=True):
        trials = [count(entry.first.trials, "trial")] if entry.first.trials else []
        anchor = ["anchor text"] if entry.first.options.get("anchor") else []
        row += [str(len(entry.runs)), ", ".join(entry.help + anchor + trials) or MISSING]
    return Table("Scores", [*header, "Runs", "Given"], rows, notes, text_columns=1)


def _figure(figure: Average | None, estimated: bool = False) -> str:
    if figure is None:
        return MISSING
    return "~" * estimated + points(figure.mean) + ("" if figure.spread is None else f" ± {figure.spread:.1f}")


def _difference(group: Group, entry: Entry) -> str:
    if entry is group.baseline:
        return "baseline"
    gap = group.differences[entry]
    return f"{points(gap.mean, signed=True)} [{points(gap.low)}, {points(gap.high)}]" if gap else MISSING


def by_order(group: Group) -> Table | None:
    if len(group.orders) == 1:
        return None

    def cell(runs: list[Run]) -> str:
        return _figure(over(run.summary()["fp"] for run in runs), any(run.estimated for run in runs))

    rows = [[entry.label, *(cell(entry.on(order)) for order in group.orders)] for entry in group.entries]
    return Table("Final score by order", ["Method", *group.orders], rows)


def by_task(group: Group) -> Table:
    def cell(entry: Entry, name: str) -> str:
        finals = [(run.stages[-1], run.names.index(name)) for run in entry.runs]
        estimated = any(stage.estimated[column] for stage, column in finals)
        return "~" * estimated + points(mean(stage.scores[column] for stage, column in finals))

    rows = [[entry.label, *(cell(entry, name) for name in group.names)] for entry in group.entries]
    base = [group.base(name) for name in group.names]
    if any(score is not None for score in base):
        rows.append(["untrained model", *map(points, base)])
    metrics = ", ".join(sorted({task.metric for task in group.first.tasks}))
    return Table("Final score by task", ["Method", *group.names], rows, [f"Scored by {metrics}."])


def general_ability(group: Group) -> Table | None:
    suites = sorted({(ability.suite, ability.rows) for run in group.runs for ability in run.general})
    if not suites:
        return None

    def cell(runs: list[Run], suite: tuple[str, int]) -> str:
        found = [a for run in runs for a in run.general if (a.suite, a.rows) == suite and a.after is not None]
        after, before = mean(ability.after for ability in found), mean(ability.before for ability in found)
        if after is None or before is None:
            return points(after)
        return f"{points(after)} ({points(after - before, signed=True)})"

    def untrained(suite: tuple[str, int]) -> str:
        found = (a.before for run in group.runs for a in run.general if (a.suite, a.rows) == suite)
        return points(mean(score for score in found if score is not None))

    rows = [["untrained model", *map(untrained, suites)]]
    rows += [[entry.label, *(cell(entry.runs, suite) for suite in suites)] for entry in group.entries]
    header = ["Method", *(f"{suite} ({count(size, 'row')})" for suite, size in suites)]
    note = "After the last task, over the runs that were scored on it. The change is in brackets."
    return Table("General ability", header, rows, [note])


def given(group: Group) -> Table:
    def old_examples(run: Run) -> str:
        share = run.options.get("replay")
        if run.joint or not run.keeps_examples:
            return "all, at once" if run.joint else "none"
        return f"{100 * share:g}%" if isinstance(share, float) and 0 < share <= 1 else "yes"

    settings = [entry.first.settings for entry in group.entries]
    shared = {key: value for key, value in settings[0].items() if all(s.get(key) == value for s in settings)}
    rows = []
    for entry in group.entries:
        run = entry.first
        particular = {key: value for key, value in run.settings.items() if key not in shared} | run.options
        task = "yes" if run.needs_task_id else "no"
        rows.append([entry.label, str(run.trials), task, old_examples(run), _listed(run.tuned), _listed(particular)])
    header = ["Method", "Tuning trials", "Told the task", "Old examples", "Tuning chose", "Settings and options"]
    notes = [f"Shared settings: {_listed(shared)}."] if _listed(shared) != MISSING else []
    if group.first.task_names is not None:
        notes.append(
            "Task names were on: where the stream's prompts name their task, every method can read it there."
            if group.first.task_names
            else "Task names were left out of the prompts."
        )
    if not any(entry.first.tuned for entry in group.entries):
        header, *rows = ([*row[:4], *row[5:]] for row in (header, *rows))
    return Table("What each method was given", header, rows, notes, text_columns=len(header) - 2)


def _listed(values: dict) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in values.items() if value is not None) or MISSING


def cost(group: Group) -> Table:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "Trainable": ("trainable_share", lambda share: f"{share:.3g}%"),
        "FLOPs": ("flops", lambda flops: f"{flops:.1e}".replace("e+", "e")),
        "Training time": ("seconds", lambda time: _scaled(time, [("s", 120, 60), ("min", 120, 60)], "h")),
        "Stored": ("stored_bytes", lambda size: _scaled(size / 1e3, [("kB", 999, 1e3), ("MB", 999, 1e3)], "GB")),
        "Prediction": ("ms_per_row", lambda time: f"{_short(time)} ms"),
    }

    def cell(entry: Entry, name: str, show: Callable[[float], str]) -> str:
        value = mean(getattr(run.cost, name) for run in entry.runs)
        return show(value) if value else MISSING

    rows = [[entry.label, *(cell(entry, *column) for column in columns.values())] for entry in group.entries]
    devices = "; ".join(sorted({run.cost.device for run in group.runs} - {""})) or "an unrecorded device"
    note = (
        "For one run. Trainable is a share of the model, Stored counts every stage, and Prediction is per "
        f"row, in batches. Times are on {devices}, and include the effect of whatever else ran there."
    )
    return Table("Cost", ["Method", *columns], rows, [note])


def _scaled(value: float, steps: Iterable[tuple[str, float, float]], last_unit: str) -> str:
    for unit, limit, factor in steps:
        if value < limit:
            return f"{_short(value)} {unit}"
        value /= factor
    return f"{_short(value)} {last_unit}"


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def beside_published(group: Group) -> Table | None:
    if (found := published(group)) is None:
        return None
    run = group.first
    ours = f"Here: {run.model}, {span(task.train_rows for task in run.tasks)} rows a task"
    rows = [
        [entry.label, "~" * entry.estimated + points(entry.mean("fp")), *map(points, figures)]
        for entry, figures in found.figures.items()
    ]
    return Table("Final score beside published figures", ["Method", ours, *found.sources], rows, found.notes)
