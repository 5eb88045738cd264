"""The values that `Learner` and a backend pass to each other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from everlearn.backend.history import LearnedTask
from everlearn.backend.scorer import Scorer
from everlearn.config import Settings
from everlearn.data.options import ReadOptions
from everlearn.data.task import Example, digest
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Content
from everlearn.store.records import (
    FORMAT,
    PRIVATE_FILES,
    ROUTER_FILE,
    STATE_FILE,
    LearnerConfig,
    Stage,
    TestSource,
)

NO_LIMIT = 100.0
"""A `max_forget` that accepts any loss, and so turns the gate off."""
DEFAULT_MAX_FORGET = 10.0
_DESCRIPTIONS = PRIVATE_FILES | {ROUTER_FILE: "the router's weights, and the mean of each label's or task's inputs"}


@dataclass(frozen=True)
class LearnerSpec:
    """The choices that create a learner. A missing `model` or `method` gets a default."""

    model: str | Path | None = None
    method: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    four_bit: bool = False
    run: dict[str, Any] | None = None
    """As in `LearnerConfig`."""
    first_inputs: Sequence[str] = ()
    """The inputs of the first task, if they are known. Their language chooses the default sentence encoder."""


@dataclass(frozen=True, kw_only=True)
class MethodInfo:
    """A method with its validated options, as the `methods` command and the benchmark runner see it."""

    name: str
    summary: str
    options: Any
    """An instance of the method's dataclass of options."""
    unused_options: Sequence[str] = ()
    """The fields of `options` that this method cannot use."""
    search: Mapping[str, tuple[Any, ...]]
    """The values of settings and options that tuning tries, the default first."""
    needs_task_id: bool = False
    keeps_examples: bool = False
    joint: bool = False
    mergeable: bool = False
    takes_anchor: bool = False
    generates_text: bool = False


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    """How the caller wants one stage to be learned. Most fields are keywords of `Learner.learn`."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    max_forget: float | None = None
    max_drift: float | None = None
    keep_test: bool = False
    keep_weights: int | None = None
    save_predictions: bool = False
    adopt: str | Path | None = None
    anchor: Sequence[Example] = ()
    track: str | None = None
    head: str | None = None
    learns_every_row: bool = False
    """Whether no row may go unlearned. A benchmark run leaves this off, so that all methods train on the same rows."""
    score_earlier_tasks: bool = True
    own_trainer: bool = False
    """Whether the caller trains the stage, within `Learner.training`."""
    half_life: float | None = None
    identity: str = ""
    """A hash of the `learn` call, by which a repeat of it is recognised."""
    test_source: TestSource | None = None
    adapter_checksum: Sequence[Any] = ()
    """Stands for the weights of the adapter to `adopt`. The backend fills it in when it validates the options."""

    def hashed_fields(self) -> list[Any]:
        """Return the options, apart from `settings`, that affect what is stored. Stored hashes fix their order."""
        optional = filter(None, (self.head, self.own_trainer, self.half_life))
        return [digest(self.anchor), self.keep_test, self.adapter_checksum, *optional]


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """A stage that is about to be trained. Each backend adds what its `fit` needs."""

    number: int
    config: LearnerConfig
    """What learner.json must hold once this stage has begun."""
    options: StageOptions
    settings: Settings
    tasks: Sequence[LearnedTask]
    """One task, or all of them under joint training."""
    checkpoint_key: str | None = None
    """A hash of everything that decides the training. It is None if training saves no checkpoints."""
    estimated_tasks: Collection[str] = ()
    """The earlier tasks whose test rows are gone, and for which `fit` will return estimates instead."""

    @property
    def names(self) -> list[str]:
        return [task.spec.name for task in self.tasks]

    def stage_record(
        self, tasks: Sequence[LearnedTask], contents: Mapping[str, Content], keeps: Sequence[str] = (), **fields: Any
    ) -> Stage:
        """Return the record of the trained stage. `keeps` and `fields` are what only the backend knows."""
        kept = ["trained weights", *keeps, "a score for each test row"]
        if any(task.spec.labels for task in tasks):
            kept.append("the labels")
        if any(task.spec.instruction or task.spec.prefix for task in tasks):
            kept.append("the instruction")
        if any(task.record.test_source for task in tasks):
            kept.append("the test file's relative path")
        return Stage(
            format=FORMAT,
            number=self.number,
            tasks=[task.record for task in tasks],
            settings=asdict(self.settings),
            identity=self.options.identity,
            keeps=kept + [_DESCRIPTIONS[name] for name in contents if name != STATE_FILE],
            replaces={number: list(labels) for number, labels in tasks[0].replaces.items()},
            **fields,
        )


class Estimates(NamedTuple):
    """An earlier task's estimated score on each of some generated inputs, at three moments."""

    accepted: Sequence[float]
    """At the last level that the user accepted."""
    before: Sequence[float]
    after: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class FittedStage:
    """A stage that is trained but not yet committed."""

    stage: Stage
    contents: Mapping[str, Content]
    """Its files, by name."""
    scorer: Scorer
    """Scores the model with this stage in it."""
    advice_if_rejected: str
    """The last sentence of the gate's message."""
    estimates: Mapping[str, Estimates] = field(default_factory=dict)
    """For each of the plan's `estimated_tasks`."""
    drift: float | None = None
    base_replies: Mapping[str, Any] = field(default_factory=dict)
    """The base model's replies to general prompts, which later stages reuse."""
    ms_per_row: float | None = None
    """The time to answer a test row, if `fit` has already answered them."""


@dataclass(frozen=True)
class ForgetRequest:
    """The arguments of `Learner.forget`. With a `label` or `rows`, `task` only says where to look."""

    task: str | None
    label: str | None
    rows: Any
    reading: ReadOptions


@dataclass(frozen=True, kw_only=True)
class Removal:
    """The changes that forgetting makes to a learner's stages."""

    deleted: Sequence[int]
    """The numbers of the stages that go entirely."""
    erased_from: Sequence[Stage]
    """The stages that lose some or all of their rows. Repeating their `learn` calls must not bring those back."""
    edits: Iterable[StageEdit]
    """The changes to the stages that stay. They may be computed one at a time, as they are written."""
