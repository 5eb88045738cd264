"""Choosing tokens. Every row may have its own limit, label set, schema and sampling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from everlearn.errors import InputError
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
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logprobs: int | None = None
    """Note each token's log probability, and those of this many of the likeliest."""


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    """Without the end token."""
    ended: bool = False
    """False if the limit or the caller cut it short."""
    full: bool = False
    """It has reached its limit, or the model's last position."""
    stuck: bool = False
    """It ended because its schema allowed no way on."""
    label: str | None = None
    confidence: float | None = None
    """The label's probability when every step is renormalised over the label set."""
    logprobs: list[tuple[float, dict[int, float]]] = field(default_factory=list)
    """For each token, its own and the likeliest tokens', renormalised over those that labels or a schema allow."""

    def check(self) -> None:
        if self.stuck:
            raise InputError(
                "No answer could finish the schema. Check that it does not require itself, or a special token's text."
            )


Listener = Callable[[Generated], bool]
"""Told the answer so far after each token. Returning True stops the row."""


class Writer:
    """Picks one row's tokens."""

    def __init__(self, row: Row, decoding: Decoding, listen: Listener | None = None) -> None:
        self.row, self.decoding, self.listen = row, decoding, listen
        self.result, self.done = Generated(), False

    @property
    def most_tokens(self) -> int:
        return len(self.row.prompt) + self.decoding.max_new_tokens

    def begin(self, stops: list[int], room: int | None) -> None:
        """From the start, also after a pass that failed. `room` is what the model's positions leave."""
        decoding = self.decoding
        self.stops, self.node = stops, decoding.labels
        self.limit = decoding.max_new_tokens if room is None else min(room, decoding.max_new_tokens)
        self.random = torch.Generator().manual_seed(decoding.seed) if decoding.temperature else None
        self.schema = decoding.grammar.begin() if decoding.grammar else None
        self.penalised = bool(decoding.frequency_penalty or decoding.presence_penalty)
        self.result = Generated(confidence=1.0 if self.node else None)

    @property
    def reads_all(self) -> bool:
        """It needs every logit, and not only the likeliest token or those that lead to labels."""
        return not self.node and bool(
            self.random or self.schema or self.penalised or self.decoding.logprobs is not None
        )

    def take(self, token: int) -> None:
        if self.node:
            self.node = self.node.next[token]
            self.result.tokens.append(token)
            if len(self.node.labels) == 1:
                self.result.label, self.result.ended = self.node.labels[0], True
        elif token in self.stops:
            self.result.ended = True
            self.result.stuck = bool(self.schema and not self.schema.complete)
        else:
            self.result.tokens.append(token)
            self.result.full = len(self.result.tokens) >= self.limit
        stopped = self.listen(self.result) if self.listen else False
        self.done = self.result.ended or self.result.full or stopped

    def take_label(self, label: str) -> None:
        """For a method that chooses one without writing."""
        self.result, self.done = Generated(ended=True, label=label), True
        if self.listen:
            self.listen(self.result)

    def among_labels(self, allowed: list[int], logits: Tensor) -> int:
        logs = logits.log_softmax(dim=0)
        best = int(logs.argmax())
        self.result.confidence = (self.result.confidence or 0.0) * math.exp(logs[best])
        self._note(logs, best, allowed)
        return allowed[best]

    def among_all(self, logits: Tensor) -> int:
        logits = scores = self.schema.restricted(logits) if self.schema else logits
        if self.penalised:
            counts = torch.bincount(torch.tensor(self.result.tokens, dtype=torch.long), minlength=len(logits))
            scores = logits - self.decoding.frequency_penalty * counts - self.decoding.presence_penalty * (counts > 0)
        token = self._sample(scores) if self.random else int(scores.argmax())
        if self.schema:
            self.schema.take(token)
        if token not in self.stops and self.decoding.logprobs is not None:
            self._note(logits.log_softmax(dim=0), token, range(len(logits)))
        return token

    def _note(self, logs: Tensor, chosen: int, tokens: Sequence[int]) -> None:
        if self.decoding.logprobs is not None:
            top = logs.topk(min(self.decoding.logprobs, len(logs)))
            pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            likeliest = {tokens[place]: value for place, value in pairs if value > -math.inf}
            self.result.logprobs.append((float(logs[chosen]), likeliest))

    def _sample(self, logits: Tensor) -> int:
        top = logits.topk(min(self.decoding.top_k or len(logits), len(logits)))
        probabilities = ((top.values - top.values[0]).double() / self.decoding.temperature).softmax(dim=0)
        probabilities[1:] *= probabilities.cumsum(dim=0)[:-1] < self.decoding.top_p
        return int(top.indices[torch.multinomial(probabilities, 1, generator=self.random)])


def choose(writers: Sequence[Writer], logits: Tensor) -> list[int]:
    """Give each row its next token. What the rows need comes off the device in one copy."""
    allowed = [[*writer.node.next] if writer.node else [] for writer in writers]
    whole = [place for place, writer in enumerate(writers) if writer.reads_all]
    greedy = any(not (writer.node or writer.reads_all) for writer in writers)
    places = [place * logits.shape[1] + token for place, tokens in enumerate(allowed) for token in tokens]
    parts = [
        logits.max(dim=1).indices.float() if greedy else logits[:, 0],  # float32 holds any token's id exactly
        logits.flatten()[places] if places else logits[0, :0],
        logits[whole].flatten() if whole else logits[0, :0],
    ]
    likeliest, some, rest = torch.cat(parts).cpu().split([*map(len, parts)])
    chosen, rows = likeliest.long().tolist(), iter(rest.view(-1, logits.shape[1]))
    for place, (writer, own) in enumerate(zip(writers, some.split([*map(len, allowed)]), strict=True)):
        if writer.node:
            chosen[place] = writer.among_labels(allowed[place], own)
        elif writer.reads_all:
            chosen[place] = writer.among_all(next(rows))
        writer.take(chosen[place])
    return chosen
