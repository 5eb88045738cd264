"""The papers' figures for the methods and orders of a group."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from everlearn.report.groups import Entry, Group, mean


@dataclass(frozen=True)
class Published:
    sources: list[str]
    """Each a model and a paper."""
    figures: dict[Entry, list[float | None]]
    notes: list[str]


@cache
def _record() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath("published.yaml").read_text(encoding="utf-8"))


def published(group: Group) -> Published | None:
    record, benchmark = _record(), group.first.benchmark
    orders = record["orders"].get(benchmark, [])
    if group.first.dev or not set(group.orders) <= set(orders):
        return None
    entries = [entry for entry in group.entries if _stands_for_its_method(entry, group)]

    def fp(source: dict[str, Any], entry: Entry) -> float | None:
        value = source["fp"].get(entry.first.method, {}).get(benchmark)
        return mean(value[orders.index(run.order)] for run in entry.runs) if isinstance(value, list) else value

    sources = [source for source in record["sources"] if any(fp(source, entry) for entry in entries)]
    if not sources:
        return None
    figures = {entry: [fp(source, entry) for source in sources] for entry in entries}
    sizes = record["rows_a_task"][benchmark]
    notes = [
        f"The papers train these models under their own recipes, on data sets of {sizes} rows a task. "
        "Their figures are context, not a like-for-like comparison.",
        "Where a paper reports each order, this is the mean of the orders run here; otherwise of all.",
        *([record["cautions"][benchmark]] if benchmark in record["cautions"] else []),
        *(f"{paper}: “{record['papers'][paper]}”." for paper in dict.fromkeys(s["paper"] for s in sources)),
    ]
    return Published(
        [f"{source['model']}, {source['paper']} paper" for source in sources],
        {entry: row for entry, row in figures.items() if any(row)},
        notes,
    )


def _stands_for_its_method(entry: Entry, group: Group) -> bool:
    """Not one of several variants, and not given old examples that the published method lacks."""
    run = entry.first
    if run.options.get("replay") and "replay" not in run.method:
        return False
    return entry.label == run.method or sum(other.first.method == run.method for other in group.entries) == 1
