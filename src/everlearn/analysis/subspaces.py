"""The spectrum of one update, its effective rank, and how alike two updates' output directions are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from everlearn.components.adapters import Factors, concatenate
from everlearn.methods import cp_rank

DIRECTIONS = 8
"""Compared for each update. A full-rank update's span is everything, so only its leading part can differ."""


class Spectrum(NamedTuple):
    values: Tensor  # (rank,), largest first, none of them zero
    directions: Tensor  # (d_out, DIRECTIONS): the leading left singular vectors, then columns of zeros


def spectrum(update: Factors | Tensor, minus: Factors | Tensor | None = None) -> Spectrum:
    """Of `update − minus`. Both are (d_out, d_in) matrices, or both factors, which are never multiplied."""
    if isinstance(update, Factors):
        assert not isinstance(minus, Tensor)
        both = update if minus is None else concatenate([update, Factors(minus.A, -minus.B)])
        A, B = (factor.detach().cpu().double() for factor in both)
        Q, R = torch.linalg.qr(B)
        U, values, _ = torch.linalg.svd(R @ torch.linalg.qr(A.T).R.T, full_matrices=False)
        # Frozen parts cancel only up to rounding, which is relative to their size and not the difference's.
        U, noise = Q @ U[:, :DIRECTIONS], 1e-12 * A.norm() * B.norm()
    else:
        assert not isinstance(minus, Factors)
        matrix = (update if minus is None else update - minus).detach().cpu().double()
        U, values, _ = torch.linalg.svd(matrix, full_matrices=False)
        noise = 1e-12 * values[0]
    values = values[values > noise]
    directions = torch.zeros(len(U), DIRECTIONS)
    count = min(len(values), DIRECTIONS)
    directions[:, :count] = U[:, :count]
    return Spectrum(values, directions)


def effective_rank(values: Tensor, share: float = 0.9) -> int:
    """The fewest of these descending singular values that hold `share` of Σσ². It is 0 for no update."""
    energy = values.double().square().cumsum(dim=0)
    return int((energy < (share - 1e-12) * energy[-1]).sum()) + 1 if energy.any() else 0


def similarity(spectra: Sequence[Sequence[Spectrum]]) -> dict[str, Any]:
    """Of `spectra[task][layer]`, as means over the layers that both tasks changed. NaN where there is none.

    `phi` is ‖UaᵀUb‖² / min(ranks), `chance` its expectation for random subspaces of those ranks, and
    `cosines[a][b]` is |UaᵀUb|.
    """
    phi, chance, cosines, cosine_chance = [], [], [], []
    for layer in zip(*spectra, strict=True):
        U = torch.stack([one.directions for one in layer])  # (tasks, d_out, DIRECTIONS)
        real, size = U.any(dim=1), U.shape[1]
        ranks = real.sum(dim=1)
        changed = (ranks[:, None] > 0) & (ranks > 0)
        phi.append(cp_rank.similarity(U[:, None], U[None]).where(changed, math.nan))
        chance.append((torch.maximum(ranks[:, None], ranks) / size).where(changed, math.nan))
        both = real[:, None, :, None] & real[None, :, None, :]
        cosines.append(torch.einsum("adi,bdj->abij", U, U).abs().where(both, math.nan))
        # E|cos| of two random directions, which is about √(2 / (π·size)).
        mean_cosine = math.exp(math.lgamma(size / 2) - math.lgamma((size + 1) / 2)) / math.sqrt(math.pi)
        cosine_chance.append(torch.tensor(mean_cosine))
    named = {"phi": phi, "chance": chance, "cosines": cosines, "cosine_chance": cosine_chance}
    return {name: torch.stack(by_layer).nanmean(dim=0).tolist() for name, by_layer in named.items()}
