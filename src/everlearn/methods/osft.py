"""OSFT, orthogonal subspace fine-tuning (Nayak et al. 2025).

The choice of what to freeze follows PEFT, and the projections follow the authors' later trainer.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import add_product, project
from everlearn.components.moments import to_float64
from everlearn.config import option
from everlearn.methods.base import Method, Options, Traits
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

_MAX_FROZEN = 0.8  # so that a late task has something left to train


@dataclass(frozen=True, kw_only=True)
class OsftOptions(Options):
    frozen: float = option(0.5, "fraction of each weight's singular values that are frozen", low=0, high=1)
    rise: float = option(0.1, "increase in the frozen fraction with each later task, up to 0.8", low=0, high=1)


class MinorFactors(nn.Module):
    """Trains the part U·S·Vᵀ of a layer's weight that has the smallest singular values.

    That part is subtracted from the weight, which holds only the frozen leading part until the task ends.
    """

    leading_U: Tensor
    leading_V: Tensor

    def __init__(self, layer: Layer, n_frozen: int) -> None:
        super().__init__()
        weight = _weight_matrix(layer)
        U, S, Vh = (part.to(weight).contiguous() for part in torch.linalg.svd(to_float64(weight), full_matrices=False))
        distributed.broadcast([U, S, Vh])
        self.U, self.S, self.V = (nn.Parameter(part[..., n_frozen:].contiguous().clone()) for part in (U, S, Vh.T))
        self.register_buffer("leading_U", U[:, :n_frozen].contiguous())
        self.register_buffer("leading_V", Vh.T[:, :n_frozen].contiguous())
        weight -= self.product()

    def product(self) -> Tensor:
        return self.U * self.S @ self.V.T

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        return add_product(output, project(x, self.V.T), self.U * self.S)

    def project_out_leading(self, U: Any, V: Any) -> None:
        """Remove the span of the leading singular vectors, in place, from the factors or from their gradients."""
        U.addmm_(self.leading_U, self.leading_U.T @ U, alpha=-1)
        V.addmm_(self.leading_V, self.leading_V.T @ V, alpha=-1)


class Osft(Method):
    """Fine-tunes every linear layer, but only outside the span of its leading singular vectors."""

    Options = OsftOptions
    mergeable = True
    traits = Traits(trains="weights")
    search = {"lr_scale": (1.0, 0.3, 3.0), "frozen": (0.5, 0.8, 0.2)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.minors: Any = nn.ModuleList()
        """One `MinorFactors` for each layer during training, and empty between tasks."""
        for index, layer in enumerate(backbone.all_layers):
            backbone.attach(layer, partial(self._adapt, index))

    def _adapt(self, index: int, x: Tensor, output: Tensor) -> Tensor:
        return self.minors[index](x, output) if self.minors else output

    def learning_rate(self) -> float:
        """Use one rule for all model families, since singular vectors have norm 1 in any model.

        The paper's rate for t5-large is also the best on t5-small.
        """
        return self._scale_to_width(5e-5, 1024)

    def begin_task(self, rows: list[Row]) -> None:
        # Not in `add_task`, so that loading a learner computes no SVD.
        self.minors = nn.ModuleList(MinorFactors(layer, self._n_frozen(layer)) for layer in self.backbone.all_layers)

    def before_step(self) -> None:
        for minor in self.minors:
            minor.project_out_leading(minor.U.grad, minor.V.grad)

    def after_step(self, step: int, steps: int) -> None:
        """Project again, because Adam's per-entry scaling moves the step back into the frozen subspace."""
        for minor in self.minors:
            minor.project_out_leading(minor.U, minor.V)

    def end_task(self, rows: list[Row]) -> None:
        for layer, minor in zip(self.backbone.all_layers, self.minors, strict=True):
            _weight_matrix(layer).add_(minor.product())
        self.minors = nn.ModuleList()

    def state(self) -> dict[str, Tensor]:
        return super().state() | {layer.name: layer.module.weight for layer in self.backbone.all_layers}

    def trainable_count(self) -> int:
        sizes = ((layer.d_in, layer.d_out, self._n_frozen(layer)) for layer in self.backbone.all_layers)
        return sum((min(d_in, d_out) - n_frozen) * (d_in + d_out + 1) for d_in, d_out, n_frozen in sizes)

    def _n_frozen(self, layer: Layer) -> int:
        """Return how many of the layer's singular values the newest task freezes. At least one stays trainable."""
        rank, initial = min(layer.d_in, layer.d_out), self.options.frozen
        fraction = max(initial, min(initial + self.options.rise * (len(self.tasks) - 1), _MAX_FROZEN))
        return min(int(fraction * rank), rank - 1)


def _weight_matrix(layer: Layer) -> Tensor:
    """Return a view of the layer's weight with the shape (d_out, d_in)."""
    return layer.module.weight.detach().T if layer.transposed else layer.module.weight.detach()
