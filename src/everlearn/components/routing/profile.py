"""The statistics of one stage's inputs. Each stage has its own, so that a task can be removed exactly."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from everlearn.components.routing.features import Features

DEFAULT_TOLERANCE = 3.0

_GAUSSIAN_SHRINKAGE = 0.5  # of a task's covariance, toward a multiple of the identity
_BOUNDARY_SHRINKAGE = 0.7  # likewise, for the pooled covariance of a task and general prompts
_BOUNDARY = 0.4  # its position, where the general prompts' mean is 0 and the task's mean is 1
_MIN_TEXT_THRESHOLD = 0.9  # distance from a free-text task's mean. Unrelated unit vectors are about 1.2 away
_NEAR_DUPLICATE_DISTANCE = 0.5  # between unit vectors, this is a cosine of 0.875
_N_FOLDS = 4
_MAX_HELD_OUT_ROWS = 4000
_EXACT = "donot_use_mm_for_euclid_dist"  # the faster mode loses small distances, and its rounding depends on the batch


@dataclass(frozen=True, eq=False)
class Profile:
    """Statistics of sentence embeddings. The OOD score is the distance to the nearest class mean.

    In this class and its subclasses, the names of the fields are the names of stored tensors.
    """

    counts: Tensor  # (classes,)
    means: Tensor  # (classes, dimensions)
    scatter: Tensor | None
    """The within-class scatter, (dimensions, dimensions). It is private, so it is loaded only for learning."""
    held_out: Tensor
    """The sorted OOD scores of the stage's own rows, each from statistics that were fitted without that row."""

    def ood_score(self, features: Features) -> Tensor:
        """Return a score for each row, which is higher the further out of scope the row is."""
        return torch.cdist(features.means, self.means, compute_mode=_EXACT).amin(dim=1)

    def threshold(self, held_out: Tensor, tolerance: float) -> float:
        """Return the highest OOD score to accept: the median of `held_out` at tolerance 0, its 99th percentile at 3."""
        if not len(held_out):
            return torch.inf
        median = float(held_out.median())
        return median + tolerance / DEFAULT_TOLERANCE * (
            float(held_out.quantile(0.99, interpolation="higher")) - median
        )

    def min_threshold(self, tolerance: float) -> float:
        """Return an OOD score up to which no input goes to the base model, or 0 if there is none."""
        return 0.0

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Profile":
        cls = HiddenStateProfile if "whitener" in tensors else FreeTextProfile if "direction" in tensors else Profile
        defaults: dict[str, Any] = {"held_out": torch.zeros(0), "scatter": None}
        return cls(**{**defaults, **tensors})

    def public_tensors(self) -> dict[str, Tensor]:
        """Return what routing needs. Held-out scores are rounded up, since an exact distance would identify its row."""
        rounded = (self.held_out * 1000 - 1e-3).ceil() / 1000
        return {name: tensor for name, tensor in vars(self).items() if name != "scatter"} | {"held_out": rounded}


@dataclass(frozen=True, eq=False)
class FreeTextProfile(Profile):
    """A free-text task has a single mean, which much general chat is also close to. A hyperplane rejects that chat."""

    direction: Tensor
    """The hyperplane's normal, (dimensions,)."""
    least: Tensor
    """Its offset: an input is rejected if its dot product with `direction` is lower."""

    def ood_score(self, features: Features) -> Tensor:
        is_general = (features.means * self.direction).sum(dim=1) < self.least
        return super().ood_score(features).masked_fill(is_general, torch.inf)

    def min_threshold(self, tolerance: float) -> float:
        # Rows made from a few templates lie so close together that one new name would put an input out of scope.
        return _MIN_TEXT_THRESHOLD * min(1.0, tolerance / DEFAULT_TOLERANCE)


@dataclass(frozen=True, eq=False)
class HiddenStateProfile(Profile):
    """A Gaussian over the base model's mean hidden states, whose noise depends on the length of the text."""

    centre: Tensor  # (dimensions,)
    whitener: Tensor  # (dimensions, dimensions)
    usual: Tensor
    """The mean (row 0) and the standard deviation (row 1) of the two `_log_distances` over held-out rows."""

    def ood_score(self, features: Features) -> Tensor:
        """Return the larger of the two distances' z-scores."""
        mean, std = self.usual
        return ((_log_distances(features, self.centre, self.whitener) - mean) / std).amax(dim=1)

    def threshold(self, held_out: Tensor, tolerance: float) -> float:
        return tolerance


def fit_profile(
    features: Features, classes: Tensor, keys: Sequence[str], *, states: bool, general: Features | None = None
) -> Profile:
    """Fit a stage's profile. `classes` holds each row's class index, and rows that share a key are held out together.

    Set `states` if the features are the base model's hidden states. For a free-text task, `general` holds the
    features of prompts that should go to the base model.
    """
    vectors, counts = features.means, torch.bincount(classes).float()
    means = vectors.new_zeros(len(counts), vectors.shape[1]).index_add_(0, classes, vectors) / counts[:, None]
    residuals = vectors - means[classes]
    scatter = residuals.T @ residuals

    pairs = list(zip(keys, classes.tolist(), strict=True))
    group_of_pair = {pair: group for group, pair in enumerate(dict.fromkeys(pairs))}
    groups = torch.tensor([group_of_pair[pair] for pair in pairs])
    folds = groups % _N_FOLDS

    if states:
        held_out, mean_and_std = _cross_validated_z_scores(features, folds)
        return HiddenStateProfile(counts, means, scatter, held_out, *_fit_gaussian(features), mean_and_std)
    held_out = _leave_one_out_distances(vectors, classes, groups, means)
    if general is None or not folds.any():
        return Profile(counts, means, scatter, held_out)
    if len(held_out):
        held_out = held_out.clamp(max=_robust_upper_bound(held_out))
    return FreeTextProfile(counts, means, scatter, held_out, *_fit_hyperplane(vectors, general.means, folds))


