"""A task's input generator: a small LoRA, used in place of the learner's adapters, that writes similar inputs."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from safetensors.torch import load
from torch import Tensor

from everlearn.config import Settings
from everlearn.data.task import Example, Task, TaskSpec
from everlearn.lm.batched import generate_all
from everlearn.lm.loading import add_task
from everlearn.lm.replay import transcript
from everlearn.methods import pseudo
from everlearn.methods.lora import LoraOptions, SeqLora
from everlearn.models import Generator, Row
from everlearn.models.decoding import Decoding, SequenceState
from everlearn.models.tokens import Ids, common_prefix_length
from everlearn.store.tensors import metadata_of, tensor_bytes
from everlearn.training.loop import plan_steps, train

_OPTIONS = LoraOptions(targets="all", rank=4, scale=2.0)
_RATE_FACTOR = 2  # times the rate of a task's own LoRA
_STEPS, _MAX_EPOCHS = 50, 4  # with more passes over a small task, a generator mostly repeats its rows
_TOP_K = 50


@dataclass(frozen=True)
class InputGenerator:
    """Holds weights, lengths and hashes, and no text: even a system prompt that all rows share is generated."""

    weights: dict[str, Tensor]
    real_hashes: frozenset[int]
    """A hash of each real user message, by which a generated copy of one is recognised."""
    markers: bool
    """Whether it writes chats, in the form of `transcript.write`."""
    max_tokens: int
    """The length at which a sample is given up."""
    shared_tokens: int
    """The length of the opening that all its rows had, such as a list of tools."""

    @classmethod
    def fit(cls, backbone: Generator, task: Task, seed: int, min_rate: float = 0.0) -> Self:
        """Train a generator on the task's prompts, for a bounded number of steps. Test rows are only hashed."""
        spec, tokens, shorten = task.spec, backbone.tokens, functools.partial(_shorten, backbone)
        prompts, test_prompts = (
            [transcript.shortened(reply, spec, shorten) for example in examples for reply in spec.replies(example)]
            for examples in (task.train, task.test)
        )
        markers, limit = any(map(transcript.needs_markers, prompts)), (backbone.max_positions or pseudo.NO_LIMIT) // 2
        targets = [tokens.encode_text(transcript.write(prompt, markers))[:limit] for prompt in prompts]
        rows = [Row(_cue(backbone), (*target, tokens.end_id), task=spec.name) for target in targets]
        epochs = min(_MAX_EPOCHS, math.ceil(_STEPS * Settings.batch_size / len(rows)))
        steps = plan_steps(rows, epochs, Settings.batch_size, seed, spec.name, "generator")[:_STEPS]
        with _attached(backbone, spec.name, seed) as lora:
            train(lora, steps, Settings(seed=seed, lr=_RATE_FACTOR * max(lora.learning_rate(), min_rate)))
            weights = {name: tensor.detach().cpu() for name, tensor in lora.state().items()}
        # Hashed as a sample would spell them, since a tokenizer may drop characters.
        messages = (tokens.decode(tokens.encode_text(prompt.text)) for prompt in (*prompts, *test_prompts))
        max_tokens = max(map(len, targets)) * 5 // 4 + 4
        shared_tokens = 0 if backbone.encoder_decoder else common_prefix_length(targets)
        return cls(weights, frozenset(map(_hash, messages)), markers, max_tokens, shared_tokens)

    def sample(self, backbone: Generator, spec: TaskSpec, seeds: Sequence[int]) -> list[Example]:
        """Draw a prompt for each seed, except where the text is unfinished, invalid or a copy of a real row."""
        prompts = (transcript.read(text, self.markers, spec) for text in self._sample_texts(backbone, spec.name, seeds))
        return [prompt for prompt in prompts if prompt and _hash(prompt.text) not in self.real_hashes]

    def _sample_texts(self, backbone: Generator, name: str, seeds: Sequence[int]) -> list[str]:
        with _attached(backbone, name, seed=0) as lora:
            lora.restore(self.weights)
            opening: Ids = ()
            if self.shared_tokens:  # written once and greedily, since sampling would only put mistakes in it
                greedy = SequenceState(Row(_cue(backbone)), Decoding(max_new_tokens=self.shared_tokens))
                opening = tuple(generate_all(lora, [greedy], f"generating inputs of {name}")[0].tokens)
            decoding = Decoding(max_new_tokens=self.max_tokens - len(opening), temperature=1.0, top_k=_TOP_K)
            sequences = [SequenceState(Row(_cue(backbone) + opening), replace(decoding, seed=seed)) for seed in seeds]
            samples = generate_all(lora, sequences, f"generating inputs of {name}")
        return [backbone.tokens.decode([*opening, *sample.tokens]) for sample in samples if sample.ended]

    def to_bytes(self) -> bytes:
        record = {"markers": self.markers, "max_tokens": self.max_tokens, "shared_tokens": self.shared_tokens}
        hashes = torch.tensor(sorted(self.real_hashes), dtype=torch.long)
        return tensor_bytes(self.weights | {"real_hashes": hashes}, {"generator": json.dumps(record)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        tensors = load(content)
        hashes = frozenset(tensors.pop("real_hashes").tolist())
        return cls(tensors, hashes, **json.loads(metadata_of(content)["generator"]))


def _shorten(backbone: Generator, text: str, max_tokens: int) -> str:
    ids = backbone.tokens.encode_text(text)
    return text if len(ids) <= max_tokens else backbone.tokens.decode(pseudo.as_target(backbone, ids, max_tokens))


@contextmanager
def _attached(backbone: Generator, name: str, seed: int) -> Iterator[SeqLora]:
    """Provide a new LoRA, which is the model's only adapter within the block."""
    with backbone.scratch_adapters():
        lora = SeqLora(backbone, _OPTIONS)
        add_task(lora, name, seed)
        yield lora


def _cue(backbone: Generator) -> tuple[int, ...]:
    """Return the prompt after which an input is written: the opening of a user's turn, if the model has turns."""
    return backbone.tokens.user_turn_opening or backbone.tokens.encode(Example("Input:"), pseudo.NO_LIMIT).prompt


def _hash(text: str) -> int:
    words = " ".join(re.findall(r"\w+", text.casefold()))
    return int.from_bytes(hashlib.sha256(words.encode()).digest()[:8], signed=True)
