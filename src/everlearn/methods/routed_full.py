"""routed-full: like routed, but each stage trains a dense update of every layer, and then compresses it to a LoRA.

Let D be the dense update and C the second moment of the layer's inputs. The update of rank r that best preserves
the outputs of D is U·Uᵀ·D, where U holds the top r left singular vectors of D·C^½.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import Factors, SelectedLora, project
from everlearn.components.moments import fix_signs, for_linalg, measure_layers, sample_rows, to_float64
from everlearn.config import option
from everlearn.methods.base import TrainedMap
from everlearn.methods.routed import Routed, RoutedOptions
from everlearn.models.dropout import drop
from everlearn.models.layers import Layer, weight_flops
from everlearn.models.tokens import Row

_DAMPING = 1e-3  # times C's mean eigenvalue, so that directions which the sampled rows missed still count


@dataclass(frozen=True, kw_only=True)
class RoutedFullOptions(RoutedOptions):
    targets: Literal["qv", "all"] = option("all", "adapt the query and value projections, or all linear layers")
    rank: int = option(32, "rank to which each stage's update is compressed", low=1, high=4096)
    moment_rows: int = option(
        256, "rows of each task on which the second moments of the layers' inputs are measured", low=1
    )


class DenseLora(SelectedLora):
    """Trains one dense matrix in place of the newest stage's factors. Between stages, `dense` is None."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.register_parameter("dense", None)

    def to_dense(self) -> None:
        """Freeze the factors, and train their product instead."""
        self.requires_grad_(False)
        self.dense: Any = nn.Parameter(self.scale * self.B @ self.A)

    def to_low_rank(self, moment: Tensor, rank: int) -> None:
        """Compress the dense update back into the factors."""
        A, B = compress(self.dense.detach(), moment, max(rank, len(self.A)))  # an adopted LoRA's rank may be higher
        distributed.broadcast([A, B])
        self.assign(A, B / self.scale)
        self.dense = None

    def factors_of(self, task: Hashable) -> Factors:
        if self.dense is None or task != self.newest:
            return super().factors_of(task)
        return Factors(self.dense, torch.eye(self.layer.d_out, device=self.dense.device))

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        if self.dense is None or list(self.selection.tasks) != [self.newest]:
            return super().forward(x, output)
        return output + project(drop(x, self.dropout) if self.training else x, self.dense)


def compress(update: Tensor, moment: Tensor, rank: int) -> Factors:
    """Return the factors of this rank that best preserve the outputs of `update` on inputs with this moment."""
    C = to_float64(moment)
    damping = _DAMPING * C.diagonal().mean().clamp(min=1e-12)
    root = torch.linalg.cholesky(C + damping * torch.eye(len(C), device=C.device)).to(update)
    U, _, _ = torch.svd_lowrank(for_linalg(update @ root), min(2 * rank, *update.shape), niter=4)
    U = fix_signs(U[:, :rank]).to(update)
    return Factors(U.T @ update, U.contiguous())


class RoutedFull(Routed):
    """Works like routed, but trains a dense update of every linear layer and compresses it to a LoRA."""

    Options = RoutedFullOptions
    small_t5_rate = 1e-3
    takes_recipe_rate = False

    def new_lora(self, layer: Layer) -> DenseLora:
        return DenseLora(layer, self.options.scale, self.options.dropout, self.selection)

    def learning_rate(self) -> float:
        return self._full_weights_rate()

    def begin_task(self, rows: list[Row]) -> None:
        for lora in self.loras:
            lora.to_dense()

    def end_task(self, rows: list[Row]) -> None:
        by_layer = {lora.layer: lora for lora in self.loras}
        for statistics in measure_layers(
            self.backbone, [*by_layer], sample_rows(rows, self.options.moment_rows), self.condition
        ):
            for layer in statistics.output_sizes:
                by_layer[layer].to_low_rank(statistics.moment, self.options.rank)

    def trained_maps(self) -> list[TrainedMap]:
        return [TrainedMap(lora.layer, lora.dense) for lora in self.loras]

    def trainable_count(self) -> int:
        return sum(lora.layer.d_in * lora.layer.d_out for lora in self.loras)

    def adapter_flops(self) -> dict[Layer, int]:
        return {lora.layer: weight_flops(lora.layer.d_in * lora.layer.d_out, trained=True) for lora in self.loras}
