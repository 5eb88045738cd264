"""Working out what `rollback`, `forget` and `relabel` change. `Learner` then commits that in one step."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from everlearn.backend.values import ForgetRequest
from everlearn.caller import either
from everlearn.console import is_printable
from everlearn.data.cells import as_text
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.task import known_labels
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner import tombstones
from everlearn.learner.backends import AnyBackend
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Stage, task_specs
from everlearn.store.unfinished import UnfinishedStages

log = logging.getLogger(__name__)


def plan_rollback(folder: Folder, to: str | int, erase: bool) -> LearnerConfig | None:
    """Return learner.json as it is at that stage, or None if nothing changes. The later stages may be damaged."""
    config = folder.config()
    stages = folder.readable(config.stored_stages)
    target = _find_stage(folder, stages, to)
    folder.check_has_weights(target)
    for stage in stages:
        if stage.number <= target:
            folder.verify(stage)  # or stages that still work might be given up for one that does not
    later = [number for number in config.stored_stages if number > target]
    if erase:
        erased = [stage for number in later for stage in folder.readable([number])]
        return tombstones.with_erased_calls(folder, _without_stages(config, later), erased)
    if later == config.undone:
        log.info("Nothing to do: the learner is at that stage. To undo it, give the number of the one before.")
        return None
    return replace(config, undone=later)


def _find_stage(folder: Folder, stages: Sequence[Stage], to: str | int) -> int:
    """Look for a task's newest current stage, then its newest undone one, and then a stage of that number."""
    undone = folder.config().undone
    by_name = [stage.number for stage in stages if to in stage.names]
    by_number = [stage.number for stage in stages if str(to).isdecimal() and int(to) == stage.number]
    if matches := [number for number in by_name if number not in undone] or by_name or by_number:
        return matches[-1]
    folder.stages()  # raises if a stage is damaged, which may be the one that was meant
    raise UnknownNameError(
        "task or stage", str(to), [*task_specs(stages), *(str(stage.number) for stage in stages)], argument="to"
    )


def warn_of_undone(backend: AnyBackend) -> None:
    if undone := [f"{stage.number} ({stage.names[0]})" for stage in backend.folder.readable(backend.config.undone)]:
        log.warning("Adding this stage will delete these undone stages: %s.", ", ".join(undone))


def check_forget_request(backend: AnyBackend, request: ForgetRequest) -> None:
    has_label, has_rows = request.label is not None, request.rows is not None
    if (has_label and has_rows) or not (request.task or request.label or has_rows):
        choices = either(
            shell="a TASK, or one of --label NAME and --rows FILE", python="a `task`, or one of `label` and `rows`"
        )
        raise InputError(f"Say what to forget: {choices}.")
    if request.reading != ReadOptions() and not has_rows:
        problem = either(
            shell="The flags for reading a file go only with --rows",
            python="The keywords for reading a file go only with `rows`",
        )
        raise InputError(f"{problem}. Leave them out.", argument="rows")
    if (has_label or has_rows) and not backend.can_unlearn_rows:
        raise InputError(
            "Only analytic can forget a label or rows. Forget the task, and learn what should stay again.",
            argument="label" if has_label else "rows",
        )


def plan_forgetting(backend: AnyBackend, request: ForgetRequest) -> tuple[LearnerConfig, Iterable[StageEdit]] | None:
    """Return the new learner.json and the changes to the remaining stages, or None if there is nothing to do."""
    folder, (config, stages) = backend.folder, _stages_to_rewrite(backend)
    if request.rows is None:
        name, specs = request.label or request.task or "", task_specs(stages)
        config = tombstones.with_forgotten_name(folder, config, name)
        if name not in (specs if request.label is None else known_labels(specs.values())):
            unfinished = {task for stage in UnfinishedStages(folder.private).records() for task in stage["tasks"]}
            if request.label is None and name in unfinished:
                return config, []
            if tombstones.is_forgotten_name(folder, name):
                if request.label is None:
                    log.info("Nothing to do: the learner has no data from %s.", name)
                else:
                    log.info("Nothing to do: %r is no longer a label. If it was relabelled, give its new name.", name)
                return None
    removal = backend.forget(request, stages)
    config = tombstones.with_erased_calls(folder, _without_stages(config, removal.deleted), removal.erased_from)
    return config, removal.edits


def plan_relabelling(
    backend: AnyBackend, old: object, new: Sequence[object], task: str | None
) -> tuple[LearnerConfig, Iterable[StageEdit]] | None:
    """Return the new learner.json and the changes to the stages, or None if there is nothing to do."""
    label, names = as_text(old), list(dict.fromkeys(map(as_text, new)))
    if not names or not all(name and is_printable(name) for name in names):
        raise InputError("Each new label must be printable text on one line.", argument="new")
    backend.require_stages()
    folder, (config, stages) = backend.folder, _stages_to_rewrite(backend)
    labels = set(known_labels(task_specs(stages).values()))
    is_repeat = label not in labels and labels.issuperset(names) and tombstones.is_forgotten_name(folder, label)
    if is_repeat or (names == [label] and label in labels):
        log.info("Nothing to do: the label is already %s.", quoted(names))
        return None
    edits = backend.relabel(label, names, task, stages)
    return config if label in names else tombstones.with_forgotten_name(folder, config, label), edits


def _stages_to_rewrite(backend: AnyBackend) -> tuple[LearnerConfig, list[Stage]]:
    """An undone stage can be brought back, so it is rewritten too. A damaged one cannot be, so it is deleted."""
    intact_undone = backend.folder.intact(backend.config.undone)
    config = _without_stages(backend.config, backend.config.undone[len(intact_undone) :])
    return config, [*backend.stages(), *intact_undone]


def _without_stages(config: LearnerConfig, numbers: Collection[int]) -> LearnerConfig:
    undone = [number for number in config.undone if number not in numbers]
    return replace(config, forgotten=sorted({*config.forgotten, *numbers}), undone=undone)
