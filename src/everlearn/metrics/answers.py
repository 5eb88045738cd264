"""The score of one answer, by the metric's name. A task's score is the mean over its rows, except for f1."""

import string
from collections.abc import Callable
from typing import Protocol

from everlearn.errors import UnknownNameError, require
from everlearn.metrics import labels, maths, overlap, structured

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Scored(Protocol):
    """What a metric reads of an example."""

    @property
    def text(self) -> str: ...

    @property
    def answer(self) -> str: ...


def _normalise(text: str) -> list[str]:
    return text.lower().translate(_NO_PUNCTUATION).split()


# Each gives a fraction of 1.
METRICS: dict[str, Callable[[str, Scored], float]] = {
    "exact_match": lambda prediction, row: _normalise(prediction) == _normalise(row.answer),
    "accuracy": lambda prediction, row: prediction.strip() == row.answer.strip(),
    "f1": lambda prediction, row: labels.micro_f1([labels.as_set(row.answer)], [labels.as_set(prediction)]) / 100,
    "first_character": lambda prediction, row: prediction.strip()[:1] == row.answer.strip()[:1],
    "text_overlap": lambda prediction, row: overlap.text_overlap(prediction, row.answer),
    "rouge_l": lambda prediction, row: overlap.rouge_l(prediction, row.answer),
    # SARI itself would give an empty answer about 35, for all that it deletes.
    "sari": lambda prediction, row: overlap.sari(prediction, row.answer, source=row.text) if prediction.strip() else 0,
    "edit_similarity": lambda prediction, row: overlap.edit_similarity(prediction, row.answer),
    "json": lambda prediction, row: structured.same_json(prediction, row.answer),
    "tool_call": lambda prediction, row: structured.same_calls(prediction, row.answer),
    "gsm8k": lambda prediction, row: maths.same_number(prediction, row.answer),
    "math": lambda prediction, row: maths.same_expression(prediction, row.answer),
}
_NEEDS = {"rouge_l": "nltk", "sari": "sacrebleu"}


def check_metric(name: str) -> None:
    """Refuse a metric that does not exist or is not installed, so that no training is spent on it."""
    if name not in METRICS:
        raise UnknownNameError("metric", name, METRICS)
    if name in _NEEDS:
        require(_NEEDS[name], "metrics", f"The metric {name}")


def score_answer(metric: str, prediction: str, example: Scored) -> float:
    """From 0 to 100."""
    check_metric(metric)
    return 100.0 * METRICS[metric](prediction, example)
