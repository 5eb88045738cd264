"""Correcting ridge's scores for how common each label is. Each correction is `scores @ mixing.T + offsets`."""

from typing import NamedTuple

import torch
from torch import Tensor

_RARE = 50  # rows


class Correction(NamedTuple):
    mixing: Tensor  # (labels, labels)
    offsets: Tensor  # (labels,)


def boost_rare_labels(counts: Tensor) -> Correction:
    """Ridge shrinks the scores of a label that has few rows, so they are scaled back up. Their mean scale is 1."""
    boost = (1 + _RARE / counts).sqrt()
    return Correction(torch.diag(boost * counts.sum() / (boost * counts).sum()), torch.zeros_like(counts))


def nearest_centroid(centroids: Tensor) -> Correction:
    """The top label becomes the one whose centroid, the mean scores of its own rows, is nearest to a row's scores.

    Where labels overlap, ridge's scores lean towards each label's share of the rows. A rare label then seldom has the
    top score, and nor does one that lies between two others, such as three stars of five. The centroids lean the same
    way, so that cancels.
    """
    count, centre = len(centroids), centroids.mean(dim=0)
    spokes = centroids - centre
    # With this scale, and the mean score added back, evenly spread labels keep their scores, up to one constant.
    scale = (spokes.square().sum() / (count - 1)).sqrt().clamp(min=1e-3)
    offsets = -(spokes @ centre + spokes.square().sum(dim=1) / 2) / scale
    return Correction(spokes / scale + 1 / count, offsets - offsets.mean())
