"""LFPT5 (Qin and Joty 2022).

Here a task's generation token, its "cue", is a soft vector instead of a new word in the vocabulary.
"""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from everlearn.config import option
from everlearn.data.task import Example
from everlearn.methods import pseudo
from everlearn.methods.base import Options
from everlearn.methods.prompted import PromptMethod
from everlearn.models import Generator, Row
from everlearn.models.decoding import Generated
from everlearn.models.tokens import Ids

log = logging.getLogger(__name__)

SEPARATOR = "||"
_TOP_K = 64


@dataclass(frozen=True, kw_only=True)
class Lfpt5Options(Options):
    length: int = option(300, "vectors in the prompt", low=1, high=4096)
    generation: float = option(0.25, "weight of the loss for generating the task's rows", low=0)
    penalty: float = option(0.01, "weight of the KL divergence from the previous prompt's predictions", low=0, high=1)
    per_label: int = option(2, "generated rows to train on, for each label of an earlier task", low=1)
    samples: float = option(
        0.02, "generated rows for an earlier free-text task, as a fraction of its rows", low=0, high=1
    )
    attempts: int = option(4, "samples to draw for each generated row that is needed", low=1)
    sample_tokens: int = option(128, "maximum tokens of an input that it learns to generate", low=8, high=4096)


@dataclass(frozen=True, slots=True)
class PseudoRow(Row):
    """Marks a row that the model generated in order to rehearse an earlier task."""

    stage: int = 0
    """The index of that task's stage, from 0."""


class _TaskSummary(NamedTuple):
    """Holds all that is kept about a finished task, apart from its cue."""

    n_rows: int
    max_tokens: int
    """The length of the longest row that the prompt learned to generate."""
    label_checksums: list[int]
    """Empty for a free-text task."""


