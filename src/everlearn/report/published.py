"""The scores that the papers report for the methods and orders of a group."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from everlearn.report.groups import Group, MethodRuns, mean_or_none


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


def published_scores(group: Group) -> PublishedScores | None:
    """Look up the group's methods in published.yaml. Return None if no paper reports them on these orders."""
    published, benchmark = _load_published(), group.first_run.benchmark
    orders = published["orders"].get(benchmark, [])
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
