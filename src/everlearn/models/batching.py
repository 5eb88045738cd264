"""Grouping rows into batches that waste little work on padding, and padding them."""

import heapq
import math
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from everlearn.models.text_tokenizer import Ids

_MAX_ROWS = 256


def pass_overhead(budget: int, device: torch.device) -> int:
    """Estimate the fixed cost of a forward pass, in tokens. On a GPU, padding is cheap and an extra pass is not."""
    return budget // 2 if device.type == "cuda" else budget // 16


def padded_batches(lengths: Sequence[int], budget: int, overhead: int) -> list[list[int]]:
    """Group row indices into batches, longest rows first, minimising padded tokens plus `overhead` per batch.

    No batch has more than `budget` tokens after padding, unless it is a single row.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    # Dynamic programming: cost[i] is the lowest cost of order[i:], and its first batch is then order[i : ends[i]].
    cost, ends = [0] * (len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        longest = max(1, lengths[order[start]])
        last = min(len(order), start + max(1, min(_MAX_ROWS, budget // longest)))
        cost[start], ends[start] = min(
            (overhead + (end - start) * longest + cost[end], end) for end in range(start + 1, last + 1)
        )
    batches, start = [], 0
    while start < len(order):
        batches.append(order[start : ends[start]])
        start = ends[start]
    return batches


def equal_length_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group row indices into batches that need no padding. None has more than `budget` tokens, unless it is one row."""
    batches = []
    for length, group in groupby(sorted(range(len(lengths)), key=lengths.__getitem__), lengths.__getitem__):
        indices, size = list(group), max(1, budget // length)
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


def packed_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group row indices into a few batches of similar total length, for rows that are concatenated and not padded.

    No batch has more than `budget` tokens, unless it is a single row.
    """
    count = max(math.ceil(sum(lengths) / budget), math.ceil(len(lengths) / _MAX_ROWS))
    batches: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, batch_index) for batch_index in range(count)]  # a heap, with the emptiest batch first
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        total, emptiest = totals[0]
        if total and (total + lengths[index] > budget or len(batches[emptiest]) == _MAX_ROWS):
            heapq.heappush(totals, (lengths[index], len(batches)))
            batches.append([index])
        else:
            heapq.heapreplace(totals, (total + lengths[index], emptiest))
            batches[emptiest].append(index)
    return [batch for batch in batches if batch]


def pad(sequences: Sequence[Ids], pad_id: int, device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Return the padded ids and a boolean attention mask, both of shape (rows, longest)."""
    width = max(map(len, sequences))
    paddings = [(pad_id,) * (width - len(ids)) for ids in sequences]
    padded = [padding + ids if left else ids + padding for ids, padding in zip(sequences, paddings, strict=True)]
    mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
    return torch.tensor(padded, dtype=torch.long).to(device), (mask.flip(1) if left else mask).to(device)
