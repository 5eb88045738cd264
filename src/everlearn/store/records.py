"""The JSON records of a learner's folder. docs/format.md describes them for other programs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from everlearn.data.task import TaskSpec, merge_specs

FORMAT = 3
MANIFEST, EXPORT_FORMAT = "everlearn.json", 3
"""The file that describes an export, and the version of its layout."""
STATE, ROUTER, PROBES = "state.safetensors", "router.safetensors", "probes.safetensors"
SUMS, INPUTS = "sums.safetensors", "inputs.safetensors"
KEYS, REPLAY, TESTS = "rows.json", "replay.json", "tests.json"
PRIVATE_FILES = {
    KEYS: "a hash of each row's text, with its label",
    INPUTS: "the covariance of each task's inputs and, for free text, a vector for each row",
    PROBES: "a feature vector for each test row",
    SUMS: "sums over the rows' vectors, and the vectors of up to 1,000 rows a stage to calibrate on",
    TESTS: "TEXT: test rows",
    REPLAY: "TEXT: a share of each task's training rows, for replay",
}
"""The files of a stage that could identify a row, with what `status` says of each."""


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    """learner.json"""

    format: int = FORMAT
    model: str
    revision: str | None
    fingerprint: str
    """Of the base model's weights, so that no other model is ever taken for it."""
    vocabulary: str | None = None
    """A hash of its tokenizer's vocabulary."""
    chat_template: str | dict[str, str] | None = None
    """The one that every task is taught and asked in; empty if the model had none."""
    today: str | None = None
    """The date that the template is told. These three are None in format 1, until the next `learn`."""
    layer_rule: int = 1
    """Which layers get adapters. Rule 2 leaves out experts and their routers, and takes DeepSeek's latent q and v."""
    encoder_rule: int = 1
    """How a sentence encoder's folder is read. Rule 2 applies all of it, as sentence-transformers does."""
    four_bit: bool
    method: str
    options: dict[str, Any]
    """Every option of the method, so that a later change of a default leaves this learner alone."""
    settings: dict[str, Any]
    """Those that the user gave at creation: the defaults of each task."""
    recipe: str | None = None
    needs_task_id: bool
    keeps_examples: bool
    run: dict[str, Any] | None = None
    """For a learner made by `run`: its `stream`, `tasks` in order, `task_names`, `dev` and data `sha256`."""
    forgotten: list[int] = field(default_factory=list)
    """Numbers of the stages that were deleted on purpose. Any other gap is damage."""
    forgotten_checksums: list[str] = field(default_factory=list)
    """One keyed byte for each name given to `forget`. It tells a repeated command from a typo, and not the name."""
    erased_calls: list[str] = field(default_factory=list)
    """A keyed hash of each `learn` call whose stage was erased, so that repeating the call does not undo that."""
    key_check: str | None = None
    """A keyed hash of nothing, which tells this learner's private/ from another's. None before format 3."""
    undone: list[int] = field(default_factory=list)
    """Numbers of the stages that `rollback` set aside."""
    weightless: list[int] = field(default_factory=list)
    """Numbers of the stages whose state `--keep-weights` has deleted. Their records and scores stay."""
    rewrites: int = 0
    """How often `forget` has changed the stages that stay, or their scores."""
    last: int = 0
    """The highest number that a stage has had."""

    @property
    def stored_stages(self) -> list[int]:
        """The numbers of the stages that are on disk, including undone ones."""
        return [number for number in range(1, self.last + 1) if number not in self.forgotten]

    @property
    def fixed_fields(self) -> list[Any]:
        """The fields that never change. If they differ, the folder now holds another learner."""
        return [
            self.model,
            self.fingerprint,
            self.four_bit,
            self.method,
            self.options,
            self.settings,
            self.recipe,
            self.run,
        ]


