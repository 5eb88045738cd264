"""All that a head keeps of its rows. Sums add and subtract, so the order of the rows cannot matter."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from everlearn.components.random_features import RandomFourierFeatures

Labels = tuple[str, ...]
"""Those of one row, which may have none."""


@dataclass(frozen=True, eq=False)
class RidgeStatistics:
    """Over rows with vectors x and features φ, in float64.

    It may be a head's total or a change to one. In a change, a label that gains as many rows as it loses has a
    count of zero and sums that are not zero, so addition and subtraction keep every label.
    """

    labels: Labels
    gram: Tensor  # (features, features): Σ φφᵀ over all rows
    targets: Tensor  # (labels, features): Σ φ over each label's rows
    vectors: Tensor  # (labels, width): Σ x
    counts: Tensor  # (labels,)

    @classmethod
    def of(cls, lift: RandomFourierFeatures, vectors: Tensor, labels: Sequence[Labels]) -> "RidgeStatistics":
        names, features = tuple(sorted(set().union(*labels))), lift(vectors)
        marks = indicators(labels, names).T
        sums = features.T @ features, marks @ features, marks @ vectors, marks.sum(dim=1)
        return cls(names, *(one.double() for one in sums))

    @classmethod
    def empty(cls, lift: RandomFourierFeatures) -> "RidgeStatistics":
        return cls.of(lift, torch.zeros(0, lift.width), [])

    @property
    def rows(self) -> int:
        """Those with no label too. Each row's features have length 1, so it adds 1 to the trace."""
        return round(float(self.gram.trace()))

    def __add__(self, other: "RidgeStatistics") -> "RidgeStatistics":
        return self._plus(other, 1)

    def __sub__(self, other: "RidgeStatistics") -> "RidgeStatistics":
        return self._plus(other, -1)

    def _plus(self, other: "RidgeStatistics", sign: int) -> "RidgeStatistics":
        labels = tuple(sorted({*self.labels, *other.labels}))
        place = {label: index for index, label in enumerate(labels)}

        def total(ours: Tensor, theirs: Tensor) -> Tensor:
            found = ours.new_zeros(len(labels), *ours.shape[1:])
            found[[place[label] for label in self.labels]] = ours
            found[[place[label] for label in other.labels]] += sign * theirs
            return found

        by_label = (total(getattr(self, name), getattr(other, name)) for name in ("targets", "vectors", "counts"))
        return RidgeStatistics(labels, torch.add(self.gram, other.gram, alpha=sign), *by_label)

    def without_empty_labels(self) -> "RidgeStatistics":
        """Only for a head's total, where a label with no rows holds nothing but rounding errors."""
        counts = zip(self.labels, self.counts.tolist(), strict=True)
        return self.without({label for label, count in counts if not count})

    def without(self, labels: set[str]) -> "RidgeStatistics":
        """The labels' rows stay in `gram`, as rows that have none of the other labels."""
        rest = [index for index, label in enumerate(self.labels) if label not in labels]
        by_label = {name: getattr(self, name)[rest] for name in ("targets", "vectors", "counts")}
        return replace(self, labels=tuple(self.labels[index] for index in rest), **by_label)

    def distances(self, other: "RidgeStatistics") -> Tensor:
        """(labels, other's labels): the squared distance of two labels' means, less what chance gives, over
        the variance of their rows. It is about 0 for two samples of one label, and NaN for a single row."""
        means = [one.vectors / one.counts[:, None] for one in (self, other)]
        ours, theirs = (
            (1 - mean.square().sum(dim=1)).clamp(min=1e-9) * one.counts / (one.counts - 1)
            for mean, one in zip(means, (self, other), strict=True)
        )
        chance = (ours / self.counts)[:, None] + theirs / other.counts
        return 2 * (torch.cdist(means[0], means[1]).square() - chance) / (ours[:, None] + theirs)

    def packed(self) -> dict[str, Tensor]:
        """A head's total in float32, with the upper triangle of `gram` row by row."""
        total = self.without_empty_labels()
        tensors = {"gram": total.gram[_upper(len(total.gram))], "targets": total.targets, "vectors": total.vectors}
        named = {"counts": total.counts.long(), "labels": as_tensor(total.labels)}
        return {name: tensor.float() for name, tensor in tensors.items()} | named

    @classmethod
    def unpacked(cls, tensors: Mapping[str, Tensor]) -> "RidgeStatistics":
        size = math.isqrt(2 * len(tensors["gram"]))
        gram = torch.zeros(size, size, dtype=torch.float32).masked_scatter_(_upper(size), tensors["gram"])
        by_label = (tensors[name].double() for name in ("targets", "vectors", "counts"))
        return cls(as_labels(tensors["labels"]), (gram + gram.triu(1).T).double(), *by_label)


def indicators(rows: Sequence[Labels], labels: Labels) -> Tensor:
    """(rows, labels): 1 where a row has a label."""
    place = {label: index for index, label in enumerate(labels)}
    marks = torch.zeros(len(rows), len(labels), dtype=torch.float32)
    pairs = [(row, place[label]) for row, own in enumerate(rows) for label in own if label in place]
    marks[[row for row, _ in pairs], [column for _, column in pairs]] = 1
    return marks


def as_tensor(labels: Labels) -> Tensor:
    """The bytes of a JSON list, which a safetensors file can hold."""
    return torch.tensor(list(json.dumps(labels).encode()), dtype=torch.uint8)


def as_labels(tensor: Tensor) -> Labels:
    return tuple(json.loads(tensor.numpy().tobytes()))


def _upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()
