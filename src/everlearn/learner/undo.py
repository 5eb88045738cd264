"""Going back: to another stage, or to a learner that never had some task. Each is one write of learner.json."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from everlearn.components.routing import Router
from everlearn.data.table import quoted
from everlearn.data.task import TaskSpec, known_labels
from everlearn.errors import InputError, unknown
from everlearn.inference.predictor import Predictor
from everlearn.learner.history import LearnedTask, scored_rows
from everlearn.learner.loading import routed_stages
from everlearn.learner.scores import Scorer, destinations
from everlearn.methods.base import Traits
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import STATE, LearnerConfig, Score, Stage, task_specs

log = logging.getLogger(__name__)


def rolled_back(folder: Folder, to: str | int, erase: bool) -> LearnerConfig:
    """The record of the learner at that stage. The stages after it may be damaged."""
    config = folder.config()
    numbers = [number for number in range(1, config.last + 1) if number not in config.forgotten]
    stages = folder.readable(numbers)
    named = [stage.number for stage in stages if to in stage.names]
    numbered = [stage.number for stage in stages if str(to).isdecimal() and int(to) == stage.number]
    if not (found := [number for number in named if number not in config.undone] or named or numbered):
        folder.stages()  # it may be a damaged one that was asked for
        choices = [*task_specs(stages), *(str(stage.number) for stage in stages)]
        raise unknown("task or stage", str(to), choices)
    folder.check_has_weights(found[-1])
    later = [number for number in numbers if number > found[-1]]
    if erase:
        return replace(config, undone=[], forgotten=sorted([*config.forgotten, *later]))
    return replace(config, undone=later)


def check_keep_weights(count: int | None, traits: Traits) -> None:
    if count is not None and not (traits.trains == "weights" and traits.newest_state_suffices):
        raise InputError("--keep-weights is for methods that store one whole model anew at each stage. Leave it out.")
    if count is not None and count < 1:
        raise InputError(f"--keep-weights must be at least 1, not {count}.")


def keep_weights(folder: Folder, count: int) -> None:
    """Delete the state of all but the newest `count` stages."""
    config, stages = folder.config(), folder.stages()
    for stage in (stage for stage in stages[-count:] if stage.number not in config.weightless):
        folder.stage_file(stage, STATE)  # or the only model that is whole might go
    older = [stage.number for stage in stages[:-count]]
    folder.roll_back(replace(config, weightless=sorted({*config.weightless, *older})), erase=False)


def check_request(task: str | None, label: str | None, rows: bool, reading: bool, has_heads: bool) -> None:
    if (label is not None and rows) or not (task or label or rows):
        raise InputError("Say what to forget: a TASK, or one of --label NAME and --rows FILE.")
    if reading and not rows:
        raise InputError("The flags for reading a file go only with --rows. Leave them out.")
    if (label is not None or rows) and not has_heads:
        raise InputError("Only analytic can forget a label or rows. Forget the task, and learn what should stay again.")


def name_hash(task: str) -> str:
    return hashlib.sha256(task.encode()).hexdigest()[:16]


def already_forgotten(config: LearnerConfig, stages: Sequence[Stage], task: str | None, label: str | None) -> bool:
    specs = task_specs(stages)
    name, present = (task or "", [*specs]) if label is None else (label, known_labels(specs.values()))
    return name not in present and name_hash(name) in config.forgotten_tasks


def warn_of_retired(config: LearnerConfig, stages: Sequence[Stage], spec: TaskSpec) -> None:
    new = set(spec.labels or ()).difference(known_labels(task_specs(stages).values()))
    if back := sorted(label for label in new if name_hash(label) in config.forgotten_tasks):
        log.warning(
            "These rows bring back labels that were forgotten: %s. If that is not meant, forget them again.",
            quoted(back, 5),
        )


def without_task(folder: Folder, task: str, possible: bool) -> tuple[LearnerConfig, list[int]]:
    """The record of the learner without the task or any undone stage, and the numbers of the task's stages."""
    config, stages = folder.config(), folder.stages()
    removed = [stage.number for stage in stages if task in stage.names]
    undone = [stage.number for stage in folder.readable(config.undone) if task in stage.names]
    if not (removed or undone):
        raise unknown("task", task, task_specs(stages))
    if removed and not possible:
        earlier = [stage.number for stage in stages if stage.number < removed[0]]
        reachable = earlier and earlier[-1] not in config.weightless
        way = f"`everlearn rollback {folder.path} --to {earlier[-1]} --erase`" if reachable else "a new learner"
        raise InputError(
            f"Only analytic and routed can forget one task, and this learner is {config.method}. "
            f"Use {way}, and learn the later tasks again."
        )
    return without_stages(config, removed, task), removed or undone


def without_stages(config: LearnerConfig, removed: Sequence[int], name: str | None) -> LearnerConfig:
    """The undone stages go too. `name` is of what was forgotten."""
    names = sorted({*config.forgotten_tasks, *([name_hash(name)] if name else [])})
    return replace(
        config, forgotten=sorted([*config.forgotten, *config.undone, *removed]), undone=[], forgotten_tasks=names
    )


def write_without(folder: Folder, config: LearnerConfig, task: str, rescored: Mapping[int, Sequence[Score]]) -> None:
    with folder.rewriting(config) as draft:
        for number in range(config.last + 1):
            draft.remove_score(number, task)
            if number and folder.scores(number).get(task):  # its router has changed, and its drift is not known
                files.delete(draft.scores_path(number) / "base")
        for number, scores in rescored.items():
            files.delete(draft.scores_path(number) / "general")
            for score in scores:
                draft.write_score(number, score)


def rescored(
    folder: Folder,
    stages: Sequence[Stage],
    after: int,
    history: Sequence[LearnedTask],
    load: Callable[[], Predictor],
) -> dict[int, list[Score]]:
    """For each of the remaining `stages` past number `after`, the scores that change with its router.

    No adapter depends on another task's, so the one model that `load` gives answers for every stage.
    """
    routed = routed_stages(folder, stages) if stages and stages[-1].number > after else []
    found, tolerance = {}, folder.config().options.get("tolerance")
    for count in (count for count, stage in enumerate(stages, 1) if stage.number > after):
        number = stages[count - 1].number
        scorer, recorded = Scorer(history[:count], Router(routed[:count], tolerance), load), folder.scores(number)
        found[number] = [
            score
            for name, spec in task_specs(stages[:count]).items()
            if (old := recorded.get(name)) and (rows := scored_rows(history[:count], name))
            if destinations(scorer.routes(name, rows) or ()) != (old.routes, old.versions)
            if (score := scorer.score(spec, rows, old))
        ]
    return found
