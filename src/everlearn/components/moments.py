"""Measures the second moments of layers' inputs, and keeps bases of the directions that those inputs span."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import grouped
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

_MAX_ENTRIES = 2**28  # floats of moments held at once (1 GB); beyond that, the rows are run again for more layers
_NOISE = 1e-6  # a singular value below this fraction of a float32 moment's norm is rounding error

Condition = Callable[[Sequence[Row]], Sequence[Row]]


class LayerStatistics(NamedTuple):
    """Holds means over non-padding tokens for a group of layers that read the same input, such as q, k and v."""

    input_name: str  # their `Layer.input`
    moment: Tensor  # the mean of x·xᵀ, (d_in, d_in)
    output_sizes: dict[Layer, Tensor]  # each layer's mean of ‖W·x‖²


def measure_layers(
    backbone: Generator, layers: Sequence[Layer], rows: list[Row], condition: Condition
) -> Iterator[LayerStatistics]:
    """Run the rows through the model, and yield the statistics of each distinct input of `layers`.

    `condition` is the method's hook of that name, so the model runs as the method has adapted it.
    """
    pending: list[list[Layer]] = []
    for group in grouped(layers, lambda layer: layer.input):
        n_entries = sum(members[0].d_in ** 2 for members in (*pending, group))
        if pending and n_entries > _MAX_ENTRIES:
            yield from _measure_groups(backbone, pending, rows, condition)
            pending = []
        pending.append(group)
    yield from _measure_groups(backbone, pending, rows, condition)


def _measure_groups(
    backbone: Generator, groups: list[list[Layer]], rows: list[Row], condition: Condition
) -> list[LayerStatistics]:
    layers = [layer for group in groups for layer in group]
    index_of = {layer: index for index, layer in enumerate(layers)}
    # The layers of a group have the same input, so only the first accumulates x·xᵀ.
    outer_sums = {first: torch.zeros(first.d_in, first.d_in, device=backbone.device) for first, *_ in groups}
    squared_outputs, token_counts = torch.zeros(2, len(layers), device=backbone.device)

    def accumulate(layer: Layer, x: Tensor, output: Tensor) -> None:
        if layer in outer_sums:
            outer_sums[layer].addmm_(x.T, x)
        bias = layer.module.bias
        squared_outputs[index_of[layer]] += (output if bias is None else output - bias).square().sum()
        token_counts[index_of[layer]] += len(x)

    local_rows = backbone.share(rows)
    with backbone.watching(layers, accumulate):
        for indices in backbone.batches(local_rows, training=True):
            backbone.logits(condition([local_rows[index] for index in indices]))
    backbone.add_up([squared_outputs, token_counts, *outer_sums.values()])
    token_counts = token_counts.clamp(min=1)
    output_sizes = squared_outputs / token_counts
    statistics = []
    for group in groups:
        first = group[0]
        moment = outer_sums[first].div_(token_counts[index_of[first]])
        sizes = {layer: output_sizes[index_of[layer]] for layer in group}
        statistics.append(LayerStatistics(first.input, moment, sizes))
    return statistics


def sample_rows(rows: list[Row], max_rows: int) -> list[Row]:
    """Draw up to `max_rows` rows without replacement, with torch's global generator."""
    return [rows[index] for index in torch.randperm(len(rows))[:max_rows]]


def for_linalg(matrix: Tensor) -> Tensor:
    """Move a tensor to the CPU, unless it is on CUDA. Apple's GPU lacks float64 and several solvers."""
    return matrix if matrix.is_cuda else matrix.cpu()


def to_float64(matrix: Tensor) -> Tensor:
    return for_linalg(matrix).double()


def fix_signs(vectors: Tensor) -> Tensor:
    """Flip each column so that its largest entry is positive. Otherwise rounding decides a singular vector's sign."""
    return vectors * vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()


class Basis(nn.Module):
    """Keeps orthonormal columns M, (size, directions), that span the input directions which earlier tasks use.

    Below, C is a second moment of the input, and Π = I − M·Mᵀ projects out of the span.
    """

    M: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("M", torch.zeros(size, 0))

    def project_out(self, vectors: Tensor) -> Tensor:
        """Remove the span of M from each row of `vectors`."""
        return vectors - vectors @ self.M @ self.M.T

    def top_free_directions(self, moment: Tensor, count: int) -> Tensor:
        """Return the top left singular vectors of Π·C as rows, (count, size). Rows past the rank of Π·C are zero."""
        vectors = self._residual_svd(moment)[0][:, :count].T
        directions = nn.functional.pad(vectors, (0, 0, 0, count - len(vectors))).to(self.M).contiguous()
        distributed.broadcast([directions])
        return directions

    def grow(self, moment: Tensor, energy: float) -> None:
        """Add the fewest directions with which the basis captures the fraction `energy` of ‖C‖²."""
        vectors, values = self._residual_svd(moment)
        uncaptured = values.square().flip(0).cumsum(0).flip(0)  # entry i: what is left after adding i directions
        count = int((uncaptured > (1 - energy) * to_float64(moment).square().sum()).sum())
        if self.M.shape[1] == 0:
            count = max(1, count - 1)  # InfLoRA's published code takes one fewer for the first task
        count = min(distributed.gather(count))
        self.M = torch.cat([self.M, vectors[:, :count].to(self.M)], dim=1)
        distributed.broadcast([self.M])

    def _residual_svd(self, moment: Tensor) -> tuple[Tensor, Tensor]:
        """Return the left singular vectors and the singular values of Π·C, except those that are rounding error."""
        C, M = to_float64(moment), torch.linalg.qr(to_float64(self.M)).Q
        vectors, values, _ = torch.linalg.svd(C - M @ (M.T @ C))
        significant = values > _NOISE * C.norm()
        return fix_signs(vectors)[:, significant], values[significant]
