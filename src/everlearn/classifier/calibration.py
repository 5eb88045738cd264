"""From a head's scores to probabilities, and to a threshold under which it abstains."""

import math
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

CALIBRATION_ROWS = 800
_SHARE = 0.2
# A Gaussian prior on the slope and the offset. It decides where there are few rows, or none of them is wrong.
_PRIOR = {False: ((15.0, 0.0), (8.0, 1.0)), True: ((15.0, -6.0), (8.0, 4.0))}  # by `multilabel`: means, deviations
_NEWTON_STEPS = 50


def is_calibration_row(fraction: float, rows: int, most: float = CALIBRATION_ROWS) -> bool:
    """Whether the row whose hash is `fraction` calibrates a head of `rows`. No order of learning changes that."""
    return fraction < min(_SHARE, most / rows)


def probabilities(scores: Tensor, scaling: Tensor, multilabel: bool) -> Tensor:
    logits = scaling[0] * scores + scaling[1]
    return logits.sigmoid() if multilabel else logits.softmax(dim=1)


def fit_scaling(scores: Tensor, truth: Tensor, multilabel: bool) -> Tensor:
    """A slope and an offset for all labels: Platt's where a row has `multilabel`, and otherwise a temperature."""
    mean, deviation = torch.tensor(_PRIOR[multilabel], dtype=torch.double)

    def loss(scaling: Tensor) -> Tensor:
        entropy = functional.binary_cross_entropy_with_logits if multilabel else functional.cross_entropy
        prior = ((scaling - mean) / deviation).square().sum() / 2
        return entropy(scaling[0] * scores + scaling[1], truth, reduction="sum") + prior

    scaling = torch.zeros(2, dtype=torch.double)
    for _ in range(_NEWTON_STEPS if len(scores) else 0):
        hessian = torch.autograd.functional.hessian(loss, scaling)
        step = torch.linalg.solve(hessian, torch.autograd.functional.jacobian(loss, scaling))
        step *= 4 / max(4.0, float(step.norm()))  # a full step from far away can overshoot
        scaling = scaling - step
        if step.norm() < 1e-6:
            break
    # Rows that are mostly wrong would give a negative slope, which turns the order of the labels round.
    return torch.stack([scaling[0].clamp(min=0.1), scaling[1]]) if len(scores) else mean


def threshold(familiarities: Tensor, share: float) -> float:
    """What at most `share` of fresh in-scope rows fall below, going by these sorted ones."""
    count = len(familiarities)
    if not share or count < 3:
        return -math.inf
    # The conformal rank, less its standard error: `share` is an upper limit, and fresh rows are seldom more familiar.
    if (rank := int(share * (count + 1) - math.sqrt(count * share * (1 - share)))) > 0:
        return float(familiarities[rank - 1])
    spread = float(familiarities.std()) * (1 + 3 / count)  # about as Student's t widens it
    return min(float(familiarities[0]), float(familiarities.mean()) + NormalDist().inv_cdf(share) * spread)
