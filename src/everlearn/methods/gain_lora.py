"""GainLoRA (Liang and Li 2025) on top of InfLoRA. Unlike its published code, a prompt's mean excludes padding."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize, silu

from everlearn.components.adapters import Factors
from everlearn.components.moments import Basis, sample_rows
from everlearn.components.prompts import embed_queries_in_batches
from everlearn.errors import InputError, NotLowRankError
from everlearn.methods.inf_lora import InfLora
from everlearn.methods.selected import TaskLoras
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

_GATE_WIDTH = 100


class TaskGate(nn.Module):
    """Maps a prompt's mean embedding to the weight of one task's LoRA, from 0 to 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, _GATE_WIDTH, bias=False)
        self.second = nn.Linear(_GATE_WIDTH, width, bias=False)
        self.key = nn.Parameter(torch.zeros(1, width))

    def matrices(self) -> list[Tensor]:
        return [self.first.weight, self.second.weight, self.key]

    def inputs(self, pooled: Tensor) -> list[Tensor]:
        """Return the paper's p₀, p₁ and p₂, which are the inputs of the three `matrices`."""
        hidden = silu(self.first(pooled))
        return [pooled, hidden, silu(self.second(hidden))]

    def forward(self, pooled: Tensor) -> Tensor:
        return torch.tanh(2 * cosine_similarity(self.inputs(pooled)[-1], self.key)).abs()


class GainLora(InfLora, TaskLoras):
    """Adds a gate to each of InfLoRA's adapters, and keeps a new gate near 0 on earlier tasks' prompts."""

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        backbone.rowwise = True
        input_sizes = (backbone.width, _GATE_WIDTH, backbone.width)  # of the gate's three matrices
        self.gate_bases: Any = nn.ModuleList(Basis(size) for size in input_sizes)
        self.gate_bases.to(backbone.device)
        self.earlier_gates: list[TaskGate] = []

    def adapter_key(self, task: str, version: int | None = None) -> int:
        """Key LoRAs by stage, so that a task learned again gets a new LoRA and its old one stays frozen."""
        return len(self.tasks) - 1

    def add_task(self) -> None:
        super().add_task()
        if len(self.tasks) == 1:
            self.gate = TaskGate(self.backbone.width).to(self.backbone.device)
        else:
            self.earlier_gates.append(copy.deepcopy(self.gate).requires_grad_(False))
        self.gate.key.copy_(torch.empty(self.gate.key.shape).uniform_(-1, 1))

    def begin_task(self, rows: list[Row]) -> None:
        super().begin_task(rows)
        # Point the key along the main direction of its input that earlier tasks do not use.
        direction = self.gate_bases[-1].top_free_directions(self._gate_moments(rows)[-1], 1)
        self.gate.key.copy_(self.gate.key.norm() * direction)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.tasks:
            pooled = self._pool(rows)
            self.selection.tasks = range(len(self.tasks))
            self.selection.weights = torch.stack([gate(pooled) for gate in (*self.earlier_gates, self.gate)], dim=1)
        return rows

    def before_step(self) -> None:
        self.gate_before_step = [weight.clone() for weight in self.gate.matrices()]

    def after_step(self, step: int, steps: int) -> None:
        """Project the gate's step out of earlier tasks' inputs, keeping each row's norm.

        Projecting the gradient would not be enough, because Adam changes its direction.
        """
        if self.earlier_gates:
            for weight, before, basis in zip(self.gate.matrices(), self.gate_before_step, self.gate_bases, strict=True):
                projected = before + basis.project_out(weight - before)
                weight.copy_(normalize(projected, dim=1) * weight.norm(dim=1, keepdim=True))

    def end_task(self, rows: list[Row]) -> None:
        super().end_task(rows)
        for basis, moment in zip(self.gate_bases, self._gate_moments(rows), strict=True):
            basis.grow(moment, self.energy_threshold())

    def keeps(self) -> list[str]:
        return [*super().keeps(), "the main directions of the prompts' mean embeddings"]

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "gain-lora weights its LoRAs differently for each input, so no fixed update gives its answers.",
            "Use it through predict or serve, or choose routed, which has one adapter for each task.",
        )

    def adopt(self, update: Mapping[str, Factors]) -> None:
        raise InputError(
            "gain-lora cannot adopt a LoRA, because each needs a trained gate. Choose routed or inf-lora.",
            argument="adopt",
        )

    def _gate_moments(self, rows: list[Row]) -> list[Tensor]:
        """Return the second moment of the input of each of the gate's matrices."""
        pooled = self._pool(sample_rows(rows, self.options.moment_rows))
        return [x.T @ x / len(x) for x in self.gate.inputs(pooled)]

    def _pool(self, rows: Sequence[Row]) -> Tensor:
        """Return the mean of each query's token embeddings, (rows, width)."""
        batches = embed_queries_in_batches(self.backbone, rows)
        return torch.cat([(embeddings * mask).sum(dim=1) / mask.sum(dim=1) for embeddings, mask in batches])
