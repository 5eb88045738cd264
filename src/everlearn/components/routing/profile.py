"""The statistics of one stage's inputs. They are kept apart, so that a task can be removed exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from everlearn.components.routing.features import Features

_STRANGER_SHRINKAGE = 0.5  # of a task's own covariance, toward a sphere
_BOUNDARY_SHRINKAGE = 0.7  # likewise, of the covariance that a task shares with general prompts
_BOUNDARY = 0.4  # of the way from general prompts' mean to the task's, unless that would cut into its rows
_LEAST_REACH = 0.9  # from the mean of a task of free text. Unrelated texts of length 1 are about 1.2 from it
_FOLDS = 4
_MOST_JUDGED = 4000  # rows
_NEAR = 0.5  # between features of length 1, a cosine of 0.875
_EXACT = "donot_use_mm_for_euclid_dist"  # the quicker way loses small distances, and rounds by the batch


@dataclass(frozen=True, eq=False)
class Profile:
    """Of a sentence encoder's features, in which strangeness is the distance to the nearest mean."""

    counts: Tensor  # (classes,)
    means: Tensor  # (classes, dimensions)
    scatter: Tensor | None  # (dimensions, dimensions), about those means. It is private, so only learning loads it
    held_out: Tensor
    """The strangeness of the stage's own rows, each judged by statistics that left it out."""

    def strangeness(self, features: Features) -> Tensor:
        return torch.cdist(features.means, self.means, compute_mode=_EXACT).amin(dim=1)

    def limit(self, held_out: Tensor, tolerance: float) -> float:
        """Past this an input is a stranger. A tolerance of 3 keeps 99% of the `held_out` rows."""
        if not len(held_out):
            return torch.inf
        middle = float(held_out.median())
        return middle + tolerance / 3 * (float(held_out.quantile(0.99, interpolation="higher")) - middle)

    def least_limit(self, tolerance: float) -> float:
        """If above 0, no input this near goes to the base model."""
        return 0.0

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Profile":
        kind = StateProfile if "whitener" in tensors else TextProfile if "direction" in tensors else Profile
        absent: dict[str, Any] = {"held_out": torch.zeros(0), "scatter": None}
        return kind(**{**absent, **tensors})

    def public_tensors(self) -> dict[str, Tensor]:
        """All that routing needs. An exact distance would identify the row that it came from, so each is rounded up."""
        rounded = (self.held_out * 1000 - 1e-3).ceil() / 1000
        return {name: tensor for name, tensor in vars(self).items() if name != "scatter"} | {"held_out": rounded}


@dataclass(frozen=True, eq=False)
class TextProfile(Profile):
    """Of free text. Its one mean is near much general chat too, which a plane cuts off."""

    direction: Tensor  # (dimensions,)
    least: Tensor

    def strangeness(self, features: Features) -> Tensor:
        general = (features.means * self.direction).sum(dim=1) < self.least
        return super().strangeness(features).masked_fill(general, torch.inf)

    def least_limit(self, tolerance: float) -> float:
        """Rows made from a few patterns lie so close that one new name would make an input a stranger."""
        return _LEAST_REACH * min(1.0, tolerance / 3)


@dataclass(frozen=True, eq=False)
class StateProfile(Profile):
    """Of the base model's mean states, whose noise depends on a text's length."""

    centre: Tensor
    whitener: Tensor
    usual: Tensor

    def strangeness(self, features: Features) -> Tensor:
        """In standard deviations above the task's own inputs, by the measure that finds it stranger."""
        return ((_distances(features, self.centre, self.whitener) - self.usual[0]) / self.usual[1]).amax(dim=1)

    def limit(self, held_out: Tensor, tolerance: float) -> float:
        return tolerance


def fit_profile(
    features: Features, classes: Tensor, keys: Sequence[str], *, states: bool, general: Features | None = None
) -> Profile:
    """`classes` numbers each row's label from 0. Rows that share a key are left out together.

    `general` has the features of prompts that belong to the base model.
    """
    counts = torch.bincount(classes).float()
    means = _sums(features.means, classes) / counts[:, None]
    residuals = features.means - means[classes]
    scatter = residuals.T @ residuals
    numbers = {pair: number for number, pair in enumerate(dict.fromkeys(zip(keys, classes.tolist(), strict=True)))}
    groups = torch.tensor([numbers[pair] for pair in zip(keys, classes.tolist(), strict=True)])
    fold = groups % _FOLDS
    if not states:
        held_out = _left_out(features.means, classes, groups, means)
        if general is None or not fold.any():
            return Profile(counts, means, scatter, held_out)
        held_out = held_out.clamp(max=_edge(held_out)) if len(held_out) else held_out
        return TextProfile(counts, means, scatter, held_out, *_boundary(features.means, general.means, fold))
    left_out = [
        _distances(features.take(fold == k), *_gaussian(features.take(fold != k)))
        for k in fold.unique()
        if (fold != k).any()
    ]
    found = torch.cat(left_out) if left_out else torch.zeros(0, 2)
    spread, mean = torch.std_mean(found, dim=0) if left_out else torch.zeros(2, 2)
    spread = spread.clamp(min=0.05)
    held_out = ((found - mean) / spread).amax(dim=1).sort().values
    return StateProfile(counts, means, scatter, held_out, *_gaussian(features), torch.stack([mean, spread]))