@dataclass(frozen=True, kw_only=True)
class TestSource:
    """How to find a task's test rows again while the user keeps their file."""

    __test__ = False  # pytest would take it for a test class

    path: str
    """Relative to the learner's folder."""
    reading: dict[str, Any]
    held_out: bool
    """Whether this is the training file, and the test rows were held out of it."""


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    spec: TaskSpec
    train_rows: int
    train_sha256: str
    test_rows: int
    test_sha256: str
    test_source: TestSource | None = None
    test_learned: bool = False
    """Whether a routed stage trained on its held-out rows too, once it had been scored on them."""


@dataclass(frozen=True, kw_only=True)
class Routing:
    """What a routed stage records beside its statistics."""

    encoder: str | None = None
    """None where the router reads the base model's own states."""
    revision: str | None = None
    fingerprint: str | None = None
    labels: list[str] | None = None
    """The label of each mean."""
    shares_inputs: list[int] = field(default_factory=list)
    """Earlier stages, of other tasks, whose inputs cannot be told from this one's."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    steps: int = 0
    tokens: int = 0
    """Real tokens trained on, over all epochs."""
    flops: float = 0.0
    seconds: float = 0.0
    trainable_parameters: int = 0
    model_parameters: int = 0
    device: str = ""
    precision: str = ""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """stages/NNN-name/stage.json"""

    format: int = 1
    number: int
    tasks: list[TaskRecord]
    """One, except under joint training."""
    settings: dict[str, Any]
    identity: str = ""
    """A hash of all that decided its training, by which a repeated command is known."""
    cost: Cost
    losses: list[dict[str, float]]
    """At most 200 points, each the mean since the last: `step`, `loss`, `penalty` and the gradients' norms."""
    details: dict[str, Any]
    """The method's own, such as CP-Rank's ranks."""
    needs_task_id: bool = False
    """From this stage on: by the method, or because the tasks are asked in different ways and nothing routes."""
    keeps: list[str]
    """In words, what this stage retains of the data."""
    replaces: dict[int, list[str]] = field(default_factory=dict)
    """By earlier stage of its task, the labels whose rows it was taught again. Free text has the empty label."""
    max_forget: float = 100.0
    """The gate's limit for this stage. A later stage with a lower limit counts losses from this one's scores."""
    routing: Routing | None = None
    head: int | None = None
    """Under analytic, the number of the stage that began the head that it adds to."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each of its other files. The hash of a private file is keyed."""
    private_files: list[str] | None = None
    """Those that are in private/. None until a stage of format 1 or 2 is migrated."""

    @property
    def names(self) -> list[str]:
        return [task.spec.name for task in self.tasks]


@dataclass(frozen=True, kw_only=True)
class Score:
    """scores/NNN/name.json: one task after one stage. Stage 0 is the untouched base model."""

    task: str
    metric: str
    score: float
    row_scores: list[float]
    """0 to 100 for each test row, in the order that `test_sha256` fixes."""
    test_sha256: str
    routes: list[str | None] | None = None
    """Where a router sent each row; None in the list is the base model."""
    versions: list[int | None] | None = None
    """Which of that task's adapters it got."""
    estimated: bool = False
    """Worked out from kept router features, because some test rows are gone."""
    distinct_rows: int | None = None
    """With near-duplicates counted once."""
    labels: list[str] | None = None
    answers: list[str] | None = None
    """In a task of labels, each row's label and the one that it was given. An answer that is no label is empty."""
    multilabel: bool = False
    """Whether each of those is a JSON list of labels."""
    confidences: list[float] | None = None
    familiarities: list[float] | None = None
    """Under analytic, what `predict` would give for each row."""
    taught_score: float | None = None
    taught_rows: int = 0
    """For free text on routed: the score on a sample of the rows that were taught, and that sample's size."""
    ms_per_row: float | None = None
    """None where answers were reused from the stage before."""
    predictions: list[str] | None = None
    """Only on request."""


def task_specs(stages: Sequence[Stage]) -> dict[str, TaskSpec]:
    """Each task with all that its stages taught it, in the order of first learning."""
    specs: dict[str, TaskSpec] = {}
    for spec in (record.spec for stage in stages for record in stage.tasks):
        specs[spec.name] = merge_specs(specs.get(spec.name), spec)
    return specs
