"""A method with its tasks, ready to answer. Scoring, `predict` and the server all go through it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from everlearn.backbone import Row
from everlearn.backbone.generation import Decoding, Generated, LabelTree, Listener, generate
from everlearn.data.task import Example, TaskSpec
from everlearn.errors import InputError, OutOfMemoryError, is_out_of_memory, unknown
from everlearn.evaluation.batched import in_batches
from everlearn.methods.base import Method

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 128
DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class Request:
    row: Row
    decoding: Decoding


@dataclass(frozen=True)
class Answer:
    text: str
    task: str | None
    confidence: float | None


class Predictor:
    def __init__(self, method: Method) -> None:
        self.method, self.backbone, self.tokens = method, method.backbone, method.backbone.tokens
        self.specs: dict[str, TaskSpec] = {}
        self.max_lengths: dict[str, int] = {}
        self._trees: dict[tuple[str, ...], LabelTree] = {}

    def know(self, spec: TaskSpec, max_length: int) -> None:
        self.specs[spec.name], self.max_lengths[spec.name] = spec, max_length

    @property
    def needs_task(self) -> bool:
        """Without a router, only the task's name can say which of several instructions an input gets."""
        unlike = len({spec.instruction for spec in self.specs.values()}) > 1
        return self.method.needs_task_id or (unlike and not self.method.router)

    def check_task(self, task: str | None) -> None:
        if task is not None and task not in self.specs:
            raise unknown("task", task, self.specs)
        if task is None and self.needs_task:
            who = "This method" if self.method.needs_task_id else "The tasks' instructions differ, so this learner"
            raise InputError(f"{who} must be told the task. Give --task with one of: {', '.join(self.specs)}.")

    def prompt_limit(self, max_length: int, new_tokens: int) -> int:
        """`max_length`, or less where the model's positions would not also hold the answer."""
        if (positions := self.backbone.positions) is None:
            return max_length
        answer = 0 if self.backbone.encoder_decoder else min(new_tokens, positions // 2)
        return min(max_length, positions - answer - self.method.added_tokens)

    def requests(
        self,
        examples: Sequence[Example],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        scoring: str | None = None,
        routes: Sequence[str | None] | None = None,
    ) -> list[Request]:
        """Encode and route. `task` tells the learner whose inputs these are.

        `scoring` only sets the limits on length, unless the learner cannot answer without being told.
        `routes` spares the router's work where its result is already known.
        """
        task = task or (scoring if self.needs_task else None)
        self.check_task(task)
        asked = task or scoring
        specs = [self.specs[asked]] if asked else list(self.specs.values())
        most = max_new_tokens or max((spec.max_new_tokens or 0 for spec in specs), default=0) or DEFAULT_NEW_TOKENS
        longest = max((self.max_lengths[spec.name] for spec in specs), default=DEFAULT_MAX_LENGTH)
        limit = self.prompt_limit(longest, most)
        if task:
            examples = [_framed(example, self.specs[task]) for example in examples]
        if task or not self.method.router:
            candidates = [self.specs[task]] if task else list(self.specs.values())
            instruction = candidates[0].instruction if candidates else None
            decoding = Decoding(max_new_tokens=most, labels=self._labels(candidates))
            route = task if self.method.routes or self.method.needs_task_id else None
            rows = [self.tokens.encode(example, limit, instruction) for example in examples]
            return [Request(replace(row, task=route), decoding) for row in rows]
        rows = [self.tokens.encode(example, limit) for example in examples]
        if routes is None:
            routes = self.method.router.route(self.method.router.features(rows))
        decodings: dict[str | None, Decoding] = {
            name: Decoding(max_new_tokens=most, labels=self._labels([spec])) for name, spec in self.specs.items()
        }
        stranger_tokens = most if asked or max_new_tokens else max(most, DEFAULT_NEW_TOKENS)
        decodings[None] = Decoding(max_new_tokens=stranger_tokens)
        requests = []
        for example, row, route in zip(examples, rows, routes, strict=True):
            if route and self.specs[route].instruction:
                row = self.tokens.encode(example, limit, self.specs[route].instruction)
            requests.append(Request(replace(row, task=route), decodings[route]))
        return requests

    def _labels(self, specs: Sequence[TaskSpec]) -> LabelTree | None:
        if not specs or not all(spec.labels for spec in specs):
            return None
        labels = tuple(dict.fromkeys(label for spec in specs for label in spec.labels or ()))
        if labels not in self._trees:
            self._trees[labels] = LabelTree.of(labels, self.tokens)
        return self._trees[labels]

    def answer(
        self, requests: Sequence[Request], listen: Listener | None = None, description: str = "answering"
    ) -> list[Answer]:
        """In the order of the requests. All processes call this together, and each gets every answer."""

        def cut(indices: list[int]) -> list[list[int]]:
            return self.backbone.batches([rows[index] for index in indices], added=self.method.added_tokens)

        def write(batch: list[int]) -> list[tuple[str, float | None]]:
            return [
                (self.tokens.decode(one.tokens).strip() if one.label is None else one.label, one.confidence)
                for one in self._generate([requests[index] for index in batch], batch, listen)
            ]

        rows = [request.row for request in requests]
        written = in_batches(self.backbone, rows, cut, write, None if listen else description)
        return [Answer(text, row.task, confidence) for row, (text, confidence) in zip(rows, written, strict=True)]

    def _generate(self, requests: list[Request], indices: list[int], listen: Listener | None) -> list[Generated]:
        try:
            return self._generate_at_once(requests, indices, listen)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            # A listener has heard some tokens already, and a sharded model's other processes would wait.
            if len(requests) == 1 or listen or self.backbone.sharded:
                raise OutOfMemoryError from None
        half = len(requests) // 2
        return self._generate(requests[:half], indices[:half], None) + self._generate(
            requests[half:], indices[half:], None
        )

    def _generate_at_once(
        self, requests: list[Request], indices: list[int], listen: Listener | None
    ) -> list[Generated]:
        with torch.no_grad():
            rows = self.method.condition([request.row for request in requests])
        relay = (lambda place, so_far: listen(indices[place], so_far)) if listen else None
        return generate(self.backbone, rows, [request.decoding for request in requests], relay)


def warn_of_shortened(rows: Sequence[Row], what: str) -> None:
    if count := sum(row.shortened for row in rows):
        log.warning(
            "%d of %d %s were too long, and their text was shortened. See --max-length.", count, len(rows), what
        )


def _framed(example: Example, spec: TaskSpec) -> Example:
    """A bare text in its benchmark's prompt. A text that is already such a prompt stays as it is."""
    if (
        example.prefix
        or example.suffix
        or (example.text.startswith(spec.prefix) and example.text.endswith(spec.suffix))
    ):
        return example
    return replace(example, prefix=spec.prefix, suffix=spec.suffix)
