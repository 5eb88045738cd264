"""A classifier's head: a calibrated ridge classifier on random features, which is solved from `RidgeStatistics`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from everlearn.classifier import calibration
from everlearn.classifier.priors import boost_rare_labels, nearest_centroid
from everlearn.classifier.ridge import RIDGES
from everlearn.classifier.statistics import (
    Labels,
    RidgeStatistics,
    binarize_labels,
    labels_from_tensor,
    labels_to_tensor,
)
from everlearn.components.random_features import RandomFourierFeatures

_TOP_SCORE_WEIGHT = 0.25  # in `_familiarity`
_TENSOR_FIELDS = ("weights", "means", "scaling", "familiarities", "offsets")  # each is stored under its own name


class CalibrationRow(NamedTuple):
    """A training row whose vector was stored, so that the head can be calibrated on it."""

    vector: Tensor
    labels: Sequence[Labels]
    """The row's labels in each task that learned it. The statistics hold one copy of the row for each."""
    weights: Sequence[float] = ()
    """The weight of each copy, if those are not all 1."""


class HeadOutput(NamedTuple):
    probabilities: Tensor  # (rows, labels)
    familiarity: Tensor  # (rows,): higher for an input that is more like the training rows


@dataclass(frozen=True, eq=False)
class Head:
    """Gives the label probabilities of an input, and a familiarity that decides whether to abstain."""

    labels: Labels
    multilabel: bool
    """Whether a row may have any number of labels, and not exactly one."""
    weights: Tensor  # (labels, features)
    offsets: Tensor  # (labels,): the intercepts
    means: Tensor  # (labels, width): each label's mean vector, scaled to unit length
    scaling: Tensor  # (2,): the slope and intercept that turn scores into logits
    familiarities: Tensor  # (calibration rows,): their leave-one-out familiarities, in ascending order
    ridge: float | None = None
    """The penalty that the head was solved with. Format 2 did not record it."""
    label_thresholds: Mapping[str, float] = field(default_factory=dict)
    """The probability at which each of some labels is given. They come from the caller, and are not stored."""

    def __call__(self, vectors: Tensor, features: Tensor) -> HeadOutput:
        """Classify inputs from their encoder `vectors`, (rows, width), and the random `features` of those."""
        scores = self.decision_function(features)
        familiarity = _familiarity(vectors @ self.means.T, scores)
        return HeadOutput(calibration.probabilities(scores, self.scaling, self.multilabel), familiarity)

    def decision_function(self, features: Tensor) -> Tensor:
        """Return the uncalibrated scores, as (rows, labels)."""
        return features @ self.weights.T + self.offsets

    def threshold(self, share: float) -> float:
        """Return the familiarity below which to abstain, so that at most `share` of in-scope inputs are rejected."""
        return calibration.threshold(self.familiarities, share)

    def within_label_distance(self) -> float:
        """Estimate the cosine distance between two rows of one label, from the rows' median familiarity."""
        # A learned row's top score is about as large as its cosine with its label's mean.
        cosine = float(self.familiarities.median()) / (1 + _TOP_SCORE_WEIGHT)
        return max(0.0, 1 - cosine**2)

    def predict_labels(self, probabilities: Tensor) -> list[tuple[list[str], float]]:
        """Return each row's predicted labels, with the probability that exactly those are right."""
        thresholds = torch.tensor([self.label_thresholds.get(label, math.nan) for label in self.labels])
        reached, missed = probabilities >= thresholds, probabilities < thresholds  # both False without a threshold
        if self.multilabel:
            given = reached | ((probabilities > 0.5) & ~missed)
            confidences = torch.where(given, probabilities, 1 - probabilities).prod(dim=1)
            columns = [row.nonzero()[:, 0].tolist() for row in given]
        else:
            best = (probabilities + 2 * reached - 2 * missed).argmax(dim=1, keepdim=True)
            confidences, columns = probabilities.gather(1, best)[:, 0], best.tolist()
        predicted = [[self.labels[column] for column in row] for row in columns]
        return list(zip(predicted, confidences.tolist(), strict=True))

    def margins(self, features: Tensor, labels: Sequence[str]) -> Tensor:
        """Return how far the score of each row's label is above the best other score. The head must have the labels."""
        scores = self.decision_function(features)
        is_label = binarize_labels([(label,) for label in labels], self.labels).bool()
        return scores[is_label] - scores.masked_fill(is_label, -math.inf).amax(dim=1)

    def restrict_to(self, labels: Collection[str]) -> Self:
        """Return a head that predicts only those of its labels that are in `labels`."""
        allowed = set(labels)
        kept = [index for index, label in enumerate(self.labels) if label in allowed]
        kept_labels = tuple(self.labels[index] for index in kept)
        return replace(
            self, labels=kept_labels, weights=self.weights[kept], means=self.means[kept], offsets=self.offsets[kept]
        )

    def with_boundaries_of(self, other: "Head", labels: Collection[str]) -> Self:
        """Keep the mean score of these labels, but take the differences among their scores from another head."""
        if len(shared := [label for label in labels if label in other.labels]) < 2:
            return self
        mine, theirs = ([head.labels.index(label) for label in shared] for head in (self, other))

        def combined(own: Tensor, others: Tensor) -> Tensor:
            values = own[mine].mean(dim=0) + others[theirs] - others[theirs].mean(dim=0)
            return own.index_copy(0, torch.tensor(mine), values)

        return replace(
            self, weights=combined(self.weights, other.weights), offsets=combined(self.offsets, other.offsets)
        )

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in _TENSOR_FIELDS}
        tensors |= {"labels": labels_to_tensor(self.labels), "several": torch.tensor(self.multilabel)}
        if self.ridge:
            tensors["ridge"] = torch.tensor(self.ridge, dtype=torch.double)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(
            labels=labels_from_tensor(tensors["labels"]),
            multilabel=bool(tensors["several"]),
            ridge=float(tensors["ridge"]) if "ridge" in tensors else None,
            label_thresholds={},
            **{name: tensors[name] for name in _TENSOR_FIELDS},
        )


