"""Sorting runs into groups that may be compared, and within a group into entries that may be averaged."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from everlearn.errors import UnknownNameError
from everlearn.report.bootstrap import Difference, difference
from everlearn.report.runs import Run

_SIZES = ("train_size", "test_size")  # a group's runs have equal row counts, whatever limit led to them


@dataclass(frozen=True)
class Average:
    """A number over several runs."""

    mean: float
    spread: float | None
    """The sample standard deviation; None for one run."""


def over(values: Iterable[float | None]) -> Average | None:
    """None if any value is missing, because a mean over some runs would pass for one over all."""
    given = list(values)
    known = [value for value in given if value is not None]
    if not known or len(known) < len(given):
        return None
    return Average(fmean(known), stdev(known) if len(known) > 1 else None)


def mean(values: Iterable[float | None]) -> float | None:
    figure = over(values)
    return figure.mean if figure else None


@dataclass(frozen=True, eq=False)
class Entry:
    """One method under one configuration: its runs differ only in order and seed."""

    label: str
    runs: list[Run]

    @cached_property
    def figures(self) -> dict[str, Average | None]:
        summaries = [run.summary() for run in self.runs]
        return {key: over(summary[key] for summary in summaries) for key in summaries[0]}

    def mean(self, key: str) -> float | None:
        figure = self.figures[key]
        return figure.mean if figure else None

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def estimated(self) -> bool:
        return any(run.estimated for run in self.runs)

    @property
    def help(self) -> list[str]:
        """What it is given that a method without old data or task names is not."""
        run = self.first
        given = {
            "all tasks at once": run.joint,
            "old examples": run.keeps_examples and not run.joint,
            "each input's task": run.needs_task_id,
        }
        return [name for name, has in given.items() if has]

    def on(self, order: str) -> list[Run]:
        return [run for run in self.runs if run.order == order]


@dataclass(frozen=True, eq=False)
class Group:
    """Entries with the same model, tasks and amount of data, best first."""

    entries: list[Entry]
    baseline: Entry | None

    @property
    def first(self) -> Run:
        return self.entries[0].first

    @property
    def runs(self) -> list[Run]:
        return [run for entry in self.entries for run in entry.runs]

    @property
    def orders(self) -> list[str]:
        return sorted({run.order for run in self.runs})

    @property
    def names(self) -> list[str]:
        """The tasks, as in the first order."""
        return min(self.runs, key=lambda run: run.order).names

    @cached_property
    def differences(self) -> dict[Entry, Difference | None]:
        if self.baseline is None:
            return {}
        others = (entry for entry in self.entries if entry is not self.baseline)
        return {entry: difference(entry.runs, self.baseline.runs) for entry in others}

    def base(self, name: str) -> float | None:
        """The untrained model's score on a task."""
        scores = (task.base for run in self.runs for task in run.tasks if task.name == name)
        return mean(score for score in scores if score is not None)

    @property
    def base_fp(self) -> float | None:
        return mean(map(self.base, self.names))


def make_groups(runs: Sequence[Run], baseline: str | None = None) -> list[Group]:
    """Without a `baseline`, plain sequential LoRA is the baseline of each group that has it once."""
    grouped = [_entries(alike) for alike in _split(runs, _comparable)]
    labels = [entry.label for entries in grouped for entry in entries]
    if baseline is not None and baseline not in labels:
        raise UnknownNameError("baseline", baseline, labels)
    groups = [Group(entries, _baseline(entries, baseline)) for entries in grouped]
    return sorted(groups, key=lambda group: (group.first.dev, group.first.model, -len(group.entries)))


def _split(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _comparable(run: Run) -> Hashable:
    tasks = frozenset((task.name, task.metric, task.train_rows, task.test_rows) for task in run.tasks)
    return run.fingerprint, run.four_bit, run.benchmark, run.dev, run.task_names, tasks


def _configuration(run: Run) -> dict[str, Any]:
    values = {"method": run.method, "trials": run.trials} | run.options | run.settings
    return {key: value for key, value in values.items() if key not in _SIZES}


def _entries(runs: list[Run]) -> list[Entry]:
    ordered = sorted(runs, key=lambda run: (run.order, run.seed))
    parts = _split(ordered, lambda run: (_name(run), json.dumps(_configuration(run), sort_keys=True)))
    namesakes = Counter(_name(part[0]) for part in parts)
    entries = []
    for part in parts:
        label = _name(part[0])
        if namesakes[label] > 1:
            label += f" ({_distinction(part[0], [other[0] for other in parts if _name(other[0]) == label])})"
        entries.append(Entry(label, part))
    return sorted(entries, key=_rank)


def _name(run: Run) -> str:
    return run.label or run.method


def _distinction(run: Run, namesakes: list[Run]) -> str:
    values, others = _configuration(run), [_configuration(other) for other in namesakes]
    keys = sorted({key for other in others for key in values | other if values.get(key) != other.get(key)})
    return ", ".join(f"{key}={shown(values.get(key))}" for key in keys)


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _rank(entry: Entry) -> tuple:
    fp = entry.mean("fp")
    return fp is None, -(fp or 0), re.sub(r"\d+", lambda digits: digits[0].zfill(9), entry.label)


def _baseline(entries: list[Entry], label: str | None) -> Entry | None:
    if label is None:
        found = [entry for entry in entries if entry.label == "seq-lora"]
        found = found or [entry for entry in entries if entry.first.method == "seq-lora" and not entry.help]
    else:
        found = [entry for entry in entries if entry.label == label]
    return found[0] if len(found) == 1 and len(entries) > 1 else None
