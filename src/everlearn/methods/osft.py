"""OSFT (Nayak et al. 2025), with PEFT's choice of what is frozen and the projections of its authors' later trainer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import add_product, project
from everlearn.components.moments import precise
from everlearn.config import option
from everlearn.methods.base import Method, Options, Traits
from everlearn.models import Generator, Layer, Row

_MOST_FROZEN = 0.8  # so that a late task has something left to train


@dataclass(frozen=True, kw_only=True)
class OsftOptions(Options):
    frozen: float = option(0.5, "share of each weight's singular values that a task may not change", low=0, high=1)
    rise: float = option(0.1, "what each later task adds to that share, until it is 0.8", low=0, high=1)


class Minor(nn.Module):
    """The minor singular triplets of a layer, while they train. Its own weight then holds only the leading ones."""

    leading_U: Tensor
    leading_V: Tensor

    def __init__(self, layer: Layer, frozen: int) -> None:
        super().__init__()
        weight = _matrix(layer)
        U, S, Vh = (part.to(weight).contiguous() for part in torch.linalg.svd(precise(weight), full_matrices=False))
        distributed.agree([U, S, Vh])
        self.U, self.S, self.V = (nn.Parameter(part[..., frozen:].contiguous().clone()) for part in (U, S, Vh.T))
        self.register_buffer("leading_U", U[:, :frozen].contiguous())
        self.register_buffer("leading_V", Vh.T[:, :frozen].contiguous())
        weight -= self.product()

    def product(self) -> Tensor:
        return self.U * self.S @ self.V.T

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        return add_product(output, project(x, self.V.T), self.U * self.S)

    def keep_out(self, U: Any, V: Any) -> None:
        """Take the leading vectors' spans out of the factors, or out of their gradients."""
        U.addmm_(self.leading_U, self.leading_U.T @ U, alpha=-1)
        V.addmm_(self.leading_V, self.leading_V.T @ V, alpha=-1)


class Osft(Method):
    """Every linear layer is fine-tuned, but only outside the span of its leading singular vectors."""

    Options = OsftOptions
    mergeable = True
    traits = Traits(trains="weights")
    search = {"lr_scale": (1.0, 0.3, 3.0), "frozen": (0.5, 0.8, 0.2)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.minors: Any = nn.ModuleList()
        """Empty between tasks."""
        for index, layer in enumerate(backbone.all_layers):
            backbone.attach(layer, partial(self._adapt, index))

    def _adapt(self, index: int, x: Tensor, output: Tensor) -> Tensor:
        return self.minors[index](x, output) if self.minors else output

    def learning_rate(self) -> float:
        """Singular vectors have length 1 in any model. The paper's rate on t5-large is also the best on t5-small."""
        return self._narrowed(5e-5, 1024)

    def begin_task(self, rows: list[Row]) -> None:
        # Here and not in `add_task`, so that loading a learner takes no SVD.
        self.minors = nn.ModuleList(Minor(layer, self._frozen(layer)) for layer in self.backbone.all_layers)

    def before_step(self) -> None:
        for minor in self.minors:
            minor.keep_out(minor.U.grad, minor.V.grad)

    def after_step(self, step: int, steps: int) -> None:
        """Adam scales each entry of a gradient apart, which turns it back towards the leading vectors."""
        for minor in self.minors:
            minor.keep_out(minor.U, minor.V)

    def end_task(self, rows: list[Row]) -> None:
        for layer, minor in zip(self.backbone.all_layers, self.minors, strict=True):
            _matrix(layer).add_(minor.product())
        self.minors = nn.ModuleList()

    def state(self) -> dict[str, Tensor]:
        return super().state() | {layer.name: layer.module.weight for layer in self.backbone.all_layers}

    def trainable_count(self) -> int:
        sizes = ((layer.d_in, layer.d_out, self._frozen(layer)) for layer in self.backbone.all_layers)
        return sum((min(d_in, d_out) - frozen) * (d_in + d_out + 1) for d_in, d_out, frozen in sizes)

    def _frozen(self, layer: Layer) -> int:
        """At least one triplet trains."""
        rank, first = min(layer.d_in, layer.d_out), self.options.frozen
        share = max(first, min(first + self.options.rise * (len(self.tasks) - 1), _MOST_FROZEN))
        return min(int(share * rank), rank - 1)


def _matrix(layer: Layer) -> Tensor:
    """(d_out, d_in), a view of the weight."""
    return layer.module.weight.detach().T if layer.transposed else layer.module.weight.detach()
