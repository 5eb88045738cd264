"""One step's gradient. It is the same however the rows are cut into micro-batches or dealt to processes."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.errors import OutOfMemoryError, is_out_of_memory
from everlearn.methods.base import Method
from everlearn.models import Row
from everlearn.training.migu import Migu

log = logging.getLogger(__name__)


def compute_gradient(method: Method, parameters: Sequence[Tensor], rows: Sequence[Row]) -> dict[str, Tensor]:
    """Set each parameter's `grad` for the mean loss over the rows' answer tokens, plus the penalty."""
    backbone = method.backbone
    while True:
        try:
            return _attempt(method, parameters, rows)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            longest = method.added_tokens + max(len(row.prompt) + len(row.answer) for row in rows)
            # The other processes of a sharded model would wait for ever in the pass that failed here.
            if backbone.sharded or backbone.micro_tokens <= min(len(row.prompt) for row in rows):
                raise OutOfMemoryError from None
            backbone.micro_tokens = min(backbone.micro_tokens, longest * len(rows)) // 2
            log.warning("Out of memory: going on with micro-batches of %d tokens.", backbone.micro_tokens)


def _attempt(method: Method, parameters: Sequence[Tensor], rows: Sequence[Row]) -> dict[str, Tensor]:
    for parameter in parameters:
        parameter.grad = None
    # Where each task has its own weights, other tasks must not change how it is trained.
    stages = method.tasks.count(method.tasks[-1]) if method.traits.isolated else len(method.tasks)
    migu = Migu(method) if method.options.migu and stages > 1 else None
    loss, penalty, penalty_norm = torch.zeros(3, device=method.backbone.device)
    if (term := method.penalty()) is not None:
        # Every process adds its share, so that after the sum all hold the very same gradient.
        (term / distributed.size()).backward()
        penalty = term.detach()
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        penalty_norm = torch.nn.utils.get_total_norm(grads) * distributed.size()
    answer_tokens = sum(len(row.targets) for row in rows)
    for batch, real in _micro_batches(method, rows):
        with migu.watching() if migu and real else nullcontext():
            part = method.loss(batch) * (real / answer_tokens)
        part.backward()
        loss = loss + part.detach()
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    distributed.add_up([loss, *(parameter.grad for parameter in parameters)])
    if migu:
        migu.mask_gradients()
    return {"loss": loss, "penalty": penalty, "penalty_grad_norm": penalty_norm}


def _micro_batches(method: Method, rows: Sequence[Row]) -> list[tuple[list[Row], bool]]:
    """This process's batches, each with whether it counts. A sharded model runs as many on every process."""
    backbone = method.backbone
    by_length = sorted(rows, key=lambda row: len(row.prompt) + len(row.answer))
    mine = by_length[distributed.rank() :: distributed.size()]
    batches = [
        ([mine[index] for index in batch], True)
        for batch in backbone.batches(mine, training=True, added=method.added_tokens)
    ]
    if backbone.sharded:
        batches += [(by_length[:1], False)] * (max(distributed.gather(len(batches))) - len(batches))
    return batches
