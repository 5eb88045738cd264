"""Classification metrics. Each row has a set of labels, so that the same code serves single-label and multilabel tasks.

`status` and the gate call most of these, so this module does not import scikit-learn, which takes a second to load.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, NamedTuple

LabelSets = Sequence[Collection[str]]
_CALIBRATION_BINS = 10


def parse_label_set(answer: str) -> list[str]:
    """Return the labels in a JSON list of strings. Any other answer is a single label."""
    try:
        labels = json.loads(answer) if answer.startswith("[") else None
    except ValueError:
        labels = None
    if labels is not None and all(isinstance(label, str) for label in labels):
        return labels
    return [answer.strip()]


def label_sets(answers: Sequence[str], multilabel: bool) -> list[list[str]]:
    """Return the labels of each answer."""
    return [parse_label_set(answer) if multilabel else [answer] for answer in answers]


def micro_f1(y_true: LabelSets, y_pred: LabelSets) -> float:
    """Return the micro-averaged F1, from 0 to 100. It is 100 if there are no true and no predicted labels."""
    true_positives = sum(len(set(true).intersection(pred)) for true, pred in zip(y_true, y_pred, strict=True))
    total = sum(map(len, y_true)) + sum(map(len, y_pred))
    return 200 * true_positives / total if total else 100.0


def macro_f1(labels: Sequence[str], predictions: Sequence[str], scores: Sequence[float]) -> float:
    """Return the mean F1 of the labels that occur in `labels`, from 0 to 100, for a single-label task.

    `scores` holds each row's score. An estimated score can lie between 0 and 100, and its row counts as partly correct.
    """
    true_positives: dict[str, float] = defaultdict(float)
    false_positives: dict[str, float] = defaultdict(float)
    for label, prediction, score in zip(labels, predictions, scores, strict=True):
        true_positives[label] += score / 100
        if prediction != label:
            false_positives[prediction] += 1 - score / 100
    return 100 * fmean(
        2 * true_positives[label] / (support + true_positives[label] + false_positives[label])
        for label, support in Counter(labels).items()
    )


def is_skewed(labels: Sequence[str]) -> bool:
    """Return whether one label has over twice the rows of another, and sampling noise does not explain the counts."""
    counts = Counter(labels).values()
    if len(counts) < 2 or max(counts) <= 2 * min(counts):
        return False
    expected, degrees_of_freedom = len(labels) / len(counts), len(counts) - 1
    chi_squared = sum((count - expected) ** 2 for count in counts) / expected
    # The limit is three standard deviations above the statistic's mean for balanced labels.
    return chi_squared > degrees_of_freedom + 3 * math.sqrt(2 * degrees_of_freedom)


def per_label_scores(y_true: LabelSets, y_pred: LabelSets) -> dict[str, dict[str, Any]]:
    """Return the precision, recall, F1 and support (`rows`) of every true or predicted label.

    Scores run from 0 to 100. An undefined precision or recall is 0.
    """
    support = Counter(label for labels in y_true for label in labels)
    predicted = Counter(label for labels in y_pred for label in labels)
    correct = Counter(label for true, pred in zip(y_true, y_pred, strict=True) for label in true if label in pred)
    return {
        label: {
            "precision": 100 * correct[label] / max(1, predicted[label]),
            "recall": 100 * correct[label] / max(1, support[label]),
            "f1": 200 * correct[label] / (support[label] + predicted[label]),
            "rows": support[label],
        }
        for label in sorted(support | predicted)
    }


def confusions(y_true: LabelSets, y_pred: LabelSets) -> Counter[tuple[str, str]]:
    """Count the rows for each pair of (true label that was missed, label that was wrongly predicted)."""
    return Counter(
        (missed, wrong)
        for true, pred in zip(y_true, y_pred, strict=True)
        for missed in sorted(set(true).difference(pred))
        for wrong in sorted(set(pred).difference(true))
    )


class CalibrationBin(NamedTuple):
    confidence: float
    accuracy: float
    rows: int


def calibration_bins(confidences: Sequence[float], correct: Sequence[bool]) -> list[CalibrationBin]:
    """Group rows by confidence into ten bins of equal width, and return the means of the bins that have rows."""
    bins: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for confidence, is_correct in zip(confidences, correct, strict=True):
        bins[min(_CALIBRATION_BINS - 1, int(confidence * _CALIBRATION_BINS))].append((confidence, is_correct))
    return [
        CalibrationBin(fmean(confidence for confidence, _ in rows), fmean(hit for _, hit in rows), len(rows))
        for _, rows in sorted(bins.items())
    ]


def calibration_error(confidences: Sequence[float], correct: Sequence[bool]) -> float:
    """Return the expected calibration error (ECE), from 0 to 100."""
    bins = calibration_bins(confidences, correct)
    return 100 * sum(abs(confidence - accuracy) * rows for confidence, accuracy, rows in bins) / len(correct)


def auroc(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """Return the area under the ROC curve, from 0 to 100, for scores that should be higher for the positive class."""
    from sklearn.metrics import roc_auc_score

    return 100 * float(roc_auc_score([1] * len(positives) + [0] * len(negatives), [*positives, *negatives]))
