"""The interface through which the gate and the score matrix measure a model."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence

from everlearn.backend.history import LearnedTask, ScoredRow
from everlearn.data.task import TaskSpec
from everlearn.store.records import Score


class Scorer(ABC):
    """Scores tasks on the model as the stages in `history` left it."""

    history: Sequence[LearnedTask]
    tasks_are_isolated: bool = False
    """Whether each task has weights of its own, so that a row keeps its answer as long as it keeps its route."""

    @abstractmethod
    def score(
        self, spec: TaskSpec, rows: Sequence[ScoredRow], reuse: Score | None = None, *, keep_predictions: bool = False
    ) -> Score | None:
        """Score a task on these test rows, or return None if that is not possible.

        `reuse` is a score under the same weights. Its results are kept wherever they still apply.
        """

    def rescore(self, spec: TaskSpec, rows: Sequence[ScoredRow], before: Score) -> Score | None:
        """Score rows that had the score `before` until the newest stage."""
        return self.score(spec, rows)

    def scorable(self, rows: Sequence[ScoredRow]) -> Sequence[ScoredRow]:
        """Return the rows that `score` would use."""
        return rows

    @abstractmethod
    def questions(self) -> dict[str, Hashable]:
        """Return a value for each task. Tasks that ask the same question share one, and are judged together."""

    def taught_scores(self, name: str) -> Mapping[Hashable, float]:
        """Return the scores of a sample of the task's training rows, if those can be measured."""
        return {}

    def kept_margins(self) -> Mapping[str, float]:
        """For each old label, return the share of its margin that its mean input keeps after the newest stage."""
        return {}
