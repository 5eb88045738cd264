"""Computes one step's gradient, which does not depend on how rows are split among micro-batches or processes."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.errors import OutOfMemoryError, is_out_of_memory
from everlearn.methods.base import Method
from everlearn.models.tokens import Row
from everlearn.training.migu import Migu

log = logging.getLogger(__name__)


def compute_gradient(method: Method, parameters: Sequence[Tensor], rows: Sequence[Row]) -> dict[str, Tensor]:
    """Set each parameter's `grad` for the mean loss over the rows' answer tokens, plus the method's penalty.

    Returns the loss, the penalty and the norm of the penalty's gradient. If the device runs out of memory, the
    micro-batch size is halved, for later steps too, and the step is tried again.
    """
    backbone = method.backbone
    while True:
        try:
            return _accumulate_gradient(method, parameters, rows)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            longest = method.added_tokens + max(len(row.prompt) + len(row.answer) for row in rows)
            # A sharded model cannot retry: the other processes are still waiting in the pass that failed here.
            if backbone.sharded or backbone.micro_tokens <= min(len(row.prompt) for row in rows):
                raise OutOfMemoryError from None
            backbone.micro_tokens = min(backbone.micro_tokens, longest * len(rows)) // 2
            log.warning("Out of memory: continuing with micro-batches of %d tokens.", backbone.micro_tokens)


def _accumulate_gradient(method: Method, parameters: Sequence[Tensor], rows: Sequence[Row]) -> dict[str, Tensor]:
    for parameter in parameters:
        parameter.grad = None
    migu = Migu(method) if _uses_migu(method) else None
    loss, penalty, penalty_norm = torch.zeros(3, device=method.backbone.device)
    if (penalty_term := method.penalty()) is not None:
        # Every process computes the same penalty, and the gradients are summed over the processes below.
        (penalty_term / distributed.size()).backward()
        penalty = penalty_term.detach()
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        penalty_norm = torch.nn.utils.get_total_norm(grads) * distributed.size()
    answer_tokens = sum(len(row.targets) for row in rows)
    for batch, is_real in _micro_batches(method, rows):
        weight = 1 / answer_tokens if is_real else 0.0
        with migu.watching() if migu and is_real else nullcontext():
            batch_loss = method.loss(batch) * weight
        batch_loss.backward()
        loss = loss + batch_loss.detach()
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    distributed.add_up([loss, *(parameter.grad for parameter in parameters)])
    if migu:
        migu.mask_gradients()
    return {"loss": loss, "penalty": penalty, "penalty_grad_norm": penalty_norm}


def _uses_migu(method: Method) -> bool:
    """MIGU masks gradients from the second stage that trains the same weights."""
    if not method.options.migu:
        return False
    if method.traits.isolated:  # each task has its own weights, so other tasks' stages do not count
        return method.tasks.count(method.tasks[-1]) > 1
    return len(method.tasks) > 1


def _micro_batches(method: Method, rows: Sequence[Row]) -> list[tuple[list[Row], bool]]:
    """Return this process's micro-batches, each with a flag that is False for a dummy batch.

    A sharded model must run the same number of passes on every process, so dummy batches make up the difference.
    """
    backbone = method.backbone
    by_length = sorted(rows, key=lambda row: len(row.prompt) + len(row.answer))
    local_rows = by_length[distributed.rank() :: distributed.size()]
    if _uses_migu(method):  # it watches every token of every row, so no prefix is shared
        grouped = backbone.batches(local_rows, training=True, added=method.added_tokens)
    else:
        grouped = backbone.logits_batches(local_rows, method.added_tokens)
    batches = [([local_rows[index] for index in indices], True) for indices in grouped]
    if backbone.sharded:
        n_dummies = max(distributed.gather(len(batches))) - len(batches)
        batches += [(by_length[:1], False)] * n_dummies
    return batches
