"""Removing a task from a language model. Only `routed` can, since no adapter of it depends on another task's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from everlearn.backend.history import scored_rows
from everlearn.backend.values import Removal
from everlearn.caller import either
from everlearn.components.routing import read_routed_stages
from everlearn.errors import InputError, UnknownNameError
from everlearn.lm.history import LanguageModelTask
from everlearn.lm.predictor import Predictor
from everlearn.lm.routing import solve_router
from everlearn.lm.scoring import LanguageModelScorer, destinations
from everlearn.methods.base import Traits
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Folder
from everlearn.store.records import ROUTER_FILE, Stage, task_specs
from everlearn.store.tensors import tensor_bytes


def plan_removal(
    name: str,
    folder: Folder,
    stages: Sequence[Stage],
    traits: Traits,
    read_history: Callable[[Sequence[Stage]], Sequence[LanguageModelTask]],
    load: Callable[[Sequence[Stage]], Predictor],
) -> Removal:
    """Return the stages that go with the task `name`, and the edits to those that stay."""
    if not (own_stages := [stage for stage in stages if name in stage.names]):
        raise UnknownNameError("task", name, task_specs(stages), argument="task")
    first = own_stages[0].number
    deleted = own_stages if traits.routes else _undone_stages_from(first, folder, stages)
    remaining = [stage for stage in stages if stage not in deleted]
    edits: Iterable[StageEdit] = [
        # The drift was measured with the old router, and is not known for the new one.
        StageEdit(number, removed_scores=[name], outdated=["base"] if number else [])
        for number in (0, *folder.config().stored_stages)
        if name in folder.scores(number)
    ]
    if remaining and remaining[-1].number > first:
        # Computed now and not while they are written, since all processes must answer rows together.
        rerouted = list(_reroute(folder, remaining, first, read_history(remaining), lambda: load(remaining)))
        edits = chain(edits, (_with_other_files(folder, edit) for edit in rerouted))
    return Removal(deleted=[stage.number for stage in deleted], erased_from=own_stages, edits=edits)


def _undone_stages_from(first: int, folder: Folder, stages: Sequence[Stage]) -> list[Stage]:
    """Where each stage builds on the one before, a task can go only if it is undone, and then with all that follows."""
    config = folder.config()
    if first in config.undone:
        return [stage for stage in stages if stage.number >= first]
    earlier = [stage.number for stage in stages if stage.number < first]
    advice = "a new learner"
    if earlier and earlier[-1] not in config.weightless:
        advice = either(
            shell=f"`everlearn rollback {folder.path} --to {earlier[-1]} --erase`",
            python=f"`rollback({earlier[-1]}, erase=True)`",
        )
    teachers = ""
    if config.options.get("generative_replay", 0) != 0:
        teachers = "Later stages have rehearsed the task, so even a model distilled from them would keep some of it. "
    raise InputError(
        f"Only analytic and routed can forget one task, and this learner is {config.method}. {teachers}"
        f"Use {advice}, and learn the later tasks again."
    )


def _reroute(
    folder: Folder,
    stages: Sequence[Stage],
    first: int,
    history: Sequence[LanguageModelTask],
    load: Callable[[], Predictor],
) -> Iterator[StageEdit]:
    """Give each stage after number `first` a router that never knew the forgotten task, and update its scores.

    Adapters are independent, so the one model that `load` returns can answer for every stage.
    """
    routed, tolerance = read_routed_stages(folder, stages), folder.config().options.get("tolerance")
    for count, stage in enumerate(stages, 1):
        if stage.number < first:
            continue
        router = solve_router(routed[:count], history[:count], tolerance)
        routed[count - 1] = router.stages[-1]
        scorer = LanguageModelScorer(history[:count], router, load, tasks_are_isolated=True)
        recorded, scores = folder.scores(stage.number), []
        for name, spec in task_specs(stages[:count]).items():
            old, rows = recorded.get(name), scored_rows(history[:count], name)
            if not (old and rows):
                continue
            may_differ = old.taught_rows or destinations(scorer.routes(name, rows)) != (old.routes, old.versions)
            if may_differ and (score := scorer.score(spec, rows, old)):
                scores.append(score)
        contents = {ROUTER_FILE: tensor_bytes(router.public_tensors())}
        yield StageEdit(stage.number, stage, contents, scores, outdated=["general"])


def _with_other_files(folder: Folder, edit: StageEdit) -> StageEdit:
    """Add the stage's unchanged files. They are read only now, so that one stage's are in memory at a time."""
    assert edit.stage is not None
    return replace(edit, contents=folder.contents(edit.stage) | dict(edit.contents))
