"""LFPT5 (Qin and Joty 2022).

In the paper the prompt also learns to write its tasks' rows. A small model cannot be steered that far by a prompt, so
here the inputs come from the generators of `lm/replay/`, and the prompt as it was after each task answers them.
"""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from everlearn.config import option
from everlearn.methods.base import Options
from everlearn.methods.prompted import PromptMethod
from everlearn.models.generator import Generator
from everlearn.models.tokens import Ids, Row, SoftTargets


@dataclass(frozen=True, kw_only=True)
class Lfpt5Options(Options):
    length: int = option(300, "vectors in the prompt", low=1, high=4096)
    penalty: float = option(0.01, "weight of the KL divergence from the earlier prompt's predictions", low=0, high=1)
    per_label: int = option(8, "generated rows to train on, for each label of an earlier task", low=1)
    samples: float = option(
        0.02, "generated rows for an earlier free-text task, as a fraction of its rows", low=0, high=1
    )
    attempts: int = option(2, "samples to draw for each generated row that is needed", low=1)


class _Quota(NamedTuple):
    """How many generated rows of a finished task are rehearsed."""

    n_rows: int
    """For each label, or in all for a free-text task."""
    label_checksums: list[int]
    """Empty for a free-text task."""


class Lfpt5(PromptMethod):
    """Trains one soft prompt on every task, and rehearses a few generated rows for each label of the earlier ones."""

    Options = Lfpt5Options
    search = {"lr_scale": (1.0, 0.3, 3.0), "per_label": (8, 2)}
    t5_relative_rate = 0.06
    row_count: Tensor  # of the newest task
    labels: Tensor  # its `label_checksums`

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.reserve(options.length)
        self.earlier: list[_Quota] = []
        self.sample_counts: list[dict[str, Any]] = []
        self.register_buffer("row_count", torch.zeros((), dtype=torch.long))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            self.prompt = nn.Parameter(self.soft_prompts.random_embeddings(self.options.length))
        else:
            self.earlier.append(self._newest_quota())

    def vectors(self) -> Tensor:
        return self.prompt

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        return [self.soft_prompts.prepend(row, range(self.options.length)) for row in rows] if self.tasks else rows

    def inputs_to_generate(self) -> int:
        quota = self._newest_quota()
        return int(self.options.attempts * quota.n_rows * max(1, len(quota.label_checksums)))

    def rehearse(self, generated: Mapping[int, Sequence[Row]]) -> list[Row]:
        if self.options.rehearses_generated:
            return super().rehearse(generated)
        used = {stage: self._within_quota(rows, self.earlier[stage]) for stage, rows in generated.items()}
        self.sample_counts = [{"task": self.tasks[stage], "used": len(rows)} for stage, rows in used.items()]
        return [self._with_mixed_targets(row) for rows in used.values() for row in rows]

    def end_task(self, rows: list[Row]) -> None:
        self.row_count.fill_(len(rows))
        self.labels = torch.tensor(sorted({self._checksum(row.answer) for row in rows if row.label}), dtype=torch.long)

    def details(self) -> dict[str, Any]:
        return {"pseudo_samples": self.sample_counts}

    def keeps(self) -> list[str]:
        return ["a checksum of each label"]

    def _newest_quota(self) -> _Quota:
        free_text_rows = math.ceil(self.options.samples * int(self.row_count))
        return _Quota(self.options.per_label if len(self.labels) else free_text_rows, self.labels.tolist())

    def _within_quota(self, rows: Sequence[Row], quota: _Quota) -> list[Row]:
        """Keep the first rows of each label, and none whose answer is not a label of the task."""
        if not quota.label_checksums:
            return list(rows[: quota.n_rows])
        used, wanted = [], Counter(dict.fromkeys(quota.label_checksums, quota.n_rows))
        for row in rows:
            if wanted[label := self._checksum(row.answer)]:
                wanted[label] -= 1
                used.append(row)
        return used

    def _with_mixed_targets(self, row: Row) -> Row:
        """Cross-entropy against these targets has the gradient of (1 − penalty)·CE + penalty·KL(teacher ‖ prompt)."""
        assert row.soft_targets is not None
        answer, (ids, probabilities), penalty = (
            torch.tensor(row.answer)[:, None],
            row.soft_targets,
            self.options.penalty,
        )
        weights = torch.cat([torch.full(answer.shape, 1 - penalty), penalty * probabilities], dim=1)
        return replace(row, soft_targets=SoftTargets(torch.cat([answer, ids], dim=1), weights))

    def _checksum(self, answer: Ids) -> int:
        return zlib.crc32(self.backbone.tokens.decode(answer).strip().encode())
