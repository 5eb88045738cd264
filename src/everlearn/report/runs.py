"""One run, reduced to what a report needs. It holds no path and no example."""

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
"""What `compare` adds to a learner's folder once its run is finished: `label`, `trials` and `tuned`."""
_LOSS_POINTS = 24
_ORDER_OF_A_BENCHMARK = re.compile(r"(standard|long|math)-\d")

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
    """After the last stage, in hundredths of a point. None unless the score is measured and is their mean."""


@dataclass(frozen=True, kw_only=True)
class StageResult:
    tasks: list[str]
    scores: list[Number | None]
    """One for each task of the run."""
    estimated: list[bool]
    steps: int
    losses: list[Number]


@dataclass(frozen=True, kw_only=True)
class Ability:
    """One suite of general ability, before the first task and after the last."""

    suite: str
    rows: int
    before: Number | None
    after: Number | None


@dataclass(frozen=True, kw_only=True)
class RunCost:
    trainable_share: Number | None
    """Percent of the model's parameters, as a mean over the stages."""
    flops: Number
    seconds: Number
    stored_bytes: int
    ms_per_row: Number | None
    device: str
    """What trained it, such as `cpu in bf16`."""


@dataclass(frozen=True, kw_only=True)
class Run:
    label: str | None
    method: str
    stream: str | None
    """None for a learner that was taught with `learn`."""
    seed: int
    model: str
    fingerprint: str
    four_bit: bool
    dev: bool
    task_names: bool | None
    options: dict[str, Any]
    settings: dict[str, Any]
    trials: int
    tuned: dict[str, Any]
    needs_task_id: bool
    keeps_examples: bool
    tasks: list[TaskResult]
    stages: list[StageResult]
    general: list[Ability]
    cost: RunCost

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.tasks]

    @property
    def order(self) -> str:
        return self.stream or ", ".join(self.names)

    @property
    def benchmark(self) -> str | None:
        return self.stream and benchmark_of(self.stream)

    @property
    def joint(self) -> bool:
        return any(len(stage.tasks) > 1 for stage in self.stages)

    @property
    def estimated(self) -> bool:
        """Whether a final score is an estimate."""
        return any(self.stages[-1].estimated)

    def summary(self) -> dict[str, float | None]:
        learned_at = {name: row for row, stage in enumerate(self.stages) for name in stage.tasks}
        return summarise(
            [stage.scores for stage in self.stages],
            [learned_at[name] for name in self.names],
            [task.base for task in self.tasks],
        )


def benchmark_of(stream: str) -> str:
    """`standard` for standard-1 to standard-3, which are orders of the same tasks. Others stand alone."""
    match = _ORDER_OF_A_BENCHMARK.fullmatch(stream)
    return match[1] if match else stream


def read_run(folder: Folder) -> Run | None:
    """The run in a learner's folder, or None while it has learned nothing."""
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
        stream=_stream(config, list(records)),
        seed=int(stages[0].settings.get("seed", 0)),
        model=_without_path(config.model),
        fingerprint=config.fingerprint,
        four_bit=config.four_bit,
        dev=bool(planned.get("dev")),
        task_names=planned.get("task_names"),
        options={key: _without_path(value) for key, value in config.options.items()} | anchor,
        settings=_settings(stages),
        trials=cell.get("trials", 0),
        tuned=cell.get("tuned", {}),
        needs_task_id=config.needs_task_id or stages[-1].needs_task_id,
        keeps_examples=config.keeps_examples,
        tasks=[_task(record, base.get(name), scores[-1].get(name)) for name, record in records.items()],
        stages=[_stage(stage, found, list(records)) for stage, found in zip(stages, scores, strict=True)],
        general=_general(folder.general(0), folder.general(stages[-1].number)),
        cost=_cost(stages, scores, folder.size()),
    )


def _stream(config: LearnerConfig, learned: list[str]) -> str | None:
    if config.run is None:
        return None
    name, planned = _without_path(config.run["stream"]), config.run["tasks"]
    # Under another name, a run that stopped early or went on is never averaged with whole ones.
    return name if set(learned) == set(planned) else f"{name} ({len(learned)} tasks, not its {len(planned)})"


def _without_path(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if cached := re.search(r"models--([^/\\]+)[/\\]snapshots", value):
        return cached[1].replace("--", "/")
    is_path = PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
    return PureWindowsPath(value).name if is_path or value.startswith(("~", ".")) else value


def _settings(stages: Sequence[Stage]) -> dict[str, Any]:
    """One value for each setting. One that varies is listed by task name, to be the same in any order."""
    by_name = sorted(stages, key=lambda stage: stage.names)
    merged = {}
    for key in sorted({key for stage in stages for key in stage.settings} - {"seed"}):
        values = [stage.settings.get(key) for stage in by_name]
        merged[key] = values[0] if values.count(values[0]) == len(values) else "/".join(map(str, values))
    return merged


def _task(record: TaskRecord, base: Score | None, final: Score | None) -> TaskResult:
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
    )


def _stage(stage: Stage, scores: dict[str, Score], names: list[str]) -> StageResult:
    losses = [point["loss"] for point in stage.losses]
    count = min(len(losses), _LOSS_POINTS)
    spans = [losses[k * len(losses) // count : (k + 1) * len(losses) // count] for k in range(count)]
    return StageResult(
        tasks=stage.names,
        scores=[round(scores[name].score, 4) if name in scores else None for name in names],
        estimated=[name in scores and scores[name].estimated for name in names],
        steps=stage.cost.steps,
        losses=[_rounded(fmean(span)) for span in spans],
    )


def _general(before: dict[str, dict[str, Any]], after: dict[str, dict[str, Any]]) -> list[Ability]:
    def score(results: dict[str, dict[str, Any]], suite: str, rows: int) -> float | None:
        return round(results[suite]["score"], 4) if results.get(suite, {}).get("rows") == rows else None

    sizes = {suite: result["rows"] for suite, result in (before | after).items()}
    return [
        Ability(
            suite=_without_path(suite), rows=rows, before=score(before, suite, rows), after=score(after, suite, rows)
        )
        for suite, rows in sizes.items()
    ]


def _cost(stages: Sequence[Stage], scores: Sequence[dict[str, Score]], size: int) -> RunCost:
    costs = [stage.cost for stage in stages]
    shares = [100 * cost.trainable_parameters / cost.model_parameters for cost in costs if cost.model_parameters]
    # Each task's newest timing: a stage that reused answers has none.
    timings = {name: s.ms_per_row for found in scores for name, s in found.items() if s.ms_per_row is not None}
    return RunCost(
        trainable_share=_rounded(fmean(shares)) if shares else None,
        flops=_rounded(sum(cost.flops for cost in costs)),
        seconds=round(float(sum(cost.seconds for cost in costs)), 1),
        stored_bytes=size,
        ms_per_row=_rounded(fmean(timings.values())) if timings else None,
        device=", ".join(sorted({" in ".join(filter(None, (cost.device, cost.precision))) for cost in costs})),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
