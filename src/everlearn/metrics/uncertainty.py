"""What belongs beside a score: how many rows it rests on, its interval, and for labels what it should beat."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from everlearn.metrics.labels import as_sets, by_label, is_skewed, micro_f1

_Z = 1.96
_GRADED = ("text_overlap", "rouge_l", "sari", "edit_similarity")


def interval(metric: str, scores: Sequence[float], count: int) -> list[float]:
    """95%, for `count` independent rows: Wilson's where a row is right or wrong, and otherwise the normal one."""
    mean = fmean(scores)
    if metric in _GRADED and count > 1 and len(set(scores)) > 1:  # equal scores would give it no width
        half = _Z * stdev(scores) / math.sqrt(count)
    else:
        share, pull = mean / 100, _Z**2 / count
        mean = 100 * (share + pull / 2) / (1 + pull)
        half = 100 * _Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return [max(0.0, mean - half), min(100.0, mean + half)]


def macro_f1(labels: Sequence[str], answers: Sequence[str], scores: Sequence[float]) -> float:
    """The mean F1 of the labels that the rows have. An estimated row is partly right, by its score."""
    right: dict[str, float] = defaultdict(float)
    wrongly_given: dict[str, float] = defaultdict(float)
    for label, answer, score in zip(labels, answers, scores, strict=True):
        right[label] += score / 100
        wrongly_given[answer] += (1 - score / 100) * (answer != label)
    return 100 * fmean(
        2 * right[one] / (rows + right[one] + wrongly_given[one]) for one, rows in Counter(labels).items()
    )


def describe(
    metric: str,
    scores: Sequence[float],
    labels: Sequence[str] | None = None,
    answers: Sequence[str] | None = None,
    distinct_rows: int | None = None,
    multilabel: bool = False,
) -> dict[str, Any]:
    """`commonest` is the score of always giving the commonest label. If `multilabel`, these are sets."""
    found: dict[str, Any] = {"score": fmean(scores), "metric": metric, "rows": len(scores)}
    found["interval"] = interval(metric, scores, distinct_rows or len(scores))
    if labels and answers and multilabel:
        truth, given = as_sets(labels, True), as_sets(answers, True)
        found["macro_f1"] = fmean([one["f1"] for one in by_label(truth, given).values() if one["rows"]] or [100.0])
        if metric == "f1":  # over all labels of all rows. Its interval takes a row's labels to stand or fall together
            found["score"] = micro_f1(truth, given)
            found["interval"] = interval(metric, [found["score"]], distinct_rows or len(scores))
    elif labels and answers:
        found["macro_f1"] = macro_f1(labels, answers, scores)
        found["commonest"] = 100 * max(Counter(labels).values()) / len(labels)
        found["skewed"] = is_skewed(labels)
    return found
