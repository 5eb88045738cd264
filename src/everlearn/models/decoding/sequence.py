"""Choosing each sequence's next token. Every sequence has its own length limit, constraints and sampling settings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from everlearn.errors import InputError
from everlearn.models.decoding.schema import Grammar
from everlearn.models.tokens import ExampleTokenizer, Row


@dataclass
class LabelTree:
    """A trie of tokenized labels, for constrained decoding. A node lists the labels that can be reached from it."""

    labels: list[str] = field(default_factory=list)
    children: dict[int, "LabelTree"] = field(default_factory=dict)

    @classmethod
    def build(cls, labels: Sequence[str], tokens: ExampleTokenizer) -> "LabelTree":
        root = cls(list(labels))
        for label in labels:
            node = root
            for token in tokens.encode_answer(label):
                node = node.children.setdefault(token, cls())
                node.labels.append(label)
            if len(node.labels) > 1:
                raise InputError(
                    f"This model's tokenizer cannot tell the label {node.labels[0]!r} from {label!r}. "
                    "Rename one, or choose a model that has their characters."
                )
        return root


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The settings for generating one answer. Sampling and penalties have the same meaning as in OpenAI's API."""

    max_new_tokens: int
    labels: LabelTree | None = None
    """If set, each step takes the likeliest token that still leads to a label."""
    grammar: Grammar | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logprobs: int | None = None
    """If set, record each token's log probability, along with this many of the likeliest tokens."""


@dataclass
class Generated:
    """An answer, finished or in progress."""

    tokens: list[int] = field(default_factory=list)
    """Does not include the end token."""
    ended: bool = False
    """Whether the answer ended by itself, and was not cut short by a limit or by the caller."""
    reached_limit: bool = False
    """Whether it reached `max_new_tokens` or the model's last position."""
    stuck: bool = False
    """Whether it ended incomplete because its schema allowed no further token."""
    label: str | None = None
    confidence: float | None = None
    """The label's probability when every step is renormalised over the tokens that lead to a label."""
    logprobs: list[tuple[float, dict[int, float]]] = field(default_factory=list)
    """For each token, its log probability and those of the likeliest tokens, renormalised over the allowed ones."""

    def raise_if_stuck(self) -> None:
        if self.stuck:
            raise InputError(
                "No answer could finish the schema. Check that it does not require itself, or a special token's text.",
                argument="schema",
            )


TokenCallback = Callable[[Generated], bool]
"""Called after each token with the answer so far. Returning True stops the sequence."""


