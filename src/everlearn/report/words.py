"""What a report says of a group in words: its title, its conditions, its verdict and its cautions."""

from collections.abc import Iterable

from everlearn.report.bootstrap import Difference, difference
from everlearn.report.groups import Entry, Group

MISSING = "–"
_FEW_PAIRS = 5
_BENCHMARKS = {"standard": "Standard benchmark", "long": "Long benchmark", "trace": "TRACE", "math": "Mathematics"}


def points(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return MISSING
    rounded = round(value, 1) + 0.0  # never -0.0
    return f"{rounded:+.1f}" if signed and rounded else f"{rounded:.1f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(values: Iterable[int]) -> str:
    low, *_, high = sorted(2 * list(values))
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def title(group: Group) -> str:
    run = group.first
    benchmark = _BENCHMARKS.get(run.benchmark or "", run.benchmark) or count(len(run.tasks), "task")
    marks = {"4-bit": run.four_bit, "development rows": run.dev, "no task names": run.task_names is False}
    return ", ".join([f"{benchmark} on {run.model}", *(mark for mark, applies in marks.items() if applies)])


def conditions(group: Group) -> str:
    run = group.first
    seeds = sorted({member.seed for member in group.runs})
    train, test = span(task.train_rows for task in run.tasks), span(task.test_rows for task in run.tasks)
    parts = [
        f"{count(len(run.tasks), 'task')}, each with {train} training rows "
        f"and {test} {'development' if run.dev else 'test'} rows",
        f"Order{'s' * (len(group.orders) > 1)}: {(', ' if run.stream else '; ').join(group.orders)}",
        f"Seed{'s' * (len(seeds) > 1)}: {', '.join(map(str, seeds))}",
    ]
    return ". ".join(parts) + "."


def verdict(group: Group) -> list[str]:
    """The headline, and then the sentences that qualify it."""
    scored = [entry for entry in group.entries if entry.figures["fp"]]
    if not scored:
        return ["There is no final score: some tasks were not scored after the last stage."]
    best = scored[0]
    tied = any(points(entry.mean("fp")) == points(best.mean("fp")) for entry in scored[1:])
    place = "equal highest, " if tied else "highest, " * (len(scored) > 1)
    sentences = [f"{best.label} ends {place}at {_outcome(best)}."]
    if best.help:
        sentences.append(f"It was given {' and '.join(best.help)}.")
        if unaided := next((entry for entry in scored if not entry.help), None):
            sentences.append(f"Without such help, {unaided.label} ends highest, at {_outcome(unaided)}.")
            best = unaided
    rivals = [entry for entry in scored[scored.index(best) + 1 :] if best.help or not entry.help][:1]
    if group.baseline and group.baseline not in (best, *rivals):
        rivals.append(group.baseline)
    for rival in rivals:
        if gap := difference(best.runs, rival.runs):
            sentences.append(_against(best, rival, gap))
    if group.base_fp is not None:
        sentences.append(f"The untrained model scores {points(group.base_fp)}.")
    return sentences


def _outcome(entry: Entry) -> str:
    text = f"{'an estimated ' * entry.estimated}{points(entry.mean('fp'))}"
    learned, forgot = entry.mean("ap"), entry.mean("forget")
    if learned is None or forgot is None:
        return text
    change = f"forgot {points(forgot)}" if round(forgot, 1) >= 0 else f"then gained {points(-forgot)}"
    return f"{text}: it learned to {points(learned)} and {change}"


def _against(entry: Entry, rival: Entry, gap: Difference) -> str:
    side, low, high = ("above", gap.low, gap.high) if gap.mean >= 0 else ("below", -gap.high, -gap.low)
    doubt = "" if gap.clear else ", so these runs do not tell them apart"
    lead = f"{points(abs(gap.mean))} points {side}" if round(gap.mean, 1) else "level with"
    return f"{entry.label} is {lead} {rival.label} (95% interval {points(low)} to {points(high)}){doubt}."


def cautions(group: Group) -> list[str]:
    """What a reader must know before trusting the ranking."""
    entries, runs = group.entries, group.runs
    coverage = {tuple((run.order, run.seed) for run in entry.runs) for entry in entries}
    rows = {frozenset((task.name, task.test_sha256) for task in run.tasks) for run in runs}
    most = max(len(entry.runs) for entry in entries)
    found = {
        "These scores are on development rows, which serve for tuning. They are not test results.": runs[0].dev,
        "A score marked ~ is an estimate from kept router features, because the test rows are gone.": any(
            any(stage.estimated) for run in runs for stage in run.stages
        ),
        "The methods were not all run on the same orders and seeds, so their means are not like for like. "
        "A difference uses only the runs that both methods have.": len(coverage) > 1,
        "The runs were not all scored on the same rows. A difference uses only runs that were.": len(rows) > 1,
        "The methods did not all have the same number of tuning trials.": (
            len({entry.first.trials for entry in entries}) > 1
        ),
        "With one run of each method, an interval covers the choice of test rows, but not seeds or orders.": (
            len(entries) > 1 and most == 1
        ),
        f"With only {most} runs of a method, an interval understates how much seeds and orders matter.": (
            len(entries) > 1 and 1 < most < _FEW_PAIRS
        ),
    }
    return [text for text, applies in found.items() if applies]
