"""The TypedDict that each command prints with `--json`. `--help` and the JSON reference list their keys.

The types of the commands that are also methods of `Learner` are in `everlearn.results`. The others are defined here.
"""

from typing import Any, NotRequired, TypedDict

from everlearn.results import Analysis, Discovery, Evaluation, Export, Prediction, Status


class FileSummary(TypedDict):
    """How a data file was read."""

    rows: int
    """The number of usable rows."""
    replies: int
    """The number of answers that will be trained on. A chat may have several."""
    skipped: int
    """The number of rows that were left out."""
    labels: dict[str, int] | None
    """The number of rows that have each label, or null for free text."""
    sha256: str
    """A hash of the examples as they were read. It is the same for the same data in any file format."""
    seen: NotRequired[list[list[dict[str, Any]]]]
    """With `--model`, each forward pass over the row, as a list of spans that have `text` and `trained`."""


class MethodSummary(TypedDict):
    """A method and its options."""

    name: str
    """The name to give `--method`."""
    summary: str
    """A description in one line."""
    needs_task_id: bool
    """Whether it must be told each input's task."""
    keeps_examples: bool
    """Whether it stores the text of training rows."""
    joint: bool
    """Whether it learns all tasks at once."""
    mergeable: bool
    """Whether its result is one set of weights."""
    options: dict[str, dict[str, Any]]
    """Each option's `default` and `help`."""


class StreamSummary(TypedDict):
    """A stream and its tasks."""

    name: str
    """The name to give `run` or `compare`."""
    description: str
    """A description in one line."""
    tasks: list[dict[str, str | int | None]]
    """Each task's `name`, `metric`, `epochs`, `licence` and `source`."""


class PaperItem(TypedDict):
    """A table or figure of a paper, as `--list` shows it."""

    name: str
    """The name to give `reproduce`."""
    title: str
    """What it shows."""


KEYS: dict[str, type] = {
    "check": FileSummary,
    "predict": Prediction,
    **dict.fromkeys(("status", "learn", "rollback", "forget", "relabel", "run"), Status),
    "evaluate": Evaluation,
    "discover": Discovery,
    "export": Export,
    "analyze": Analysis,
    "reproduce": PaperItem,
    "methods": MethodSummary,
    "streams": StreamSummary,
}


def key_names(command: str) -> list[str]:
    return list(KEYS[command].__annotations__)