class SequenceState:
    """One sequence being generated: its prompt, its settings, and its answer so far in `result`."""

    def __init__(self, row: Row, decoding: Decoding, on_token: TokenCallback | None = None) -> None:
        self.row, self.decoding, self._on_token = row, decoding, on_token
        self.result, self.done = Generated(), False

    @property
    def max_length(self) -> int:
        """The most tokens that this sequence can occupy in the key-value cache."""
        return len(self.row.prompt) + self.decoding.max_new_tokens

    def start(self, stop_ids: list[int], free_positions: int | None) -> None:
        """Start from an empty answer, also to retry after a failed pass. `free_positions` is the model's own limit."""
        decoding = self.decoding
        self._stop_ids, self._label_node = stop_ids, decoding.labels
        self._limit = (
            decoding.max_new_tokens if free_positions is None else min(free_positions, decoding.max_new_tokens)
        )
        self._rng = torch.Generator().manual_seed(decoding.seed) if decoding.temperature else None
        self._matcher = decoding.grammar.new_matcher() if decoding.grammar else None
        self._penalised = bool(decoding.frequency_penalty or decoding.presence_penalty)
        self.result = Generated(confidence=1.0 if decoding.labels else None)

    @property
    def label_tokens(self) -> list[int]:
        """The next tokens that lead to a label. Empty if the answer is free text."""
        return [*self._label_node.children] if self._label_node else []

    @property
    def needs_all_logits(self) -> bool:
        """Whether choosing a token takes more than the argmax or the logits of `label_tokens`."""
        if self._label_node:
            return False
        return bool(self._rng or self._matcher or self._penalised or self.decoding.logprobs is not None)

    def append(self, token: int) -> None:
        """Add the chosen token to the answer, and decide whether the sequence is done."""
        if self._label_node:
            self._label_node = self._label_node.children[token]
            self.result.tokens.append(token)
            if len(self._label_node.labels) == 1:  # the rest of the label is determined
                self.result.label, self.result.ended = self._label_node.labels[0], True
        elif token in self._stop_ids:
            self.result.ended = True
            self.result.stuck = bool(self._matcher and not self._matcher.complete)
        else:
            self.result.tokens.append(token)
            self.result.reached_limit = len(self.result.tokens) >= self._limit
        stopped = self._on_token(self.result) if self._on_token else False
        self.done = self.result.ended or self.result.reached_limit or stopped

    def choose_label_token(self, candidates: list[int], logits: Tensor) -> int:
        """Choose the likeliest of the candidates, given one logit for each, and update the label's confidence."""
        logprobs = logits.log_softmax(dim=0)
        best = int(logprobs.argmax())
        self.result.confidence = (self.result.confidence or 0.0) * math.exp(logprobs[best])
        self._record_logprobs(logprobs, best, candidates)
        return candidates[best]

    def choose_free_token(self, logits: Tensor) -> int:
        """Choose from the whole vocabulary, applying the schema, the penalties and sampling."""
        if self._matcher:
            logits = self._matcher.mask_logits(logits)
        scores = logits
        if self._penalised:
            counts = torch.bincount(torch.tensor(self.result.tokens, dtype=torch.long), minlength=len(logits))
            scores = logits - self.decoding.frequency_penalty * counts - self.decoding.presence_penalty * (counts > 0)
        token = self._sample(scores) if self._rng else int(scores.argmax())
        if self._matcher:
            self._matcher.consume(token)
        if token not in self._stop_ids and self.decoding.logprobs is not None:
            self._record_logprobs(logits.log_softmax(dim=0), token, range(len(logits)))
        return token

    def _record_logprobs(self, logprobs: Tensor, chosen_index: int, tokens: Sequence[int]) -> None:
        if self.decoding.logprobs is not None:
            top = logprobs.topk(min(self.decoding.logprobs, len(logprobs)))
            pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            likeliest = {tokens[index]: value for index, value in pairs if value > -math.inf}
            self.result.logprobs.append((float(logprobs[chosen_index]), likeliest))

    def _sample(self, logits: Tensor) -> int:
        top = logits.topk(min(self.decoding.top_k or len(logits), len(logits)))
        probabilities = ((top.values - top.values[0]).double() / self.decoding.temperature).softmax(dim=0)
        probabilities[1:] *= probabilities.cumsum(dim=0)[:-1] < self.decoding.top_p  # nucleus sampling
        return int(top.indices[torch.multinomial(probabilities, 1, generator=self._rng)])


def choose_tokens(sequences: Sequence[SequenceState], logits: Tensor) -> list[int]:
    """Choose and append each sequence's next token, from logits of shape (sequences, vocabulary).

    A sequence needs either the argmax, the logits of its label tokens, or all its logits. These are gathered on the
    device and copied to the CPU in a single transfer.
    """
    vocabulary_size = logits.shape[1]
    candidates = [sequence.label_tokens for sequence in sequences]
    label_indices = [row * vocabulary_size + token for row, tokens in enumerate(candidates) for token in tokens]
    full_rows = [row for row, sequence in enumerate(sequences) if sequence.needs_all_logits]
    any_greedy = len(full_rows) + sum(map(bool, candidates)) < len(sequences)
    parts = [
        logits.max(dim=1).indices.float() if any_greedy else logits[:, 0],  # float32 holds any token's id exactly
        logits.flatten()[label_indices] if label_indices else logits[0, :0],
        logits[full_rows].flatten() if full_rows else logits[0, :0],
    ]
    argmax, label_logits, full_logits = torch.cat(parts).cpu().split([*map(len, parts)])
    chosen = argmax.long().tolist()
    label_logits_by_row = label_logits.split([*map(len, candidates)])
    remaining_full_logits = iter(full_logits.view(-1, vocabulary_size))
    for row, sequence in enumerate(sequences):
        if candidates[row]:
            chosen[row] = sequence.choose_label_token(candidates[row], label_logits_by_row[row])
        elif sequence.needs_all_logits:
            chosen[row] = sequence.choose_free_token(next(remaining_full_logits))
        sequence.append(chosen[row])
    return chosen
