"""The interface through which `predict`, `evaluate` and the server get answers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from everlearn.caller import argument
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, TaskSpec
from everlearn.errors import InputError, UnknownNameError
from everlearn.results import Group, Prediction

input_log = logging.getLogger("everlearn.inputs")
"""For warnings about the inputs to answer. The server shows each of them only once."""


class BasePredictor(ABC):
    """A model with its tasks, ready to answer."""

    specs: dict[str, TaskSpec]
    """Each task, in the order of first learning."""
    needs_task: bool = False
    """Whether every input must come with the name of its task."""
    can_abstain: bool = False
    is_calibrated: bool = False
    """Whether confidences are calibrated probabilities, and each prediction has a `familiarity`."""
    falls_back_to_base: bool = False
    """Whether an input that is unlike every task is answered by the base model."""

    @abstractmethod
    def predict(
        self,
        examples: Sequence[Example],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        abstain: float | None = None,
        base: bool = False,
        top: int | None = None,
        schema: Any = None,
    ) -> list[Prediction]:
        """Answer each example. The keywords are those of `Learner.predict`."""

    def predict_labelled(self, dataset: Dataset, task: str | None, abstain: float | None) -> list[Prediction]:
        """Answer rows in order to score them. Their labels may tell which of several questions is meant."""
        return self.predict(dataset.examples, task, abstain=abstain)

    def with_thresholds(self, thresholds: Mapping[str, float] | None) -> Self:
        """Return a predictor that gives each of these labels exactly when its probability reaches its threshold."""
        if thresholds:
            raise InputError(
                f"Only the method analytic has calibrated probabilities. Leave out {argument('threshold')}.",
                argument="threshold",
            )
        return self

    def discover(self, examples: Sequence[Example], task: str | None) -> list[Group]:
        """Group the examples that fit no label of the oldest head, or of the head of `task`."""
        raise InputError("Only the method analytic can discover labels. Learn your labels in a folder with no model.")

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    def check_task(self, task: str | None) -> None:
        if task is not None and task not in self.specs:
            raise UnknownNameError("task", task, self.specs, argument="task")

    def check_abstain(self, share: float | None) -> None:
        if share is not None and not 0 <= share < 1:
            raise InputError(
                f"{argument('abstain')} takes a share from 0 to below 1, such as 0.05, not {share}.", argument="abstain"
            )
        if share and not self.can_abstain:
            raise InputError(
                f"Only the methods analytic and routed can abstain. Leave out {argument('abstain')}.",
                argument="abstain",
            )
