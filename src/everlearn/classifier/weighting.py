"""Giving each stage's rows a weight of their own, without the rows.

A stage stores the plain sums of all rows so far, so its own rows are the difference from the stage before.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from everlearn.classifier.history import ClassifierTask, stored_vectors
from everlearn.classifier.ledger import LearnedRow
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.statistics import RidgeStatistics

SumsAfter = Callable[[int], RidgeStatistics]
"""Returns a head's plain sums after the stage with this number."""

_MIN_WEIGHT = 1e-4  # stages that have faded to this share one weight, so only the newest of them is read


class _Entry(NamedTuple):
    """A row as it entered the sums."""

    row_id: str
    row: LearnedRow
    stage_index: int


class HeadRows:
    """The rows in a head's sums, each with the stage that added it or last corrected it."""

    def __init__(self, history: Sequence[ClassifierTask]) -> None:
        self.history, self.vectors = history, stored_vectors(history)
        self._superseded: list[tuple[_Entry, int, bool]] = []  # with the stage that did it, and if it was a correction
        self._adding: set[int] = set()  # the indices of the stages that added a row
        entries: dict[tuple[str, str], _Entry] = {}
        for index, task in enumerate(history):
            for key in ((task.spec.name, row_id) for row_id in task.ledger.retired):
                if key in entries:
                    self._superseded.append((entries.pop(key), index, False))
            for row_id, row in task.ledger.learned.items():
                if (old := entries.get(key := (task.spec.name, row_id))) is None:
                    self._adding.add(index)
                elif old.row.labels != row.labels:
                    self._superseded.append((old, index, True))
                else:
                    continue
                entries[key] = _Entry(row_id, row, index)
        self.entries = list(entries.values())

    def fading_weights(self) -> list[float]:
        """Return each stage's weight under the newest stage's half-life. Only stages that add rows count."""
        if (half_life := self.history[-1].half_life) is None:
            return [1.0] * len(self.history)
        ages = [sum(later > index for later in self._adding) for index in range(len(self.history))]
        return self.usable_weights([max(_MIN_WEIGHT, 0.5 ** (age / half_life)) for age in ages])

    def usable_weights(self, weights: Sequence[float]) -> list[float]:
        """If a stage changed an old row whose vector is not stored, the stages between the two must share a weight."""
        weights = list(weights)
        for old, index, is_correction in reversed(self._superseded):
            if not (is_correction and old.row_id in self.vectors):
                weights[old.stage_index : index] = [weights[index]] * (index - old.stage_index)
        return weights

    def sums(
        self, model: ClassifierModel, sums_after: SumsAfter, weights: Sequence[float], left_out: Collection[str] = ()
    ) -> RidgeStatistics:
        """Sum the rows with their stages' `usable_weights`, except the stored ones whose key is in `left_out`."""
        # Σ w_s·(S_s − S_(s−1)) = Σ (w_s − w_(s+1))·S_s, so equal weights need only the newest sums.
        total = weights[-1] * sums_after(self.history[-1].stage)
        for task, weight, next_weight in zip(self.history, weights, weights[1:], strict=False):
            if weight != next_weight:
                total += (weight - next_weight) * sums_after(task.stage)
        # A correction subtracted the row's old entry at its own stage's weight, and not at the one that it had.
        changes = [(old, weights[index] - weights[old.stage_index]) for old, index, _ in self._superseded]
        changes += [
            (entry, -weights[entry.stage_index])
            for entry in self.entries
            if entry.row.key in left_out and entry.row_id in self.vectors
        ]
        if changes := [(entry, weight) for entry, weight in changes if weight]:
            vectors = torch.stack([self.vectors[entry.row_id] for entry, _ in changes])
            total += model.statistics(vectors, [entry.row.labels for entry, _ in changes], [w for _, w in changes])
        return total.without_empty_labels()
