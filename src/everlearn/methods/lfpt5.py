"""LFPT5 (Qin and Joty 2022). The generation token of a task is a soft vector, not a new word."""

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
    generation: float = option(0.25, "weight of learning to write the task's rows", low=0)
    penalty: float = option(0.01, "weight of the divergence from the previous prompt", low=0, high=1)
    per_label: int = option(2, "generated rows to train on, for each label of an earlier task", low=1)
    samples: float = option(0.02, "the same for a task of free text, as a share of its rows", low=0, high=1)
    attempts: int = option(4, "samples drawn for each row wanted", low=1)
    sample_tokens: int = option(128, "most tokens of an input that it learns to write", low=8, high=4096)


@dataclass(frozen=True, slots=True)
class PseudoRow(Row):
    stage: int = 0
    """Of the task that it imitates, from 0."""


class Earlier(NamedTuple):
    """All that is known of a finished task."""

    rows: int
    longest: int
    """Tokens of the longest row that the prompt learned to write."""
    labels: list[int]
    """Checksums, and none for free text."""


class Lfpt5(PromptMethod):
    """One soft prompt that learns to answer and to write rows, and rehearses rows that it writes itself."""

    Options = Lfpt5Options
    search = {"lr_scale": (1.0, 0.3, 3.0), "per_label": (2, 16)}
    t5_share = 0.06
    sizes: Tensor
    labels: Tensor

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.reserve(options.length + 1)
        self.separator = backbone.tokens.encode_text(f" {SEPARATOR}")
        self.earlier: list[Earlier] = []
        self.counts: list[dict[str, Any]] = []
        self.register_buffer("sizes", torch.zeros(2, dtype=torch.long))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            self.prompt = nn.Parameter(self.soft.fresh(self.options.length))
            self.cues = nn.Parameter(self.soft.fresh(1))
        else:
            rows, longest = self.sizes.tolist()
            self.earlier.append(Earlier(rows, longest, self.labels.tolist()))
            self.cues = nn.Parameter(torch.cat([self.cues, self.soft.fresh(1)]))
        self.previous = self.prompt.detach().clone()

    def vectors(self) -> Tensor:
        return torch.cat([self.prompt, self.previous, self.cues])

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        return [self.soft.prepend(row, range(self.options.length)) for row in rows] if self.tasks else rows

    def examples(self, rows: list[Row]) -> list[Row]:
        self.counts = []
        return rows + [row for stage in range(len(self.earlier)) for row in self._imitate(stage)]

    def loss(self, rows: Sequence[Row]) -> Tensor:
        backbone, options = self.backbone, self.options
        logits = backbone.logits(self.condition(rows))
        total = cross_entropy(logits, backbone.targets(rows), reduction="sum")
        if options.generation:
            written = [self._to_write(row) for row in rows]
            writing = pseudo.writing_loss(backbone, backbone.logits(written), written, rows)
            total = total + options.generation * writing
        total = (1 - options.penalty) * total
        generated = [isinstance(row, PseudoRow) for row in rows for _ in row.answer]
        # A sharded model must make this pass on every process, whichever rows each one was dealt.
        if any(generated) or (backbone.sharded and self.earlier):
            numbers = range(options.length, 2 * options.length)
            with torch.no_grad():
                before = backbone.logits([self.soft.prepend(row, numbers) for row in rows])
            now, before = logits[generated].log_softmax(dim=1), before[generated].log_softmax(dim=1)
            total = total + options.penalty * kl_div(now, before, reduction="sum", log_target=True)
        return total

    def end_task(self, rows: list[Row]) -> None:
        self.sizes = torch.tensor([len(rows), max(len(self._to_write(row).answer) for row in rows)])
        self.labels = torch.tensor(sorted({self._checksum(row.answer) for row in rows if row.label}), dtype=torch.long)

    def details(self) -> dict[str, Any]:
        return {"pseudo_samples": self.counts}

    def flops(self, rows: Sequence[Row]) -> float:
        """The previous prompt is counted on the generated rows only, though it runs on their whole batches."""
        written = [self._to_write(row) for row in rows] if self.options.generation else []
        previous = super().flops([row for row in rows if isinstance(row, PseudoRow)]) / 2
        return super().flops(rows) + self.backbone.flops(written, trains_weights=False) + previous

    def keeps(self) -> list[str]:
        return ["a prompt trained to write rows like each task's", "a checksum of each label"]

    def _cue(self, stage: int, answer: Ids = ()) -> Row:
        length = self.options.length
        closing = (self.backbone.tokens.end_id,) if self.backbone.encoder_decoder else ()
        return self.soft.prepend(Row(closing, answer), [*range(length), 2 * length + stage])

    def _to_write(self, row: Row) -> Row:
        """The generation token of the row's task, answered by "input, separator, answer"."""
        # Unlike `row.query` this has the task's instruction, which a generated row will need.
        text = self.backbone.tokens.strip_template(row.prompt)
        target = pseudo.as_target(self.backbone, text, self.options.sample_tokens)
        answer = target + self.separator + row.answer
        room = self.backbone.max_positions and self.backbone.max_positions - self.added_tokens
        return self._cue(row.stage if isinstance(row, PseudoRow) else len(self.earlier), answer[:room])

    def _imitate(self, stage: int) -> list[PseudoRow]:
        task, options = self.earlier[stage], self.options
        quota = options.per_label if task.labels else math.ceil(options.samples * task.rows)
        seeds = torch.randint(2**31, (options.attempts * quota * max(1, len(task.labels)),)).tolist()
        drawn = pseudo.sample(self.backbone, self._cue(stage), seeds, task.longest, _TOP_K)
        parsed = [row for one in drawn if (row := self._parse(one, stage))]
        used, seen = [], Counter[int]()
        for row in parsed:
            label = self._checksum(row.answer) if task.labels else 0
            seen[label] += 1
            if seen[label] <= quota:
                used.append(row)
        name = self.tasks[stage]
        self.counts.append({"task": name, "drawn": len(drawn), "parsed": len(parsed), "used": len(used)})
        if drawn and not used:
            log.warning("None of the %d rows generated for %s parsed, so it is not rehearsed.", len(drawn), name)
        return used

    def _parse(self, sample: Generated, stage: int) -> PseudoRow | None:
        tokens, labels = self.backbone.tokens, self.earlier[stage].labels
        text, _, written = (part.strip() for part in tokens.decode(sample.tokens).rpartition(SEPARATOR))
        answer = tokens.encode_answer(written)
        if not (sample.ended and text and written) or (labels and self._checksum(answer) not in labels):
            return None
        row = tokens.encode(Example(text), 2**20)
        if len(row.prompt) + len(answer) + self.added_tokens > (self.backbone.max_positions or math.inf):
            return None
        return PseudoRow(row.prompt, answer, row.query, self.tasks[-1], stage=stage)

    def _checksum(self, answer: Ids) -> int:
        return zlib.crc32(self.backbone.tokens.decode(answer).strip().encode())
