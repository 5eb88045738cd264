"""Low-rank adapters. Each takes a frozen layer's input and output, and returns the adapted output."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from everlearn.models.dropout import drop
from everlearn.models.layers import Layer, weight_flops

T = TypeVar("T")


class Factors(NamedTuple):
    """Holds the factors of one layer's update B·A. Any scale is already in B."""

    A: Tensor  # (rank, d_in)
    B: Tensor  # (d_out, rank)


def concatenate(parts: Sequence[Factors]) -> Factors:
    """Join factors along the rank, which gives the factors of the sum of their updates."""
    return Factors(torch.cat([part.A for part in parts]), torch.cat([part.B for part in parts], dim=1))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items that have equal keys, in order of first appearance.

    Penalties use this to stack the layers of one shape, and handle them in one batched product.
    """
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def add_product(output: Tensor, hidden: Tensor, B: Tensor, scale: float = 1.0) -> Tensor:
    """Compute output + scale·hidden·Bᵀ in one pass over the output."""
    up = B.to(hidden.dtype).T
    if up.requires_grad and torch.is_grad_enabled():
        up = up.contiguous()  # a CPU computes the gradient several times as fast in this layout
    return torch.addmm(output.flatten(0, -2), hidden.flatten(0, -2), up, alpha=scale).view_as(output)


def project(x: Tensor, A: Tensor) -> Tensor:
    """Compute x·Aᵀ in the dtype of x."""
    return nn.functional.linear(x, A.to(x.dtype))


class Lora(nn.Module):
    """Adds scale·B·A·x for the task being learned, on top of the frozen updates of earlier tasks."""

    def __init__(self, layer: Layer, scale: float, dropout: float) -> None:
        super().__init__()
        self.layer, self.scale, self.dropout = layer, scale, dropout
        self.A = nn.Parameter(torch.empty(0, layer.d_in))
        self.B = nn.Parameter(torch.empty(layer.d_out, 0))
        # The factors of all earlier tasks, concatenated so that any number of tasks costs two products. They are
        # not saved from here: loading a learner restores each stage in turn and freezes it again.
        self.earlier: Factors | None = None

    def reset(self, rank: int) -> None:
        """Start again with a random A and B = 0. A is drawn on the CPU, so a seed gives the same A on any device."""
        bound = 1 / math.sqrt(self.layer.d_in)
        self.assign(torch.empty(rank, self.layer.d_in).uniform_(-bound, bound), torch.zeros(self.layer.d_out, rank))

    def assign(self, A: Tensor, B: Tensor) -> None:
        """Replace the parameters with copies of A and B, which may have a different rank."""
        self.A, self.B = (nn.Parameter(factor.to(self.A).clone()) for factor in (A, B))

    def update(self) -> Factors:
        """Return the newest task's factors, detached and scaled, without the ranks whose row of A is zero."""
        used = self.A.detach().any(dim=1)
        return Factors(self.A.detach()[used], self.scale * self.B.detach()[:, used])

    def total(self) -> Factors:
        """Return the factors of all tasks together."""
        return concatenate([self.earlier, self.update()]) if self.earlier else self.update()

    def freeze(self) -> None:
        """Add the newest update to `earlier`. Call `reset` or `assign` next, or it is applied twice."""
        self.earlier = self.total()

    def flops(self) -> int:
        """Return the operations of a training pass for one token. Ranks that are not in use do not count."""
        pairs = zip(self.update(), (self.A, self.B), strict=True)
        newest = sum(weight_flops(factor.numel(), parameter.requires_grad) for factor, parameter in pairs)
        return newest + sum(weight_flops(factor.numel(), False) for factor in self.earlier or ())

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        if self.training:
            x = drop(x, self.dropout)  # the frozen and the new factors share one mask, as in O-LoRA
        if self.earlier is not None:
            output = add_product(output, project(x, self.earlier.A), self.earlier.B)
        return add_product(output, project(x, self.A), self.B, self.scale)


@dataclass
class Selection:
    """Says which tasks' adapters are active. All the layers of a model share one instance."""

    tasks: Sequence[Hashable] = ()
    weights: Tensor | None = None
    """The weight of each active adapter for each row, (rows, tasks). None means that all weights are 1."""


class SelectedLora(Lora):
    """Keeps separate factors for each task, and applies those that the `Selection` names."""

    def __init__(self, layer: Layer, scale: float, dropout: float, selection: Selection) -> None:
        super().__init__(layer, scale, dropout)
        self.selection = selection
        self.finished: dict[Hashable, Factors] = {}
        self.newest: Hashable = None

    def begin(self, task: Hashable, rank: int) -> None:
        """Freeze the newest task's factors and start training `task`, from its earlier factors if it has any."""
        if self.newest is not None:
            self.finished[self.newest] = self.update()
        self.newest = task
        if task in self.finished:
            self.start_from(task)
            del self.finished[task]
        else:
            self.reset(rank)

    def start_from(self, task: Hashable) -> None:
        """Initialise the trainable factors with a copy of a finished task's."""
        self.assign(self.finished[task].A, self.finished[task].B / self.scale)

    def factors_of(self, task: Hashable) -> Factors:
        """Return a finished task's frozen factors, or else the trainable ones."""
        return self.finished[task] if task in self.finished else Factors(self.A, self.scale * self.B)

    def flops(self) -> int:
        frozen = [factor for task in self.selection.tasks for factor in self.finished.get(task, ())]
        return super().flops() + sum(weight_flops(factor.numel(), False) for factor in frozen)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        if not self.selection.tasks:
            return output
        if self.training:
            x = drop(x, self.dropout)
        parts = [self.factors_of(task) for task in self.selection.tasks]
        A, B = parts[0] if len(parts) == 1 else concatenate(parts)
        if not len(A):  # rank 0: these tasks did not adapt this layer
            return output
        hidden = project(x, A)
        if (weights := self.selection.weights) is not None:
            rank_weights = torch.cat([weights[:, [i]].expand(-1, len(part.A)) for i, part in enumerate(parts)], dim=1)
            # A row's tokens are contiguous, even if beam search repeats rows, a mixture of experts flattens them
            # or DeepSeek adds an axis. So this shape, (rows, tokens, rank), fits them all.
            hidden = hidden.reshape(len(weights), -1, len(A)) * rank_weights[:, None].to(hidden.dtype)
        return add_product(output, hidden, B)
