"""SAPT-LoRA (Zhao et al. 2024). A task's generator trains beside its LoRA, in the same steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, pad

from everlearn import distributed
from everlearn.components.adapters import Factors, SelectedLora, Selection
from everlearn.components.prompts import embed_queries
from everlearn.config import option
from everlearn.data.task import Example
from everlearn.errors import InputError, NotLowRankError
from everlearn.methods import pseudo
from everlearn.methods.lora import LoraOptions
from everlearn.methods.selected import TaskLoras
from everlearn.models import Generator, Layer, Row

CUE = "Write an input of the task."
_TOP_K = 20
_QUERY_WIDTH = 100
_NO_LIMIT = 2**20


@dataclass(frozen=True, kw_only=True)
class SaptOptions(LoraOptions):
    penalty: float = option(0.1, "weight of the divergence from each earlier task's attention", low=0)
    samples: float = option(0.02, "inputs generated for a task, as a share of its rows", low=1e-6, high=1)
    sample_tokens: int = option(128, "most tokens of an input that a generator learns and writes", low=8)


@dataclass
class Earlier:
    """A finished task. Its inputs are generated when a later task first needs them, and are never saved."""

    attention: Tensor
    seeds: list[int]
    pooled: Tensor | None = None


class Sapt(TaskLoras):
    """A LoRA for each task, mixed by an attention that generated inputs keep true to the earlier tasks."""

    Options = SaptOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.1, 1.0, 10.0)}
    attention: Tensor
    row_count: Tensor

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        backbone.rowwise = True
        self.writing = Selection()
        generators = [SelectedLora(lora.layer, options.scale, options.dropout, self.writing) for lora in self.loras]
        self.generators: Any = nn.ModuleList(generators).to(backbone.device)
        for generator in generators:
            backbone.attach(generator.layer, generator)
        self.cue = backbone.tokens.encode(Example(CUE), _NO_LIMIT)
        self.limit = min(options.sample_tokens, (backbone.max_positions or _NO_LIMIT) // 2)
        self.earlier: list[Earlier] = []
        self.earlier_keys = torch.empty(0, backbone.width, device=backbone.device)
        self.register_buffer("attention", torch.zeros(0, device=backbone.device))
        self.register_buffer("row_count", torch.zeros((), dtype=torch.long))

    def add_task(self) -> None:
        width, device = self.backbone.width, self.backbone.device
        if len(self.tasks) == 1:
            maps = nn.Linear(width, _QUERY_WIDTH, bias=False), nn.Linear(_QUERY_WIDTH, width, bias=False)
            self.query = nn.Sequential(*maps, nn.SiLU(), nn.LayerNorm(width)).to(device)
        else:
            self.earlier_keys = self._keys()
            count = math.ceil(self.options.samples * int(self.row_count))
            self.earlier.append(Earlier(self.attention.clone(), torch.randint(2**31, (count,)).tolist()))
        self.key = nn.Parameter(torch.empty(1, width).uniform_(-1, 1).to(device))
        # By stage and not by name: a task learned again gets a new LoRA, and its old one stays frozen.
        for lora in (*self.loras, *self.generators):
            lora.begin(len(self.earlier), self.options.rank)

    def examples(self, rows: list[Row]) -> list[Row]:
        for stage, task in enumerate(self.earlier):
            if task.pooled is None:
                task.pooled = self._pool(self.imitate(stage))
        return rows

    def imitate(self, stage: int) -> list[Row]:
        """Inputs like those of an earlier stage, sampled from its generator."""
        tokens = self.backbone.tokens
        with self._writing_with(stage):
            drawn = pseudo.sample(self.backbone, self.cue, self.earlier[stage].seeds, self.limit, _TOP_K)
        return [tokens.encode(Example(tokens.decode(one.tokens)), _NO_LIMIT) for one in drawn]

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.tasks:
            self.selection.tasks, self.writing.tasks = range(len(self.tasks)), ()
            self.selection.weights = self._scores(self._pool(rows)).softmax(dim=1)
        return rows

    def loss(self, rows: Sequence[Row]) -> Tensor:
        backbone, written = self.backbone, self._to_write(rows)
        logits, generator_logits = self._answer_and_write(rows, written)
        own = cross_entropy(logits, backbone.targets(rows), reduction="sum")
        return own + pseudo.writing_loss(backbone, generator_logits, written, rows)

    def penalty(self) -> Tensor | None:
        terms = [
            kl_div(
                self._scores(task.pooled).log_softmax(dim=1),
                pad(task.attention, (0, len(self.tasks) - len(task.attention))).expand(len(task.pooled), -1),
                reduction="batchmean",
            )
            for task in self.earlier
            if task.pooled is not None
        ]
        return self.options.penalty * torch.stack(terms).sum() if terms else None

    def end_task(self, rows: list[Row]) -> None:
        self.attention = self._scores(self._pool(rows)).softmax(dim=1).mean(dim=0)
        self.row_count.fill_(len(rows))
        distributed.agree([self.attention])

    def details(self) -> dict[str, Any]:
        return {
            "attention": [round(weight, 4) for weight in self.attention.tolist()],
            "generated_inputs": sum(len(task.seeds) for task in self.earlier),
        }

    def flops(self, rows: Sequence[Row]) -> float:
        return super().flops([*rows, *self._to_write(rows)])

    def keeps(self) -> list[str]:
        return ["a LoRA trained to write inputs like each task's", "each task's mean attention over the LoRAs"]

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "sapt mixes its LoRAs anew for every input, so no fixed update gives its answers.",
            "Use it through predict or serve, or choose routed, which has one adapter for each task.",
        )

    def adopt(self, update: Mapping[str, Factors]) -> None:
        raise InputError("sapt cannot adopt a LoRA: it needs the task's rows for its generator. Choose routed.")

    def _keys(self) -> Tensor:
        return torch.cat([self.earlier_keys, self.key])

    def _scores(self, pooled: Tensor) -> Tensor:
        return self.query(pooled) @ self._keys().T / math.sqrt(self.backbone.width)

    def _pool(self, rows: Sequence[Row]) -> Tensor:
        """(rows, width): the entrywise maximum of each query's token embeddings."""
        parts = (embed_queries(self.backbone, rows[at : at + 64]) for at in range(0, len(rows), 64))
        return torch.cat([embedded.where(real, -math.inf).amax(dim=1) for embedded, real in parts])

    def _to_write(self, rows: Sequence[Row]) -> list[Row]:
        """The cue, answered by each row's input."""
        targets = (pseudo.as_target(self.backbone, row.query, self.limit) for row in rows)
        return [replace(self.cue, answer=(*target, self.backbone.tokens.end_id)) for target in targets]

    @contextmanager
    def _writing_with(self, stage: int) -> Iterator[None]:
        """A generator is the same for every row, so the backbone may take its shortcuts."""
        self.selection.tasks, self.writing.tasks, self.writing.weights = (), [stage], None
        before, self.backbone.rowwise = self.backbone.rowwise, False
        try:
            yield
        finally:
            self.backbone.rowwise = before

    def _answer_and_write(self, rows: Sequence[Row], written: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """The logits of `rows` under the mixed LoRAs, and of `written` under the newest generator alone."""
        self.condition(rows)
        if not self.backbone.checkpointing:  # apart, they need far less padding
            logits = self.backbone.logits(rows)
            with self._writing_with(len(self.earlier)):
                return logits, self.backbone.logits(written)
        # The backward pass will run the layers again, so one selection has to serve both kinds of row.
        weights = self.selection.weights
        assert weights is not None
        self.selection.weights = pad(weights, (0, 0, 0, len(written)))
        self.writing.tasks = [len(self.earlier)]
        self.writing.weights = pad(weights.new_ones(len(written), 1), (0, 0, len(rows), 0))
        logits, answers = self.backbone.logits([*rows, *written]), sum(len(row.answer) for row in rows)
        return logits[:answers], logits[answers:]
