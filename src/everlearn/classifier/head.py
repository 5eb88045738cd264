"""Solving the sums for a head, and what the head makes of a vector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from everlearn.classifier import calibration
from everlearn.classifier.priors import boost_rare_labels, nearest_centroid
from everlearn.classifier.ridge import RIDGES, RidgeFit
from everlearn.classifier.statistics import (
    Labels,
    RandomFourierFeatures,
    RidgeStatistics,
    as_labels,
    as_tensor,
    indicators,
)

_TOP_SCORE = 0.25  # its weight in a familiarity
_TENSORS = ("weights", "means", "scaling", "familiarities")


class CalibrationRow(NamedTuple):
    """A learned row whose vector was kept."""

    vector: Tensor
    labels: Sequence[Labels]
    """One for each task that learned it."""


class Scores(NamedTuple):
    probabilities: Tensor  # (rows, labels)
    familiarity: Tensor  # (rows,): the cosine to the nearest label's mean, and some of the top score


@dataclass(frozen=True, eq=False)
class Head:
    labels: Labels
    multilabel: bool
    """Whether a row has any number of labels, and not just one."""
    weights: Tensor  # (labels, features)
    means: Tensor  # (labels, width), each of length 1
    scaling: Tensor  # (2,)
    familiarities: Tensor  # (probes,), sorted
    offsets: Tensor  # (labels,), added to the scores
    ridge: float | None = None
    """The penalty that it was solved with. A head of format 2 does not record it."""

    def __call__(self, vectors: Tensor, features: Tensor) -> Scores:
        scores = features @ self.weights.T + self.offsets
        familiarity = _familiarity(vectors @ self.means.T, scores)
        return Scores(calibration.probabilities(scores, self.scaling, self.multilabel), familiarity)

    def threshold(self, share: float) -> float:
        return calibration.threshold(self.familiarities, share)

    def choose(self, probabilities: Tensor) -> list[tuple[list[str], float]]:
        """Each row's labels, and the probability that just those are right."""
        if not self.multilabel:
            best = probabilities.max(dim=1)
            return [([self.labels[i]], p) for p, i in zip(best.values.tolist(), best.indices.tolist(), strict=True)]
        sure = torch.maximum(probabilities, 1 - probabilities).prod(dim=1).tolist()
        chosen = [[self.labels[i] for i in row.nonzero()[:, 0].tolist()] for row in probabilities > 0.5]
        return list(zip(chosen, sure, strict=True))

    def margins(self, features: Tensor, labels: Sequence[str]) -> Tensor:
        """(rows,): how far the score of each row's label is above the best other score. Its label must be known."""
        scores = features @ self.weights.T + self.offsets
        is_label = indicators([(label,) for label in labels], self.labels).bool()
        return scores[is_label] - scores.masked_fill(is_label, -math.inf).amax(dim=1)

    def among(self, labels: Sequence[str]) -> "Head":
        wanted = set(labels)
        rest = [index for index, label in enumerate(self.labels) if label in wanted]
        names = tuple(self.labels[index] for index in rest)
        return replace(
            self, labels=names, weights=self.weights[rest], means=self.means[rest], offsets=self.offsets[rest]
        )

    def packed(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in (*_TENSORS, "offsets")}
        tensors |= {"labels": as_tensor(self.labels), "several": torch.tensor(self.multilabel)}
        return tensors | ({"ridge": torch.tensor(self.ridge, dtype=torch.double)} if self.ridge else {})

    @classmethod
    def unpacked(cls, tensors: Mapping[str, Tensor]) -> "Head":
        return cls(
            labels=as_labels(tensors["labels"]),
            multilabel=bool(tensors["several"]),
            offsets=tensors["offsets"],
            ridge=float(tensors["ridge"]) if "ridge" in tensors else None,
            **{name: tensors[name] for name in _TENSORS},
        )


def solve(
    sums: RidgeStatistics,
    lift: RandomFourierFeatures,
    ridge: float,
    multilabel: bool,
    probes: Sequence[CalibrationRow] = (),
    balance: bool = False,
) -> Head:
    """W = (G + λI)⁻¹C. Each probe calibrates it with the scores of a head that had never learned that row."""
    fit = RidgeFit.of(sums, ridge)
    weights = fit.weights()
    # Labels that need only the smallest ridge hardly overlap, and with `multilabel` a row they do not compete.
    if balance and ridge > RIDGES[0] and not multilabel and len(sums.labels) > 1:
        mixing, offsets = nearest_centroid(sums.targets @ weights.T / sums.counts[:, None])
    else:
        mixing, offsets = boost_rare_labels(sums.counts)

    vectors = torch.stack([probe.vector for probe in probes]) if probes else torch.zeros(0, lift.width)
    features, vectors = lift(vectors).double(), vectors.double()
    copies = torch.tensor([len(probe.labels) for probe in probes], dtype=torch.double)[:, None]
    marks = indicators([labels for probe in probes for labels in probe.labels], sums.labels).double()
    owners = torch.arange(len(probes)).repeat_interleave(copies[:, 0].long())
    marks = marks.new_zeros(len(probes), len(sums.labels)).index_add_(0, owners, marks)
    # Sherman and Morrison, with h = φᵀ(G + λI)⁻¹φ
    leverage = torch.linalg.solve_triangular(fit.cholesky, features.T, upper=False).square().sum(dim=0)[:, None]
    scores = (features @ weights.T - leverage * marks) / (1 - copies * leverage) @ mixing.T + offsets
    dots = vectors @ sums.vectors.T
    lengths = sums.vectors.square().sum(dim=1) - 2 * marks * dots + marks.square()
    familiarities = _familiarity((dots - marks) / lengths.clamp(min=1e-9).sqrt(), scores)
    # A label's only row would be scored by a head that lacks the label.
    usable = (marks < sums.counts).all(dim=1) & (multilabel | marks.any(dim=1))
    truth = marks / (copies if multilabel else marks.sum(dim=1, keepdim=True))
    return Head(
        labels=sums.labels,
        multilabel=multilabel,
        weights=(mixing @ weights).float(),
        means=normalize(sums.vectors).float(),
        scaling=calibration.fit_scaling(scores[usable], truth[usable], multilabel).float(),
        familiarities=familiarities[usable].sort().values.float(),
        offsets=offsets.float(),
        ridge=ridge,
    )


def _familiarity(cosines: Tensor, scores: Tensor) -> Tensor:
    return cosines.amax(dim=1) + _TOP_SCORE * scores.amax(dim=1)
