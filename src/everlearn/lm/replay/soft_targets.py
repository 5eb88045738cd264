"""Giving rows a teacher's token distributions as their targets."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from everlearn.lm.batched import in_batches
from everlearn.methods.base import Method
from everlearn.models.tokens import Row, SoftTargets

_TEACHER_TOKENS = 64  # the likeliest tokens that are kept at each position of an answer


@torch.no_grad()
def with_soft_targets(teacher: Method, rows: Sequence[Row]) -> list[Row]:
    """Add the teacher's distribution over its likeliest tokens at each position of each row's answer."""
    backbone = teacher.backbone

    def make_batches(indices: list[int]) -> list[list[int]]:
        return backbone.logits_batches([rows[index] for index in indices], teacher.added_tokens)

    def top_tokens(indices: list[int]) -> list[tuple[list[list[int]], list[list[float]]]]:
        batch = [rows[index] for index in indices]
        logits = backbone.logits(teacher.condition(batch))
        values, ids = logits.topk(min(_TEACHER_TOKENS, logits.shape[1]), dim=1)
        lengths = [len(row.targets) for row in batch]
        pairs = zip(ids.cpu().split(lengths), values.softmax(dim=1).cpu().split(lengths), strict=True)
        return [(row_ids.tolist(), probabilities.tolist()) for row_ids, probabilities in pairs]

    distributions = in_batches(backbone, rows, make_batches, top_tokens, None)
    return [
        replace(row, soft_targets=SoftTargets(torch.tensor(ids), torch.tensor(probabilities)))
        for row, (ids, probabilities) in zip(rows, distributions, strict=True)
    ]
