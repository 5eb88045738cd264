"""Second moments of layers' inputs, and bases of the directions that they use."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import grouped
from everlearn.models import Generator, Layer, Row

_MOST_ENTRIES = 2**28  # of the moments in memory at once (1 GB); more take another pass over the rows
_NOISE = 1e-6  # a singular value below this share of a float32 moment's norm is rounding

Condition = Callable[[Sequence[Row]], Sequence[Row]]


class Traffic(NamedTuple):
    """What passes through the layers that share one input, as means over real tokens."""

    source: str
    moment: Tensor  # x·xᵀ
    output_sizes: dict[Layer, Tensor]  # ‖W·x‖²


def measure(backbone: Generator, layers: Sequence[Layer], rows: list[Row], condition: Condition) -> Iterator[Traffic]:
    together: list[list[Layer]] = []
    for readers in grouped(layers, lambda layer: layer.input):
        if together and sum(one[0].d_in ** 2 for one in (*together, readers)) > _MOST_ENTRIES:
            yield from _one_pass(backbone, together, rows, condition)
            together = []
        together.append(readers)
    yield from _one_pass(backbone, together, rows, condition)


def _one_pass(backbone: Generator, groups: list[list[Layer]], rows: list[Row], condition: Condition) -> list[Traffic]:
    place = {layer: index for index, layer in enumerate(layer for readers in groups for layer in readers)}
    outer = {first: torch.zeros(first.d_in, first.d_in, device=backbone.device) for first, *_ in groups}
    squares, counts = torch.zeros(2, len(place), device=backbone.device)

    def see(layer: Layer, x: Tensor, output: Tensor) -> None:
        if layer in outer:
            outer[layer].addmm_(x.T, x)
        bias = layer.module.bias
        squares[place[layer]] += (output if bias is None else output - bias).square().sum()
        counts[place[layer]] += len(x)

    mine = backbone.share(rows)
    with backbone.watching(list(place), see):
        for batch in backbone.batches(mine, training=True):
            backbone.logits(condition([mine[index] for index in batch]))
    backbone.add_up([squares, counts, *outer.values()])
    counts = counts.clamp(min=1)
    sizes = squares / counts
    return [
        Traffic(first.input, total.div_(counts[place[first]]), {layer: sizes[place[layer]] for layer in readers})
        for (first, total), readers in zip(outer.items(), groups, strict=True)
    ]


def sample(rows: list[Row], most: int) -> list[Row]:
    return [rows[index] for index in torch.randperm(len(rows))[:most]]


def precise(matrix: Tensor) -> Tensor:
    """In float64, which Apple's GPU lacks."""
    return (matrix if matrix.is_cuda else matrix.cpu()).double()


def signed(vectors: Tensor) -> Tensor:
    """Each column with its largest entry positive. Otherwise rounding decides a singular vector's sign."""
    return vectors * vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()


class Basis(nn.Module):
    """Orthonormal columns M that span what earlier tasks use of an input. Π is I − M·Mᵀ."""

    M: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("M", torch.zeros(size, 0))

    def outside(self, rows: Tensor) -> Tensor:
        return rows - rows @ self.M @ self.M.T

    def free(self, moment: Tensor, count: int) -> Tensor:
        """(count, size): the top left singular vectors of Π·C, and zeros where there are too few."""
        vectors = self._decompose(moment)[0][:, :count].T
        found = nn.functional.pad(vectors, (0, 0, 0, count - len(vectors))).to(self.M).contiguous()
        distributed.agree([found])
        return found

    def grow(self, moment: Tensor, share: float) -> None:
        """By the fewest directions with which it holds `share` of ‖C‖²."""
        vectors, values = self._decompose(moment)
        left_out = values.square().flip(0).cumsum(0).flip(0)  # were it to stop before each direction
        count = int((left_out > (1 - share) * precise(moment).square().sum()).sum())
        if not self.M.shape[1]:
            count = max(1, count - 1)  # as in the published code
        count = min(distributed.gather(count))
        self.M = torch.cat([self.M, vectors[:, :count].to(self.M)], dim=1)
        distributed.agree([self.M])

    def _decompose(self, moment: Tensor) -> tuple[Tensor, Tensor]:
        C, M = precise(moment), torch.linalg.qr(precise(self.M)).Q
        vectors, values, _ = torch.linalg.svd(C - M @ (M.T @ C))
        real = values > _NOISE * C.norm()
        return signed(vectors)[:, real], values[real]
