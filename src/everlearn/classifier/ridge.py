"""Ridge regression from the sums, and the choice of its penalty. Nothing here needs a row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.classifier.statistics import RidgeStatistics

RIDGES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# The marginal likelihood finds the best ridge for predicting each indicator. For choosing the top label, a larger one
# is better with few labels and a smaller one with many. This count, where the two agree, is from development rows.
_NEUTRAL_LABELS = 16


class RidgeFit(NamedTuple):
    cholesky: Tensor  # (features, features): L, with LLᵀ = G + λI
    whitened: Tensor  # (features, labels): L⁻¹C

    @classmethod
    def of(cls, sums: RidgeStatistics, ridge: float) -> "RidgeFit":
        regularised = sums.gram.clone()
        regularised.diagonal().add_(ridge)
        lower = torch.linalg.cholesky(regularised)
        return cls(lower, torch.linalg.solve_triangular(lower, sums.targets.T, upper=False))

    def weights(self) -> Tensor:
        """(labels, features): W = (G + λI)⁻¹C."""
        return torch.linalg.solve_triangular(self.cholesky.T, self.whitened, upper=True).T


def choose_ridge(sums: RidgeStatistics) -> float:
    """The first of `RIDGES` after which the marginal likelihood stops rising. Each step is one factorisation."""
    scale = math.sqrt(len(sums.labels) / _NEUTRAL_LABELS)
    best, highest = RIDGES[0], -math.inf
    for ridge in RIDGES:
        # The margin keeps rounding, which depends on the order of the rows, from deciding a tie.
        if (likelihood := log_marginal_likelihood(sums, scale * ridge)) <= highest + 1e-3:
            break
        best, highest = ridge, likelihood
    # Once labels overlap at all, 1 did as well as 0.3 or better on every development set.
    return best if best == RIDGES[0] else max(best, 1.0)


def log_marginal_likelihood(sums: RidgeStatistics, ridge: float) -> float:
    """For each label and up to a constant, under Bayesian linear regression with the likeliest noise variance."""
    fit = RidgeFit.of(sums, ridge)
    residual = float(sums.counts.sum() - fit.whitened.square().sum())  # tr Yᵀ(I + ΦΦᵀ/λ)⁻¹Y
    log_determinant = float((fit.cholesky.diagonal().square() / ridge).log().sum())  # of I + G/λ
    return -(sums.rows * math.log(max(residual, 1e-9)) + log_determinant) / 2
