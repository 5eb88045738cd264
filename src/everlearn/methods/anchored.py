"""anchored: each task's update is penalised by how far it moves every layer's output on earlier inputs.

That movement needs only the inputs' second moment C: the mean of ‖ΔW·x‖² is tr(ΔW·C·ΔWᵀ). The idea is kin to
null-space training and to Kronecker-factored EWC.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from everlearn import distributed
from everlearn.components.adapters import Lora, grouped
from everlearn.config import option
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models import Generator, Layer, Row

_MOST_ENTRIES = 2**28  # of the full moments in memory at once (1 GB); more take another pass over the rows


@dataclass(frozen=True, kw_only=True)
class AnchoredOptions(LoraOptions):
    rehearsal: float | None = option(
        None, "the base model's general replies to mix in, a row (default: 0.5 on a chat model)", low=0, high=4
    )
    strength: float = option(3.0, "λ, on the relative squared change of the layers' outputs", low=0)
    directions: int = option(256, "eigenvectors kept of each input's second moment", low=1)
    moment_rows: int = option(256, "rows of a task that its moments are measured on", low=1)


class Moment(nn.Module):
    """C = F·Fᵀ + rest·I: the top eigenvectors exactly, and the mean eigenvalue in every other direction."""

    F: Tensor
    rest: Tensor

    def __init__(self, size: int, directions: int) -> None:
        super().__init__()
        self.register_buffer("F", torch.zeros(size, min(size, directions)))
        self.register_buffer("rest", torch.zeros(()))

    def add(self, second_moment: Tensor) -> None:
        size, kept = self.F.shape
        total = second_moment + self.F @ self.F.T + self.rest * torch.eye(size, device=self.F.device)
        values, vectors = torch.linalg.eigh(total.double() if total.is_cuda else total.cpu().double())
        rest = values[: size - kept].sum().clamp(min=0) / max(1, size - kept)
        self.F.copy_(vectors[:, -kept:] * (values[-kept:] - rest).clamp(min=0).sqrt())
        self.rest.copy_(rest)
        distributed.agree([self.F, self.rest])


class Anchored(LoraMethod):
    """One set of weights, whose every update is held back where it would move the outputs on earlier inputs."""

    Options = AnchoredOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "strength": (3.0, 10.0, 1.0)}
    output_sizes: Tensor
    anchors: Tensor

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        sizes = {lora.layer.input: lora.layer.d_in for lora in self.loras}
        self.moment_of = {source: Moment(size, options.directions) for source, size in sizes.items()}
        self.moments = nn.ModuleList(self.moment_of.values())
        self.register_buffer("output_sizes", torch.zeros(len(self.loras)))  # Σ over anchors of mean ‖W·x‖²
        self.register_buffer("anchors", torch.zeros(()))  # tasks and files of general text so far
        self.to(backbone.device)
        self.stacked: list[tuple[list[Lora], Tensor, Tensor, Tensor]] | None = None

    def add_task(self) -> None:
        super().add_task()
        self.stacked = None

    def penalty(self) -> Tensor | None:
        """λ·Σ_layers tr(ΔW·C·ΔWᵀ) / z, where z is the mean squared size of the layer's output."""
        if self.stacked is None:
            self.stacked = list(self._stack()) if self.anchors and self.options.strength else []
        terms = []
        for loras, F, rest, z in self.stacked:
            A, B = torch.stack([lora.A for lora in loras]), torch.stack([lora.B for lora in loras])
            seen = A @ F
            ACA = seen @ seen.mT + rest[:, None, None] * (A @ A.mT)
            terms.append(((ACA * (B.mT @ B)).sum(dim=(1, 2)) / z).sum())
        return self.options.strength * self.options.scale**2 * torch.stack(terms).sum() if terms else None

    def _stack(self) -> Iterator[tuple[list[Lora], Tensor, Tensor, Tensor]]:
        z = dict(zip(self.loras, (self.output_sizes / self.anchors).clamp(min=1e-12), strict=True))
        for loras in grouped(self.loras, lambda lora: (lora.A.shape, lora.B.shape)):
            moments = [self.moment_of[lora.layer.input] for lora in loras]
            F, rest = (torch.stack([moment.F for moment in moments]), torch.stack([moment.rest for moment in moments]))
            yield loras, F, rest, torch.stack([z[lora] for lora in loras])

    def end_task(self, rows: list[Row]) -> None:
        self.protect([rows[index] for index in torch.randperm(len(rows))[: self.options.moment_rows]])

    def protect(self, rows: list[Row]) -> None:
        sources: list[str] = []
        for source, moment in self.moment_of.items():
            entries = sum(len(self.moment_of[other].F) ** 2 for other in sources) + len(moment.F) ** 2
            if sources and entries > _MOST_ENTRIES:
                self._measure(rows, sources)
                sources = []
            sources.append(source)
        self._measure(rows, sources)
        self.anchors += 1
        self.stacked = None

    def _measure(self, rows: list[Row], sources: list[str]) -> None:
        """Add the rows' mean x·xᵀ to the moments of `sources`, and mean ‖W·x‖² to their layers' sizes."""
        place = {lora.layer: index for index, lora in enumerate(self.loras) if lora.layer.input in sources}
        reader = {layer.input: layer for layer in place}  # one of the layers that share each input
        device = self.backbone.device
        outer = {source: torch.zeros(layer.d_in, layer.d_in, device=device) for source, layer in reader.items()}
        squares, counts = torch.zeros(2, len(self.loras), device=device)

        def see(layer: Layer, x: Tensor, output: Tensor) -> None:
            if reader[layer.input] is layer:
                outer[layer.input].addmm_(x.T, x)
            bias = layer.module.bias
            squares[place[layer]] += (output if bias is None else output - bias).square().sum()
            counts[place[layer]] += len(x)

        mine = self.backbone.share(rows)
        with self.backbone.watching(list(place), see):
            for batch in self.backbone.batches(mine, training=True):
                self.backbone.logits([mine[index] for index in batch])
        self.backbone.add_up([squares, counts, *outer.values()])
        self.output_sizes += squares / counts.clamp(min=1)
        for source, layer in reader.items():
            self.moment_of[source].add(outer[source] / counts[place[layer]].clamp(min=1))

    def keeps(self) -> list[str]:
        return ["second moments of each adapted layer's inputs, summed over the tasks"]
