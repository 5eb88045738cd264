"""The types of what `Learner` returns. The commands print the same dictionaries with `--json`.

Scores run from 0 to 100. The JSON reference is generated from the docstrings below.
"""

from typing import Any, Literal, NotRequired, TypedDict


class LabelConfidence(TypedDict):
    """One of the most likely labels of an input."""

    label: str
    """The label."""
    confidence: float
    """Its probability, from 0 to 1."""


class Prediction(TypedDict):
    """The answer to one input."""

    prediction: str | list[str]
    """The answer. For labels it is the most likely one, even when the learner abstains. It is a list for multilabel
    tasks."""
    task: str | None
    """The task that the input was routed to or, under `analytic`, the first task that taught the label. Null for an
    abstention, for the base model, and for methods with no router."""
    confidence: float | None
    """Under `analytic`, the calibrated probability that the whole prediction is right, for an input that is in scope.
    Under other methods, the label's uncalibrated probability among the labels of its stage. Null for free text."""
    abstained: bool
    """Whether the input is unlike the learned rows, or cannot be read. Without `--json`, the line is then `?`."""
    familiarity: NotRequired[float]
    """Under `analytic`, a score that is higher for inputs that are more like the learned rows."""
    labels: NotRequired[list[LabelConfidence]]
    """With `--top`, the most likely labels."""
    answers: NotRequired[dict[str, str | list[str]]]
    """Each task's prediction, where several tasks ask different questions about the same inputs."""
    heads: NotRequired[dict[str, "Prediction"]]
    """Under `analytic` with several heads, each head's whole answer."""


class Group(TypedDict):
    """Similar inputs that fit no label."""

    rows: list[int]
    """Their positions among the inputs, counted from 0."""
    keywords: list[str]
    """Up to five words that set them apart from the other inputs."""
    nearest_label: str
    """The label that the learner finds likeliest for most of them."""


class Discovery(TypedDict):
    """Candidates for new labels."""

    groups: list[Group]
    """The groups, largest first."""


class TaskScore(TypedDict):
    """One task's score after the latest stage."""

    score: float
    """The score on the task's test rows."""
    metric: str
    """The name of the metric."""
    rows: int
    """The number of test rows."""
    interval: list[float]
    """The ends of the score's 95% confidence interval."""
    estimated: bool
    """Whether the score is estimated, because the text of the test rows is gone."""
    labels_without_test_rows: list[str]
    """The labels that the score does not cover, and nor does that of another task of the same classifier head."""
    macro_f1: NotRequired[float]
    """For labels, the mean of the labels' F1 scores."""
    commonest: NotRequired[float]
    """For one label a row, the score of always predicting the most common label."""
    skewed: NotRequired[bool]
    """For one label a row, whether some labels are so rare that `macro_f1` says more than accuracy."""
    taught_score: NotRequired[float]
    """For free text under `routed` or generative replay, the score on a sample of the training rows."""
    taught_rows: NotRequired[int]
    """The size of that sample."""


class StageSummary(TypedDict):
    """One update of the learner."""

    number: int
    """Its number, counted from 1. `rollback` accepts it."""
    tasks: list[str]
    """The task that it learned, or all tasks under joint training."""
    train_rows: int
    """The number of training rows."""
    test_rows: int
    """The number of test rows."""
    half_life: float | None
    """For a classifier whose old rows fade, the number of stages after which a row counts half."""
    settings: dict[str, Any]
    """The training settings. Those that the method does not use may be null."""
    cost: dict[str, Any]
    """The `steps`, `tokens`, `flops` and `seconds` of training, the parameter counts, the device and the precision."""


class UndoneStage(TypedDict):
    """A stage that `rollback` set aside."""

    number: int
    """The number to give `rollback` to bring it back."""
    tasks: list[str]
    """The tasks that it learned."""


class UnfinishedStage(TypedDict):
    """A stage that was never committed. Its checkpoint is kept."""

    tasks: list[str]
    """The tasks that it was learning."""
    losses: NotRequired[list[str]]
    """If the gate rejected it, the reasons in words."""


class Status(TypedDict):
    """The state of a learner."""

    model: str
    """The base model or sentence encoder."""
    method: str
    """The name of the method."""
    options: dict[str, Any]
    """Every option of the method."""
    tasks: list[str]
    """The names of the tasks, in the order in which they were first learned."""
    matrix: list[list[float | None]]
    """The scores, with a row for each stage and a column for each task. Null where none was measured."""
    estimates: list[list[float | None]]
    """The same matrix for scores that are estimated, because the text of the test rows is gone."""
    taught: list[list[float | None]]
    """The same matrix for scores on training rows, which `routed` and generative replay measure for free text."""
    base: list[float | None]
    """The base model's score on each task, where it was measured."""
    fp: float | None
    """Final performance: the mean of the current scores. This and the next four are null if a score is missing."""
    ap: float | None
    """Average performance: the mean of each task's score when it was first learned."""
    forget: float | None
    """`ap` minus `fp`."""
    bwt: float | None
    """Backward transfer."""
    fwt: float | None
    """Forward transfer."""
    scores: dict[str, TaskScore]
    """Each task's current score."""
    stages: list[StageSummary]
    """The stages, oldest first."""
    undone: list[UndoneStage]
    """The stages that `rollback` set aside."""
    refused: list[UnfinishedStage]
    """The stages that the gate rejected, and whose trained weights are still kept."""
    interrupted: list[UnfinishedStage]
    """The stages that are being trained or were interrupted."""
    private: str
    """The state of `private/`: `unencrypted`, `encrypted`, `unreadable`, `absent`, or `not separated` in an older
    format."""
    heads: list[list[str]]
    """Under `analytic`, the tasks of each head."""
    shared_inputs: list[list[str]]
    """Under `routed`, the pairs of tasks that ask different questions about the same inputs."""
    drift: list[float | None]
    """A chat model's drift from its base model after each stage."""
    general: dict[str, Any]
    """The results of general-ability suites, for the `base` model and for the `stages`."""
    needs_task_id: bool
    """Whether `predict` must be told the task."""
    keeps_examples: bool
    """Whether the folder holds the text of any row."""
    keeps: list[str]
    """Everything that the folder keeps of the data, in words."""
    bytes: int
    """The size of the stages on disk."""
    run: dict[str, Any] | None
    """The stream and settings that `run` was given, or null."""


