"""Groups of runs that can be compared and, within a group, the runs of each method that can be averaged."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from everlearn.errors import UnknownNameError
from everlearn.report.bootstrap import Difference, paired_difference
from everlearn.report.formatting import format_setting
from everlearn.report.runs import Run

# These limits do not distinguish runs, because the runs of a group have equal row counts anyway.
_IGNORED_SETTINGS = ("train_size", "test_size")


@dataclass(frozen=True)
class Average:
    mean: float
    std: float | None
    """The sample standard deviation, or None for a single value."""


def average(values: Iterable[float | None]) -> Average | None:
    """Average the values, or return None if any is missing, since a mean over some runs would be misleading."""
    values = list(values)
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    return Average(fmean(known), stdev(known) if len(known) > 1 else None)


def mean_or_none(values: Iterable[float | None]) -> float | None:
    result = average(values)
    return result.mean if result else None


@dataclass(frozen=True, eq=False)
class MethodRuns:
    """The runs of one method with one configuration, which differ only in task order and seed. It is a table's row."""

    label: str
    runs: list[Run]

    @cached_property
    def metrics(self) -> dict[str, Average | None]:
        """FP, AP and the other metrics of `summarise`, averaged over the runs."""
        summaries = [run.summary() for run in self.runs]
        return {key: average(summary[key] for summary in summaries) for key in summaries[0]}

    def mean(self, metric: str) -> float | None:
        result = self.metrics[metric]
        return result.mean if result else None

    @property
    def first_run(self) -> Run:
        return self.runs[0]

    @property
    def estimated(self) -> bool:
        return any(run.estimated for run in self.runs)

    @property
    def advantages(self) -> list[str]:
        """What the method is given beyond the strict setting, which has no old data and no task ids."""
        run = self.first_run
        candidates = {
            "all tasks at once": run.joint,
            "old examples": run.keeps_examples and not run.joint,
            "each input's task": run.needs_task_id,
        }
        return [advantage for advantage, applies in candidates.items() if applies]

    def runs_on(self, order: str) -> list[Run]:
        return [run for run in self.runs if run.order == order]


@dataclass(frozen=True, eq=False)
class Group:
    """The methods that were run with the same model, tasks and amount of data, from the highest FP to the lowest."""

    methods: list[MethodRuns]
    baseline: MethodRuns | None

    @property
    def first_run(self) -> Run:
        return self.methods[0].first_run

    @property
    def runs(self) -> list[Run]:
        return [run for method in self.methods for run in method.runs]

    @property
    def orders(self) -> list[str]:
        return sorted({run.order for run in self.runs})

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks, in the first of `orders`."""
        return min(self.runs, key=lambda run: run.order).names

    @property
    def has_estimates(self) -> bool:
        """Whether a score after any stage is an estimate."""
        return any(any(stage.estimated) for run in self.runs for stage in run.stages)

    @cached_property
    def differences(self) -> dict[MethodRuns, Difference | None]:
        """Each method's difference from the baseline."""
        if self.baseline is None:
            return {}
        others = (method for method in self.methods if method is not self.baseline)
        return {method: paired_difference(method.runs, self.baseline.runs) for method in others}

    def base_score(self, task_name: str) -> float | None:
        """Return the untrained model's score on a task."""
        scores = (task.base for run in self.runs for task in run.tasks if task.name == task_name)
        return mean_or_none(score for score in scores if score is not None)

    @property
    def base_fp(self) -> float | None:
        return mean_or_none(map(self.base_score, self.tasks))


def make_groups(runs: Sequence[Run], baseline: str | None = None) -> list[Group]:
    """Split the runs into comparable groups. `baseline` is a method's label, and defaults to plain `seq-lora`."""
    grouped = [_by_method(comparable) for comparable in _group_by(runs, _comparison_key)]
    labels = [method.label for methods in grouped for method in methods]
    if baseline is not None and baseline not in labels:
        raise UnknownNameError("baseline", baseline, labels)
    groups = [Group(methods, _find_baseline(methods, baseline)) for methods in grouped]
    return sorted(groups, key=lambda group: (group.first_run.dev, group.first_run.model, -len(group.methods)))


def _group_by(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _comparison_key(run: Run) -> Hashable:
    tasks = frozenset((task.name, task.metric, task.train_rows, task.test_rows) for task in run.tasks)
    return run.fingerprint, run.four_bit, run.benchmark, run.dev, run.task_names, tasks


def _configuration(run: Run) -> dict[str, Any]:
    values = {"method": run.method, "trials": run.trials} | run.options | run.settings
    return {key: value for key, value in values.items() if key not in _IGNORED_SETTINGS}


def _by_method(runs: list[Run]) -> list[MethodRuns]:
    """Collect the runs of each configuration. Where two have the same name, their labels show what differs."""
    ordered = sorted(runs, key=lambda run: (run.order, run.seed))
    parts = _group_by(ordered, lambda run: (_name(run), json.dumps(_configuration(run), sort_keys=True)))
    methods = []
    for part in parts:
        label = _name(part[0])
        same_name = [other[0] for other in parts if _name(other[0]) == label]
        if len(same_name) > 1:
            label += f" ({_differing_settings(part[0], same_name)})"
        methods.append(MethodRuns(label, part))
    return sorted(methods, key=_ranking_key)


def _name(run: Run) -> str:
    return run.label or run.method


def _differing_settings(run: Run, other_runs: list[Run]) -> str:
    values, others = _configuration(run), [_configuration(other) for other in other_runs]
    keys = sorted({key for other in others for key in values | other if values.get(key) != other.get(key)})
    return ", ".join(f"{key}={format_setting(values.get(key))}" for key in keys)


def _ranking_key(method: MethodRuns) -> tuple:
    """Sort by descending FP, and then by label with numbers in numeric order."""
    fp = method.mean("fp")
    return fp is None, -(fp or 0), re.sub(r"\d+", lambda digits: digits[0].zfill(9), method.label)


def _find_baseline(methods: list[MethodRuns], label: str | None) -> MethodRuns | None:
    """Return the baseline, or None if it is missing, ambiguous, or the only method."""
    matches = [method for method in methods if method.label == ("seq-lora" if label is None else label)]
    if label is None and not matches:
        matches = [method for method in methods if method.first_run.method == "seq-lora" and not method.advantages]
    return matches[0] if len(matches) == 1 and len(methods) > 1 else None
