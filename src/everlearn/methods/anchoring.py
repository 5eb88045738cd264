"""The anchoring penalty, which measures how much an update changes each layer's output on earlier tasks' inputs.

The method `anchored` is built on it, and SPARTA and CP-Rank can add it. It needs no stored inputs, only their second
moment C, because the mean of ‖ΔW·x‖² is tr(ΔW·C·ΔWᵀ). The idea is related to null-space training and to
Kronecker-factored EWC.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import Factors, grouped
from everlearn.components.moments import measure_layers, sample_rows, to_float64
from everlearn.methods.base import Method
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

DIRECTIONS, MOMENT_ROWS = 256, 256


class Moment(nn.Module):
    """Approximates a sum of second moments as C = F·Fᵀ + rest·I.

    This is exact along the top eigenvectors. Every other direction gets the mean of the remaining eigenvalues.
    """

    F: Tensor
    rest: Tensor

    def __init__(self, size: int, directions: int) -> None:
        super().__init__()
        self.register_buffer("F", torch.zeros(size, min(size, directions)))
        self.register_buffer("rest", torch.zeros(()))

    def add(self, second_moment: Tensor) -> None:
        """Add a second moment to C, and approximate the sum again."""
        size, n_kept = self.F.shape
        total = second_moment + self.F @ self.F.T + self.rest * torch.eye(size, device=self.F.device)
        values, vectors = torch.linalg.eigh(to_float64(total))
        rest = values[: size - n_kept].sum().clamp(min=0) / max(1, size - n_kept)
        self.F.copy_(vectors[:, -n_kept:] * (values[-n_kept:] - rest).clamp(min=0).sqrt())
        self.rest.copy_(rest)
        distributed.broadcast([self.F, self.rest])


class _LayerGroup(NamedTuple):
    """Holds the statistics of layers of one shape, stacked for batched products."""

    layers: list[Layer]
    F: Tensor  # (layers, d_in, directions)
    rest: Tensor  # (layers,)
    output_size: Tensor  # (layers,)


class Anchoring(Method):
    """Adds the anchoring penalty to a method. It measures and stores nothing unless `anchor_layers` is called.

    An anchor is a set of inputs whose outputs should not change: a finished task, or a file of general text.
    """

    anchored_layers: Sequence[Layer] = ()
    _layer_groups: list[_LayerGroup] | None = None  # a cache; None when it is out of date
    output_sizes: Tensor
    anchors: Tensor

    def anchor_layers(self, layers: Sequence[Layer], directions: int = DIRECTIONS, rows: int = MOMENT_ROWS) -> None:
        """Allocate the statistics for these layers. Call this from `__init__`."""
        self.anchored_layers, self.moment_rows = layers, rows
        sizes = {layer.input: layer.d_in for layer in layers}
        self.moment_of = {name: Moment(size, directions) for name, size in sizes.items()}
        self.moments = nn.ModuleList(self.moment_of.values())
        self.register_buffer("output_sizes", torch.zeros(len(layers)))  # Σ over anchors of mean ‖W·x‖²
        self.register_buffer("anchors", torch.zeros(()))  # the number of anchors so far
        self.to(self.backbone.device)

    def is_anchored(self) -> bool:
        """Return whether there is any anchor yet."""
        if self._layer_groups is None:  # cached, because reading `anchors` at every step would synchronise a GPU
            self._layer_groups = list(self._stack_by_shape()) if self.anchored_layers and self.anchors else []
        return bool(self._layer_groups)

    def output_change(self, updates: Mapping[Layer, Factors]) -> Tensor:
        """Compute Σ_layers tr(ΔW·C·ΔWᵀ) / z, where z is the layer's mean squared output norm.

        Call this only after `is_anchored` has returned True.
        """
        terms = []
        for layers, F, rest, z in self._layer_groups or ():
            A = torch.stack([updates[layer].A for layer in layers])
            B = torch.stack([updates[layer].B for layer in layers])
            AF = A @ F
            ACA = AF @ AF.mT + rest[:, None, None] * (A @ A.mT)
            terms.append(((ACA * (B.mT @ B)).sum(dim=(1, 2)) / z).sum())
        return torch.stack(terms).sum()

    def _stack_by_shape(self) -> Iterator[_LayerGroup]:
        mean_sizes = (self.output_sizes / self.anchors).clamp(min=1e-12)
        size_of = dict(zip(self.anchored_layers, mean_sizes, strict=True))
        for layers in grouped(self.anchored_layers, lambda layer: (layer.d_in, layer.d_out)):
            moments = [self.moment_of[layer.input] for layer in layers]
            yield _LayerGroup(
                layers,
                F=torch.stack([moment.F for moment in moments]),
                rest=torch.stack([moment.rest for moment in moments]),
                output_size=torch.stack([size_of[layer] for layer in layers]),
            )

    def add_anchor(self, rows: list[Row]) -> None:
        """Measure the layers on these rows, and add the result to the running statistics."""
        sizes: dict[Layer, Tensor] = {}
        for statistics in measure_layers(self.backbone, self.anchored_layers, rows, self.condition):
            self.moment_of[statistics.input_name].add(statistics.moment)
            sizes |= statistics.output_sizes
        self.output_sizes += torch.stack([sizes[layer] for layer in self.anchored_layers])
        self.anchors += 1
        self._layer_groups = None

    def end_task(self, rows: list[Row]) -> None:
        if self.anchored_layers:
            self.add_anchor(sample_rows(rows, self.moment_rows))

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        super().restore(saved)
        self._layer_groups = None

    def keeps(self) -> list[str]:
        return ["second moments of each adapted layer's inputs, summed over the tasks"] if self.anchored_layers else []
