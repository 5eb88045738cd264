"""Learns a stream's tasks in order, each as `learn` would, and scores the learner after each stage."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from everlearn.backend.values import LearnerSpec, StageOptions
from everlearn.config import Hardware, Settings, build
from everlearn.data.task import Task, digest
from everlearn.errors import InputError
from everlearn.learner.backends import create_backend, first_difference, method_info, open_backend
from everlearn.learner.learn_call import read_anchor
from everlearn.lm.suites.suite import Suite, check_suites, suite_folder
from everlearn.models.files import model_name
from everlearn.results import Status
from everlearn.runner.stream_learner import StreamLearner
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.streams import load_stream, load_tasks
from everlearn.training.tracking import check_tracker

# The other fields of a TaskSpec are derived from the task's rows, which are hashed too.
_HASHED_SPEC_FIELDS = ("name", "metric", "labels", "instruction", "prefix", "suffix", "max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """Everything that defines a run. Each field is the flag of `everlearn run` with the same name.

    `options` holds the values of `--set`, and `settings` those of the training flags.
    """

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
    build(Settings, plan.settings)
    if not plan.suite and (plan.suite_data or plan.suite_size is not None or plan.suite_when):
        raise InputError("No suite is named to score. Add --suite, such as --suite mmlu,gsm8k.", argument="suite")
    for name in plan.suite:
        check_suites([name], suite_folder(name, plan.suite_data, plan.data), plan.suite_size)
    if not method.generates_text and (plan.suite or plan.forward_transfer):
        raise InputError(f"{plan.method} has no language model to score. Leave out --suite and --forward-transfer.")
    if plan.forward_transfer and method.joint:
        raise InputError(
            f"{plan.method} learns all tasks at once, so it has no forward transfer. Leave it out.",
            argument="forward_transfer",
        )


def run_stream(
    plan: RunPlan,
    out: Path,
    hardware: Hardware = Hardware(),  # noqa: B008
    *,
    track: str | None = None,
    base_scores: Path | None = None,
) -> Status:
    """Learn the stream in the folder `out`, resuming an earlier call if there was one, and return the status.

    `base_scores` is a folder in which several runs cache the base model's scores.
    """
    check_plan(plan)
    check_tracker(track)
    stream, settings = load_stream(plan.stream), build(Settings, plan.settings)
    if not Folder(out).exists():
        Folder(out).check_free()  # before the tasks are downloaded
    sizes = {"train_size": settings.train_size, "test_size": settings.test_size}
    tasks = load_tasks(stream, data=plan.data, task_names=plan.task_names, dev=plan.dev, **sizes)
    suites = [Suite(name, suite_folder(name, plan.suite_data, plan.data), plan.suite_size) for name in plan.suite]
    learner = _open_or_create(plan, out, hardware, _run_record(plan, stream.name, tasks))
    is_joint = method_info(plan.method, plan.options, plan.recipe).joint
    tasks_by_stage = [tasks] if is_joint else [[task] for task in tasks]
    n_stages = len(tasks_by_stage)

    with learner.running(tasks) as stages:
        n_learned = len(stages)
        expected_names = [[task.name for task in stage_tasks] for stage_tasks in tasks_by_stage[:n_learned]]
        if [stage.names for stage in stages] != expected_names:
            raise InputError(
                f"{out} has learned or forgotten tasks since its run. Choose another --out.", argument="out"
            )
        if n_learned == 0:
            learner.check_tasks(tasks[1:])  # the first task is checked when it is learned
        # Start at the newest learned stage, since the earlier call may have stopped before it was scored.
        for number in range(max(1, n_learned), n_stages + 1):
            is_last = number == n_stages
            options = StageOptions(score_earlier_tasks=is_last or plan.score_when != "end")
            if number <= n_learned:  # it is never trained again, even if a default has changed since
                learner.finish_scores(number, options)
            else:
                anchor = read_anchor(plan.anchor if number == 1 else None)
                learner.learn_tasks(tasks_by_stage[number - 1], replace(options, anchor=anchor, track=track))
            if suites and (is_last or plan.suite_when != "end"):
                # Stage 0 is the base model. Results that are already stored are not measured again.
                scored_stages = (0, number) if plan.suite_when == "end" else range(number + 1)
                for scored_stage in scored_stages:
                    learner.score_suites(suites, scored_stage, base_scores)
        if plan.score_when != "end":
            for number in range(1, n_stages):
                learner.finish_scores(number, StageOptions())  # an earlier call may have left gaps
        if plan.forward_transfer:
            learner.score_before_learning(tasks, base_scores)
    return learner.status()


def _run_record(plan: RunPlan, stream_name: str, tasks: Sequence[Task]) -> dict[str, Any]:
    """Return what the learner stores about its run, so that a later call can tell whether it is the same run."""
    contents = []
    for task in tasks:
        spec = {name: getattr(task.spec, name) for name in _HASHED_SPEC_FIELDS}
        contents.append([spec, task.settings, digest(task.train), digest(task.test)])
    return {
        "stream": stream_name,
        "tasks": [task.name for task in tasks],
        "task_names": plan.task_names,
        "dev": plan.dev,
        "anchor": files.sha256_of(plan.anchor) if plan.anchor and plan.anchor.is_file() else None,
        "sha256": files.sha256_of_json(contents),
    }


def _open_or_create(plan: RunPlan, out: Path, hardware: Hardware, run: dict[str, Any]) -> StreamLearner:
    """Create the run's learner, or open it and check that it was made by the same plan and data."""
    if not Folder(out).exists():
        spec = LearnerSpec(plan.model, plan.method, plan.options, plan.settings, plan.recipe, plan.four_bit, run)
        return StreamLearner(create_backend(out, spec, hardware))
    backend = open_backend(out, hardware)
    if backend.config.run is None:
        raise InputError(f"{out} holds a learner that was not made by `run`. Choose another --out.", argument="out")
    requested = {
        "model": model_name(plan.model),
        "method": plan.method,
        "recipe": plan.recipe,
        "four_bit": plan.four_bit,
        **asdict(build(Settings, plan.settings)),
        **asdict(method_info(plan.method, plan.options, plan.recipe).options),
        **run,
    }
    if difference := first_difference(backend.config, requested):
        name, stored_value, requested_value = difference
        reason = "its rows differ" if name == "sha256" else f"its {name} is {stored_value}, not {requested_value}"
        # Repeating the command would not help if a new release has changed the option's default.
        advice = f"Give --set {name}={stored_value}" if name in backend.config.options else "Repeat its command"
        raise InputError(f"{out} holds a different run: {reason}. {advice}, or choose another --out.", argument="out")
    return StreamLearner(backend)
