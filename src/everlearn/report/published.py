"""The scores that the papers report for the methods and orders of a group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from everlearn.report.groups import Group, MethodRuns, mean_or_none
from everlearn.report.runs import benchmark_of


@dataclass(frozen=True)
class PublishedScores:
    sources: list[str]
    """The column titles, each naming a model and a paper."""
    fp: dict[MethodRuns, list[float | None]]
    """Each method's final performance in each source."""
    notes: list[str]


@cache
def _load_published() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath("published.yaml").read_text(encoding="utf-8"))


def benchmark_orders(benchmark: str) -> list[str]:
    """Return the streams that are the benchmark's orders. The list is empty for any other name."""
    return _load_published()["orders"].get(benchmark, [])


def expand_streams(streams: str | Sequence[str]) -> list[str]:
    """Return the streams as a list. The name of a benchmark stands for all its orders."""
    return (benchmark_orders(streams) or [streams]) if isinstance(streams, str) else list(streams)


def published_score(paper: str, model: str, method: str, streams: str | Sequence[str], measure: str) -> float | None:
    """Return a paper's "fp", "ap" or "forget", as the mean over `streams`. A benchmark stands for all its orders."""
    streams = expand_streams(streams)
    if measure == "forget":
        ap, fp = (published_score(paper, model, method, streams, key) for key in ("ap", "fp"))
        return None if ap is None or fp is None else ap - fp
    source = next(
        source for source in _load_published()["sources"] if (source["paper"], source["model"]) == (paper, model)
    )
    benchmark = benchmark_of(streams[0])
    value, orders = source.get(measure, {}).get(method, {}).get(benchmark), benchmark_orders(benchmark)
    if isinstance(value, list):
        return mean_or_none(value[orders.index(stream)] for stream in streams)
    return value if streams == orders else None


def published_scores(group: Group) -> PublishedScores | None:
    """Look up the group's methods in published.yaml. Return None if no paper reports them on these orders."""
    published, benchmark = _load_published(), group.first_run.benchmark
    orders = benchmark_orders(benchmark or "")
    if group.first_run.dev or not set(group.orders) <= set(orders):
        return None
    methods = [method for method in group.methods if _matches_published_method(method, group)]

    def fp(source: dict[str, Any], method: MethodRuns) -> float | None:
        value = source["fp"].get(method.first_run.method, {}).get(benchmark)
        return mean_or_none(value[orders.index(run.order)] for run in method.runs) if isinstance(value, list) else value

    sources = [source for source in published["sources"] if any(fp(source, method) for method in methods)]
    if not sources:
        return None
    scores = {method: [fp(source, method) for source in sources] for method in methods}
    sizes = published["rows_a_task"][benchmark]
    notes = [
        f"The papers train these models under their own recipes, on data sets of {sizes} rows a task. "
        "Their figures are context, not a like-for-like comparison.",
        "Where a paper reports each order, this is the mean of the orders run here; otherwise of all.",
    ]
    if benchmark in published["cautions"]:
        notes.append(published["cautions"][benchmark])
    for paper in dict.fromkeys(source["paper"] for source in sources):
        notes.append(f"{paper}: “{published['papers'][paper]}”.")
    return PublishedScores(
        [f"{source['model']}, {source['paper']} paper" for source in sources],
        {method: row for method, row in scores.items() if any(row)},
        notes,
    )


def _matches_published_method(method: MethodRuns, group: Group) -> bool:
    """Return False for one of several variants of a method, or if it adds replay that the published method lacks."""
    run = method.first_run
    if run.options.get("replay") and "replay" not in run.method:
        return False
    return method.label == run.method or sum(other.first_run.method == run.method for other in group.methods) == 1
