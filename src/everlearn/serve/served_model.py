"""A loaded snapshot of the learner, and the model names that clients use for it and its tasks."""

import time
from collections.abc import Mapping, Sequence

from everlearn.backend.predictor import BasePredictor
from everlearn.errors import UnknownNameError
from everlearn.learner.backends import AnyBackend, language_model
from everlearn.serve.errors import APIError
from everlearn.store.records import Stage


class ServedModel:
    """The learner as it was when it was loaded. It never changes, so a reload cannot disturb a running request."""

    def __init__(
        self, name: str, backend: AnyBackend, stages: Sequence[Stage], thresholds: Mapping[str, float] | None
    ) -> None:
        self.name, self.config, self.stages = name, backend.config, list(stages)
        self.stage = stages[-1].number
        lm_backend = language_model(backend)
        self.lm_predictor = lm_backend.predictor(stages) if lm_backend else None
        """The same object as `predictor` if the learner can generate text, and otherwise None."""
        self.predictor: BasePredictor = (self.lm_predictor or backend.predictor(stages)).with_thresholds(thresholds)
        self.loaded_at = int(time.time())

    def model_names(self) -> dict[str, str | None]:
        """Return each value that a request's `model` may have, with the task that it selects, if any."""
        names: dict[str, str | None] = {} if self.predictor.needs_task else {self.name: None}
        names |= {f"{self.name}:{task}": task for task in self.predictor.specs}
        # A method that trains the model's own weights has no base model left to serve.
        if self.lm_predictor and self.lm_predictor.method.traits.trains != "weights":
            names.setdefault(f"{self.name}:base", None)
        return names

    def is_base_model(self, model: str | None) -> bool:
        """Return whether `model` names the untrained base model. A task that is called "base" takes precedence."""
        return model == f"{self.name}:base" and "base" not in self.predictor.specs

    def resolve_task(self, model: str | None) -> str | None:
        """Return the task that `model` selects, if any. Raise an `APIError` if no such model is served."""
        names, model = self.model_names(), model or self.name
        if model in names:
            return names[model]
        if model == self.name:
            message = f"This method must be told the task. Set model to one of: {', '.join(names)}."
            raise APIError(400, "task_required", message, "model")
        raise APIError(404, "model_not_found", str(UnknownNameError("model", model[:200], names)), "model")
