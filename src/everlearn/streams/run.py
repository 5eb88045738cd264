"""A run: a stream taught task by task, each as `learn` would teach it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from everlearn.config import Hardware, Settings, build
from everlearn.data.stream import load_stream, load_tasks
from everlearn.data.task import Task, digest
from everlearn.errors import InputError
from everlearn.evaluation.predictor import Predictor
from everlearn.evaluation.suite import Suite, check_suites, holds
from everlearn.evaluation.suite_scores import measure
from everlearn.learner.lesson import Lesson, read_anchor
from everlearn.learner.scores import fill_scores
from everlearn.learner.teach import finish, teach
from everlearn.learner.workbench import Workbench, model_name, resolve
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import newest_records
from everlearn.store.status import status
from everlearn.streams.forward import score_before_learning
from everlearn.training.tracking import check_tracker


@dataclass(frozen=True, kw_only=True)
class Plan:
    stream: str
    model: str
    method: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    four_bit: bool = False
    data: Path | None = None
    task_names: bool = True
    dev: bool = False
    anchor: Path | None = None
    forward_transfer: bool = False
    score_when: Literal["stage", "end"] | None = None
    suite: tuple[str, ...] = ()
    suite_data: Path | None = None
    suite_size: int | None = None
    suite_when: Literal["stage", "end"] | None = None


def check_plan(plan: Plan) -> None:
    """Check every name and option, without reading data or loading a model."""
    load_stream(plan.stream)
    kind, _ = resolve(plan.method, plan.options, plan.recipe)
    build(Settings, plan.settings, "setting")
    if not plan.suite and (plan.suite_data or plan.suite_size is not None or plan.suite_when):
        raise InputError("No suite is named to score. Add --suite, such as --suite mmlu,gsm8k.")
    for name in plan.suite:
        check_suites([name], _suite_data(plan, name), plan.suite_size)
    if plan.forward_transfer and kind.joint:
        raise InputError(f"{plan.method} learns all tasks at once, so it has no forward transfer. Leave it out.")


def run_stream(
    plan: Plan,
    out: Path,
    hardware: Hardware = Hardware(),  # noqa: B008
    *,
    track: str | None = None,
    base_scores: Path | None = None,
) -> dict[str, Any]:
    """Learn the stream in `out`, from wherever an earlier call left off, and give the learner's status.

    `base_scores` is a folder in which several runs share the untouched model's scores.
    """
    check_plan(plan)
    check_tracker(track)
    stream, settings = load_stream(plan.stream), build(Settings, plan.settings, "setting")
    if not Folder(out).exists():
        Folder(out).check_free()
    sizes = {"train_size": settings.train_size, "test_size": settings.test_size}
    tasks = load_tasks(stream, data=plan.data, task_names=plan.task_names, dev=plan.dev, **sizes)
    content = [[asdict(task.spec), task.settings, digest(task.train), digest(task.test)] for task in tasks]
    run = {
        "stream": stream.name,
        "tasks": [task.name for task in tasks],
        "task_names": plan.task_names,
        "dev": plan.dev,
        "anchor": files.sha256_of(plan.anchor) if plan.anchor and plan.anchor.is_file() else None,
        "sha256": files.sha256_of_json(content),
    }
    suites = [Suite(name, _suite_data(plan, name), plan.suite_size) for name in plan.suite]
    bench = _open_or_create(plan, out, hardware, run)
    lessons = [tasks] if resolve(plan.method, plan.options, plan.recipe)[0].joint else [[task] for task in tasks]
    with bench.writing():
        bench.tests |= {digest(task.test): task.test for task in tasks}
        done = [stage.names for stage in bench.stages()]
        if done != [[task.name for task in lesson] for lesson in lessons[: len(done)]]:
            raise InputError(f"{out} has been taught or has forgotten tasks since its run. Choose another --out.")
        if not done:
            _check_tasks(bench, tasks)
        for index in range(max(0, len(done) - 1), len(lessons)):
            last = index == len(lessons) - 1
            score_old = last or plan.score_when != "end"
            if index < len(done):  # never taught again, even if a default has changed since; it may lack scores
                finish(bench, score_old=score_old)
            else:
                anchor = read_anchor(None if index else plan.anchor)
                teach(bench, Lesson(tasks=lessons[index], anchor=anchor, track=track, score_old=score_old))
            if suites and (last or plan.suite_when != "end"):
                _score_general(bench, suites, base_scores, every_stage=plan.suite_when != "end")
        if plan.score_when != "end":
            _score_skipped(bench)
        if plan.forward_transfer:
            score_before_learning(bench, tasks, base_scores)
    return status(bench.folder)


def _open_or_create(plan: Plan, out: Path, hardware: Hardware, run: dict[str, Any]) -> Workbench:
    if not Folder(out).exists():
        made = {key: getattr(plan, key) for key in ("model", "method", "options", "settings", "recipe", "four_bit")}
        return Workbench.new(out, hardware, run=run, **made)
    bench = Workbench.open(out, hardware)
    if bench.header.run is None:
        raise InputError(f"{out} holds a learner that no run made. Choose another --out.")
    asked = {"model": model_name(plan.model), "method": plan.method, "recipe": plan.recipe, "four_bit": plan.four_bit}
    asked |= asdict(build(Settings, plan.settings)) | asdict(resolve(plan.method, plan.options, plan.recipe)[1]) | run
    if change := bench.first_change(asked):
        name, made, wanted = change
        difference = "its rows differ" if name == "sha256" else f"its {name} is {made}, not {wanted}"
        # The very same command fails too, once a release has changed that option's default.
        way_out = f"Give --set {name}={made}" if name in bench.header.options else "Repeat its command"
        raise InputError(f"{out} holds a different run: {difference}. {way_out}, or choose another --out.")
    return bench


def _check_tasks(bench: Workbench, tasks: Sequence[Task]) -> None:
    """An instruction or label that the model cannot take should fail now, not after the tasks before it."""
    predictor = Predictor(bench.predictor().method)
    for task in tasks:
        settings = Lesson(tasks=[task]).settings_of(task, bench.header)
        predictor.know(task.spec, settings.max_length)
        predictor.requests(task.train[:1], task.name)


def _score_skipped(bench: Workbench) -> None:
    """Complete a matrix that an earlier call, with `score_when` at "end", left gaps in."""
    stages = bench.stages()
    for count in range(1, len(stages)):
        if newest_records(stages[:count]).keys() - bench.folder.scores(stages[count - 1].number).keys():
            fill_scores(bench, stages[:count])


def _suite_data(plan: Plan, name: str) -> Path | None:
    """A suite that lies beside the benchmarks' files is read from there."""
    return plan.suite_data or (plan.data if holds(plan.data, name) else None)


def _score_general(bench: Workbench, suites: list[Suite], shared: Path | None, every_stage: bool) -> None:
    stages = bench.stages()
    measure(suites, bench.folder, 0, bench.base, shared)
    for count in range(1 if every_stage else len(stages), len(stages) + 1):
        measure(suites, bench.folder, stages[count - 1].number, partial(bench.predictor, stages[:count]))
