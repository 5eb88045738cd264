"""The keyword arguments that several methods of `Learner` share, typed so that editors can complete and check them.

Each of the first three mirrors a dataclass that holds the defaults, ranges and help text, and a test keeps the two in
step. A keyword that is None counts as not given.
"""

from pathlib import Path
from typing import Any, Literal, TypedDict


class TrainingKeywords(TypedDict, total=False):
    """How a task is trained. See `config.Settings`."""

    seed: int | None
    epochs: int | None
    lr: float | None
    lr_scale: float | None
    batch_size: int | None
    max_length: int | None
    train_size: int | None
    test_size: int | None
    schedule: Literal["constant", "linear"] | None
    weight_decay: float | None
    model_dropout: bool | None


class HardwareKeywords(TypedDict, total=False):
    """Where and how the model runs. See `config.Hardware`."""

    device: str | None
    precision: Literal["auto", "fp32", "bf16"] | None
    micro_tokens: int | None
    checkpointing: bool | None
    shard: bool | None
    trust_remote_code: bool | None


class ReadingKeywords(TypedDict, total=False):
    """How a data file is read. See `ReadOptions`."""

    text_column: str | int | list[str] | tuple[str, ...] | None
    answer_column: str | int | None
    encoding: str | None
    separator: str | None
    sheet: str | int | None
    split: str | None
    no_header: bool | None
    answers: Literal["auto", "labels", "text"] | None
    label_separator: str | None
    label_case: Literal["refuse", "merge", "keep"] | None


class CreateKeywords(TrainingKeywords, HardwareKeywords, total=False):
    """The `**keywords` of `Learner.create`."""


class LearnKeywords(TrainingKeywords, ReadingKeywords, total=False):
    """The `**keywords` of `Learner.learn` and `Learner.training`."""

    test: Any
    instruction: str | None
    metric: str | None
    max_forget: float | None
    max_drift: float | None
    keep_test: bool
    save_predictions: bool
    adopt: str | Path | None
    anchor: Any
    track: Literal["tensorboard", "wandb", "mlflow"] | None
    head: str | None
    half_life: float | None
    keep_weights: int | None
    relearn: bool
