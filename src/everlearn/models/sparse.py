"""A ReLU feed-forward layer that skips its inactive hidden units, which are over 90% of them in a trained T5.

Only the up projection of the forward pass has to be dense. The down projection and the backward pass use
`embedding_bag` over the active units, except that in bf16 the down projection's backward pass is faster dense.

Sparse activations are stored as in a CSR matrix: `values`, their hidden `units`, and each token's offset in `starts`.

"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from everlearn.models.dropout import drop

_CHUNK_TOKENS = 1024  # so that the dense product is searched while it is still in the CPU's cache


def store_column_major(down: nn.Linear) -> None:
    """Make each hidden unit's column of the weight contiguous in memory. Its shape and values do not change."""
    down.weight.data = down.weight.data.T.contiguous().T


def relu_feed_forward(x: Tensor, up: Tensor, down: Tensor, dropout: float = 0.0) -> Tensor:
    """Compute relu(x·upᵀ)·downᵀ for x of shape (tokens, width), on the CPU. In bf16, the weights must be frozen."""
    values, units, starts = _UpProjection.apply(x, up)
    values = drop(values, dropout)
    if x.dtype == torch.bfloat16:
        return _DownProjection.apply(values, units, starts, down.T.contiguous())
    return embedding_bag(units, down.T.contiguous(), starts, mode="sum", per_sample_weights=values)


class _DownProjection(torch.autograd.Function):
    """Runs `embedding_bag` with a dense backward pass, which in bf16 is faster than its own sparse one."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, units: Tensor, starts: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(units, starts, weight)
        return embedding_bag(units, weight, starts, mode="sum", per_sample_weights=values.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        units, starts, weight = ctx.saved_tensors
        return (gradient @ weight.T)[_token_indices(units, starts), units], None, None, None


class _UpProjection(torch.autograd.Function):
    """Computes relu(x·upᵀ) in sparse form: `values`, `units` and `starts`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, flat_indices = [], []
        for offset in range(0, len(x), _CHUNK_TOKENS):
            dense = (x[offset : offset + _CHUNK_TOKENS] @ up.T).flatten()
            # numpy searches several times as fast as torch. It has no bf16, but viewed as int16 the sign is kept.
            signed = dense.view(torch.int16) if dense.dtype == torch.bfloat16 else dense
            active = torch.from_numpy(np.flatnonzero(signed.numpy() > 0))
            values.append(dense[active])
            flat_indices.append(active + offset * len(up))
        flat = torch.cat(flat_indices)
        units, starts = flat % len(up), torch.searchsorted(flat, torch.arange(len(x)) * len(up))
        ctx.save_for_backward(x if up.requires_grad else None, up, units, starts)
        return torch.cat(values), units, starts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, Tensor | None]:
        x, up, units, starts = ctx.saved_tensors
        x_gradient = embedding_bag(units, up, starts, mode="sum", per_sample_weights=gradient)
        if x is None:
            return x_gradient, None
        # The same sum with the roles swapped: each unit adds up the tokens that it was active on.
        sorted_units, order = units.sort(stable=True)
        tokens, unit_starts = (
            _token_indices(units, starts)[order],
            torch.searchsorted(sorted_units, torch.arange(len(up))),
        )
        return x_gradient, embedding_bag(tokens, x, unit_starts, mode="sum", per_sample_weights=gradient[order])


def _token_indices(units: Tensor, starts: Tensor) -> Tensor:
    """Return the index of the token that each sparse entry belongs to."""
    return torch.repeat_interleave(starts.diff(append=torch.tensor([len(units)])))
