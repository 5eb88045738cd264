"""A task's input generator: a small LoRA, used in place of the learner's adapters, that writes similar inputs."""

import functools
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import torch
from safetensors.torch import load
from torch import Tensor

from everlearn.config import Settings
from everlearn.data.task import Example, Task, TaskSpec
from everlearn.lm.batched import generate_all
from everlearn.lm.loading import add_task
from everlearn.lm.replay import transcript
from everlearn.methods.lora import LoraOptions, SeqLora
from everlearn.models.decoding import Decoding, SequenceState
from everlearn.models.generator import Generator
from everlearn.models.tokens import Ids, Row, common_prefix_length
from everlearn.store.tensors import metadata_of, tensor_bytes
from everlearn.training.loop import plan_steps, train

_LORA = {"targets": "all", "rank": 4, "scale": 2.0}
_RATE_FACTOR = 2  # times the rate of a task's own LoRA
_MIN_STEPS, _MAX_STEPS = 50, 150
_TRAINED_TOKENS = 50_000  # within those steps. A step on long inputs teaches more, and costs more
_MAX_EPOCHS = 4  # with more passes over a small task, a generator mostly repeats its rows
_TOP_K = 50
_NO_LIMIT = 2**20  # a length in tokens that no text reaches


@dataclass(frozen=True, kw_only=True)
class InputGenerator:
    """Holds weights, lengths and hashes, and no text: even a system prompt that all rows share is generated."""

    weights: dict[str, Tensor]
    real_hashes: frozenset[int]
    """A hash of each real prompt and of its last message, by which a generated copy is recognised."""
    lora: Mapping[str, Any]
    """The options of the LoRA that `weights` belong to."""
    cue: str | None
    """The prompt after which it writes an input. None stands for the opening of a user's turn."""
    max_tokens: int
    """The length at which a sample is stopped."""
    keeps_unfinished: bool
    """Whether such a sample is usable. It is if the real inputs were plain texts, and some of them were cut too."""
    markers: bool = False
    """Whether it writes chats, in the form of `transcript.write`."""
    shared_tokens: int = 0
    """The length of the opening that all its rows had, such as a list of tools."""

    @classmethod
    def fit(cls, backbone: Generator, task: Task, seed: int, max_tokens: int, min_rate: float = 0.0) -> Self:
        """Train on the task's inputs, cut to `max_tokens`, for a bounded number of steps. Test rows are only hashed."""
        spec, tokens, shorten = task.spec, backbone.tokens, functools.partial(_shorten, backbone)
        prompts, test_prompts = (
            [
                transcript.shortened(reply, spec, shorten, max_tokens)
                for example in examples
                for reply in spec.replies(example)
            ]
            for examples in (task.train, task.test)
        )
        markers, limit = any(map(transcript.needs_markers, prompts)), (backbone.max_positions or _NO_LIMIT) // 2
        targets = [tokens.encode_text(transcript.write(prompt, markers))[:limit] for prompt in prompts]
        cue_text = None if tokens.user_turn_opening else "Input:"
        cue, n_shared = (
            _encode_cue(backbone, cue_text),
            0 if backbone.encoder_decoder else common_prefix_length(targets),
        )
        rows = [Row(cue + target[:n_shared], (*target[n_shared:], tokens.end_id)) for target in targets]
        steps = _plan_steps(rows, seed, spec.name)
        if n_shared:  # once in each step is enough, and far cheaper than in every row
            steps = [[*step, Row(cue, targets[0][:n_shared])] for step in steps]
        with _attached(backbone, _LORA, f"a generator of {spec.name}", seed) as lora:
            train(lora, steps, Settings(seed=seed, lr=_RATE_FACTOR * max(lora.learning_rate(), min_rate)))
            weights = {name: tensor.detach().cpu() for name, tensor in lora.state().items()}
        longest = max(map(len, targets))
        were_cut = not markers and longest >= min(max_tokens, limit)
        return cls(
            weights=weights,
            real_hashes=_real_hashes(backbone, [*prompts, *test_prompts], markers),
            lora=_LORA,
            cue=cue_text,
            max_tokens=longest + 1 if were_cut else longest * 5 // 4 + 4,
            keeps_unfinished=were_cut,
            markers=markers,
            shared_tokens=n_shared,
        )

    def sample(self, backbone: Generator, spec: TaskSpec, seeds: Sequence[int]) -> list[Example]:
        """Draw a prompt for each seed, except where the text is unfinished, invalid or a copy of a real row."""
        return [
            prompt
            for text in self._sample_texts(backbone, spec.name, seeds)
            if (prompt := transcript.read(text, self.markers, spec))
            if self.real_hashes.isdisjoint((_hash(text), _hash(prompt.text)))
        ]

    def _sample_texts(self, backbone: Generator, name: str, seeds: Sequence[int]) -> list[str]:
        with _attached(backbone, self.lora, name, seed=0) as lora:
            lora.restore(self.weights)
            cue, opening = _encode_cue(backbone, self.cue), Ids()
            if self.shared_tokens:  # written once and greedily, since sampling would only put mistakes in it
                greedy = SequenceState(Row(cue), Decoding(max_new_tokens=self.shared_tokens))
                opening = tuple(generate_all(lora, [greedy], f"generating inputs of {name}")[0].tokens)
            decoding = Decoding(max_new_tokens=self.max_tokens - len(opening), temperature=1.0, top_k=_TOP_K)
            sequences = [SequenceState(Row(cue + opening), replace(decoding, seed=seed)) for seed in seeds]
            samples = generate_all(lora, sequences, f"generating inputs of {name}")
        usable = [sample for sample in samples if sample.ended or self.keeps_unfinished]
        return [backbone.tokens.decode([*opening, *sample.tokens]) for sample in usable]

    def to_bytes(self) -> bytes:
        record = {name: value for name, value in vars(self).items() if name not in ("weights", "real_hashes")}
        hashes = torch.tensor(sorted(self.real_hashes), dtype=torch.long)
        return tensor_bytes(self.weights | {"real_hashes": hashes}, {"generator": json.dumps(record)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        tensors = load(content)
        hashes = frozenset(tensors.pop("real_hashes").tolist())
        return cls(weights=tensors, real_hashes=hashes, **json.loads(metadata_of(content)["generator"]))


def _plan_steps(rows: Sequence[Row], seed: int, name: str) -> list[list[Row]]:
    batch_size = Settings.batch_size
    tokens_per_step = batch_size * fmean(len(row.answer) for row in rows)
    n_steps = min(_MAX_STEPS, max(_MIN_STEPS, round(_TRAINED_TOKENS / tokens_per_step)))
    epochs = min(_MAX_EPOCHS, math.ceil(n_steps * batch_size / len(rows)))
    return plan_steps(rows, epochs, batch_size, seed, name, "generator")[:n_steps]


def _shorten(backbone: Generator, text: str, max_tokens: int) -> str:
    """A long text loses its middle, so that an ending such as a question survives."""
    ids, n_tail = backbone.tokens.encode_text(text), max_tokens // 8
    if len(ids) <= max_tokens:
        return text
    return backbone.tokens.decode(ids[: max_tokens - n_tail] + ids[len(ids) - n_tail :])


@contextmanager
def _attached(backbone: Generator, options: Mapping[str, Any], name: str, seed: int) -> Iterator[SeqLora]:
    """Provide a new LoRA, which is the model's only adapter within the block."""
    with backbone.scratch_adapters():
        lora = SeqLora(backbone, LoraOptions(**options))
        add_task(lora, name, seed)
        yield lora


def _encode_cue(backbone: Generator, cue: str | None) -> Ids:
    return backbone.tokens.encode(Example(cue), _NO_LIMIT).prompt if cue else backbone.tokens.user_turn_opening


def _real_hashes(backbone: Generator, prompts: Sequence[Example], markers: bool) -> frozenset[int]:
    """Hash each prompt, and its last message too unless that ends different chats, as "yes" does."""

    def hash_as_sampled(text: str) -> int:  # a tokenizer may drop characters
        return _hash(backbone.tokens.decode(backbone.tokens.encode_text(text)))

    messages = {hash_as_sampled(transcript.write(prompt, markers)): hash_as_sampled(prompt.text) for prompt in prompts}
    return frozenset(messages) | {message for message, count in Counter(messages.values()).items() if count == 1}


def _hash(text: str) -> int:
    words = " ".join(re.findall(r"\w+", text.casefold()))
    return int.from_bytes(hashlib.sha256(words.encode()).digest()[:8], signed=True)
