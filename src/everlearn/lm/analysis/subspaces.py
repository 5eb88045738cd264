"""The singular values of a weight update, its effective rank, and the similarity of two updates' subspaces."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from everlearn.components.adapters import Factors, concatenate
from everlearn.methods import cp_rank

DIRECTIONS = 8
"""The number of leading singular vectors that are compared. Whole spans would be equal for any full-rank updates."""


class Spectrum(NamedTuple):
    values: Tensor  # (rank,), largest first, none of them zero
    directions: Tensor  # (d_out, DIRECTIONS): the leading left singular vectors, then columns of zeros


def spectrum(update: Factors | Tensor, minus: Factors | Tensor | None = None) -> Spectrum:
    """Return the SVD of `update − minus`. Both are (d_out, d_in) matrices, or both are low-rank factors.

    Factors are never multiplied out: QR decompositions reduce the SVD to that of a (rank, rank) matrix.
    """
    if isinstance(update, Factors):
        assert not isinstance(minus, Tensor)
        difference = update if minus is None else concatenate([update, Factors(minus.A, -minus.B)])
        A, B = (factor.detach().cpu().double() for factor in difference)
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
    """Return the smallest number of singular values, largest first, that hold `share` of Σσ². It is 0 for no update."""
    energy = values.double().square().cumsum(dim=0)
    return int((energy < (share - 1e-12) * energy[-1]).sum()) + 1 if energy.any() else 0


def similarity(spectra: Sequence[Sequence[Spectrum]]) -> dict[str, Any]:
    """Compare each pair of tasks in `spectra[task][layer]`, averaging over the layers that both changed (NaN if none).

    `phi` is ‖UaᵀUb‖² / min(ranks), `chance` its expectation for random subspaces of those ranks, and
    `cosines[a][b]` is |UaᵀUb|.
    """
    phi, chance, cosines, cosine_chance = [], [], [], []
    for layer in zip(*spectra, strict=True):
        U = torch.stack([update.directions for update in layer])  # (tasks, d_out, DIRECTIONS)
        nonzero, d_out = U.any(dim=1), U.shape[1]
        ranks = nonzero.sum(dim=1)
        changed = (ranks[:, None] > 0) & (ranks > 0)
        phi.append(cp_rank.similarity(U[:, None], U[None]).where(changed, math.nan))
        chance.append((torch.maximum(ranks[:, None], ranks) / d_out).where(changed, math.nan))
        both_nonzero = nonzero[:, None, :, None] & nonzero[None, :, None, :]
        cosines.append(torch.einsum("adi,bdj->abij", U, U).abs().where(both_nonzero, math.nan))
        # E|cos| of two random directions, which is about √(2 / (π·d_out)).
        mean_cosine = math.exp(math.lgamma(d_out / 2) - math.lgamma((d_out + 1) / 2)) / math.sqrt(math.pi)
        cosine_chance.append(torch.tensor(mean_cosine))
    measures = {"phi": phi, "chance": chance, "cosines": cosines, "cosine_chance": cosine_chance}
    return {name: torch.stack(by_layer).nanmean(dim=0).tolist() for name, by_layer in measures.items()}
