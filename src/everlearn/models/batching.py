"""Cutting rows into batches that waste little work on padding, and padding them."""

import heapq
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from everlearn.models.tokens import Ids

_MOST_ROWS = 256


def cut(lengths: Sequence[int], budget: int, overhead: int) -> list[list[int]]:
    """Batches of indices, longest first, with the least total of padded tokens plus `overhead` a batch.

    None holds more than `budget` padded tokens, unless it is a single row.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    # cost[i] is the least for order[i:], whose first batch then ends at ends[i].
    cost, ends = [0] * (len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        longest = max(1, lengths[order[start]])
        last = min(len(order), start + max(1, min(_MOST_ROWS, budget // longest)))
        cost[start], ends[start] = min(
            (overhead + (end - start) * longest + cost[end], end) for end in range(start + 1, last + 1)
        )
    batches, start = [], 0
    while start < len(order):
        batches.append(order[start : ends[start]])
        start = ends[start]
    return batches


def fill(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """For rows that are packed and not padded: few batches of like totals, none over `budget` unless a single row."""
    count = max(math.ceil(sum(lengths) / budget), math.ceil(len(lengths) / _MOST_ROWS))
    batches: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, place) for place in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        total, place = totals[0]
        if total and (total + lengths[index] > budget or len(batches[place]) == _MOST_ROWS):
            heapq.heappush(totals, (lengths[index], len(batches)))
            batches.append([index])
        else:
            heapq.heapreplace(totals, (total + lengths[index], place))
            batches[place].append(index)
    return [batch for batch in batches if batch]


def pad(sequences: Sequence[Ids], filler: int, device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids, and a mask of the real ones: both (rows, longest)."""
    width = max(map(len, sequences))
    fills = [(filler,) * (width - len(ids)) for ids in sequences]
    padded = [gap + ids if left else ids + gap for ids, gap in zip(sequences, fills, strict=True)]
    mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
    return torch.tensor(padded, dtype=torch.long).to(device), (mask.flip(1) if left else mask).to(device)
