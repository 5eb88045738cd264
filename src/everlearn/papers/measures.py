"""Reads the value of a cell from its finished runs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from everlearn.config import Hardware
from everlearn.errors import EverlearnError
from everlearn.learner.learner import Learner
from everlearn.metrics.summary import summarise
from everlearn.papers.items import Cell, Part
from everlearn.papers.jobs import Job, Plan
from everlearn.papers.suites import SuiteScores
from everlearn.report import results as results_file
from everlearn.report.groups import mean_or_none
from everlearn.report.runs import CELL, Run, read_run
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.streams import load_stream
from everlearn.streams.download import ensure_files


@dataclass(frozen=True)
class MeasuredPart:
    """A part with our value of each cell, and a title that names the model that was run."""

    part: Part
    title: str
    values: list[list[float | None]]


def save_result(job: Job, plan: Plan) -> None:
    """If the run has finished, write its results file, which is all that most items read of it."""
    if (path := plan.run_path(job)).joinpath(CELL).is_file() and (run := read_run(Folder(path))):
        with files.replacing(plan.result_path(job)) as temporary:
            temporary.write_text(results_file.dump([run]), encoding="utf-8")


class Results:
    """The finished runs in a plan's folder."""

    def __init__(self, plan: Plan, hardware: Hardware, suite_scores: SuiteScores | None = None) -> None:
        self.plan, self.hardware, self._suite_scores = plan, hardware, suite_scores or {}
        self._runs: dict[Job, Run | None] = {}

    def run(self, job: Job) -> Run | None:
        if job not in self._runs:
            path = self.plan.result_path(job)
            self._runs[job] = results_file.load(path)[0] if path.is_file() else None
        return self._runs[job]

    def of_part(self, part: Part, jobs: set[Job]) -> MeasuredPart:
        """Fill only the cells whose runs are among `jobs`, so that a table does not depend on what else was run."""
        first = part.cells[0][0]
        is_papers_model = self.plan.scale == "paper" and not self.plan.model
        model = first.model if is_papers_model else f"{Path(self.plan.model_of(first)).name} for {first.model}"
        title = f"{part.title}: {model}" if part.title else model
        values = [
            [self.value(cell) if jobs.issuperset(self.plan.jobs_of(cell)) else None for cell in row]
            for row in part.cells
        ]
        return MeasuredPart(part, title, values)

    def value(self, cell: Cell) -> float | None:
        """Return the mean over the cell's runs, or None if any is unfinished or has no such value."""
        return mean_or_none(self._value(cell, job) for job in self.plan.jobs_of(cell))

    def _value(self, cell: Cell, job: Job) -> float | None:
        if (run := self.run(job)) is None:
            return None
        if cell.measure == "suite":
            before, after = self._suite_scores.get((job, cell.of), (None, None))
            return before if cell.stage == 0 else after
        if cell.measure != "analysis":
            return MEASURES[cell.measure](run, cell)
        value: Any = self.analysis(job)
        for key in cell.path:
            value = value[key]
        return value

    def analysis(self, job: Job) -> dict[str, Any]:
        """Return the result of `analyze` on a finished run. It is kept in the run's folder, with its figures."""
        path = self.plan.run_path(job)
        if not (path / CELL).is_file():
            raise EverlearnError(f"It analyses the weights of {job.label}, and that run has not finished.")
        if not (path / "analysis" / "analysis.json").is_file():
            data = self._data_folder(job) if job.method == "sparta" else None  # no other method's analysis reads inputs
            Learner.open(path, **asdict(self.hardware)).analyze(path / "analysis", data=data)
        return files.read_json(path / "analysis" / "analysis.json")

    def _data_folder(self, job: Job) -> Path:
        benchmarks = [entry.benchmark for entry in load_stream(job.stream_source).entries if entry.benchmark]
        return ensure_files(benchmarks, ["train", "test"], self.plan.data)


def _summary(run: Run, cell: Cell) -> float | None:
    """Return FP, AP or forgetting, over the tasks up to the cell's stage."""
    if cell.stage is None:
        return run.summary()[cell.measure]
    if cell.stage == 0:
        return None
    scores = [stage.scores[: cell.stage] for stage in run.stages[: cell.stage]]
    return summarise(scores, list(range(cell.stage)), [None] * cell.stage)[cell.measure]


def _task_score(run: Run, cell: Cell) -> float | None:
    weights = cell.of if isinstance(cell.of, dict) else {cell.of: 1}
    scores = dict(zip(run.names, run.stages[(cell.stage or len(run.stages)) - 1].scores, strict=True))
    terms = [weight * score for name, weight in weights.items() if (score := scores[name]) is not None]
    return sum(terms) / sum(weights.values()) if len(terms) == len(weights) else None


MEASURES: dict[str, Callable[[Run, Cell], float | None]] = {
    **dict.fromkeys(("fp", "ap", "forget"), _summary),
    "task": _task_score,
    "cost": lambda run, cell: getattr(run.cost, cell.of),
    "stored": lambda run, cell: 100 * run.options["replay"],
}
