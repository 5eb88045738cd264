"""What LFPT5 and SAPT share: teaching the model to write a task's inputs, and sampling them later."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from everlearn.models import Generator, Row
from everlearn.models.decoding import Decoding, Generated, generate
from everlearn.models.tokens import Ids


def as_target(backbone: Generator, ids: Ids, limit: int) -> Ids:
    """An input without its special tokens. A long one loses its middle, so that its closing cue survives."""
    plain = backbone.tokens.encode_text(backbone.tokens.decode(ids))
    if len(plain) <= limit:
        return plain
    tail = limit // 8
    return plain[: limit - tail] + plain[len(plain) - tail :]


def writing_loss(backbone: Generator, logits: Tensor, written: Sequence[Row], rows: Sequence[Row]) -> Tensor:
    """The mean cross-entropy of each of `written`, counted once for each answer token of its row in `rows`.

    The loop divides by those tokens, so a long input to write does not drown a one-word answer.
    """
    shares = [
        len(row.answer) / len(target.answer) for target, row in zip(written, rows, strict=True) for _ in target.answer
    ]
    each = torch.nn.functional.cross_entropy(logits, backbone.targets(written), reduction="none")
    return each @ torch.tensor(shares, device=each.device)


def sample(backbone: Generator, cue: Row, seeds: Sequence[int], limit: int, top_k: int) -> list[Generated]:
    """A continuation of `cue` for each seed, under whatever adapters are on."""
    found: list[Generated] = []
    for batch in backbone.batches([replace(cue, answer=(0,) * limit)] * len(seeds)):
        decodings = [Decoding(max_new_tokens=limit, temperature=1.0, top_k=top_k, seed=seeds[index]) for index in batch]
        found += generate(backbone, [cue] * len(batch), decodings)
    return found
