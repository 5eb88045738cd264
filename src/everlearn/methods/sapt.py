"""SAPT-LoRA (Zhao et al. 2024). The generators of its tasks' inputs are those of `lm/replay/`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, pad

from everlearn import distributed
from everlearn.components.adapters import Factors
from everlearn.components.prompts import embed_queries_in_batches
from everlearn.config import option
from everlearn.errors import InputError, NotLowRankError
from everlearn.methods.lora import LoraOptions
from everlearn.methods.selected import TaskLoras
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

_QUERY_WIDTH = 100


@dataclass(frozen=True, kw_only=True)
class SaptOptions(LoraOptions):
    penalty: float = option(0.1, "weight of the KL divergence from each earlier task's attention", low=0)
    samples: float = option(0.02, "inputs generated for a task, as a fraction of its rows", low=1e-6, high=1)


class Sapt(TaskLoras):
    """Mixes a LoRA for each task by attention, and preserves earlier tasks' attention with generated inputs."""

    Options = SaptOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.1, 1.0, 10.0)}
    attention: Tensor
    row_count: Tensor

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        backbone.rowwise = True
        self.earlier: list[Tensor] = []
        """Each earlier task's mean attention over the LoRAs that existed then."""
        self.generated: dict[int, Tensor] = {}
        """By earlier task, the pooled embeddings of its generated inputs, (inputs, width). They are never saved."""
        self.earlier_keys = torch.empty(0, backbone.width, device=backbone.device)
        self.register_buffer("attention", torch.zeros(0, device=backbone.device))
        self.register_buffer("row_count", torch.zeros((), dtype=torch.long))

    def add_task(self) -> None:
        width, device = self.backbone.width, self.backbone.device
        if len(self.tasks) == 1:
            projections = nn.Linear(width, _QUERY_WIDTH, bias=False), nn.Linear(_QUERY_WIDTH, width, bias=False)
            self.query = nn.Sequential(*projections, nn.SiLU(), nn.LayerNorm(width)).to(device)
        else:
            self.earlier_keys = self._keys()
            self.earlier.append(self.attention.clone())
        self.key = nn.Parameter(torch.empty(1, width).uniform_(-1, 1).to(device))
        # Key LoRAs by stage, so that a task learned again gets a new LoRA and its old one stays frozen.
        for lora in self.loras:
            lora.begin(len(self.earlier), self.options.rank)

    def inputs_to_generate(self) -> int:
        return math.ceil(self.options.samples * int(self.row_count))

    def rehearse(self, generated: Mapping[int, Sequence[Row]]) -> list[Row]:
        """The generated inputs only hold the attention in place. The LoRAs do not train on them."""
        self.generated = {stage: self._pool(rows) for stage, rows in generated.items() if rows}
        return super().rehearse(generated) if self.options.rehearses_generated else []

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.tasks:
            self.selection.tasks = range(len(self.tasks))
            self.selection.weights = self._attention_scores(self._pool(rows)).softmax(dim=1)
        return rows

    def penalty(self) -> Tensor | None:
        """Sum, over the earlier tasks, KL(stored attention ‖ current attention on the task's generated inputs)."""
        terms = []
        for stage, pooled in self.generated.items():
            log_attention, stored = self._attention_scores(pooled).log_softmax(dim=1), self.earlier[stage]
            target = pad(stored, (0, len(self.tasks) - len(stored)))  # 0 for later tasks' LoRAs
            terms.append(kl_div(log_attention, target.expand(len(pooled), -1), reduction="batchmean"))
        return self.options.penalty * torch.stack(terms).sum() if terms else None

    def end_task(self, rows: list[Row]) -> None:
        self.attention = self._attention_scores(self._pool(rows)).softmax(dim=1).mean(dim=0)
        self.row_count.fill_(len(rows))
        distributed.broadcast([self.attention])

    def details(self) -> dict[str, Any]:
        return {
            "attention": [round(weight, 4) for weight in self.attention.tolist()],
            "generated_inputs": sum(map(len, self.generated.values())),
        }

    def keeps(self) -> list[str]:
        return ["each task's mean attention over the LoRAs"]

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "sapt mixes its LoRAs differently for each input, so no fixed update gives its answers.",
            "Use it through predict or serve, or choose routed, which has one adapter for each task.",
        )

    def adopt(self, update: Mapping[str, Factors]) -> None:
        raise InputError(
            "sapt cannot adopt a LoRA: it must learn when to use it, and train a generator. Choose routed.",
            argument="adopt",
        )

    def _keys(self) -> Tensor:
        return torch.cat([self.earlier_keys, self.key])

    def _attention_scores(self, pooled: Tensor) -> Tensor:
        return self.query(pooled) @ self._keys().T / math.sqrt(self.backbone.width)

    def _pool(self, rows: Sequence[Row]) -> Tensor:
        """Return the element-wise maximum of each query's token embeddings, (rows, width)."""
        batches = embed_queries_in_batches(self.backbone, rows)
        return torch.cat([embeddings.where(mask, -math.inf).amax(dim=1) for embeddings, mask in batches])
