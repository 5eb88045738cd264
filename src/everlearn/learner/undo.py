"""Going back: to another stage, or to a learner that never had some task. Each is one write of learner.json."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from everlearn.components.routing import Router
from everlearn.data.phrases import quoted
from everlearn.data.task import TaskSpec, known_labels
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner.history import LearnedTask, scored_rows
from everlearn.learner.loading import routed_stages
from everlearn.learner.routes import solve_router
from everlearn.learner.scores import Scorer, destinations
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Traits
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import ROUTER, STATE, LearnerConfig, Score, Stage, task_specs
from everlearn.store.tensors import tensor_bytes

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
        raise UnknownNameError("task or stage", str(to), choices)
    folder.check_has_weights(found[-1])
    later = [number for number in numbers if number > found[-1]]
    for stage in (stage for stage in stages if stage.number <= found[-1]):
        folder.verify(stage)  # or the stages that still work might be given up for one that does not
    if erase:
        erased = [stage for number in later for stage in folder.readable([number])]
        return with_erased_calls(folder, without_stages(config, later), erased)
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
    folder.commit(replace(config, weightless=sorted({*config.weightless, *older})))


def check_request(task: str | None, label: str | None, rows: bool, reading: bool, has_heads: bool) -> None:
    if (label is not None and rows) or not (task or label or rows):
        raise InputError("Say what to forget: a TASK, or one of --label NAME and --rows FILE.")
    if reading and not rows:
        raise InputError("The flags for reading a file go only with --rows. Leave them out.")
    if (label is not None or rows) and not has_heads:
        raise InputError("Only analytic can forget a label or rows. Forget the task, and learn what should stay again.")


def name_hash(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def checksum_of(folder: Folder, hashed_name: str) -> str:
    return folder.private.keyed_hash(hashed_name)[:2]


def already_forgotten(folder: Folder, stages: Sequence[Stage], task: str | None, label: str | None) -> bool:
    specs = task_specs(stages)
    name, present = (task or "", [*specs]) if label is None else (label, known_labels(specs.values()))
    return name not in present and checksum_of(folder, name_hash(name)) in folder.config().forgotten_checksums


def warn_of_retired(folder: Folder, stages: Sequence[Stage], spec: TaskSpec) -> None:
    """Only a checksum of a forgotten name is kept, so now and then this names a label that is really new."""
    checksums = folder.config().forgotten_checksums if folder.exists() else []
    new = set(spec.labels or ()).difference(known_labels(task_specs(stages).values())) if checksums else ()
    if back := sorted(label for label in new if checksum_of(folder, name_hash(label)) in checksums):
        log.warning(
            "These rows may bring back labels that were forgotten: %s. If so, forget them again.", quoted(back, 5)
        )


def with_forgotten_name(folder: Folder, config: LearnerConfig, name: str) -> LearnerConfig:
    checksums = {*config.forgotten_checksums, checksum_of(folder, name_hash(name))}
    return replace(config, forgotten_checksums=sorted(checksums))


def with_erased_calls(folder: Folder, config: LearnerConfig, stages: Iterable[Stage]) -> LearnerConfig:
    calls = {folder.private.keyed_hash(stage.identity) for stage in stages if stage.identity}
    return replace(config, erased_calls=sorted({*config.erased_calls, *calls}))


def was_erased(folder: Folder, identity: str) -> bool:
    """Whether some of what this very `learn` call taught has been erased since."""
    return folder.exists() and folder.private.keyed_hash(identity) in folder.config().erased_calls


def without_stages(config: LearnerConfig, numbers: Collection[int]) -> LearnerConfig:
    undone = [number for number in config.undone if number not in numbers]
    return replace(config, forgotten=sorted({*config.forgotten, *numbers}), undone=undone)


def stages_of_task(folder: Folder, stages: Sequence[Stage], task: str, independent: bool) -> list[Stage]:
    """Those of `stages` that must go with the task. Unless they are `independent`, each builds on the one before."""
    config = folder.config()
    if not (removed := [stage for stage in stages if task in stage.names]):
        raise UnknownNameError("task", task, task_specs(stages))
    if independent:
        return removed
    if removed[0].number in config.undone:
        return [stage for stage in stages if stage.number >= removed[0].number]
    earlier = [stage.number for stage in stages if stage.number < removed[0].number]
    reachable = earlier and earlier[-1] not in config.weightless
    way = f"`everlearn rollback {folder.path} --to {earlier[-1]} --erase`" if reachable else "a new learner"
    raise InputError(
        f"Only analytic and routed can forget one task, and this learner is {config.method}. "
        f"Use {way}, and learn the later tasks again."
    )


@dataclass(frozen=True)
class Rerouted:
    """A stage that follows a forgotten one: its new router, and the scores that change with it."""

    stage: Stage
    router: Router
    scores: list[Score]


def write_without(folder: Folder, config: LearnerConfig, task: str, rerouted: Sequence[Rerouted]) -> None:
    with folder.rewriting(config) as draft:
        for number in range(config.last + 1):
            draft.remove_score(number, task)
            if number and folder.scores(number).get(task):  # its router has changed, and its drift is not known
                files.delete(draft.scores_path(number) / "base")
        for later in rerouted:
            router = tensor_bytes(later.router.public_tensors())
            draft.write_stage(later.stage, folder.contents(later.stage) | {ROUTER: router})
            files.delete(draft.scores_path(later.stage.number) / "general")
            for score in later.scores:
                draft.write_score(later.stage.number, score)


def reroute(
    folder: Folder,
    stages: Sequence[Stage],
    after: int,
    history: Sequence[LearnedTask],
    load: Callable[[], Predictor],
) -> list[Rerouted]:
    """Each of the remaining `stages` past number `after`, with a router that never knew the forgotten task.

    No adapter depends on another task's, so the one model that `load` gives answers for every stage.
    """
    routed = routed_stages(folder, stages) if stages and stages[-1].number > after else []
    rerouted, tolerance = [], folder.config().options.get("tolerance")
    for count, stage in enumerate(stages, 1):
        if stage.number < after:
            continue
        router = solve_router(routed[:count], history[:count], tolerance)
        routed[count - 1] = router.stages[-1]
        scorer, recorded = Scorer(history[:count], router, load), folder.scores(stage.number)
        scores = [
            score
            for name, spec in task_specs(stages[:count]).items()
            if (old := recorded.get(name)) and (rows := scored_rows(history[:count], name))
            if old.taught_rows or destinations(scorer.routes(name, rows) or ()) != (old.routes, old.versions)
            if (score := scorer.score(spec, rows, old))
        ]
        rerouted.append(Rerouted(stage, router, scores))
    return rerouted
