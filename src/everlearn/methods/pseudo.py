"""Pseudo-rehearsal for LFPT5 and SAPT: teaches the model to generate a task's inputs, and samples them later."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from everlearn.models import Generator, Row
from everlearn.models.decoding import Decoding, Generated, generate
from everlearn.models.tokens import Ids

NO_LIMIT = 2**20  # a length in tokens that no text reaches


def as_target(backbone: Generator, ids: Ids, max_tokens: int) -> Ids:
    """Turn an input into a target for generation, by removing its special tokens and truncating it.

    A long input loses its middle, so that an ending such as "Answer:" survives.
    """
    plain = backbone.tokens.encode_text(backbone.tokens.decode(ids))
    if len(plain) <= max_tokens:
        return plain
    n_tail = max_tokens // 8
    return plain[: max_tokens - n_tail] + plain[len(plain) - n_tail :]


def generation_loss(backbone: Generator, logits: Tensor, generation_rows: Sequence[Row], rows: Sequence[Row]) -> Tensor:
    """Sum each generation row's mean cross-entropy, weighted by the answer length of the matching row in `rows`.

    The loop divides by the total answer length, so a long input to generate does not outweigh a one-word answer.
    """
    token_weights = []
    for generation_row, row in zip(generation_rows, rows, strict=True):
        n_tokens = len(generation_row.answer)
        token_weights += [len(row.answer) / n_tokens] * n_tokens
    token_losses = torch.nn.functional.cross_entropy(logits, backbone.targets(generation_rows), reduction="none")
    return token_losses @ torch.tensor(token_weights, device=token_losses.device)


def sample(backbone: Generator, cue: Row, seeds: Sequence[int], max_tokens: int, top_k: int) -> list[Generated]:
    """Sample one continuation of `cue` for each seed, with the adapters that are currently active."""
    samples: list[Generated] = []
    full_length_row = replace(cue, answer=(0,) * max_tokens)  # sizes the batches for the longest possible sample
    for indices in backbone.batches([full_length_row] * len(seeds)):
        decodings = [
            Decoding(max_new_tokens=max_tokens, temperature=1.0, top_k=top_k, seed=seeds[index]) for index in indices
        ]
        samples += generate(backbone, [cue] * len(indices), decodings)
    return samples
