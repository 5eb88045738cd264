"""A decoder's batch as one sequence without padding, in which a prefix that several rows share occurs once.

The rows form a prefix tree, and each token attends only to its ancestors. That gives the same results as a padded
batch, with far fewer tokens where rows share a system prompt, a list of tools or an instruction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from everlearn.models.text_tokenizer import Ids
from everlearn.models.tokens import Row, common_prefix_length

_PASS_OVERHEAD = 48  # the fixed cost of a forward pass on a CPU, in tokens
_MAX_KEY_COPIES = 3  # for each token. Attention by row copies a shared prefix's keys and values for every row
_MAX_UNFUSED_TOKENS = 1024  # of a row. Unfused attention keeps a weight for each pair of tokens, in every head


class PrefixTree(NamedTuple):
    """The tokens are in depth-first order, so each one's descendants come directly after it."""

    ids: list[int]
    positions: list[int]
    subtree_ends: list[int]
    """For each token, the index after its last descendant."""
    paths: list[list[int]]
    """For each sequence, the indices of its tokens."""

    @classmethod
    def of(cls, sequences: Sequence[Ids]) -> Self:
        tree = cls([], [], [], [[] for _ in sequences])
        previous: Ids = ()
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence, start = sequences[index], len(tree.ids)
            n_shared = common_prefix_length([previous, sequence])
            tree.ids.extend(sequence[n_shared:])
            tree.positions.extend(range(n_shared, len(sequence)))
            tree.subtree_ends.extend([0] * (len(sequence) - n_shared))
            path = tree.paths[index] = [*path[:n_shared], *range(start, len(tree.ids))]
            for token in path:
                tree.subtree_ends[token] = len(tree.ids)
            previous = sequence
        return tree

    def model_inputs(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the arguments of a Transformers model. Its mask is additive, of shape (1, 1, tokens, tokens)."""
        index = torch.arange(len(self.ids))
        is_ancestor = (index <= index[:, None]) & (index[:, None] < torch.tensor(self.subtree_ends))
        whole = torch.where(is_ancestor, 0.0, -torch.inf).to(dtype)
        mask = whole[None, None].as_subclass(_TreeMask)
        by_row = sum(map(len, self.paths)) <= _MAX_KEY_COPIES * len(self.ids)
        mask.rows = _Rows.of(self.paths, dtype) if by_row else _Rows(index, [whole])
        return {
            "input_ids": torch.tensor([self.ids]),
            "position_ids": torch.tensor([self.positions]),
            "attention_mask": mask,
        }


class _Rows(NamedTuple):
    """The tree cut into one run of tokens for each row: those that it shares with no earlier row.

    If the rows share most of their tokens, the whole tree is one run.
    """

    key_indices: Tensor
    """The rows' whole paths, one after another."""
    masks: list[Tensor]
    """For each row, a causal mask of shape (tokens in its run, tokens in its path)."""

    @classmethod
    def of(cls, paths: Sequence[list[int]], dtype: torch.dtype) -> Self:
        keys, masks, start = [], [], 0
        for path in sorted(paths, key=lambda path: path[-1]):
            if n_own := path[-1] + 1 - start:  # a repeated row has no token of its own
                keys += path
                masks.append(torch.full((n_own, len(path)), -torch.inf, dtype=dtype).triu(len(path) - n_own + 1))
                start += n_own
        return cls(torch.tensor(keys), masks)


class _TreeMask(Tensor):
    """A mask with which `scaled_dot_product_attention` runs row by row, and so skips the pairs that are masked out.

    Passing the choice with the mask leaves the model's own attention code, and every other model in the process, as
    they are. To any other function it is an ordinary mask.
    """

    rows: _Rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_attend_by_row if func is scaled_dot_product_attention else func)(*args, **kwargs or {})


def _attend_by_row(query: Tensor, key: Tensor, value: Tensor, attn_mask: _TreeMask, **keywords: Any) -> Tensor:
    """All have the shape (1, heads, tokens, head size)."""
    key_indices, masks = attn_mask.rows
    n_queries, n_keys = ([mask.shape[axis] for mask in masks] for axis in (0, 1))
    keys, values = (part.index_select(2, key_indices).split(n_keys, dim=2) for part in (key, value))
    rows = zip(query.split(n_queries, dim=2), keys, values, masks, strict=True)
    return torch.cat([_attend(*row, **keywords).transpose(1, 2) for row in rows], dim=1).transpose(1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None = None, **others: Any
) -> Tensor:
    # In bf16, plain products train about three times as fast as the fused kernel.
    unfused = query.dtype == torch.bfloat16 and torch.is_grad_enabled() and mask.shape[1] <= _MAX_UNFUSED_TOKENS
    if not unfused or any(others.values()):  # dropout, or keys that several heads share
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, **others)
    scores = torch.baddbmm(mask, query[0], key[0].mT, alpha=scale or query.shape[-1] ** -0.5)
    return (scores.softmax(dim=-1) @ value[0])[None]


def tree_batches(rows: Sequence[Row], budget: int) -> list[list[int]]:
    """Group row indices into the prefix trees that have the fewest tokens in all.

    No tree has more than `budget` tokens or targets, unless it is a single row.
    """
    sequences = [row.decoder_input for row in rows]
    order = sorted(range(len(rows)), key=sequences.__getitem__)
    new_tokens = [
        max(
            len(rows[index].targets),
            len(sequences[index]) - common_prefix_length([sequences[before], sequences[index]]),
        )
        for before, index in zip(order[:1] + order, order, strict=False)
    ]
    # Dynamic programming: cost[i] is the lowest cost of order[i:], and its first tree is then order[i : ends[i]].
    cost, ends = [0] * (len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        size, choices = len(sequences[order[start]]), []
        for end in range(start + 1, len(order) + 1):
            choices.append((_PASS_OVERHEAD + size + cost[end], end))
            if end == len(order) or (size := size + new_tokens[end]) > budget:
                break
        cost[start], ends[start] = min(choices)
    batches, start = [], 0
    while start < len(order):
        batches.append(sorted(order[start : ends[start]]))
        start = ends[start]
    return batches