class LabelScore(TypedDict):
    """The scores of one label."""

    precision: float
    """The percentage of its predictions that were right."""
    recall: float
    """The percentage of its rows that were found."""
    f1: float
    """The harmonic mean of those two."""
    rows: int
    """The number of rows that have it."""


class OutOfScopeScore(TypedDict):
    """How well the learner abstains on rows that are out of scope."""

    rows: int
    """The number of such rows."""
    caught: float
    """The percentage of them that it abstained on."""
    auroc: NotRequired[float]
    """Under `analytic`, how well `familiarity` separates them from the other rows."""


class Evaluation(TypedDict):
    """The scores of a labelled file."""

    score: float | None
    """The score of the predictions, whether or not the learner abstained. Null if every row is out of scope."""
    metric: str
    """The name of the metric."""
    rows: int
    """The number of rows that were scored."""
    interval: NotRequired[list[float]]
    """The ends of the score's 95% confidence interval."""
    abstained: NotRequired[float]
    """The percentage of rows that `predict` abstains on."""
    macro_f1: NotRequired[float]
    """For labels, the mean of the labels' F1 scores."""
    skewed: NotRequired[bool]
    """For one label a row, whether some labels are so rare that `macro_f1` says more than accuracy."""
    commonest: NotRequired[float]
    """For one label a row, the score of always predicting the most common label."""
    calibration_error: NotRequired[float]
    """Under `analytic`, the expected gap in points between confidence and accuracy, over ten bins."""
    trained_rows: NotRequired[int]
    """The number of rows that the learner was trained on, if any."""
    fresh_score: NotRequired[float | None]
    """In that case, the score of the other rows."""
    labels: NotRequired[dict[str, LabelScore]]
    """With `--by-label`, each label's scores."""
    out_of_scope: NotRequired[OutOfScopeScore]
    """With `--out-of-scope`, the scores of that label's rows."""
    json: NotRequired[dict[str, float]]
    """Under the metric `json`, the scores `parses`, `field_f1` and `exact`."""
    tool_call: NotRequired[dict[str, float]]
    """Under the metric `tool_call`, the scores `name` and `exact`."""


class SuiteScore(TypedDict):
    """The result of one general-ability suite."""

    score: float
    """The learner's score."""
    base: float
    """The base model's score."""
    metric: str
    """The name of the metric."""
    rows: int
    """The number of rows that were scored."""


ExportFormat = Literal["peft", "merged", "gguf", "onnx", "learner"]


class Export(TypedDict):
    """What an export wrote."""

    format: str
    """The format."""
    precision: NotRequired[str]
    """The precision of the weights."""
    check: NotRequired[dict[str, Any]]
    """How the reloaded export compares with the learner. It has at least `prompts` and `same_answers`."""
    labels: NotRequired[int]
    """For ONNX, the number of labels."""
    stages: NotRequired[int]
    """For a serving copy, the number of stages."""
    bytes: NotRequired[int]
    """For a serving copy, the size of those stages."""
    adapters: NotRequired[dict[str, str]]
    """The name of each task's newest adapter, where tasks have their own."""
    all_adapters: NotRequired[list[str]]
    """The names of all such adapters, including earlier ones."""
    rank: NotRequired[int | None]
    """The rank of an adapter."""
    full_rank: NotRequired[int | None]
    """Its rank before `--rank` compressed it."""
    weight_error: NotRequired[float]
    """The share of the update's Frobenius norm that `--rank` lost, in the worst adapter."""


class Analysis(TypedDict):
    """The analyses of a learner. Each is present only if it applies to the method and could be computed."""

    model: str
    """The base model."""
    method: str
    """The method's name."""
    stage: int
    """The number of the latest stage."""
    effective_rank: NotRequired[dict[str, Any]]
    """The effective rank and singular values of each stage's update, by layer."""
    similarity: NotRequired[dict[str, Any]]
    """The similarity between the subspaces of each pair of stages' updates."""
    rank_growth: NotRequired[dict[str, Any]]
    """CP-Rank's ranks, by task, layer and step."""
    router_weights: NotRequired[dict[str, Any]]
    """The weight that SPARTA's routers give to each task's components."""
    branches: NotRequired[dict[str, Any]]
    """How well the output of each of SPARTA's branches separates the tasks."""
    routes: NotRequired[dict[str, Any]]
    """The confusion matrix of `routed`: where it sent each task's test rows."""
    skipped: dict[str, str]
    """The reason for each analysis that could not be computed."""
    files: list[str]
    """The paths of the files that were written."""
