"""Scores of labels. Each row has a set of them, which may be of one or of none."""

import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

Sets = Sequence[Collection[str]]
BINS = 10


def as_set(answer: str) -> list[str]:
    """The labels in a JSON list of them. Any other answer is one label."""
    try:
        found = json.loads(answer) if answer.startswith("[") else None
    except ValueError:
        found = None
    return found if found is not None and all(isinstance(label, str) for label in found) else [answer.strip()]


def as_sets(answers: Sequence[str], multilabel: bool) -> list[list[str]]:
    return [as_set(answer) if multilabel else [answer] for answer in answers]


def micro_f1(truth: Sets, given: Sets) -> float:
    """From 0 to 100. Giving no label where there is none is right."""
    right = sum(len(set(ours).intersection(theirs)) for ours, theirs in zip(truth, given, strict=True))
    total = sum(map(len, truth)) + sum(map(len, given))
    return 200 * right / total if total else 100.0


def is_skewed(labels: Sequence[str]) -> bool:
    """Whether one label has over twice the rows of another, and chance does not explain the uneven counts."""
    counts = Counter(labels).values()
    if len(counts) < 2 or max(counts) <= 2 * min(counts):
        return False
    even, freedom = len(labels) / len(counts), len(counts) - 1
    chi_squared = sum((count - even) ** 2 for count in counts) / even
    return chi_squared > freedom + 3 * math.sqrt(2 * freedom)  # its mean and three standard deviations, for even labels


def by_label(truth: Sets, given: Sets) -> dict[str, dict[str, Any]]:
    """Of each label that a row has or was given. A precision or recall with nothing to count is 0."""
    rows, times = (Counter(label for labels in side for label in labels) for side in (truth, given))
    right = Counter(label for ours, theirs in zip(truth, given, strict=True) for label in ours if label in theirs)
    return {
        label: {
            "precision": 100 * right[label] / max(1, times[label]),
            "recall": 100 * right[label] / max(1, rows[label]),
            "f1": 200 * right[label] / (rows[label] + times[label]),
            "rows": rows[label],
        }
        for label in sorted(rows | times)
    }


def confusions(truth: Sets, given: Sets) -> Counter[tuple[str, str]]:
    """How often a row lacked the first label, which it should have had, and was wrongly given the second."""
    return Counter(
        (missed, wrong)
        for ours, theirs in zip(truth, given, strict=True)
        for missed in sorted(set(ours).difference(theirs))
        for wrong in sorted(set(theirs).difference(ours))
    )


def calibration_bins(confidences: Sequence[float], right: Sequence[bool]) -> list[tuple[float, float, int]]:
    """For each tenth of the confidences' range that has rows: their mean, the share that is right, and their count."""
    bins: dict[int, list[tuple[float, bool]]] = {}
    for pair in zip(confidences, right, strict=True):
        bins.setdefault(min(BINS - 1, int(pair[0] * BINS)), []).append(pair)
    return [(fmean(c for c, _ in rows), fmean(r for _, r in rows), len(rows)) for _, rows in sorted(bins.items())]


def calibration_error(confidences: Sequence[float], right: Sequence[bool]) -> float:
    """The expected calibration error, in points."""
    return (
        100 * sum(abs(sure - share) * rows for sure, share, rows in calibration_bins(confidences, right)) / len(right)
    )


def auroc(inside: Sequence[float], outside: Sequence[float]) -> float:
    """From 0 to 100: how often one of the first values is above one of the second. A tie counts half."""
    others, below, wins = Counter(outside), 0, 0.0
    ours = Counter(inside)
    for value in sorted(ours | others):
        wins += ours[value] * (below + others[value] / 2)
        below += others[value]
    return 100 * wins / (len(inside) * len(outside))
