"""A paired comparison of two sets of predictions for the same rows: the change in score, and its standard error."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.metrics.labels import parse_label_set


class RowResult(NamedTuple):
    """The outcome on one test row."""

    score: float
    """From 0 to 100."""
    label: str | None = None
    """The true label, or None for a free-text task."""
    answer: str | None = None
    """The predicted label, or None for a free-text task."""


class Change(NamedTuple):
    """A score before and after an update."""

    before: float
    after: float
    standard_error: float
    """The standard error of the difference, in points. It is infinite if there is only one sample."""

    @property
    def loss(self) -> float:
        return self.before - self.after


def compare(metric: str, before: Sequence[RowResult], after: Sequence[RowResult], keys: Sequence[Hashable]) -> Change:
    """Score both sets of results, and estimate the standard error of their difference with the jackknife.

    `metric` is "macro_f1" or "micro_f1". Any other name means the mean row score, for which the standard error equals
    that of a paired t-test. Rows that share a key are near-duplicates, and count as one sample.
    """
    sample_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    samples = [sample_by_key[key] for key in keys]
    score_before, jackknife_before = _leave_one_out(metric, before, samples)
    score_after, jackknife_after = _leave_one_out(metric, after, samples)
    n_samples = len(sample_by_key)
    if n_samples == 1:
        return Change(score_before, score_after, math.inf)
    return Change(score_before, score_after, math.sqrt((n_samples - 1) * np.var(jackknife_before - jackknife_after)))


def _leave_one_out(
    metric: str, results: Sequence[RowResult], samples: Sequence[int]
) -> tuple[float, NDArray[np.float64]]:
    """Return the score of all rows, and the (n_samples,) scores with each sample left out.

    Each metric is a mean of ratios of sums over rows: one ratio per label for macro F1, and otherwise a single ratio.
    Leaving a sample out therefore only subtracts its terms from the sums.
    """
    labels = sorted({result.label or "" for result in results}) if metric == "macro_f1" else [""]
    columns = {label: index for index, label in enumerate(labels)}
    terms = np.zeros((3, max(samples) + 1, len(labels)))
    numerators, denominators, support = terms
    for sample, (score, label, answer) in zip(samples, results, strict=True):
        correct = score / 100
        column = columns[label or ""] if metric == "macro_f1" else 0
        support[sample, column] += 1
        if metric == "macro_f1":  # F1 = 2 TP / (support + TP + FP)
            numerators[sample, column] += 2 * correct
            denominators[sample, column] += 1 + correct
            if answer != label and answer in columns:
                denominators[sample, columns[answer]] += 1 - correct
        else:
            weight = 1
            if metric == "micro_f1":  # the mean of the rows' F1, weighted by their numbers of labels
                weight = len(parse_label_set(label or "[]")) + len(parse_label_set(answer or "[]"))
            numerators[sample, column] += weight * correct
            denominators[sample, column] += weight
    totals = terms.sum(axis=1, keepdims=True)
    return float(_mean_ratio(*totals)[0]), _mean_ratio(*(totals - terms))


def _mean_ratio(
    numerators: NDArray[np.float64], denominators: NDArray[np.float64], support: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Average the ratios over the columns that have rows. 0/0 is 1: no label was expected and none was predicted."""
    ratios = np.divide(numerators, denominators, out=np.ones_like(numerators), where=denominators > 1e-9)
    has_rows = support > 0
    return np.asarray(100 * (ratios * has_rows).sum(axis=1) / np.maximum(1, has_rows.sum(axis=1)))
