"""Cross-entropy against sparse targets, without a float32 copy of all the logits.

With long answers and a large vocabulary, the usual way holds four such copies, and writing them is slow.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from everlearn.models.tokens import Row

_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**26  # logits that are processed at once. On a CPU, they then stay in the cache
_MIN_EXPONENT = -40.0  # smaller probabilities add nothing, and a CPU is very slow with the denormal ones


def summed_cross_entropy(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """Sum the loss over the rows' target tokens, with each row's weight and soft targets.

    `logits` has the shape (targets, vocabulary) and any floating-point type.
    """
    terms, start = [], 0
    for row in rows:
        # A hard target is a distribution on one token.
        ids, probabilities = row.soft_targets or (torch.tensor(row.targets)[:, None], torch.ones(len(row.targets), 1))
        positions = torch.arange(start, start + len(ids))[:, None].expand_as(ids)
        terms.append((positions.flatten(), ids.flatten(), row.weight * probabilities.flatten()))
        start += len(ids)
    positions, ids, weights = (torch.cat(parts) for parts in zip(*terms, strict=True))
    # Soft targets may list a token twice, so its weights are added up.
    indices, inverse = (positions * logits.shape[1] + ids.long()).unique(return_inverse=True)
    parts = (
        indices // logits.shape[1],
        indices % logits.shape[1],
        torch.zeros(len(indices)).index_add(0, inverse, weights),
    )
    return _CrossEntropy.apply(logits, *(part.to(logits.device) for part in parts))


class _CrossEntropy(torch.autograd.Function):
    """Computes −Σ weights · log softmax(logits)[positions, ids]. No pair of indices may occur twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, positions: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        n_rows = max(1, (_CPU_CHUNK if logits.device.type == "cpu" else _GPU_CHUNK) // logits.shape[1])
        # The gradient is a position's total weight times its probabilities, less the weight of each target.
        totals = weights.new_zeros(len(logits)).index_put_((positions,), weights, accumulate=True)
        gradient, log_sums = torch.empty_like(logits), []
        for chunk, total, output in zip(*(part.split(n_rows) for part in (logits, totals, gradient)), strict=True):
            exponentials = chunk.to(torch.float32, copy=True)
            largest = exponentials.amax(dim=1, keepdim=True)
            sums = exponentials.sub_(largest).clamp_(min=_MIN_EXPONENT).exp_().sum(dim=1, keepdim=True)
            output.copy_(exponentials.mul_(total[:, None] / sums))
            log_sums.append(torch.cat([largest, sums.log()], dim=1))
        largest, log_sum = torch.cat(log_sums)[positions].unbind(dim=1)
        log_probabilities = logits[positions, ids].float() - largest - log_sum
        # These differences are small where the model is right, so they must be taken before rounding to bf16.
        gradient[positions, ids] = (totals[positions] * log_probabilities.exp() - weights).to(gradient.dtype)
        ctx.save_for_backward(gradient)
        return -(weights * log_probabilities).sum()

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * loss_gradient, None, None, None
