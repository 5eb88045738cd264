"""Two ways to train every linear layer of one model, which experiments/grids/full-weights.yaml tries."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from everlearn.components.adapters import grouped
from everlearn.components.moments import measure_layers, sample_rows
from everlearn.config import option
from everlearn.methods.base import Method, Options, Traits
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row


class LinearWeights(Method):
    """It trains the blocks' linear layers. The moments are not saved, so a run cannot be resumed."""

    mergeable = True
    traits = Traits(trains="weights")

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.weights = nn.ParameterList(layer.module.weight.requires_grad_() for layer in backbone.all_layers)
        self.moments: dict[str, Tensor] = {}

    def copies(self) -> dict[Layer, Tensor]:
        return {layer: layer.module.weight.detach().clone() for layer in self.backbone.all_layers}

    def traffic(self, rows: list[Row]) -> Any:
        return measure_layers(self.backbone, self.backbone.all_layers, sample_rows(rows, 256), self.condition)


@dataclass(frozen=True, kw_only=True)
class AnchoredOptions(Options):
    strength: float = option(3.0, "λ, as in anchored", low=0)


class AnchoredWeights(LinearWeights):
    """anchored's penalty on a dense update."""

    Options = AnchoredOptions

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.sizes: dict[Layer, Tensor] = {}

    def begin_task(self, rows: list[Row]) -> None:
        before, count = self.copies(), len(self.tasks) - 1
        self.groups = [
            (
                layers,
                torch.stack([before[layer] for layer in layers]),
                torch.stack([self.moments[layer.input] * count / self.sizes[layer] for layer in layers]),
            )
            for layers in grouped(self.sizes, lambda layer: (layer.d_in, layer.d_out))
        ]

    def penalty(self) -> Tensor | None:
        terms = []
        for layers, before, moments in self.groups:
            change = torch.stack([layer.module.weight for layer in layers]) - before
            terms.append(((change @ moments).detach() * change).sum())
        # Twice, since one factor is detached.
        return 2 * self.options.strength * torch.stack(terms).sum() if terms else None

    def end_task(self, rows: list[Row]) -> None:
        for one in self.traffic(rows):
            self.moments[one.input_name] = self.moments.get(one.input_name, 0) + one.moment
            self.sizes |= {layer: self.sizes.get(layer, 0) + size for layer, size in one.output_sizes.items()}


@dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    origin: Literal["base", "merged"] = option("merged", "the weights that each task starts from")
    shrinkage: float = option(0.1, "share of a moment's off-diagonal entries that is dropped", low=0, high=1)


class MergedByMoments(LinearWeights):
    """RegMean (Jin et al. 2023), task by task: W = (Σ W_t·C_t)(Σ C_t)⁻¹."""

    Options = MergeOptions

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.base = self.copies()

    def begin_task(self, rows: list[Row]) -> None:
        self.merged = self.copies()
        for layer, weight in self.base.items() if self.options.origin == "base" else ():
            layer.module.weight.copy_(weight)

    def end_task(self, rows: list[Row]) -> None:
        for one in list(self.traffic(rows)):
            diagonal = one.moment.diag()
            own = one.moment.lerp(diagonal.diag(), self.options.shrinkage)
            own.diagonal().add_(1e-6 * diagonal.mean())  # a unit that never fires leaves it singular
            total = self.moments[one.input_name] = self.moments.get(one.input_name, 0) + own
            share = torch.linalg.solve(total.double(), own.double(), left=False).float()
            for layer in one.output_sizes:
                layer.module.weight.copy_(self.merged[layer] + (layer.module.weight - self.merged[layer]) @ share)
