"""Calibrates a head: turns its scores into probabilities, and finds the threshold below which it abstains."""

import math
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

CALIBRATION_ROWS = 800
"""The number of rows that a large head is calibrated on, on average."""
_MAX_CALIBRATION_SHARE = 0.2
# The means and standard deviations of a Gaussian prior on (slope, intercept). The prior decides the scaling when there
# are few calibration rows, or when all of them are classified correctly.
_SINGLE_LABEL_PRIOR = (15.0, 0.0), (8.0, 1.0)
_MULTILABEL_PRIOR = (15.0, -6.0), (8.0, 4.0)
_MAX_NEWTON_STEPS = 50
_MAX_STEP_NORM = 4.0  # a full Newton step from far away can overshoot


def is_calibration_row(hash_fraction: float, n_rows: int, max_rows: float = CALIBRATION_ROWS) -> bool:
    """Return whether a row calibrates a head that has `n_rows`. `hash_fraction` is its hash, scaled to [0, 1).

    Sampling by hash selects the same rows in whatever order they were learned.
    """
    return hash_fraction < min(_MAX_CALIBRATION_SHARE, max_rows / n_rows)


def probabilities(scores: Tensor, scaling: Tensor, multilabel: bool) -> Tensor:
    logits = scaling[0] * scores + scaling[1]
    return logits.sigmoid() if multilabel else logits.softmax(dim=1)


def fit_scaling(scores: Tensor, y_true: Tensor, multilabel: bool, row_weights: Tensor | float = 1.0) -> Tensor:
    """Fit one slope and intercept for all labels: Platt scaling if `multilabel`, and otherwise temperature scaling.

    `scores` and the target probabilities `y_true` are both (rows, labels).
    """
    prior = _MULTILABEL_PRIOR if multilabel else _SINGLE_LABEL_PRIOR
    prior_mean, prior_std = torch.tensor(prior, dtype=torch.double)
    if len(scores) == 0:
        return prior_mean
    cross_entropy = functional.binary_cross_entropy_with_logits if multilabel else functional.cross_entropy

    def loss(scaling: Tensor) -> Tensor:
        penalty = ((scaling - prior_mean) / prior_std).square().sum() / 2
        losses = cross_entropy(scaling[0] * scores + scaling[1], y_true, reduction="none")
        return (losses.view(len(scores), -1).sum(dim=1) * row_weights).sum() + penalty

    scaling = torch.zeros(2, dtype=torch.double)
    for _ in range(_MAX_NEWTON_STEPS):
        hessian = torch.autograd.functional.hessian(loss, scaling)
        step = torch.linalg.solve(hessian, torch.autograd.functional.jacobian(loss, scaling))
        step *= _MAX_STEP_NORM / max(_MAX_STEP_NORM, float(step.norm()))
        scaling = scaling - step
        if step.norm() < 1e-6:
            break
    # If most rows are misclassified, the best slope is negative, and that would reverse the ranking of the labels.
    return torch.stack([scaling[0].clamp(min=0.1), scaling[1]])


def threshold(familiarities: Tensor, share: float) -> float:
    """Return a value that at most `share` of new in-scope inputs fall below, given a sorted sample of such inputs."""
    n_rows = len(familiarities)
    if not share or n_rows < 3:
        return -math.inf
    # This is the conformal rank minus its standard error, because `share` is an upper limit, and new inputs are seldom
    # more familiar than the calibration rows.
    rank = int(share * (n_rows + 1) - math.sqrt(n_rows * share * (1 - share)))
    if rank > 0:
        return float(familiarities[rank - 1])
    # The sample is too small to reach that quantile, so extrapolate with a normal distribution.
    std = float(familiarities.std()) * (1 + 3 / n_rows)  # widened by about as much as Student's t would be
    return min(float(familiarities[0]), float(familiarities.mean()) + NormalDist().inv_cdf(share) * std)
