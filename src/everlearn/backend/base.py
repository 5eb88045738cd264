"""What `Learner` needs from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from everlearn.backend.history import LearnedTask
from everlearn.backend.predictor import BasePredictor
from everlearn.backend.scorer import Scorer
from everlearn.backend.values import (
    DEFAULT_MAX_FORGET,
    NO_LIMIT,
    FittedStage,
    ForgetRequest,
    LearnerSpec,
    MethodInfo,
    Removal,
    StageOptions,
    StagePlan,
)
from everlearn.caller import command
from everlearn.config import Hardware
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, Task
from everlearn.data.user_task import TaskRows
from everlearn.errors import InputError
from everlearn.results import Export
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Stage
from everlearn.store.unfinished import Workspace

TaskT = TypeVar("TaskT", bound=LearnedTask)
PlanT = TypeVar("PlanT", bound=StagePlan)
PredictorT = TypeVar("PredictorT", bound=BasePredictor)


class Backend(ABC, Generic[TaskT, PlanT, PredictorT]):
    """One learner's model, which is loaded on first use, and the steps that train, score and change it.

    `TaskT` is what the backend remembers of a task, and `PlanT` is what its `plan` hands to its `fit`.
    """

    export_formats: ClassVar[tuple[str, ...]]
    """The formats that `export` writes. The first is the default."""
    can_unlearn_rows: ClassVar[bool]
    """Whether `forget` can remove one label or some rows, and not only a whole task."""

    def __init__(self, folder: Folder, config: LearnerConfig, hardware: Hardware) -> None:
        self.folder, self.config, self.hardware = folder, config, hardware

    @classmethod
    @abstractmethod
    def create(cls, folder: Folder, spec: LearnerSpec, hardware: Hardware) -> Self:
        """Validate a new learner and load its model. Its `config` is not on disk yet."""

    @staticmethod
    @abstractmethod
    def method_info(name: str, options: Mapping[str, Any], recipe: str | None) -> MethodInfo:
        """Validate a method's options and describe the method, without loading a model."""

    @property
    @abstractmethod
    def gated_by_default(self) -> bool:
        """Whether it can measure what an earlier task would lose without the text of that task's rows."""

    def max_forget(self, options: StageOptions) -> float:
        """Return the points that an earlier task may lose in a stage with these options."""
        if options.max_forget is not None:
            return min(options.max_forget, NO_LIMIT)
        return DEFAULT_MAX_FORGET if self.gated_by_default else NO_LIMIT

    def stages(self) -> list[Stage]:
        return self.folder.stages() if self.folder.exists() else []

    def require_stages(self) -> list[Stage]:
        """Return the stages, or raise if nothing has been learned."""
        if not (stages := self.stages()):
            raise InputError(f"{self.folder.path} has learned no task yet. Teach it one with {command('learn')}.")
        return stages

    # Reading rows

    @abstractmethod
    def history(self, stages: Sequence[Stage], candidates: Sequence[Example] = ()) -> list[TaskT]:
        """Return what each stage remembers of its rows. Old test rows may be found again among the `candidates`."""

    def remember_tests(self, tasks: Iterable[Task]) -> None:
        """Hold these tasks' test rows in memory, if scoring them later needs their text."""

    @abstractmethod
    def read_task(
        self, name: str, data: Any, test: Any, reading: ReadOptions, *, instruction: str | None, metric: str | None
    ) -> TaskRows:
        """Read the rows given to `learn`."""

    @abstractmethod
    def read_labelled(self, data: Any, reading: ReadOptions, task: str | None) -> Dataset:
        """Read the rows given to `evaluate`."""

    # Adding a stage

    @abstractmethod
    def validate_options(self, options: StageOptions, name: str) -> StageOptions:
        """Raise for an option that it cannot honour for the task `name`, and drop those that have no effect."""

    @abstractmethod
    def trains_on_held_out(self, options: StageOptions) -> bool:
        """Return whether held-out rows are learned too, after they have been scored."""

    @abstractmethod
    def check_task(self, task: Task) -> None:
        """Raise if the model cannot take the task. `plan` checks the same; a stream calls this for its later tasks."""

    @abstractmethod
    def plan(self, tasks: Sequence[Task], options: StageOptions, history: Sequence[TaskT]) -> PlanT:
        """Settle the next stage's settings, and raise for rows that the model cannot take. Nothing is changed."""

    @abstractmethod
    def fit(self, plan: PlanT, history: Sequence[TaskT], workspace: Workspace | None) -> FittedStage:
        """Train the planned stage. There is a `workspace` for checkpoints if the plan has a `checkpoint_key`."""

    def on_commit(self) -> None:
        """Take note that the stage from the last `fit` is now the newest on disk."""

    @abstractmethod
    def scorer(self, stages: Sequence[Stage], history: Sequence[TaskT]) -> Scorer:
        """Return a scorer for the model as these stages left it."""

    # Using and changing a trained learner

    @abstractmethod
    def predictor(self, stages: Sequence[Stage] | None = None) -> PredictorT:
        """Return the model as these stages left it, by default all of them."""

    def trained_predictor(self) -> PredictorT:
        """Return the current model, or raise if nothing has been learned. A concurrent writer does not disturb it."""
        return self.folder.consistently(lambda: self.predictor(self.require_stages()), repeat=False)

    @abstractmethod
    def base_predictor(self) -> PredictorT:
        """Return a predictor that can answer with `base=True`, or raise if there is no base model to ask."""

    @abstractmethod
    def forget(self, request: ForgetRequest, stages: Sequence[Stage]) -> Removal:
        """Work out how these stages change if they never learn what is to be forgotten."""

    def relabel(self, old: str, new: Sequence[str], task: str | None, stages: Sequence[Stage]) -> Iterable[StageEdit]:
        """Work out how these stages change if the rows of the label `old` have one of the `new` labels instead."""
        raise InputError(
            "Only the method analytic can change a label without its rows. Learn them again with the new label."
        )

    @abstractmethod
    def export(self, out: Path, format: str, task: str | None, rank: int | None) -> Export:
        """Write one of the `export_formats` to the new folder `out`, and check it against the learner."""
