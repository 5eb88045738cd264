"""The JSON records in a learner's folder. Their field names are part of the format: see docs/reference/format.md."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from everlearn.data.task import TaskSpec, merge_specs

FORMAT = 3
"""The version of the folder's layout that this release writes."""
MANIFEST, EXPORT_FORMAT = "everlearn.json", 3
"""The name of the file that describes an export, and the version of an export's layout."""

# The files that a stage may have beside stage.json.
STATE_FILE = "state.safetensors"  # the trained weights, or a classifier's head
ROUTER_FILE = "router.safetensors"
KEYS_FILE = "rows.json"
INPUTS_FILE = "inputs.safetensors"
PROBES_FILE = "probes.safetensors"
SUMS_FILE = "sums.safetensors"
GENERATOR_FILE = "generator.safetensors"
TESTS_FILE = "tests.json"
REPLAY_FILE = "replay.json"
PRIVATE_FILES = {
    KEYS_FILE: "a hash of each row's text, with its label",
    INPUTS_FILE: "the covariance of each task's inputs and, for free text, a vector for each row",
    PROBES_FILE: "a feature vector for each test row",
    SUMS_FILE: "sums over the rows' vectors, and the vectors of up to 1,000 rows a stage to calibrate on",
    GENERATOR_FILE: "a generator of each task's inputs, and a hash of each real one",
    TESTS_FILE: "TEXT: test rows",
    REPLAY_FILE: "TEXT: a share of each task's training rows, for replay",
}
"""The files that go in private/, and how `status` describes each. Stages store these texts, so do not reword them."""


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    """The content of learner.json: the model and method, and which stages are current."""

    format: int = FORMAT
    model: str
    revision: str | None
    fingerprint: str
    """A hash of the base model's weights, which detects a different model under the same name."""
    vocabulary: str | None = None
    """A hash of the tokenizer's vocabulary."""
    chat_template: str | dict[str, str] | None = None
    """The template for all training and prediction. It is empty if the model has none, and None for a classifier."""
    today: str | None = None
    """The date passed to the chat template. Format 1 lacks this and the two fields above until its next `learn`."""
    layer_rule: int = 1
    """Which layers get adapters. Rule 2 skips experts and their routers, and includes DeepSeek's latent q and v."""
    encoder_rule: int = 1
    """How a sentence encoder's folder is read. Rule 2 loads it with sentence-transformers."""
    four_bit: bool
    method: str
    options: dict[str, Any]
    """Every option of the method, so that a later change to a default does not affect this learner."""
    settings: dict[str, Any]
    """The training settings given at creation, which are the defaults for every task."""
    recipe: str | None = None
    needs_task_id: bool
    keeps_examples: bool
    """Whether the method stores the text of training rows."""
    run: dict[str, Any] | None = None
    """For a learner made by `run`: its `stream`, `tasks` in order, `task_names`, `dev` and data `sha256`."""
    forgotten: list[int] = field(default_factory=list)
    """The numbers of the stages that were deleted on purpose. Any other missing stage means damage."""
    forgotten_checksums: list[str] = field(default_factory=list)
    """A one-byte keyed hash of each name given to `forget`. It tells a repeat from a typo, but hides the name."""
    erased_calls: list[str] = field(default_factory=list)
    """A keyed hash of each `learn` call whose stage was erased, so that repeating the call does not bring it back."""
    key_check: str | None = None
    """The keyed hash of the empty string, which detects another learner's private/. None before format 3."""
    undone: list[int] = field(default_factory=list)
    """The numbers of the stages that `rollback` set aside."""
    weightless: list[int] = field(default_factory=list)
    """The numbers of the stages whose weights `keep_weights` has deleted. Their records and scores stay."""
    rewrites: int = 0
    """The number of times that `forget` or an upgrade has rewritten stages or scores."""
    last: int = 0
    """The highest stage number so far, counting stages that have been deleted."""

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
    """Says how to read a task's test rows again, for as long as the user keeps the file."""

    __test__ = False  # pytest would take it for a test class

    path: str
    """The file's path, relative to the learner's folder."""
    reading: dict[str, Any]
    """The `ReadOptions` that it was read with."""
    held_out: bool
    """Whether this is the training file, and the test rows were held out of it."""


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    """Describes a task as one stage learned it, with the number and a hash of its training and test rows."""

    spec: TaskSpec
    train_rows: int
    train_sha256: str
    test_rows: int
    test_sha256: str
    test_source: TestSource | None = None
    test_learned: bool = False
    """Whether a routed stage also trained on its held-out rows, after being scored on them."""


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Describes the router of a routed stage. The router's tensors are in the stage's files."""

    encoder: str | None = None
    """The name of the sentence encoder, or None if the router uses the base model's hidden states."""
    revision: str | None = None
    fingerprint: str | None = None
    labels: list[str] | None = None
    """The label of each class mean in the router's file."""
    shares_inputs: list[int] = field(default_factory=list)
    """The numbers of other tasks' earlier stages whose inputs are indistinguishable from this stage's."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Records what it took to train a stage, and on which hardware."""

    steps: int = 0
    tokens: int = 0
    """The number of tokens trained on over all epochs, not counting padding."""
    flops: float = 0.0
    seconds: float = 0.0
    trainable_parameters: int = 0
    model_parameters: int = 0
    device: str = ""
    precision: str = ""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """The content of stages/NNN-name/stage.json. A stage is one committed update of the learner."""

    format: int = 1
    number: int
    tasks: list[TaskRecord]
    """There is one task, except under joint training."""
    settings: dict[str, Any]
    identity: str = ""
    """A hash of the task's name, rows and options, which is used to detect a repeated call."""
    cost: Cost
    losses: list[dict[str, float]]
    """The training curve, averaged down to at most 200 points of `step`, `loss`, `penalty` and gradient norms."""
    details: dict[str, Any]
    """Whatever the method reports, such as CP-Rank's ranks."""
    needs_task_id: bool = False
    """Whether `predict` must now be told the task: the method needs it, or the prompts differ and nothing routes."""
    keeps: list[str]
    """Describes in words what this stage keeps of the data."""
    replaces: dict[int, list[str]] = field(default_factory=dict)
    """Maps the task's earlier stages to the labels whose rows this one learned again. Free text has an empty label."""
    max_forget: float = 100.0
    """The gate's limit for this stage. A later stage with a lower limit counts losses from this one's scores."""
    routing: Routing | None = None
    head: int | None = None
    """For a classifier, the head that this stage adds to. A head is known by the number of its first stage."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each of the stage's other files, by name. The hash of a private file is keyed."""
    private_files: list[str] | None = None
    """The names of the files that are in private/. None until a stage of format 1 or 2 is upgraded."""

    @property
    def names(self) -> list[str]:
        """The names of the stage's tasks."""
        return [task.spec.name for task in self.tasks]


