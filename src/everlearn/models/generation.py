"""Decoding a batch in which every row may have its own limit, label set and sampling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from everlearn.errors import InputError
from everlearn.models import stepping
from everlearn.models.generator import Generator
from everlearn.models.schema import Grammar
from everlearn.models.tokens import Row, Tokens


@dataclass
class LabelTree:
    """The labels that begin with some tokens, and the subtree for each token that may come next."""

    labels: list[str] = field(default_factory=list)
    next: dict[int, "LabelTree"] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: Sequence[str], tokens: Tokens) -> "LabelTree":
        root = cls(list(labels))
        for label in labels:
            node = root
            for token in tokens.answer(label):
                node = node.next.setdefault(token, cls())
                node.labels.append(label)
            if len(node.labels) > 1:
                raise InputError(
                    f"This model's tokenizer cannot tell the label {node.labels[0]!r} from {label!r}. "
                    "Rename one, or choose a model that has their characters."
                )
        return root


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int
    labels: LabelTree | None = None
    """With these, each step takes the likeliest token that still leads to a label."""
    grammar: Grammar | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    """Without the end token."""
    ended: bool = False
    """False if the limit or the caller cut it short."""
    label: str | None = None
    confidence: float | None = None
    """The label's probability when every step is renormalised over the label set."""


Listener = Callable[[int, Generated], bool]
"""Told a row's index and its answer so far after each token. Returning True stops that row."""


@torch.no_grad()
def generate(
    backbone: Generator, rows: Sequence[Row], decodings: Sequence[Decoding], listen: Listener | None = None
) -> list[Generated]:
    choosers = [
        _Chooser(decoding, backbone.tokens.stops, _room(backbone, row))
        for row, decoding in zip(rows, decodings, strict=True)
    ]
    batch = stepping.begin(backbone, rows)
    present = list(range(len(rows)))
    while True:
        logits = batch.logits()
        chosen = logits.argmax(dim=1).tolist()
        if any(choosers[index].node or choosers[index].random or choosers[index].schema for index in present):
            logits = logits.cpu()  # once, or every row would wait for the GPU in its turn
        for place, index in enumerate(present):
            if not (chooser := choosers[index]).done:
                chosen[place] = chooser.choose(logits[place], chosen[place])
                if listen and listen(index, chooser.result):
                    chooser.done = True
        going = [place for place, index in enumerate(present) if not choosers[index].done]
        if not going:
            return [chooser.result for chooser in choosers]
        batch.advance(chosen)
        # Dropping rows copies the cache, which pays only when a good part of the batch goes.
        if backbone.shortcuts and len(going) <= 0.6 * len(present):
            batch.keep(going)
            present = [present[place] for place in going]


def _room(backbone: Generator, row: Row) -> float:
    used = 0 if backbone.encoder_decoder else len(row.prompt)
    return math.inf if backbone.positions is None else backbone.positions - used


class _Chooser:
    """Picks one row's tokens."""

    def __init__(self, decoding: Decoding, stops: list[int], room: float) -> None:
        self.decoding, self.stops, self.node = decoding, stops, decoding.labels
        self.limit = min(room, decoding.max_new_tokens)
        self.random = torch.Generator().manual_seed(decoding.seed) if decoding.temperature else None
        self.result = Generated(confidence=1.0 if self.node else None)
        self.schema = decoding.grammar.begin() if decoding.grammar else None
        self.done = False

    def choose(self, logits: Tensor, likeliest: int) -> int:
        if self.node:
            return self._follow_labels(self.node, logits)
        if self.schema:
            likeliest = int((logits := self.schema.restricted(logits)).argmax())
        token = self._sample(logits) if self.random else likeliest
        if self.schema:
            self.schema.take(token)
        self.result.ended = token in self.stops
        if not self.result.ended:
            self.result.tokens.append(token)
        self.done = self.result.ended or len(self.result.tokens) >= self.limit
        return token

    def _follow_labels(self, node: LabelTree, logits: Tensor) -> int:
        allowed = list(node.next)
        probability, best = logits[allowed].softmax(dim=0).max(dim=0)
        token = allowed[int(best)]
        self.node = node.next[token]
        self.result.confidence = (self.result.confidence or 0.0) * float(probability)
        self.result.tokens.append(token)
        if len(self.node.labels) == 1:
            self.result.label = self.node.labels[0]
            self.result.ended = self.done = True
        return token

    def _sample(self, logits: Tensor) -> int:
        top = logits.topk(min(self.decoding.top_k or len(logits), len(logits)))
        probabilities = ((top.values - top.values[0]).double() / self.decoding.temperature).softmax(dim=0)
        probabilities[1:] *= probabilities.cumsum(dim=0)[:-1] < self.decoding.top_p
        return int(top.indices[torch.multinomial(probabilities, 1, generator=self.random)])