def _left_out(rows: Tensor, classes: Tensor, groups: Tensor, means: Tensor) -> Tensor:
    """Distances to the nearest mean, where a row's own is taken without it and its near-duplicates."""
    found = []
    for some in torch.arange(0, len(rows), -(-len(rows) // _MOST_JUDGED)).split(256):
        near = (torch.cdist(rows[some], rows) < _NEAR) | (groups[some, None] == groups)
        others = ((classes[some, None] == classes) & ~near).float()  # (some, rows)
        distances = torch.cdist(rows[some], means, compute_mode=_EXACT)
        without = others @ rows / others.sum(dim=1, keepdim=True)
        distances[torch.arange(len(some)), classes[some]] = (rows[some] - without).norm(dim=1)
        found.append(distances[others.any(dim=1)].amin(dim=1))
    return torch.cat(found).sort().values


def _boundary(rows: Tensor, general: Tensor, fold: Tensor) -> tuple[Tensor, Tensor]:
    """A direction, and the least product with it that is still the task's."""
    centre = general.mean(dim=0)
    left_out = torch.cat([(rows[fold == k] - centre) @ _discriminant(rows[fold != k], general) for k in fold.unique()])
    direction = _discriminant(rows, general)
    return direction, centre @ direction + (-_edge(-left_out)).clamp(max=_BOUNDARY)


def _edge(values: Tensor) -> Tensor:
    """The 99th percentile, unless strays past Tukey's fence set it, as one "thanks" among a few dozen orders would."""
    low, high = values.quantile(0.25), values.quantile(0.75)
    fence = torch.maximum(high + 1.5 * (high - low), values.quantile(0.95, interpolation="lower"))
    return torch.minimum(fence, values.quantile(0.99, interpolation="higher"))


def _discriminant(rows: Tensor, general: Tensor) -> Tensor:
    """Fisher's, at the scale where the two means are 1 apart."""
    covariance = (rows.T.cov(correction=0) + general.T.cov(correction=0)).double()
    sphere = covariance.diagonal().mean() * torch.eye(len(covariance), dtype=torch.double)
    between = (rows.mean(dim=0) - general.mean(dim=0)).double()
    direction = torch.linalg.solve(torch.lerp(covariance, sphere, _BOUNDARY_SHRINKAGE), between)
    return (direction / (between @ direction).clamp(min=1e-30)).float()


def _sums(rows: Tensor, groups: Tensor) -> Tensor:
    return rows.new_zeros(int(groups.max()) + 1, rows.shape[1]).index_add_(0, groups, rows)


def _gaussian(features: Features) -> tuple[Tensor, Tensor]:
    """The mean token, and the whitener of √length·(mean − that)."""
    means, lengths = features.means.double(), features.lengths.double()[:, None]
    centre = (means * lengths).sum(dim=0) / lengths.sum()
    deviations = (means - centre) * lengths.sqrt()
    covariance = deviations.T @ deviations / len(means)
    identity = torch.eye(len(covariance), dtype=torch.double)
    sphere = (covariance.diagonal().mean() + 1e-12) * identity
    root = torch.linalg.cholesky(torch.lerp(covariance, sphere, _STRANGER_SHRINKAGE))
    return centre.float(), torch.linalg.solve_triangular(root, identity, upper=False).T.float()


def _distances(features: Features, centre: Tensor, whitener: Tensor) -> Tensor:
    """(rows, 2): the log of the squared Mahalanobis distance, and of that times the length.

    A mean of n tokens strays by about 1/√n. So the first passes any long text for one of a task of short
    texts, and the second passes any short text for one of a task of long ones. Each catches what the other lets by.
    """
    squares = ((features.means - centre) @ whitener).square().sum(dim=1)
    return (torch.stack([squares, features.lengths * squares], dim=1) + 1e-12).log()