def solve(
    statistics: RidgeStatistics,
    feature_map: RandomFourierFeatures,
    ridge: float,
    multilabel: bool,
    calibration_rows: Sequence[CalibrationRow] = (),
    balance: bool = False,
    unfaded_counts: Tensor | None = None,
) -> Head:
    """Solve W = (G + λI)⁻¹C, correct it for class imbalance, and calibrate it on leave-one-out predictions.

    If old rows have faded, `unfaded_counts` says how rare each label is. Balancing is then off, as it would undo that.
    """
    solver = statistics.gram.regularised(ridge)
    weights = solver.solve(statistics.feature_sums)
    # Balancing is for labels that compete and overlap. Those that need only the smallest ridge hardly overlap.
    if unfaded_counts is not None:
        mixing, offsets = boost_rare_labels(unfaded_counts)
    elif balance and ridge > RIDGES[0] and not multilabel and len(statistics.labels) > 1:
        mixing, offsets = nearest_centroid(statistics.feature_sums @ weights.T / statistics.counts[:, None])
    else:
        mixing, offsets = boost_rare_labels(statistics.counts)

    vectors, n_copies, label_counts = _stack_rows(calibration_rows, statistics.labels, feature_map.width)
    features, vectors = feature_map(vectors).double(), vectors.double()
    # The Sherman-Morrison formula gives a row's scores under the weights that are fitted without any copy of it.
    leverage = solver.quadratic_form(features)[:, None]
    scores = (features @ weights.T - leverage * label_counts) / (1 - n_copies * leverage) @ mixing.T + offsets
    familiarities = _familiarity(_leave_one_out_cosines(vectors, label_counts, statistics.vector_sums), scores)
    # Skip the only row of a label, since the head that is fitted without that row lacks the label.
    usable = (label_counts < statistics.counts - 1e-9).all(dim=1)
    if multilabel:
        y_true = (label_counts / n_copies).clamp(max=1)
    else:
        y_true = label_counts / label_counts.sum(dim=1, keepdim=True)
        usable &= label_counts.any(dim=1)  # a row has no label if its label was forgotten
    return Head(
        labels=statistics.labels,
        multilabel=multilabel,
        weights=(mixing @ weights).float(),
        offsets=offsets.float(),
        means=normalize(statistics.vector_sums).float(),
        scaling=calibration.fit_scaling(
            scores[usable], y_true[usable], multilabel, n_copies[usable, 0].clamp(max=1)
        ).float(),
        familiarities=familiarities[usable].sort().values.float(),
        ridge=ridge,
    )


def _stack_rows(rows: Sequence[CalibrationRow], labels: Labels, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows' vectors, the number of copies of each row, and the number of those copies with each label.

    A copy counts as much as its weight. The shapes are (rows, width), (rows, 1) and (rows, labels).
    """
    vectors = torch.stack([row.vector for row in rows]) if rows else torch.zeros(0, width)
    weights = torch.tensor(
        [weight for row in rows for weight in row.weights or [1] * len(row.labels)], dtype=torch.double
    )
    indicators = binarize_labels([copy_labels for row in rows for copy_labels in row.labels], labels) * weights[:, None]
    row_of_copy = torch.tensor([index for index, row in enumerate(rows) for _ in row.labels], dtype=torch.long)
    label_counts = indicators.new_zeros(len(rows), len(labels)).index_add_(0, row_of_copy, indicators)
    return vectors, weights.new_zeros(len(rows)).index_add_(0, row_of_copy, weights)[:, None], label_counts


def _leave_one_out_cosines(vectors: Tensor, label_counts: Tensor, vector_sums: Tensor) -> Tensor:
    """Return the cosine between each unit vector and each label's mean without that vector, as (rows, labels)."""
    dots = vectors @ vector_sums.T
    squared_norms = vector_sums.square().sum(dim=1) - 2 * label_counts * dots + label_counts.square()
    return (dots - label_counts) / squared_norms.clamp(min=1e-9).sqrt()


def _familiarity(cosines: Tensor, scores: Tensor) -> Tensor:
    """Add a share of each row's top score to its cosine with the nearest label's mean."""
    return cosines.amax(dim=1) + _TOP_SCORE_WEIGHT * scores.amax(dim=1)
