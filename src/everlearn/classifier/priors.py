"""Corrects the scores of ridge regression for class imbalance."""

from typing import NamedTuple

import torch
from torch import Tensor

_RARE_LABEL_ROWS = 50  # a label with this many rows is boosted √2 times as much as a very common one


class PriorCorrection(NamedTuple):
    """An affine map. The corrected scores are `scores @ mixing.T + offsets`."""

    mixing: Tensor  # (labels, labels)
    offsets: Tensor  # (labels,)


def boost_rare_labels(counts: Tensor) -> PriorCorrection:
    """Scale up the scores of labels with few rows, which the penalty shrinks most. The mean scale over rows is 1."""
    boost = (1 + _RARE_LABEL_ROWS / counts).sqrt()
    return PriorCorrection(torch.diag(boost * counts.sum() / (boost * counts).sum()), torch.zeros_like(counts))


def nearest_centroid(centroids: Tensor) -> PriorCorrection:
    """Give the top score to the label whose centroid is nearest to a row's scores.

    `centroids` is (labels, labels), and holds the mean scores of each label's rows. Where labels overlap, ridge
    regression biases the scores towards each label's share of the rows. A rare label then seldom has the top score, and
    nor does one that lies between two others, such as three stars of five. The centroids have the same bias, so it
    cancels.
    """
    n_labels, centre = len(centroids), centroids.mean(dim=0)
    centred = centroids - centre
    # With this scale, and the mean score added back, evenly spread labels keep their scores up to a shared constant.
    scale = (centred.square().sum() / (n_labels - 1)).sqrt().clamp(min=1e-3)
    offsets = -(centred @ centre + centred.square().sum(dim=1) / 2) / scale
    return PriorCorrection(centred / scale + 1 / n_labels, offsets - offsets.mean())
