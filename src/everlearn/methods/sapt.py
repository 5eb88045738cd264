"""SAPT-LoRA (Zhao et al. 2024).

Each task has two LoRAs: one that answers, and a "generator" that learns to generate the task's inputs. Here both
are trained in the same steps.
"""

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
from everlearn.components.prompts import embed_queries_in_batches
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


@dataclass(frozen=True, kw_only=True)
class SaptOptions(LoraOptions):
    penalty: float = option(0.1, "weight of the KL divergence from each earlier task's attention", low=0)
    samples: float = option(0.02, "inputs generated for a task, as a fraction of its rows", low=1e-6, high=1)
    sample_tokens: int = option(128, "maximum tokens of an input that a generator learns to generate", low=8)


@dataclass
class _FinishedTask:
    """Holds what the penalty needs. The inputs are generated when a later task first needs them, and never saved."""

    attention: Tensor  # the task's mean attention over the LoRAs that existed then
    seeds: list[int]  # one for each input to generate
    pooled: Tensor | None = None  # the generated inputs' pooled embeddings, (inputs, width)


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
        self.generator_selection = Selection()
        generators = [
            SelectedLora(lora.layer, options.scale, options.dropout, self.generator_selection) for lora in self.loras
        ]
        self.generators: Any = nn.ModuleList(generators).to(backbone.device)
        for generator in generators:
            backbone.attach(generator.layer, generator)
        self.cue = backbone.tokens.encode(Example(CUE), pseudo.NO_LIMIT)
        self.max_input_tokens = min(options.sample_tokens, (backbone.max_positions or pseudo.NO_LIMIT) // 2)
        self.earlier: list[_FinishedTask] = []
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
            count = math.ceil(self.options.samples * int(self.row_count))
            self.earlier.append(_FinishedTask(self.attention.clone(), torch.randint(2**31, (count,)).tolist()))
        self.key = nn.Parameter(torch.empty(1, width).uniform_(-1, 1).to(device))
        # Key LoRAs by stage, so that a task learned again gets a new LoRA and its old one stays frozen.
        for lora in (*self.loras, *self.generators):
            lora.begin(len(self.earlier), self.options.rank)

    def examples(self, rows: list[Row]) -> list[Row]:
        for stage, task in enumerate(self.earlier):
            if task.pooled is None:
                task.pooled = self._pool(self.generate_inputs(stage))
        return rows

    def generate_inputs(self, stage: int) -> list[Row]:
        """Sample inputs like those of an earlier stage from that stage's generator."""
        tokens = self.backbone.tokens
        with self._using_generator(stage):
            samples = pseudo.sample(self.backbone, self.cue, self.earlier[stage].seeds, self.max_input_tokens, _TOP_K)
        return [tokens.encode(Example(tokens.decode(sample.tokens)), pseudo.NO_LIMIT) for sample in samples]

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.tasks:
            self.selection.tasks, self.generator_selection.tasks = range(len(self.tasks)), ()
            self.selection.weights = self._attention_scores(self._pool(rows)).softmax(dim=1)
        return rows

    def loss(self, rows: Sequence[Row]) -> Tensor:
        backbone, generation_rows = self.backbone, self._generation_rows(rows)
        logits, generator_logits = self._answer_and_generation_logits(rows, generation_rows)
        task_loss = cross_entropy(logits, backbone.targets(rows), reduction="sum")
        return task_loss + pseudo.generation_loss(backbone, generator_logits, generation_rows, rows)

    def penalty(self) -> Tensor | None:
        """Sum, over the earlier tasks, KL(stored attention ‖ current attention on the task's generated inputs)."""
        terms = []
        for task in self.earlier:
            if task.pooled is not None:
                log_attention = self._attention_scores(task.pooled).log_softmax(dim=1)
                target = pad(task.attention, (0, len(self.tasks) - len(task.attention)))  # 0 for later tasks' LoRAs
                terms.append(kl_div(log_attention, target.expand(len(task.pooled), -1), reduction="batchmean"))
        return self.options.penalty * torch.stack(terms).sum() if terms else None

    def end_task(self, rows: list[Row]) -> None:
        self.attention = self._attention_scores(self._pool(rows)).softmax(dim=1).mean(dim=0)
        self.row_count.fill_(len(rows))
        distributed.broadcast([self.attention])

    def details(self) -> dict[str, Any]:
        return {
            "attention": [round(weight, 4) for weight in self.attention.tolist()],
            "generated_inputs": sum(len(task.seeds) for task in self.earlier),
        }

    def flops(self, rows: Sequence[Row]) -> float:
        return super().flops([*rows, *self._generation_rows(rows)])

    def keeps(self) -> list[str]:
        return ["a LoRA trained to write inputs like each task's", "each task's mean attention over the LoRAs"]

    def deltas(self, task: str | None = None, version: int | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "sapt mixes its LoRAs differently for each input, so no fixed update gives its answers.",
            "Use it through predict or serve, or choose routed, which has one adapter for each task.",
        )

    def adopt(self, update: Mapping[str, Factors]) -> None:
        raise InputError(
            "sapt cannot adopt a LoRA: it needs the task's rows for its generator. Choose routed.", argument="adopt"
        )

    def _keys(self) -> Tensor:
        return torch.cat([self.earlier_keys, self.key])

    def _attention_scores(self, pooled: Tensor) -> Tensor:
        return self.query(pooled) @ self._keys().T / math.sqrt(self.backbone.width)

    def _pool(self, rows: Sequence[Row]) -> Tensor:
        """Return the element-wise maximum of each query's token embeddings, (rows, width)."""
        batches = embed_queries_in_batches(self.backbone, rows)
        return torch.cat([embeddings.where(mask, -math.inf).amax(dim=1) for embeddings, mask in batches])

    def _generation_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Build the generator's training rows: the cue as the prompt, and each row's input as the target."""
        targets = (pseudo.as_target(self.backbone, row.query, self.max_input_tokens) for row in rows)
        return [replace(self.cue, answer=(*target, self.backbone.tokens.end_id)) for target in targets]

    @contextmanager
    def _using_generator(self, stage: int) -> Iterator[None]:
        """Activate only this stage's generator. It treats all rows alike, so the backbone may pack their tokens."""
        self.selection.tasks = ()
        self.generator_selection.tasks, self.generator_selection.weights = [stage], None
        was_rowwise, self.backbone.rowwise = self.backbone.rowwise, False
        try:
            yield
        finally:
            self.backbone.rowwise = was_rowwise

    def _answer_and_generation_logits(
        self, rows: Sequence[Row], generation_rows: Sequence[Row]
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of `rows` under the mixed LoRAs, and of `generation_rows` under the newest generator."""
        self.condition(rows)
        if not self.backbone.checkpointing:  # two separate passes need far less padding
            logits = self.backbone.logits(rows)
            with self._using_generator(len(self.earlier)):
                return logits, self.backbone.logits(generation_rows)
        # Checkpointing runs the layers again in the backward pass, so one selection must serve both kinds of row.
        # Each kind gets a weight of 0 for the other's adapters.
        weights = self.selection.weights
        assert weights is not None
        self.selection.weights = pad(weights, (0, 0, 0, len(generation_rows)))
        self.generator_selection.tasks = [len(self.earlier)]
        self.generator_selection.weights = pad(weights.new_ones(len(generation_rows), 1), (0, 0, len(rows), 0))
        logits = self.backbone.logits([*rows, *generation_rows])
        n_answer_tokens = sum(len(row.answer) for row in rows)
        return logits[:n_answer_tokens], logits[n_answer_tokens:]