def _leave_one_out_distances(vectors: Tensor, classes: Tensor, groups: Tensor, means: Tensor) -> Tensor:
    """Return sorted distances to the nearest mean, computing a row's own class mean without its near-duplicates."""
    results = []
    step = math.ceil(len(vectors) / _MAX_HELD_OUT_ROWS)
    for batch in torch.arange(0, len(vectors), step).split(256):
        duplicates = (torch.cdist(vectors[batch], vectors) < _NEAR_DUPLICATE_DISTANCE) | (groups[batch, None] == groups)
        classmates = ((classes[batch, None] == classes) & ~duplicates).float()  # (batch, rows)
        own_class_means = classmates @ vectors / classmates.sum(dim=1, keepdim=True)
        distances = torch.cdist(vectors[batch], means, compute_mode=_EXACT)
        distances[torch.arange(len(batch)), classes[batch]] = (vectors[batch] - own_class_means).norm(dim=1)
        results.append(distances[classmates.any(dim=1)].amin(dim=1))
    return torch.cat(results).sort().values


def _fit_hyperplane(vectors: Tensor, general: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normal and offset of a hyperplane at `_BOUNDARY`, or lower if that would reject the task's rows."""
    centre = general.mean(dim=0)
    held_out = [
        (vectors[folds == k] - centre) @ _fisher_direction(vectors[folds != k], general) for k in folds.unique()
    ]
    lower_bound = -_robust_upper_bound(-torch.cat(held_out))
    direction = _fisher_direction(vectors, general)
    return direction, centre @ direction + lower_bound.clamp(max=_BOUNDARY)


def _robust_upper_bound(values: Tensor) -> Tensor:
    """Return the 99th percentile, or Tukey's fence if that is lower, but never less than the 95th percentile.

    Otherwise a single outlier, such as one "thanks" among a few dozen orders, would set the bound.
    """
    first_quartile, third_quartile = values.quantile(0.25), values.quantile(0.75)
    fence = third_quartile + 1.5 * (third_quartile - first_quartile)
    return fence.clamp(values.quantile(0.95, interpolation="lower"), values.quantile(0.99, interpolation="higher"))


def _fisher_direction(vectors: Tensor, general: Tensor) -> Tensor:
    """Return Fisher's linear discriminant, scaled so that the two means project 1 apart."""
    covariance = (vectors.T.cov(correction=0) + general.T.cov(correction=0)).double()
    isotropic = covariance.diagonal().mean() * torch.eye(len(covariance), dtype=torch.double)
    between = (vectors.mean(dim=0) - general.mean(dim=0)).double()
    direction = torch.linalg.solve(torch.lerp(covariance, isotropic, _BOUNDARY_SHRINKAGE), between)
    return (direction / (between @ direction).clamp(min=1e-30)).float()


def _cross_validated_z_scores(features: Features, folds: Tensor) -> tuple[Tensor, Tensor]:
    """Return a `HiddenStateProfile`'s `held_out` and `usual`."""
    by_fold = [
        _log_distances(features.take(folds == k), *_fit_gaussian(features.take(folds != k)))
        for k in folds.unique()
        if (folds != k).any()
    ]
    distances = torch.cat(by_fold) if by_fold else torch.zeros(0, 2)
    std, mean = torch.std_mean(distances, dim=0) if by_fold else torch.zeros(2, 2)
    std = std.clamp(min=0.05)
    return ((distances - mean) / std).amax(dim=1).sort().values, torch.stack([mean, std])


def _fit_gaussian(features: Features) -> tuple[Tensor, Tensor]:
    """Return the mean over all tokens, and the matrix that whitens √length · (a row's vector − that mean)."""
    vectors, lengths = features.means.double(), features.lengths.double()[:, None]
    centre = (vectors * lengths).sum(dim=0) / lengths.sum()
    deviations = (vectors - centre) * lengths.sqrt()
    covariance = deviations.T @ deviations / len(vectors)
    identity = torch.eye(len(covariance), dtype=torch.double)
    isotropic = (covariance.diagonal().mean() + 1e-12) * identity
    cholesky = torch.linalg.cholesky(torch.lerp(covariance, isotropic, _GAUSSIAN_SHRINKAGE))
    return centre.float(), torch.linalg.solve_triangular(cholesky, identity, upper=False).T.float()


def _log_distances(features: Features, centre: Tensor, whitener: Tensor) -> Tensor:
    """Return (rows, 2): the log of the squared Mahalanobis distance, and the log of that distance times the length.

    The mean of n tokens has noise of about 1/√n. So the first measure would accept any long text into a task of short
    texts, and the second any short text into a task of long ones. Each catches what the other misses.
    """
    squared = ((features.means - centre) @ whitener).square().sum(dim=1)
    return (torch.stack([squared, features.lengths * squared], dim=1) + 1e-12).log()
