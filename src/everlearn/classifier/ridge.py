"""Solves ridge regression and chooses its penalty, from `RidgeStatistics` alone.

With features Φ and label indicators Y, the statistics hold G = ΦᵀΦ and C = ΦᵀY. The penalty λ is called `ridge`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.classifier.statistics import RidgeStatistics

RIDGES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
"""The penalties that `choose_ridge` tries, in order."""
# The marginal likelihood finds the best penalty for regressing the indicators. For classification, a larger penalty is
# better with few labels and a smaller one with many. On development data, the two agree at this number of labels.
_REFERENCE_N_LABELS = 16


class RidgeFit(NamedTuple):
    """The factorised normal equations for one penalty."""

    cholesky: Tensor  # (features, features): L, with LLᵀ = G + λI
    whitened_targets: Tensor  # (features, labels): L⁻¹C

    @classmethod
    def from_statistics(cls, statistics: RidgeStatistics, ridge: float) -> "RidgeFit":
        regularised = statistics.gram.clone()
        regularised.diagonal().add_(ridge)
        cholesky = torch.linalg.cholesky(regularised)
        return cls(cholesky, torch.linalg.solve_triangular(cholesky, statistics.feature_sums.T, upper=False))

    def weights(self) -> Tensor:
        """Return W = (G + λI)⁻¹C, transposed to (labels, features)."""
        return torch.linalg.solve_triangular(self.cholesky.T, self.whitened_targets, upper=True).T

    def leverage(self, features: Tensor) -> Tensor:
        """Return φᵀ(G + λI)⁻¹φ for each row of `features`."""
        return torch.linalg.solve_triangular(self.cholesky, features.T, upper=False).square().sum(dim=0)


def choose_ridge(statistics: RidgeStatistics) -> float:
    """Return the first of `RIDGES` after which the marginal likelihood stops rising. Each costs one factorisation."""
    scale = math.sqrt(len(statistics.labels) / _REFERENCE_N_LABELS)
    best_ridge, best_likelihood = RIDGES[0], -math.inf
    for ridge in RIDGES:
        likelihood = log_marginal_likelihood(statistics, scale * ridge)
        # The tolerance stops rounding errors, which depend on the order of the rows, from deciding a tie.
        if likelihood <= best_likelihood + 1e-3:
            break
        best_ridge, best_likelihood = ridge, likelihood
    # Where labels overlap at all, a penalty of 1 did at least as well as 0.3 on every development set.
    return best_ridge if best_ridge == RIDGES[0] else max(best_ridge, 1.0)


def log_marginal_likelihood(statistics: RidgeStatistics, ridge: float) -> float:
    """Return the log evidence of Bayesian linear regression, per label and up to a constant.

    The noise variance takes its maximum-likelihood value.
    """
    fit = RidgeFit.from_statistics(statistics, ridge)
    residual = float(statistics.counts.sum() - fit.whitened_targets.square().sum())  # tr Yᵀ(I + ΦΦᵀ/λ)⁻¹Y
    log_determinant = float((fit.cholesky.diagonal().square() / ridge).log().sum())  # log det(I + G/λ)
    return -(statistics.n_rows * math.log(max(residual, 1e-9)) + log_determinant) / 2
