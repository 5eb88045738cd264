"""A router solved in closed form from each task's statistics. It is never trained, so it never forgets.

An input's feature is the frozen model's mean state after its first blocks. Two questions are asked of it:
which label's mean is nearest (linear discriminant analysis), and whether it is like any task at all.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from everlearn.backbone import Backbone, Row

# A router is solved anew on loading, so this size, the shared shrinkage and the projection are part of the format.
MOST_DIMENSIONS = 1024
_SHRINKAGE = 0.3  # of the shared covariance, toward its diagonal
_STRANGER_SHRINKAGE = 0.5  # of a task's own covariance, toward a sphere
_FOLDS = 4


class Features(NamedTuple):
    means: Tensor  # (rows, dimensions)
    lengths: Tensor  # (rows,) in tokens

    def take(self, which: Tensor) -> "Features":
        return Features(self.means[which], self.lengths[which])


class Profile(nn.Module):
    """The statistics of one stage's inputs. They are kept apart, so that a task can be removed exactly."""

    counts: Tensor
    means: Tensor
    scatter: Tensor
    centre: Tensor
    whitener: Tensor
    usual: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("counts", "means", "scatter", "centre", "whitener", "usual"):
            self.register_buffer(name, torch.zeros(0))

    def fit(self, features: Features, classes: Tensor) -> None:
        membership = nn.functional.one_hot(classes).float()  # (rows, classes)
        self.counts = membership.sum(dim=0)
        self.means = membership.T @ features.means / self.counts[:, None]
        residuals = features.means - self.means[classes]
        self.scatter = residuals.T @ residuals
        # How strange the task's own inputs look, each judged by a fit that left it out.
        fold = torch.arange(len(classes)) % _FOLDS
        own = [
            _strangeness(features.take(fold == k), *_gaussian(features.take(fold != k)))
            for k in range(min(_FOLDS, len(classes)))
            if (fold != k).any()
        ]
        spread, mean = torch.std_mean(torch.cat(own), dim=0) if own else torch.zeros(2, 2)
        self.usual = torch.stack([mean, spread.clamp(min=0.05)])
        self.centre, self.whitener = _gaussian(features)

    def surprise(self, features: Features) -> Tensor:
        """In standard deviations above the task's own inputs, by the measure that finds it stranger."""
        return ((_strangeness(features, self.centre, self.whitener) - self.usual[0]) / self.usual[1]).amax(dim=1)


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


def _strangeness(features: Features, centre: Tensor, whitener: Tensor) -> Tensor:
    """(rows, 2): the log of the squared Mahalanobis distance, and of that times the length.

    A mean of n tokens strays by about 1/√n. So the first passes any long text for one of a task of short
    texts, and the second passes any short text for one of a task of long ones. Each catches what the other lets by.
    """
    squares = ((features.means - centre) @ whitener).square().sum(dim=1)
    return (torch.stack([squares, features.lengths * squares], dim=1) + 1e-12).log()


class Router:
    def __init__(self, backbone: Backbone, blocks: int, tolerance: float | None) -> None:
        self.backbone, self.blocks, self.tolerance = backbone, blocks, tolerance
        self.profiles: list[tuple[str, Profile]] = []
        self._solved: tuple[list[str], Tensor, Tensor] | None = None
        self._projection = None
        if backbone.width > MOST_DIMENSIONS:  # bounds the statistics of a wide model
            signs = torch.randint(2, (backbone.width, MOST_DIMENSIONS), generator=torch.Generator().manual_seed(0))
            self._projection = (2.0 * signs - 1) / math.sqrt(MOST_DIMENSIONS)

    def add(self, task: str) -> Profile:
        """An empty profile, to be fitted or restored before the next `route`."""
        self.profiles.append((task, Profile()))
        self._solved = None
        return self.profiles[-1][1]

    def features(self, rows: Sequence[Row]) -> Features:
        """Of each row's query. All processes call this together, and each gets them all."""
        # Not the default type, which Transformers changes while a server loads its next stage in a thread.
        means = torch.zeros(len(rows), self.backbone.width, dtype=torch.float32)
        for batch in self.backbone.share(self.backbone.batches([Row(row.query) for row in rows])):
            means[batch] = self.backbone.early_means([rows[index] for index in batch], self.blocks).cpu()
        self.backbone.add_up([means])
        lengths = torch.tensor([len(row.query) for row in rows]).float()
        return Features(means if self._projection is None else means @ self._projection, lengths)

    def route(self, features: Features) -> list[str | None]:
        """The task that owns the nearest label's mean, or None for an input unlike every task."""
        self._solved = owners, centre, directions = self._solved or self._solve()
        nearest = ((features.means.double() - centre) @ directions).argmax(dim=1).tolist()
        known = torch.full((len(nearest),), self.tolerance is None)
        for _, profile in self.profiles if self.tolerance is not None else ():
            known[~known] = profile.surprise(features.take(~known)) <= (self.tolerance or 0.0)
        return [owners[index] if ok else None for index, ok in zip(nearest, known.tolist(), strict=True)]

    def _solve(self) -> tuple[list[str], Tensor, Tensor]:
        """Nearest by angle after whitening: a short text's mean is noisy in size, which misleads a distance."""
        profiles = sorted(self.profiles, key=lambda pair: pair[0])  # so that the order of learning cannot matter
        owners = [task for task, profile in profiles for _ in profile.counts]
        means = torch.cat([profile.means for _, profile in profiles]).double()
        scatter = torch.zeros(means.shape[1], means.shape[1], dtype=torch.double)
        for _, profile in profiles:
            scatter += profile.scatter
        variances = scatter.diagonal()
        floor = 1e-4 * variances.mean() + 1e-12
        shrunk = (1 - _SHRINKAGE) * scatter + torch.diag(_SHRINKAGE * variances + floor)
        centre = means.mean(dim=0)
        directions = torch.linalg.solve(shrunk, (means - centre).T)  # (dimensions, labels)
        return (owners, centre, directions / ((means - centre).T * directions).sum(dim=0).clamp(min=1e-30).sqrt())
