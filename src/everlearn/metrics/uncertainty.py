"""A test score with what is needed to interpret it: the number of rows, a confidence interval and a baseline."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NotRequired, TypedDict

from everlearn.metrics.labels import is_skewed, label_sets, macro_f1, micro_f1, per_label_scores

_Z_95 = 1.96
_PARTIAL_CREDIT_METRICS = ("text_overlap", "rouge_l", "sari", "edit_similarity")


class ScoreSummary(TypedDict):
    """The keys that `TaskScore` and `Evaluation` share. `everlearn.results` describes them."""

    score: float
    metric: str
    rows: int
    interval: list[float]
    macro_f1: NotRequired[float]
    commonest: NotRequired[float]
    skewed: NotRequired[bool]


def confidence_interval(metric: str, scores: Sequence[float], n_samples: int) -> list[float]:
    """Return the 95% interval of the mean score, as if it came from `n_samples` independent rows.

    Metrics with partial credit use the normal approximation, and the others use the Wilson interval. Identical scores
    use Wilson too, because their normal interval would have no width.
    """
    centre = fmean(scores)
    if metric in _PARTIAL_CREDIT_METRICS and n_samples > 1 and len(set(scores)) > 1:
        margin = _Z_95 * stdev(scores) / math.sqrt(n_samples)
    else:
        proportion, correction = centre / 100, _Z_95**2 / n_samples
        centre = 100 * (proportion + correction / 2) / (1 + correction)
        variance = (proportion * (1 - proportion) + correction / 4) / n_samples
        margin = 100 * _Z_95 * math.sqrt(variance) / (1 + correction)
    return [max(0.0, centre - margin), min(100.0, centre + margin)]


def score_summary(
    metric: str,
    scores: Sequence[float],
    labels: Sequence[str] | None = None,
    answers: Sequence[str] | None = None,
    distinct_rows: int | None = None,
    multilabel: bool = False,
) -> ScoreSummary:
    """Summarise per-row scores as `score`, `metric`, `rows` and `interval`.

    The true `labels` and the predicted `answers` (JSON lists, if `multilabel`) add `macro_f1`. For a single-label task
    they also add `skewed` and `commonest`, the accuracy of always predicting the most frequent label.
    `distinct_rows` counts near-duplicates once, so that they do not narrow the interval.
    """
    n_samples = distinct_rows or len(scores)
    interval = confidence_interval(metric, scores, n_samples)
    summary = ScoreSummary(score=fmean(scores), metric=metric, rows=len(scores), interval=interval)
    if not labels or not answers:
        return summary
    if multilabel:
        y_true, y_pred = label_sets(labels, multilabel=True), label_sets(answers, multilabel=True)
        f1_scores = [label["f1"] for label in per_label_scores(y_true, y_pred).values() if label["rows"]]
        summary["macro_f1"] = fmean(f1_scores) if f1_scores else 100.0
        if metric == "f1":
            summary["score"] = micro_f1(y_true, y_pred)
            # This interval is conservative: it treats the labels of a row as a single sample.
            summary["interval"] = confidence_interval(metric, [summary["score"]], n_samples)
    else:
        summary["macro_f1"] = macro_f1(labels, answers, scores)
        summary["commonest"] = 100 * max(Counter(labels).values()) / len(labels)
        summary["skewed"] = is_skewed(labels)
    return summary
