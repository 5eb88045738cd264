"""A learner's folder reduced to what a report needs, with no local path and no example.

The fields of these dataclasses are the keys of the results file, so they cannot be renamed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from everlearn.metrics.summary import summarise
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Score, Stage, TaskRecord

CELL = "cell.json"
"""The file that `compare` adds to a learner's folder when its run finishes. It holds `label`, `trials` and `tuned`."""
_MAX_LOSS_POINTS = 24
_BENCHMARK_ORDER = re.compile(r"(standard|long|math)-\d")

Number = Annotated[float, Field(gt=-1e300, lt=1e300)]  # not NaN, and small enough to add up


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    name: str
    metric: str
    train_rows: int
    test_rows: int
    base: Number | None
    """The untrained model's score."""
    test_sha256: str
    row_scores: list[int] | None
    """The final scores, in hundredths of a point. None if the task's score is estimated or is not their mean."""
    taught: Number | None = None
    """The final score on training rows, where that is measured."""


@dataclass(frozen=True, kw_only=True)
class StageResult:
    tasks: list[str]
    scores: list[Number | None]
    """The score of each task of the run after this stage."""
    estimated: list[bool]
    steps: int
    losses: list[Number]


@dataclass(frozen=True, kw_only=True)
class SuiteResult:
    """The score on a general-ability suite, before the first task and after the last."""

    suite: str
    rows: int
    before: Number | None
    after: Number | None


@dataclass(frozen=True, kw_only=True)
class RunCost:
    trainable_share: Number | None
    """The percentage of the model's parameters that were trained, averaged over the stages."""
    flops: Number
    seconds: Number
    stored_bytes: int
    ms_per_row: Number | None
    device: str
    """The device and precision of training, such as `cpu in bf16`."""
    mean_rank: Number | None = None
    """For a method that grows its ranks, their mean over the layers and over the tasks after the first."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One learner: its configuration, its score matrix and its cost."""

    label: str | None
    method: str
    stream: str | None
    """The stream that `run` was given, or None for a learner that was trained with `learn`."""
    seed: int
    model: str
    fingerprint: str
    four_bit: bool
    dev: bool
    task_names: bool | None
    """Whether the prompts named their task, or None if there was no stream."""
    options: dict[str, Any]
    settings: dict[str, Any]
    trials: int
    tuned: dict[str, Any]
    """The values that `compare` chose in its `trials`."""
    needs_task_id: bool
    keeps_examples: bool
    tasks: list[TaskResult]
    stages: list[StageResult]
    general: list[SuiteResult]
    cost: RunCost

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.tasks]

    @property
    def order(self) -> str:
        """The name of the task order: the stream's name, or else the list of tasks."""
        return self.stream or ", ".join(self.names)

    @property
    def benchmark(self) -> str | None:
        return benchmark_of(self.stream) if self.stream else None

    @property
    def joint(self) -> bool:
        return any(len(stage.tasks) > 1 for stage in self.stages)

    @property
    def estimated(self) -> bool:
        """Whether a final score is an estimate."""
        return any(self.stages[-1].estimated)

    def summary(self) -> dict[str, float | None]:
        """Return FP, AP, forgetting, BWT and FWT. A task that was learned again counts from its last stage."""
        learned_at = {name: row for row, stage in enumerate(self.stages) for name in stage.tasks}
        return summarise(
            [stage.scores for stage in self.stages],
            [learned_at[name] for name in self.names],
            [task.base for task in self.tasks],
        )


def benchmark_of(stream: str) -> str:
    """Return the benchmark that a stream is an order of, such as `standard` for `standard-2`, or else the stream."""
    match = _BENCHMARK_ORDER.fullmatch(stream)
    return match[1] if match else stream


def read_run(folder: Folder) -> Run | None:
    """Read the run in a learner's folder, or return None if it has learned nothing yet."""
    config, stages = folder.config(), folder.stages()
    if not stages:
        return None
    records = {task.spec.name: task for stage in stages for task in stage.tasks}
    scores = [folder.scores(stage.number) for stage in stages]
    base, planned = folder.scores(0), config.run or {}
    cell = files.read_json(folder.path / CELL) if (folder.path / CELL).is_file() else {}
    anchor = {"anchor": planned["anchor"][:8]} if planned.get("anchor") else {}  # the file's hash
    return Run(
        label=cell.get("label"),
        method=config.method,
        stream=_stream_name(config, list(records)),
        seed=int(stages[0].settings.get("seed", 0)),
        model=_without_path(config.model),
        fingerprint=config.fingerprint,
        four_bit=config.four_bit,
        dev=bool(planned.get("dev")),
        task_names=planned.get("task_names"),
        options={key: _without_path(value) for key, value in config.options.items()} | anchor,
        settings=_merge_settings(stages),
        trials=cell.get("trials", 0),
        tuned=cell.get("tuned", {}),
        needs_task_id=config.needs_task_id or stages[-1].needs_task_id,
        keeps_examples=config.keeps_examples,
        tasks=[_task_result(record, base.get(name), scores[-1].get(name)) for name, record in records.items()],
        stages=[
            _stage_result(stage, stage_scores, list(records))
            for stage, stage_scores in zip(stages, scores, strict=True)
        ],
        general=_suite_results(folder.general(0), folder.general(stages[-1].number)),
        cost=_run_cost(stages, scores, folder.size()),
    )


