"""Comparing two sets of answers to the same rows: how many points were lost, and how much of that may be chance."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.metrics.labels import as_set


class Result(NamedTuple):
    """How one test row was answered."""

    score: float
    """From 0 to 100."""
    label: str | None = None
    answer: str | None = None
    """These two are None for free text."""


class Change(NamedTuple):
    before: float
    after: float
    standard_error: float
    """Of the difference, in points. It is infinite for a single row."""

    @property
    def loss(self) -> float:
        return self.before - self.after


def compare(metric: str, before: Sequence[Result], after: Sequence[Result], keys: Sequence[Hashable]) -> Change:
    """`metric` is `macro_f1`, `micro_f1`, or any other name for the mean score. Rows with one key count as one sample.

    The standard error is the jackknife's. For a mean score, that is the one of a paired t-test.
    """
    samples: dict[Hashable, int] = defaultdict(lambda: len(samples))
    sample_of = [samples[key] for key in keys]
    (old, old_without), (new, new_without) = (_scores(metric, results, sample_of) for results in (before, after))
    count = len(samples)
    return Change(old, new, math.sqrt((count - 1) * np.var(old_without - new_without)) if count > 1 else math.inf)


def _scores(metric: str, results: Sequence[Result], sample_of: Sequence[int]) -> tuple[float, NDArray[np.float64]]:
    """The score of all rows, and the scores with each sample left out.

    Each metric is a mean of ratios of sums over the rows: one ratio a label for macro F1, and otherwise just one.
    """
    labels = sorted({result.label or "" for result in results}) if metric == "macro_f1" else [""]
    columns = {label: index for index, label in enumerate(labels)}
    terms = np.zeros((3, max(sample_of) + 1, len(labels)))
    numerators, denominators, rows = terms
    for sample, (score, label, answer) in zip(sample_of, results, strict=True):
        right, column = score / 100, columns[label or ""] if metric == "macro_f1" else 0
        rows[sample, column] += 1
        if metric == "macro_f1":
            numerators[sample, column] += 2 * right
            denominators[sample, column] += 1 + right
            if answer != label and answer in columns:
                denominators[sample, columns[answer]] += 1 - right
        else:
            weight = len(as_set(label or "[]")) + len(as_set(answer or "[]")) if metric == "micro_f1" else 1
            numerators[sample, column] += weight * right
            denominators[sample, column] += weight
    totals = terms.sum(axis=1, keepdims=True)
    return float(_mean_ratio(*totals)[0]), _mean_ratio(*(totals - terms))


def _mean_ratio(
    numerators: NDArray[np.float64], denominators: NDArray[np.float64], rows: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Over the columns that have rows. Giving no label where there is none is right."""
    ratios = np.divide(numerators, denominators, out=np.ones_like(numerators), where=denominators > 1e-9)
    return np.asarray(100 * (ratios * (rows > 0)).sum(axis=1) / np.maximum(1, (rows > 0).sum(axis=1)))
