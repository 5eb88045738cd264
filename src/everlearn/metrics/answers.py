"""The metrics that a task can name. Each scores one answer; a task's score is the mean, except for `f1` (micro F1)."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Protocol

from everlearn.errors import UnknownNameError, require
from everlearn.metrics import labels, maths, overlap, structured, tool_calls

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MIN_TOOL_CALL_SHARE = 0.05  # low, because most replies in a chat with tools may be plain text
_MIN_JSON_SHARE = 0.8


class ScorableExample(Protocol):
    """The fields of an example that a metric reads."""

    @property
    def text(self) -> str: ...

    @property
    def answer(self) -> str: ...


def _normalise(text: str) -> list[str]:
    return text.lower().translate(_NO_PUNCTUATION).split()


def _row_f1(prediction: str, reference: str) -> float:
    return labels.micro_f1([labels.parse_label_set(reference)], [labels.parse_label_set(prediction)]) / 100


# Each metric returns a score from 0 to 1.
METRICS: dict[str, Callable[[str, ScorableExample], float]] = {
    "exact_match": lambda prediction, row: _normalise(prediction) == _normalise(row.answer),
    "accuracy": lambda prediction, row: prediction.strip() == row.answer.strip(),
    "f1": lambda prediction, row: _row_f1(prediction, row.answer),
    "first_character": lambda prediction, row: prediction.strip()[:1] == row.answer.strip()[:1],
    "text_overlap": lambda prediction, row: overlap.text_overlap(prediction, row.answer),
    "rouge_l": lambda prediction, row: overlap.rouge_l(prediction, row.answer),
    # Plain SARI would give an empty answer about 0.35, as credit for the words that it deletes.
    "sari": lambda prediction, row: overlap.sari(prediction, row.answer, source=row.text) if prediction.strip() else 0,
    "edit_similarity": lambda prediction, row: overlap.edit_similarity(prediction, row.answer),
    "json": lambda prediction, row: structured.same_json(prediction, row.answer),
    "tool_call": lambda prediction, row: tool_calls.same_calls(prediction, row.answer),
    "gsm8k": lambda prediction, row: maths.same_number(prediction, row.answer),
    "math": lambda prediction, row: maths.same_expression(prediction, row.answer),
}
_REQUIRED_PACKAGES = {"rouge_l": "nltk", "sari": "sacrebleu"}


def check_metric(name: str) -> None:
    """Raise an error if the metric is unknown or its package is missing, so that this shows before training."""
    if name not in METRICS:
        raise UnknownNameError("metric", name, METRICS, argument="metric")
    if name in _REQUIRED_PACKAGES:
        require(_REQUIRED_PACKAGES[name], "metrics", f"The metric {name}")


def score_answer(metric: str, prediction: str, example: ScorableExample) -> float:
    """Score a prediction against the example's answer, from 0 to 100."""
    check_metric(metric)
    return 100.0 * METRICS[metric](prediction, example)


def detect_structured_metric(answers: Sequence[str]) -> str | None:
    """Return "tool_call" or "json" if enough of a task's answers have that form, and otherwise None."""
    if not answers:
        return None
    n_calls = sum("<tool_call>" in answer and bool(tool_calls.calls_in(answer)) for answer in answers)
    if n_calls / len(answers) >= _MIN_TOOL_CALL_SHARE:
        return "tool_call"
    n_json = sum(answer.startswith(("{", "[", "```")) and structured.is_json(answer) for answer in answers)
    return "json" if n_json >= _MIN_JSON_SHARE * len(answers) else None


def score_breakdown(metric: str, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the partial scores, from 0 to 100, behind `json` or `tool_call`. Other metrics have none."""
    parts: dict[str, Callable[[str, str], float]] = {}
    if metric == "json":
        parts = {
            "parses": lambda prediction, _: structured.is_json(prediction),
            "field_f1": structured.field_f1,
            "exact": structured.same_json,
        }
    elif metric == "tool_call":
        parts = {"name": partial(tool_calls.same_calls, compare_arguments=False), "exact": tool_calls.same_calls}
    return {name: 100 * fmean(map(score, predictions, references)) for name, score in parts.items()}
