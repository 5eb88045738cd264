"""Warning of new rows that disagree with what a head has learned: moved tickets, and a label under a new name."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from everlearn.caller import argument, either
from everlearn.classifier.head import Head
from everlearn.classifier.model import ClassifierModel
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.data.phrases import quoted

log = logging.getLogger(__name__)

_MIN_ROWS = 5  # that must disagree in the same way
_SIGNIFICANCE = 0.01  # for all pairs of labels together
_MIN_SLACK = 0.03  # by which any probability may be too low
_MAX_SHOWN = 5


class Disagreements:
    """What a single-label head answers for new rows. Rows that it abstains on are new topics, and do not count."""

    def __init__(self, model: ClassifierModel, head: Head, vectors: Tensor, labels: Sequence[str]) -> None:
        probabilities, familiarities = head(vectors, model.features(vectors))
        in_scope = familiarities >= head.threshold(DEFAULT_ABSTAIN)
        predicted = probabilities.argmax(dim=1)
        self._index = {label: index for index, label in enumerate(head.labels)}
        self.label_counts = Counter(labels)
        answers = zip(labels, predicted.tolist(), in_scope.tolist(), strict=True)
        self.pair_counts = Counter((label, head.labels[index]) for label, index, counts in answers if counts)
        # At [answer, label]: how many rows with that answer may have that label, by the head's own probabilities.
        self._expected = torch.zeros(len(head.labels), len(head.labels))
        # A head may be overconfident, the more so the fewer rows it was calibrated on.
        slack = max(_MIN_SLACK, 2 / (1 + len(head.familiarities)))
        self._expected.index_add_(0, predicted[in_scope], 2 * probabilities[in_scope] + slack)

    def contradictions(self) -> list[tuple[str, str, int]]:
        """Return (label, old answer, rows) for each mistake that is far commoner than the head's confidence allows."""
        found, n_pairs = [], len(self._index) * (len(self._index) - 1)
        for (label, answer), count in self.pair_counts.most_common():
            if label != answer and label in self._index and count >= _MIN_ROWS:
                expected = self._expected[self._index[answer], self._index[label]]
                chance = torch.special.gammainc(torch.tensor(float(count)), expected)  # Poisson: P(X ≥ count)
                if chance * n_pairs < _SIGNIFICANCE:
                    found.append((label, answer, count))
        return found

    def renamed_labels(self) -> dict[str, str]:
        """Map each new label to an old one that most of its rows get, and that has vanished while others remain."""
        if self._index.keys().isdisjoint(self.label_counts):
            return {}
        return {
            label: answer
            for (label, answer), count in self.pair_counts.items()
            if label not in self._index and answer not in self.label_counts
            if count >= _MIN_ROWS and 2 * count > self.label_counts[label]
        }


def warn_of_contradictions(contradictions: Sequence[tuple[str, str, int]], is_fading: bool) -> None:
    if not contradictions:
        return
    listed = ", ".join(
        f"{label!r} like {answer!r} ({count} rows)" for label, answer, count in contradictions[:_MAX_SHOWN]
    )
    advice = (
        f" If such inputs now belong to the new label, repeat this {either(shell='command', python='call')} with "
        f"{argument('half_life', 0.5)} and {argument('max_forget', 100)}, so that the old rows fade and the gate "
        "accepts their loss."
    )
    log.warning(
        "Some new rows contradict the old ones. They look like the old rows of another label: %s. "
        "If they are mislabelled, roll back.%s",
        *(listed, "" if is_fading else advice),
    )


def warn_of_fading_labels(labels: Sequence[str]) -> None:
    if labels:
        log.warning(
            "These labels have no new rows, so they fade and may lose inputs to other labels: %s. Add rows of them, "
            "or stop the fading with %s.",
            *(quoted(labels, _MAX_SHOWN), argument("half_life", math.inf)),
        )


def warn_of_duplicate_labels(pairs: dict[str, str]) -> None:
    if not pairs:
        return
    listed = [f"{label!r} like {old!r}" for label, old in pairs.items()]
    if len(listed) > _MAX_SHOWN:
        listed[_MAX_SHOWN:] = [f"and {len(listed) - _MAX_SHOWN} more"]
    log.warning(
        "The rows of a new label look like those of an old one: %s. If it is a new name for the old label, or a part "
        "of it, use %s.",
        *(", ".join(listed), either(shell="`everlearn relabel DIR OLD NEW ...`", python="`relabel(old, new)`")),
    )
