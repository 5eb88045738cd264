"""Solving the sums for a head, and what the head makes of a vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from everlearn.components.head import calibration
from everlearn.components.head.sums import Labels, Lift, Sums, as_labels, as_tensor, indicators

_RARE = 50  # rows. Ridge shrinks the scores of a label that has fewer, so they are scaled back up
_TOP_SCORE = 0.25  # its weight in a familiarity


class Probe(NamedTuple):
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
    several: bool
    """Whether a row has any number of labels, and not just one."""
    weights: Tensor  # (labels, features)
    means: Tensor  # (labels, width), each of length 1
    scaling: Tensor  # (2,)
    familiarities: Tensor  # (probes,), sorted

    def __call__(self, vectors: Tensor, features: Tensor) -> Scores:
        scores = features @ self.weights.T
        familiarity = _familiarity(vectors @ self.means.T, scores)
        return Scores(calibration.probabilities(scores, self.scaling, self.several), familiarity)

    def threshold(self, share: float) -> float:
        return calibration.threshold(self.familiarities, share)

    def choose(self, probabilities: Tensor) -> list[tuple[list[str], float]]:
        """Each row's labels, and the probability that just those are right."""
        if not self.several:
            best = probabilities.max(dim=1)
            return [([self.labels[i]], p) for p, i in zip(best.values.tolist(), best.indices.tolist(), strict=True)]
        sure = torch.maximum(probabilities, 1 - probabilities).prod(dim=1).tolist()
        chosen = [[self.labels[i] for i in row.nonzero()[:, 0].tolist()] for row in probabilities > 0.5]
        return list(zip(chosen, sure, strict=True))

    def among(self, labels: Sequence[str]) -> "Head":
        wanted = set(labels)
        rest = [index for index, label in enumerate(self.labels) if label in wanted]
        names = tuple(self.labels[index] for index in rest)
        return replace(self, labels=names, weights=self.weights[rest], means=self.means[rest])

    def packed(self) -> dict[str, Tensor]:
        return vars(self) | {"labels": as_tensor(self.labels), "several": torch.tensor(self.several)}

    @classmethod
    def unpacked(cls, tensors: Mapping[str, Tensor]) -> "Head":
        rest = {name: tensors[name] for name in ("weights", "means", "scaling", "familiarities")}
        return cls(as_labels(tensors["labels"]), bool(tensors["several"]), **rest)


def solve(sums: Sums, lift: Lift, ridge: float, several: bool, probes: Sequence[Probe] = ()) -> Head:
    """W = (G + λI)⁻¹C. Each probe calibrates it with the scores of a head that had never learned that row."""
    regularised = sums.gram.clone()
    regularised.diagonal().add_(ridge)
    lower = torch.linalg.cholesky(regularised)
    weights = torch.cholesky_solve(sums.targets.T, lower).T
    boost = (1 + _RARE / sums.counts).sqrt()
    boost = boost * sums.counts.sum() / (boost * sums.counts).sum()

    vectors = torch.stack([probe.vector for probe in probes]) if probes else torch.zeros(0, lift.width)
    features, vectors = lift(vectors).double(), vectors.double()
    copies = torch.tensor([len(probe.labels) for probe in probes], dtype=torch.double)[:, None]
    marks = indicators([labels for probe in probes for labels in probe.labels], sums.labels).double()
    owners = torch.arange(len(probes)).repeat_interleave(copies[:, 0].long())
    marks = marks.new_zeros(len(probes), len(sums.labels)).index_add_(0, owners, marks)
    # Sherman and Morrison, with h = φᵀ(G + λI)⁻¹φ
    leverage = torch.linalg.solve_triangular(lower, features.T, upper=False).square().sum(dim=0)[:, None]
    scores = boost * (features @ weights.T - leverage * marks) / (1 - copies * leverage)
    dots = vectors @ sums.vectors.T
    lengths = sums.vectors.square().sum(dim=1) - 2 * marks * dots + marks.square()
    familiarities = _familiarity((dots - marks) / lengths.clamp(min=1e-9).sqrt(), scores)
    # A label's only row would be scored by a head that lacks the label.
    usable = (marks < sums.counts).all(dim=1) & (several | marks.any(dim=1))
    truth = marks / (copies if several else marks.sum(dim=1, keepdim=True))
    return Head(
        labels=sums.labels,
        several=several,
        weights=(boost[:, None] * weights).float(),
        means=normalize(sums.vectors).float(),
        scaling=calibration.fit_scaling(scores[usable], truth[usable], several).float(),
        familiarities=familiarities[usable].sort().values.float(),
    )


def _familiarity(cosines: Tensor, scores: Tensor) -> Tensor:
    return cosines.amax(dim=1) + _TOP_SCORE * scores.amax(dim=1)
