"""`Learner.predict`: checking its arguments, and choosing the model that answers."""

from collections.abc import Iterable
from typing import Any

from everlearn.backend.predictor import BasePredictor
from everlearn.caller import argument
from everlearn.data.inputs import as_examples
from everlearn.errors import InputError
from everlearn.learner.backends import AnyBackend
from everlearn.results import Prediction


def predict(
    backend: AnyBackend,
    inputs: str | Iterable[Any],
    task: str | None,
    max_new_tokens: int | None,
    abstain: float | None,
    base: bool,
    top: int | None,
    schema: Any,
) -> list[Prediction]:
    for name, count in (("max_new_tokens", max_new_tokens), ("top", top)):
        if count is not None and count < 1:
            raise InputError(f"{argument(name)} must be at least 1, not {count}.", argument=name)
    if base and (task is not None or abstain):
        raise InputError(
            f"{argument('base', True)} asks the untouched model, which has no task and never abstains. Give it alone.",
            argument="base",
        )
    examples = as_examples(inputs)
    predictor: BasePredictor = backend.base_predictor() if base else backend.trained_predictor()
    return predictor.predict(
        examples, task, max_new_tokens=max_new_tokens, abstain=abstain, base=base, top=top, schema=schema
    )
