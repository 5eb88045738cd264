"""GainLoRA (Liang and Li 2025) on InfLoRA, as in its published code, but with no padding in a prompt's mean."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize, silu

from everlearn.components.adapters import Factors
from everlearn.components.moments import Basis, sample
from everlearn.components.prompts import embed_queries
from everlearn.errors import InputError, NotLowRankError
from everlearn.methods.inf_lora import InfLora
from everlearn.methods.selected import TaskLoras
from everlearn.models import Generator, Layer, Row

_GATE_WIDTH = 100


class Gate(nn.Module):
    """How much of one task's LoRA a prompt gets, from 0 to 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, _GATE_WIDTH, bias=False)
        self.second = nn.Linear(_GATE_WIDTH, width, bias=False)
        self.key = nn.Parameter(torch.zeros(1, width))

    def maps(self) -> list[Tensor]:
        return [self.first.weight, self.second.weight, self.key]

    def inputs(self, pooled: Tensor) -> list[Tensor]:
        """p₀, p₁ and p₂: what each of `maps` reads."""
        hidden = silu(self.first(pooled))
        return [pooled, hidden, silu(self.second(hidden))]

    def forward(self, pooled: Tensor) -> Tensor:
        return torch.tanh(2 * cosine_similarity(self.inputs(pooled)[-1], self.key)).abs()


class GainLora(InfLora, TaskLoras):
    """InfLoRA with a gate on each task's LoRA, which is held near 0 on earlier tasks' prompts."""

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        backbone.rowwise = True
        self.gate_bases: Any = nn.ModuleList(map(Basis, (backbone.width, _GATE_WIDTH, backbone.width)))
        self.gate_bases.to(backbone.device)
        self.earlier_gates: list[Gate] = []

    def adapter(self, task: str, version: int | None = None) -> int:
        """By stage and not by name: a task learned again gets a new LoRA, and its old one stays frozen."""
        return len(self.tasks) - 1

    def add_task(self) -> None:
        super().add_task()
        if len(self.tasks) == 1:
            self.gate = Gate(self.backbone.width).to(self.backbone.device)
        else:
            self.earlier_gates.append(copy.deepcopy(self.gate).requires_grad_(False))
        self.gate.key.copy_(torch.empty(self.gate.key.shape).uniform_(-1, 1))

    def begin_task(self, rows: list[Row]) -> None:
        super().begin_task(rows)
        self.gate.key.copy_(self.gate.key.norm() * self.gate_bases[-1].free(self._gate_moments(rows)[-1], 1))

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.tasks:
            pooled = self._pool(rows)
            self.selection.tasks = range(len(self.tasks))
            self.selection.weights = torch.stack([gate(pooled) for gate in (*self.earlier_gates, self.gate)], dim=1)
        return rows

    def before_step(self) -> None:
        self.before = [weight.clone() for weight in self.gate.maps()]

    def after_step(self, step: int, steps: int) -> None:
        """The step is projected, and not the gradient, whose direction Adam does not keep."""
        if self.earlier_gates:
            for weight, before, basis in zip(self.gate.maps(), self.before, self.gate_bases, strict=True):
                projected = before + basis.outside(weight - before)
                weight.copy_(normalize(projected, dim=1) * weight.norm(dim=1, keepdim=True))

    def end_task(self, rows: list[Row]) -> None:
        super().end_task(rows)
        for basis, moment in zip(self.gate_bases, self._gate_moments(rows), strict=True):
            basis.grow(moment, self.share())

    def keeps(self) -> list[str]:
        return [*super().keeps(), "the main directions of the prompts' mean embeddings"]

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "gain-lora weighs its LoRAs anew for every input, so no fixed update gives its answers.",
            "Use it through predict or serve, or choose routed, which has one adapter for each task.",
        )

    def adopt(self, update: Mapping[str, Factors]) -> None:
        raise InputError("gain-lora cannot adopt a LoRA: it trains a gate beside each. Choose routed or inf-lora.")

    def _gate_moments(self, rows: list[Row]) -> list[Tensor]:
        return [x.T @ x / len(x) for x in self.gate.inputs(self._pool(sample(rows, self.options.moment_rows)))]

    def _pool(self, rows: Sequence[Row]) -> Tensor:
        """(rows, width): the mean of each query's token embeddings."""
        parts = (embed_queries(self.backbone, rows[at : at + 64]) for at in range(0, len(rows), 64))
        return torch.cat([(embedded * real).sum(dim=1) / real.sum(dim=1) for embedded, real in parts])
