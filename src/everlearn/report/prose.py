"""The sentences of a report on a group: its title, conditions, verdict and cautions."""

from everlearn.report.bootstrap import Difference, paired_difference
from everlearn.report.formatting import format_count, format_range, format_score, plural
from everlearn.report.groups import Group, MethodRuns

_MIN_RELIABLE_RUNS = 5
_BENCHMARK_TITLES = {
    "standard": "Standard benchmark",
    "long": "Long benchmark",
    "trace": "TRACE",
    "math": "Mathematics",
}


def title(group: Group) -> str:
    run = group.first_run
    benchmark = _BENCHMARK_TITLES.get(run.benchmark or "", run.benchmark) or format_count(len(run.tasks), "task")
    tags = {"4-bit": run.four_bit, "development rows": run.dev, "no task names": run.task_names is False}
    return ", ".join([f"{benchmark} on {run.model}", *(tag for tag, applies in tags.items() if applies)])


def conditions(group: Group) -> str:
    """Describe the amount of data, the task orders and the seeds."""
    run = group.first_run
    seeds = sorted({member.seed for member in group.runs})
    train_rows = format_range(task.train_rows for task in run.tasks)
    test_rows = format_range(task.test_rows for task in run.tasks)
    separator = ", " if run.stream else "; "  # without a stream, an order is itself a list with commas
    return (
        f"{format_count(len(run.tasks), 'task')}, each with {train_rows} training rows "
        f"and {test_rows} {'development' if run.dev else 'test'} rows. "
        f"{plural('Order', len(group.orders))}: {separator.join(group.orders)}. "
        f"{plural('Seed', len(seeds))}: {', '.join(map(str, seeds))}."
    )


def verdict(group: Group) -> list[str]:
    """Return a headline that names the best method, followed by the sentences that qualify it."""
    scored = [method for method in group.methods if method.metrics["fp"]]
    if not scored:
        return ["There is no final score: some tasks were not scored after the last stage."]
    best, *others = scored
    if any(format_score(method.mean("fp")) == format_score(best.mean("fp")) for method in others):
        standing = "equal highest, "
    else:
        standing = "highest, " if others else ""
    sentences = [f"{best.label} ends {standing}at {_describe_scores(best)}."]
    if best.advantages:
        sentences.append(f"It was given {' and '.join(best.advantages)}.")
        if unaided := next((method for method in scored if not method.advantages), None):
            sentences.append(f"Without such help, {unaided.label} ends highest, at {_describe_scores(unaided)}.")
            best = unaided
    # Compare it with the next method that had no unfair advantage over it, and with the baseline.
    rivals = [method for method in scored[scored.index(best) + 1 :] if best.advantages or not method.advantages][:1]
    if group.baseline and group.baseline not in (best, *rivals):
        rivals.append(group.baseline)
    for rival in rivals:
        if difference := paired_difference(best.runs, rival.runs):
            sentences.append(_describe_difference(best, rival, difference))
    if group.base_fp is not None:
        sentences.append(f"The untrained model scores {format_score(group.base_fp)}.")
    return sentences


def _describe_scores(method: MethodRuns) -> str:
    final = format_score(method.mean("fp"))
    if method.estimated:
        final = f"an estimated {final}"
    learned, forgot = method.mean("ap"), method.mean("forget")
    if learned is None or forgot is None:
        return final
    change = f"forgot {format_score(forgot)}" if round(forgot, 1) >= 0 else f"then gained {format_score(-forgot)}"
    return f"{final}: it learned to {format_score(learned)} and {change}"


def _describe_difference(method: MethodRuns, rival: MethodRuns, difference: Difference) -> str:
    if difference.mean >= 0:
        side, low, high = "above", difference.low, difference.high
    else:
        side, low, high = "below", -difference.high, -difference.low
    relation = f"{format_score(abs(difference.mean))} points {side}" if round(difference.mean, 1) else "level with"
    interval = f"95% interval {format_score(low)} to {format_score(high)}"
    caveat = "" if difference.significant else ", so these runs do not tell them apart"
    return f"{method.label} is {relation} {rival.label} ({interval}){caveat}."


def cautions(group: Group) -> list[str]:
    """Return what a reader must know before trusting the ranking."""
    methods = group.methods
    max_runs = max(len(method.runs) for method in methods)
    notes = []
    if group.first_run.dev:
        notes.append("These scores are on development rows, which serve for tuning. They are not test results.")
    if group.has_estimates:
        notes.append(
            "A score marked ~ is an estimate from router features or generated inputs, because the test rows are gone."
        )
    if len({tuple((run.order, run.seed) for run in method.runs) for method in methods}) > 1:
        notes.append(
            "The methods were not all run on the same orders and seeds, so their means are not directly comparable. "
            "A difference uses only the runs that both methods have."
        )
    if len({frozenset((task.name, task.test_sha256) for task in run.tasks) for run in group.runs}) > 1:
        notes.append("The runs were not all scored on the same rows. A difference uses only runs that were.")
    if len({method.first_run.trials for method in methods}) > 1:
        notes.append("The methods did not all have the same number of tuning trials.")
    if len(methods) > 1 and max_runs == 1:
        notes.append(
            "With one run of each method, an interval covers the choice of test rows, but not seeds or orders."
        )
    elif len(methods) > 1 and max_runs < _MIN_RELIABLE_RUNS:
        notes.append(
            f"With only {max_runs} runs of a method, an interval understates how much seeds and orders matter."
        )
    return notes