def _stream_name(config: LearnerConfig, learned: list[str]) -> str | None:
    if config.run is None:
        return None
    name, planned = _without_path(config.run["stream"]), config.run["tasks"]
    # A run that stopped early or learned extra tasks gets another name, so that it is not averaged with the others.
    return name if set(learned) == set(planned) else f"{name} ({len(learned)} tasks, not its {len(planned)})"


def _without_path(value: Any) -> Any:
    """Reduce a local path to its last part, or to the model's id if it is in the Hugging Face cache."""
    if not isinstance(value, str):
        return value
    if cached := re.search(r"models--([^/\\]+)[/\\]snapshots", value):
        return cached[1].replace("--", "/")
    is_path = PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
    return PureWindowsPath(value).name if is_path or value.startswith(("~", ".")) else value


def _merge_settings(stages: Sequence[Stage]) -> dict[str, Any]:
    """Merge the stages' settings. Values that vary are joined in order of task name, so task order does not matter."""
    by_name = sorted(stages, key=lambda stage: stage.names)
    merged = {}
    for key in sorted({key for stage in stages for key in stage.settings} - {"seed"}):
        values = [stage.settings.get(key) for stage in by_name]
        merged[key] = values[0] if values.count(values[0]) == len(values) else "/".join(map(str, values))
    return merged


def _task_result(record: TaskRecord, base: Score | None, final: Score | None) -> TaskResult:
    rows = None
    if final and final.row_scores and not final.estimated and abs(fmean(final.row_scores) - final.score) < 0.01:
        rows = [round(100 * score) for score in final.row_scores]
    return TaskResult(
        name=record.spec.name,
        metric=record.spec.metric,
        train_rows=record.train_rows,
        test_rows=len(rows) if rows else record.test_rows,
        base=round(base.score, 4) if base else None,
        test_sha256=(final.test_sha256 if final else record.test_sha256)[:16],
        row_scores=rows,
        taught=round(final.taught_score, 4) if final and final.taught_score is not None else None,
    )


def _stage_result(stage: Stage, scores: dict[str, Score], names: list[str]) -> StageResult:
    losses = [point["loss"] for point in stage.losses]
    count = min(len(losses), _MAX_LOSS_POINTS)
    windows = [losses[k * len(losses) // count : (k + 1) * len(losses) // count] for k in range(count)]
    return StageResult(
        tasks=stage.names,
        scores=[round(scores[name].score, 4) if name in scores else None for name in names],
        estimated=[name in scores and scores[name].estimated for name in names],
        steps=stage.cost.steps,
        losses=[_round_significant(fmean(window)) for window in windows],
    )


def _suite_results(before: dict[str, dict[str, Any]], after: dict[str, dict[str, Any]]) -> list[SuiteResult]:
    def score(results: dict[str, dict[str, Any]], suite: str, rows: int) -> float | None:
        return round(results[suite]["score"], 4) if results.get(suite, {}).get("rows") == rows else None

    sizes = {suite: result["rows"] for suite, result in (before | after).items()}
    return [
        SuiteResult(
            suite=_without_path(suite), rows=rows, before=score(before, suite, rows), after=score(after, suite, rows)
        )
        for suite, rows in sizes.items()
    ]


def _run_cost(stages: Sequence[Stage], scores: Sequence[dict[str, Score]], size: int) -> RunCost:
    costs = [stage.cost for stage in stages]
    shares = [100 * cost.trainable_parameters / cost.model_parameters for cost in costs if cost.model_parameters]
    # Keep each task's latest timing. A stage that reused earlier answers has none.
    timings = {
        name: score.ms_per_row
        for stage_scores in scores
        for name, score in stage_scores.items()
        if score.ms_per_row is not None
    }
    ranks = [rank for stage in stages[1:] for rank in stage.details.get("ranks", {}).values()]
    return RunCost(
        mean_rank=_round_significant(fmean(ranks)) if ranks else None,
        trainable_share=_round_significant(fmean(shares)) if shares else None,
        flops=_round_significant(sum(cost.flops for cost in costs)),
        seconds=round(float(sum(cost.seconds for cost in costs)), 1),
        stored_bytes=size,
        ms_per_row=_round_significant(fmean(timings.values())) if timings else None,
        device=", ".join(sorted({" in ".join(filter(None, (cost.device, cost.precision))) for cost in costs})),
    )


def _round_significant(value: float) -> float:
    return float(f"{value:.3g}")
