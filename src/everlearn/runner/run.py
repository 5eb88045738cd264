"""A run: a stream taught task by task, each as `learn` would teach it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from everlearn.backend.values import LearnerSpec, StageOptions
from everlearn.config import Hardware, Settings, build
from everlearn.data.task import Task, digest
from everlearn.errors import InputError
from everlearn.learner.backends import create_backend, first_difference, method_info, open_backend
from everlearn.learner.learn_call import read_anchor
from everlearn.lm.suites.suite import Suite, check_suites, has_local_files
from everlearn.models.loading import model_name
from everlearn.results import Status
from everlearn.runner.stream_learner import StreamLearner
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.streams import load_stream, load_tasks
from everlearn.training.tracking import check_tracker


@dataclass(frozen=True, kw_only=True)
class RunPlan:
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


def check_plan(plan: RunPlan) -> None:
    """Check every name and option, without reading data or loading a model."""
    load_stream(plan.stream)
    method = method_info(plan.method, plan.options, plan.recipe)
    build(Settings, plan.settings, "setting")
    if not plan.suite and (plan.suite_data or plan.suite_size is not None or plan.suite_when):
        raise InputError("No suite is named to score. Add --suite, such as --suite mmlu,gsm8k.")
    for name in plan.suite:
        check_suites([name], _suite_data(plan, name), plan.suite_size)
    if not method.generates_text and (plan.suite or plan.forward_transfer):
        raise InputError(f"{plan.method} has no language model to score. Leave out --suite and --forward-transfer.")
    if plan.forward_transfer and method.joint:
        raise InputError(f"{plan.method} learns all tasks at once, so it has no forward transfer. Leave it out.")


def run_stream(
    plan: RunPlan,
    out: Path,
    hardware: Hardware = Hardware(),  # noqa: B008
    *,
    track: str | None = None,
    base_scores: Path | None = None,
) -> Status:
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
    content = [[_asked(task), task.settings, digest(task.train), digest(task.test)] for task in tasks]
    run = {
        "stream": stream.name,
        "tasks": [task.name for task in tasks],
        "task_names": plan.task_names,
        "dev": plan.dev,
        "anchor": files.sha256_of(plan.anchor) if plan.anchor and plan.anchor.is_file() else None,
        "sha256": files.sha256_of_json(content),
    }
    suites = [Suite(name, _suite_data(plan, name), plan.suite_size) for name in plan.suite]
    learner = _open_or_create(plan, out, hardware, run)
    is_joint = method_info(plan.method, plan.options, plan.recipe).joint
    groups = [tasks] if is_joint else [[task] for task in tasks]
    with learner.running(tasks) as stages:
        done = [stage.names for stage in stages]
        if done != [[task.name for task in group] for group in groups[: len(done)]]:
            raise InputError(f"{out} has been taught or has forgotten tasks since its run. Choose another --out.")
        if not done:
            learner.check_tasks(tasks[1:])
        for count in range(max(1, len(done)), len(groups) + 1):
            last = count == len(groups)
            score_old = last or plan.score_when != "end"
            if count <= len(done):  # never taught again, even if a default has changed since; it may lack scores
                learner.finish_scores(count, StageOptions(score_earlier_tasks=score_old))
            else:
                anchor = read_anchor(plan.anchor if count == 1 else None)
                learner.learn_tasks(
                    groups[count - 1], StageOptions(anchor=anchor, track=track, score_earlier_tasks=score_old)
                )
            if suites and (last or plan.suite_when != "end"):
                for n_stages in (0, count) if plan.suite_when == "end" else range(count + 1):
                    learner.score_suites(suites, n_stages, base_scores)
        for count in range(1, len(groups)) if plan.score_when != "end" else ():
            learner.finish_scores(count, StageOptions())  # an earlier call may have left gaps
        if plan.forward_transfer:
            learner.score_before_learning(tasks, base_scores)
    return learner.status()


def _asked(task: Task) -> dict[str, Any]:
    """The rest of a task's spec follows from its rows."""
    names = ("name", "metric", "labels", "instruction", "prefix", "suffix", "max_new_tokens")
    return {name: getattr(task.spec, name) for name in names}


def _open_or_create(plan: RunPlan, out: Path, hardware: Hardware, run: dict[str, Any]) -> StreamLearner:
    if not Folder(out).exists():
        spec = LearnerSpec(plan.model, plan.method, plan.options, plan.settings, plan.recipe, plan.four_bit, run)
        return StreamLearner(create_backend(out, spec, hardware))
    backend = open_backend(out, hardware)
    if backend.config.run is None:
        raise InputError(f"{out} holds a learner that no run made. Choose another --out.")
    asked = {"model": model_name(plan.model), "method": plan.method, "recipe": plan.recipe, "four_bit": plan.four_bit}
    asked |= (
        asdict(build(Settings, plan.settings))
        | asdict(method_info(plan.method, plan.options, plan.recipe).options)
        | run
    )
    if change := first_difference(backend.config, asked):
        name, made, wanted = change
        difference = "its rows differ" if name == "sha256" else f"its {name} is {made}, not {wanted}"
        # The very same command fails too, once a release has changed that option's default.
        way_out = f"Give --set {name}={made}" if name in backend.config.options else "Repeat its command"
        raise InputError(f"{out} holds a different run: {difference}. {way_out}, or choose another --out.")
    return StreamLearner(backend)


def _suite_data(plan: RunPlan, name: str) -> Path | None:
    """A suite that lies beside the benchmarks' files is read from there."""
    return plan.suite_data or (plan.data if has_local_files(plan.data, name) else None)
