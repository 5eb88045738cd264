"""Chooses the weight updates to export, and refuses a format that cannot represent the learner exactly."""

from collections.abc import Sequence

from everlearn.caller import argument
from everlearn.components.routing import RoutedStage, Router
from everlearn.data.phrases import quoted
from everlearn.errors import InputError, NotLowRankError
from everlearn.lm.export.adapter import NO_TASK, AdapterKey, Update
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method
from everlearn.methods.routed import Routed
from everlearn.models.tokens import Row
from everlearn.store import files


def select_updates(
    predictor: Predictor, method_name: str, task: str | None, *, merge: bool
) -> dict[AdapterKey, Update]:
    """Return the update of each adapter, or a single update under `NO_TASK`.

    A method that trains the model's own weights has no update. Its weights for `task` are put in place instead.
    """
    _check_request(predictor, method_name, task, merge)
    method, router = predictor.method, predictor.router
    if method.traits.trains == "weights":
        method.condition([Row((), task=task)])
        return {}
    if isinstance(method, Routed) and router:
        if task is not None:
            return {NO_TASK: method.deltas(task, _stage_with_all_labels(router, task).version)}
        return {(stage.task, stage.version): method.deltas(stage.task, stage.version) for stage in router.active_stages}
    if method.mergeable or task:
        return {NO_TASK: method.deltas(task)}
    return {(name, None): method.deltas(name) for name in predictor.specs}


def adapter_names(keys: Sequence[AdapterKey]) -> dict[AdapterKey, str]:
    """Name each task's newest adapter after the task, and add its version to the name of an earlier one."""
    newest_version = dict(keys)
    names: dict[AdapterKey, str] = {}
    for task, version in keys:
        if task is not None:
            name = task if version == newest_version[task] else f"{task} ({version})"
            names[task, version] = files.slug(name).replace(".", "-")  # PEFT allows no dot in an adapter's name
    return names


def _check_request(predictor: Predictor, method_name: str, task: str | None, merge: bool) -> None:
    method = predictor.method
    if reason := _why_not_exportable(method):
        raise InputError(
            f"{method_name} has no exact form as an adapter or a merged model. {reason} "
            "Serve it with `everlearn serve`, or use `Learner.model()` with Transformers."
        )
    if task is not None:
        predictor.check_task(task)
        if method.mergeable:
            raise InputError(
                f"{method_name} has one set of weights for all its tasks. Leave out {argument('task')}.",
                argument="task",
            )
    trains_weights = method.traits.trains == "weights"
    if trains_weights and not merge:
        raise InputError(
            f"{method_name} trains all the weights, so it has no adapter. Use {argument('format', 'merged')}.",
            argument="format",
        )
    if merge and task is None and not method.mergeable:
        alternative = "" if trains_weights else f", or use {argument('format', 'peft')} for an adapter for each"
        raise InputError(
            f"{method_name} has separate weights for each task, so it cannot be exported as one model. Give "
            f"{argument('task')} with one of {', '.join(predictor.specs)}{alternative}. For one model with every "
            f"skill, learn the tasks with {argument('method', 'generative-replay')}.",
            argument="task",
        )


def _why_not_exportable(method: Method) -> str | None:
    """Return None if the method's weights are fixed, either for all tasks or for each."""
    if method.mergeable or (method.traits.isolated and method.traits.trains == "weights"):
        return None
    try:
        method.deltas(method.tasks[-1])
    except InputError as error:
        return error.reason if isinstance(error, NotLowRankError) else str(error)
    return None if method.traits.isolated else "Its weights depend on the input."


def _stage_with_all_labels(router: Router, task: str) -> RoutedStage:
    """Return the task's newest stage. Raise if some of the task's labels are known only to earlier stages."""
    *earlier, newest = router.stages_of(task)
    missing = {label for stage in earlier for label in router.labels(stage)} - set(newest.spec.labels or ())
    if missing:
        raise InputError(
            f"{task} was learned in several stages, and no single adapter has all its labels: the newest lacks "
            f"{quoted(sorted(missing), 3)}. Use {argument('format', 'peft')} and no {argument('task')}, for the "
            "adapters and their router.",
            argument="task",
        )
    return newest
