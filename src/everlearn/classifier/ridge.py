"""Chooses the penalty of ridge regression, from `RidgeStatistics` alone.

With features Φ and label indicators Y, the statistics hold G = ΦᵀΦ and C = ΦᵀY. The penalty λ is called `ridge`.
"""

import math

from everlearn.classifier.statistics import RidgeStatistics

RIDGES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
"""The penalties that `choose_ridge` tries, in order."""
# The marginal likelihood finds the best penalty for regressing the indicators. For classification, a larger penalty is
# better with few labels and a smaller one with many. On development data, the two agree at this number of labels.
_REFERENCE_N_LABELS = 16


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
    solver = statistics.gram.regularised(ridge)
    explained = solver.quadratic_form(statistics.feature_sums).sum()
    residual = float(statistics.counts.sum() - explained)  # tr Yᵀ(I + ΦΦᵀ/λ)⁻¹Y
    return -(statistics.n_rows * math.log(max(residual, 1e-9)) + solver.log_determinant) / 2
