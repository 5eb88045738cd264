"""The sufficient statistics of ridge regression. They are sums over rows, so rows can be added and subtracted."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from everlearn.classifier.gram import Gram
from everlearn.components.random_features import RandomFourierFeatures

Labels = tuple[str, ...]
"""The labels of one row, which may have none, or all the labels of a head."""


@dataclass(frozen=True, eq=False)
class RidgeStatistics:
    """Holds sums, in float64, over rows that have an encoder vector x and random features φ.

    It is either a head's total or an update to one. In an update, a label that gains as many rows as it loses has a
    count of zero but other sums that are not zero. That is why addition and subtraction keep every label.
    """

    labels: Labels
    gram: Gram  # G = Σ φφᵀ over all rows
    feature_sums: Tensor  # (labels, features): Cᵀ = Σ φ over each label's rows
    vector_sums: Tensor  # (labels, width): Σ x over each label's rows
    counts: Tensor  # (labels,)

    @classmethod
    def from_rows(
        cls,
        feature_map: RandomFourierFeatures,
        vectors: Tensor,
        row_labels: Sequence[Labels],
        weights: Sequence[float] = (),
    ) -> Self:
        """Sum the statistics of rows with these `vectors`, which are (rows, width). By default each has weight 1."""
        labels, features = tuple(sorted(set().union(*row_labels))), feature_map(vectors)
        row_weights = torch.tensor(weights or [1.0] * len(row_labels), dtype=torch.double)
        membership = binarize_labels(row_labels, labels).T  # (labels, rows)
        counts, membership = membership.double() @ row_weights, membership * row_weights.float()
        return cls(
            labels=labels,
            gram=Gram.from_rows(features, row_weights),
            feature_sums=(membership @ features).double(),
            vector_sums=(membership @ vectors).double(),
            counts=counts,
        )

    @classmethod
    def empty(cls, feature_map: RandomFourierFeatures) -> Self:
        return cls.from_rows(feature_map, torch.zeros(0, feature_map.width), [])

    @property
    def n_rows(self) -> int:
        """The number of rows, including those with no label. Each adds 1 to the trace, since φ has unit length."""
        return round(self.gram.trace)

    def __add__(self, other: "RidgeStatistics") -> "RidgeStatistics":
        return self._combine(other, sign=1)

    def __sub__(self, other: "RidgeStatistics") -> "RidgeStatistics":
        return self._combine(other, sign=-1)

    def __rmul__(self, weight: float) -> "RidgeStatistics":
        if weight == 1:
            return self
        sums = self.feature_sums, self.vector_sums, self.counts
        return RidgeStatistics(self.labels, weight * self.gram, *(weight * part for part in sums))

    def renamed(self, new_name: Callable[[str], str]) -> "RidgeStatistics":
        """Rename each label. The sums of labels that get the same name are added up."""
        names = [new_name(label) for label in self.labels]
        labels = tuple(sorted(set(names)))
        merging = binarize_labels([(name,) for name in names], labels).T.double()
        sums = self.feature_sums, self.vector_sums, self.counts
        return RidgeStatistics(labels, self.gram, *(merging @ part for part in sums))

    def _combine(self, other: "RidgeStatistics", sign: int) -> "RidgeStatistics":
        labels = tuple(sorted({*self.labels, *other.labels}))
        index_of = {label: index for index, label in enumerate(labels)}

        def by_label(left: Tensor, right: Tensor) -> Tensor:
            total = left.new_zeros(len(labels), *left.shape[1:])
            total[[index_of[label] for label in self.labels]] = left
            total[[index_of[label] for label in other.labels]] += sign * right
            return total

        return RidgeStatistics(
            labels=labels,
            gram=self.gram + sign * other.gram,
            feature_sums=by_label(self.feature_sums, other.feature_sums),
            vector_sums=by_label(self.vector_sums, other.vector_sums),
            counts=by_label(self.counts, other.counts),
        )

    def without_empty_labels(self) -> "RidgeStatistics":
        """Drop the labels that have no rows. This is only for a total, where their sums are just rounding errors."""
        counts = zip(self.labels, self.counts.tolist(), strict=True)
        return self.without({label for label, count in counts if abs(count) < 1e-9})

    def without(self, labels: Collection[str]) -> "RidgeStatistics":
        """Drop these labels. Their rows stay in `gram`, as negative examples for the other labels."""
        kept = [index for index, label in enumerate(self.labels) if label not in labels]
        kept_labels = tuple(self.labels[index] for index in kept)
        return RidgeStatistics(
            kept_labels, self.gram, self.feature_sums[kept], self.vector_sums[kept], self.counts[kept]
        )

    def pooled(self) -> "RidgeStatistics":
        """Merge all labels into one, so that `distances` compares whole sets of inputs."""
        totals = (sums.sum(dim=0, keepdim=True) for sums in (self.feature_sums, self.vector_sums, self.counts))
        return RidgeStatistics(("",), self.gram, *totals)

    def distances(self, other: "RidgeStatistics") -> Tensor:
        """Return the standardised squared distance between each pair of label means, as (labels, other's labels).

        The distance that sampling noise alone would give is subtracted, and the rest is divided by the mean of the two
        labels' variances. The result is about 0 for two samples of one label, and NaN for a label with a single row.
        """
        (means, variances), (other_means, other_variances) = self._mean_variance(), other._mean_variance()
        noise = (variances / self.counts)[:, None] + other_variances / other.counts
        return 2 * (torch.cdist(means, other_means).square() - noise) / (variances[:, None] + other_variances)

    def _mean_variance(self) -> tuple[Tensor, Tensor]:
        """Return each label's mean vector and unbiased total variance. Unit vectors have a variance of 1 - |mean|²."""
        means = self.vector_sums / self.counts[:, None]
        return means, (1 - means.square().sum(dim=1)).clamp(min=1e-9) * self.counts / (self.counts - 1)


def binarize_labels(row_labels: Sequence[Labels], labels: Labels) -> Tensor:
    """Return a (rows, labels) matrix of how often each row has each label. Its other labels are ignored."""
    column_of = {label: column for column, label in enumerate(labels)}
    indicators = torch.zeros(len(row_labels), len(labels), dtype=torch.float32)
    cells = [(row, column_of[name]) for row, names in enumerate(row_labels) for name in names if name in column_of]
    index = torch.tensor(cells, dtype=torch.long).view(-1, 2).unbind(dim=1)
    return indicators.index_put_(index, torch.tensor(1.0), accumulate=True)


def labels_to_tensor(labels: Labels) -> Tensor:
    """Encode labels as the bytes of a JSON list, so that a safetensors file can hold them."""
    return torch.tensor(list(json.dumps(labels).encode()), dtype=torch.uint8)


def labels_from_tensor(tensor: Tensor) -> Labels:
    return tuple(json.loads(tensor.numpy().tobytes()))