@dataclass(frozen=True, kw_only=True)
class Score:
    """The content of scores/NNN/name.json: one task's score after one stage. Stage 0 is the base model."""

    task: str
    metric: str
    score: float
    row_scores: list[float]
    """Each test row's score from 0 to 100, in the order of the rows that `test_sha256` hashes."""
    test_sha256: str
    routes: list[str | None] | None = None
    """The task that the router chose for each row. None in the list stands for the base model."""
    versions: list[int | None] | None = None
    """Which of the chosen task's adapters answered each row."""
    estimated: bool = False
    """Whether the score was estimated from router features or generated inputs, because test rows are gone."""
    distinct_rows: int | None = None
    """The number of test rows, with near-duplicates counted once."""
    labels: list[str] | None = None
    """For a task with labels, each row's true label."""
    answers: list[str] | None = None
    """Each row's predicted label, which is empty if the model's answer was not a label."""
    multilabel: bool = False
    """Whether each item of `labels` and `answers` is a JSON list of labels."""
    confidences: list[float] | None = None
    familiarities: list[float] | None = None
    """For a classifier, these two hold each row's `confidence` and `familiarity`, as `predict` defines them."""
    probabilities: list[dict[str, float]] | None = None
    """For a classifier, each row's labels that have a probability of at least 0.05."""
    taught_score: float | None = None
    taught_rows: int = 0
    """For free text under routed or generative replay, the score on a sample of training rows, and its size."""
    ms_per_row: float | None = None
    """The time to answer a row. None if the answers were reused from the stage before."""
    predictions: list[str] | None = None
    """The text of each answer, which is stored only with `save_predictions`."""

    @property
    def memorised_points(self) -> float:
        """The part of the taught score that unseen rows do not get, if that is the larger part, and otherwise 0."""
        gap = (self.taught_score or 0.0) - self.score
        return gap if gap > self.score else 0.0


def task_specs(stages: Sequence[Stage]) -> dict[str, TaskSpec]:
    """Return each task's spec, merged over all its stages, in the order in which the tasks were first learned."""
    specs: dict[str, TaskSpec] = {}
    for spec in (record.spec for stage in stages for record in stage.tasks):
        specs[spec.name] = merge_specs(specs.get(spec.name), spec)
    return specs
