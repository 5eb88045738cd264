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
from everlearn.components.moments import measure, precise, sample
from everlearn.config import option
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models import Generator, Layer, Row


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
        values, vectors = torch.linalg.eigh(precise(total))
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
        self.protect(sample(rows, self.options.moment_rows))

    def protect(self, rows: list[Row]) -> None:
        layers = [lora.layer for lora in self.loras]
        sizes: dict[Layer, Tensor] = {}
        for traffic in measure(self.backbone, layers, rows, self.condition):
            self.moment_of[traffic.source].add(traffic.moment)
            sizes |= traffic.output_sizes
        self.output_sizes += torch.stack([sizes[layer] for layer in layers])
        self.anchors += 1
        self.stacked = None

    def keeps(self) -> list[str]:
        return ["second moments of each adapted layer's inputs, summed over the tasks"]