class Lfpt5(PromptMethod):
    """Trains one soft prompt both to answer and to generate rows, and rehearses earlier tasks on generated rows."""

    Options = Lfpt5Options
    search = {"lr_scale": (1.0, 0.3, 3.0), "per_label": (2, 16)}
    t5_relative_rate = 0.06
    sizes: Tensor  # the newest task's `n_rows` and `max_tokens`
    labels: Tensor  # its `label_checksums`

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.reserve(options.length + 1)
        self.separator = backbone.tokens.encode_text(f" {SEPARATOR}")
        self.earlier: list[_TaskSummary] = []
        self.sample_counts: list[dict[str, Any]] = []
        self.register_buffer("sizes", torch.zeros(2, dtype=torch.long))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            self.prompt = nn.Parameter(self.soft_prompts.random_embeddings(self.options.length))
            self.cues = nn.Parameter(self.soft_prompts.random_embeddings(1))
        else:
            n_rows, max_tokens = self.sizes.tolist()
            self.earlier.append(_TaskSummary(n_rows, max_tokens, self.labels.tolist()))
            self.cues = nn.Parameter(torch.cat([self.cues, self.soft_prompts.random_embeddings(1)]))
        self.previous_prompt = self.prompt.detach().clone()

    def vectors(self) -> Tensor:
        return torch.cat([self.prompt, self.previous_prompt, self.cues])

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        return [self.soft_prompts.prepend(row, range(self.options.length)) for row in rows] if self.tasks else rows

    def examples(self, rows: list[Row]) -> list[Row]:
        self.sample_counts = []
        return rows + [row for stage in range(len(self.earlier)) for row in self._generate_rows(stage)]

    def loss(self, rows: Sequence[Row]) -> Tensor:
        backbone, options = self.backbone, self.options
        logits = backbone.logits(self.condition(rows))
        total = cross_entropy(logits, backbone.targets(rows), reduction="sum")
        if options.generation:
            generation_rows = [self._generation_row(row) for row in rows]
            generation_loss = pseudo.generation_loss(backbone, backbone.logits(generation_rows), generation_rows, rows)
            total = total + options.generation * generation_loss
        total = (1 - options.penalty) * total
        is_pseudo = [isinstance(row, PseudoRow) for row in rows for _ in row.answer]  # for each answer token
        # A sharded model must run this pass on every process, even one that has no generated row.
        if any(is_pseudo) or (backbone.sharded and self.earlier):
            previous_prompt = range(options.length, 2 * options.length)
            with torch.no_grad():
                old_logits = backbone.logits([self.soft_prompts.prepend(row, previous_prompt) for row in rows])
            log_probs, old_log_probs = logits[is_pseudo].log_softmax(dim=1), old_logits[is_pseudo].log_softmax(dim=1)
            total = total + options.penalty * kl_div(log_probs, old_log_probs, reduction="sum", log_target=True)
        return total

    def end_task(self, rows: list[Row]) -> None:
        self.sizes = torch.tensor([len(rows), max(len(self._generation_row(row).answer) for row in rows)])
        self.labels = torch.tensor(sorted({self._checksum(row.answer) for row in rows if row.label}), dtype=torch.long)

    def details(self) -> dict[str, Any]:
        return {"pseudo_samples": self.sample_counts}

    def flops(self, rows: Sequence[Row]) -> float:
        """Count the previous prompt's forward pass for generated rows only, though it runs on their whole batch."""
        generation_rows = [self._generation_row(row) for row in rows] if self.options.generation else []
        previous_prompt = super().flops([row for row in rows if isinstance(row, PseudoRow)]) / 2
        return super().flops(rows) + self.backbone.flops(generation_rows, trains_weights=False) + previous_prompt

    def keeps(self) -> list[str]:
        return ["a prompt trained to write rows like each task's", "a checksum of each label"]

    def _cue_row(self, stage: int, answer: Ids = ()) -> Row:
        """Build a row whose input is only the soft prompt and a stage's cue."""
        length = self.options.length
        end_token = (self.backbone.tokens.end_id,) if self.backbone.encoder_decoder else ()
        return self.soft_prompts.prepend(Row(end_token, answer), [*range(length), 2 * length + stage])

    def _generation_row(self, row: Row) -> Row:
        """Build the row that teaches generating `row`: its task's cue, with the target "input || answer"."""
        # Unlike `row.query`, this includes the task's instruction, which a generated row will need.
        input_ids = self.backbone.tokens.strip_template(row.prompt)
        target = pseudo.as_target(self.backbone, input_ids, self.options.sample_tokens) + self.separator + row.answer
        if self.backbone.max_positions:
            target = target[: self.backbone.max_positions - self.added_tokens]
        stage = row.stage if isinstance(row, PseudoRow) else len(self.earlier)
        return self._cue_row(stage, target)

    def _generate_rows(self, stage: int) -> list[PseudoRow]:
        """Sample rows of an earlier stage's task, and keep the well-formed ones up to a quota for each label."""
        task, options = self.earlier[stage], self.options
        quota = options.per_label if task.label_checksums else math.ceil(options.samples * task.n_rows)
        n_samples = options.attempts * quota * max(1, len(task.label_checksums))
        seeds = torch.randint(2**31, (n_samples,)).tolist()
        samples = pseudo.sample(self.backbone, self._cue_row(stage), seeds, task.max_tokens, _TOP_K)
        parsed = [row for sample in samples if (row := self._parse(sample, stage))]
        used, label_counts = [], Counter[int]()
        for row in parsed:
            label = self._checksum(row.answer) if task.label_checksums else 0
            label_counts[label] += 1
            if label_counts[label] <= quota:
                used.append(row)
        name = self.tasks[stage]
        self.sample_counts.append({"task": name, "drawn": len(samples), "parsed": len(parsed), "used": len(used)})
        if samples and not used:
            log.warning("None of the %d rows generated for %s parsed, so it is not rehearsed.", len(samples), name)
        return used

    def _parse(self, sample: Generated, stage: int) -> PseudoRow | None:
        """Split a sample into input and answer. Return None if it is malformed, too long or has an unknown label."""
        tokens, label_checksums = self.backbone.tokens, self.earlier[stage].label_checksums
        input_text, _, answer_text = (part.strip() for part in tokens.decode(sample.tokens).rpartition(SEPARATOR))
        if not (sample.ended and input_text and answer_text):
            return None
        answer = tokens.encode_answer(answer_text)
        if label_checksums and self._checksum(answer) not in label_checksums:
            return None
        row = tokens.encode(Example(input_text), pseudo.NO_LIMIT)
        if len(row.prompt) + len(answer) + self.added_tokens > (self.backbone.max_positions or math.inf):
            return None
        return PseudoRow(row.prompt, answer, row.query, self.tasks[-1], stage=stage)

    def _checksum(self, answer: Ids) -> int:
        return zlib.crc32(self.backbone.tokens.decode(answer).strip().encode())
