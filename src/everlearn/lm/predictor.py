"""A method with its tasks, ready to answer. Scoring, `predict` and the server all go through it."""

import copy
import functools
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

from everlearn.backend.predictor import BasePredictor, input_log
from everlearn.caller import argument
from everlearn.components.routing import Route, Router
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.data.message import split_sentences
from everlearn.data.task import Example, TaskSpec, merge_specs
from everlearn.errors import InputError
from everlearn.lm.batched import write_all
from everlearn.methods.base import Method
from everlearn.models import Row
from everlearn.models.decoding import Decoding, Generated, LabelTree, SequenceState
from everlearn.models.decoding.schema import Grammar, read_schema
from everlearn.models.tokens import ExampleTokenizer
from everlearn.results import Prediction
from everlearn.store.migrate.text import text_rules

DEFAULT_NEW_TOKENS = 128
_SCHEMA_TOKENS = 512
_INDENT = re.compile(r"\n?(?:\t| [ \t])[ \t]*\Z")  # as the reader keeps it: one space is no indent
_DECODER_LENGTH = 4096
_ENCODER_DECODER_LENGTH = 2048  # T5 holds every attention weight, so its memory grows with the square of the length


@dataclass(frozen=True)
class Request:
    row: Row
    decoding: Decoding
    route: Route | None = None
    abstained: bool = False
    keeps_indent: bool = False

    def from_start(self, text: str) -> str:
        """A generated text without the white space that opens it, except for the indent of its first line."""
        words = text.lstrip()
        indent = _INDENT.search(text, 0, len(text) - len(words)) if words and self.keeps_indent else None
        return indent[0] + words if indent else words


@dataclass(frozen=True)
class Answer:
    text: str
    task: str | None
    confidence: float | None
    abstained: bool = False
    cut_short: bool = False


class Predictor(BasePredictor):
    """A language model with its method, its tasks and its router, ready to answer."""

    def __init__(self, method: Method) -> None:
        """Start with no task. `with_tasks` adds them."""
        self.method, self.backbone, self.tokens = method, method.backbone, method.backbone.tokens
        self.router: Router | None = None
        self.specs = {}
        self.max_lengths: dict[str, int] = {}
        self.can_abstain, self.needs_task = method.traits.routes, method.needs_task_id
        self._trees: dict[tuple[str, ...], LabelTree] = {}

    def with_tasks(self, tasks: Iterable[tuple[TaskSpec, int]], router: Router | None = None) -> Self:
        """Return a predictor on the same method that also knows these tasks, each with its `max_length`."""
        new = copy.copy(self)
        new.specs, new.max_lengths, new.router = dict(self.specs), dict(self.max_lengths), router
        for spec, max_length in tasks:
            new.specs[spec.name], new.max_lengths[spec.name] = merge_specs(new.specs.get(spec.name), spec), max_length
        new.falls_back_to_base = router is not None
        # Without a router, only the task's name can say which instruction an input gets, or whether it gets a label.
        tasks_differ = len({(spec.instruction, bool(spec.labels), spec.thinks) for spec in new.specs.values()}) > 1
        new.needs_task = self.method.needs_task_id or (tasks_differ and not (self.method.traits.routes or router))
        return new

    @cached_property
    def base_tokens(self) -> ExampleTokenizer:
        return self.tokens.with_current_date()  # the base model was taught on no day of ours

    def count_tokens(self, text: str) -> int:
        return len(self.tokens.encode_text(text))

    def check_task(self, task: str | None) -> None:
        super().check_task(task)
        if task is None and self.needs_task:
            differ = (
                "instructions" if len({spec.instruction for spec in self.specs.values()}) > 1 else "kinds of answer"
            )
            who = "This method" if self.method.needs_task_id else f"The tasks' {differ} differ, so this learner"
            raise InputError(
                f"{who} must be told the task. Give {argument('task')} with one of: {', '.join(self.specs)}.",
                argument="task",
            )

    def predict(
        self,
        examples: Sequence[Example],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        abstain: float | None = None,
        base: bool = False,
        top: int | None = None,
        schema: Any = None,
    ) -> list[Prediction]:
        if top:
            raise InputError("Only the method analytic gives a confidence for every label. Leave out --top.")
        self.check_abstain(abstain)
        if base:
            requests = self.base_requests(examples, max_new_tokens)
        else:
            requests = self.requests(examples, task, max_new_tokens=max_new_tokens, abstain=abstain)
        if schema is not None:
            if any(request.decoding.labels or request.row.thinks for request in requests):
                raise InputError(
                    "--schema cannot shape a label or reasoning. Give --task with another task, or --base."
                )
            grammar = Grammar(self.tokens, read_schema(schema))
            requests = [held_to(grammar, one, max_new_tokens) for one in requests]
        warn_of_shortened([request.row for request in requests], "inputs")
        if unreadable := sum(self.tokens.cannot_read(example.text) for example in examples):
            input_log.warning("This model's tokenizer cannot read %d of the %d inputs.", unreadable, len(examples))
        others = self.other_requests(examples, requests, max_new_tokens)
        answers = self.answer([*requests, *chain(*others)])
        if max_new_tokens is None and schema is None and (cut := sum(answer.cut_short for answer in answers)):
            input_log.warning("%d answers reached their limit of tokens. Raise it with --max-new-tokens.", cut)
        predictions, other_answers = [], iter(answers[len(requests) :])
        for answer, other_requests in zip(answers, others, strict=False):
            prediction = Prediction(
                prediction=answer.text,
                task=None if answer.abstained else answer.task,
                confidence=answer.confidence,
                abstained=answer.abstained,
            )
            if other_requests:
                every_answer = (answer, *islice(other_answers, len(other_requests)))
                prediction["answers"] = {each.task or "": each.text for each in every_answer}
            predictions.append(prediction)
        return predictions

    @property
    def default_length(self) -> int:
        """The most tokens of a prompt, and of an answer, where no user, recipe or benchmark sets a limit."""
        return _ENCODER_DECODER_LENGTH if self.backbone.encoder_decoder else _DECODER_LENGTH

    def answer_limit(self, prompt_tokens: int) -> int:
        """The most tokens of an answer that the model's positions hold after such a prompt."""
        used = 0 if self.backbone.encoder_decoder else prompt_tokens + self.method.added_tokens
        return (self.backbone.max_positions or sys.maxsize) - used

    def prompt_limit(self, max_length: int, new_tokens: int) -> int:
        """`max_length`, or less where the model's positions would not also hold the answer."""
        if (positions := self.backbone.max_positions) is None:
            return max_length
        answer = 0 if self.backbone.encoder_decoder else min(new_tokens, positions // 2)
        return min(max_length, positions - answer - self.method.added_tokens)

    def route(self, examples: Sequence[Example], task: str | None = None, abstain: float = 0.0) -> list[Route]:
        """Of a learner that has a router. `task` leaves it to choose only among that task's stages."""
        assert self.router is not None
        stages = self.router.stages_of(task) if task else []
        if (
            len(stages) == 1
            and not abstain
            and not any(one.history or stages[0].spec.labels and split_sentences(one)[1:] for one in examples)
        ):
            return [Route(stages[0])] * len(examples)
        features, earlier = self.router.read(examples, self._limits(task)[1])
        routes = self.router.route(features, task=task, abstain=abstain)
        return [replace(route, message=message) for route, message in zip(routes, earlier, strict=True)]

    def requests(
        self,
        examples: Sequence[Example],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        scoring: str | None = None,
        routes: Sequence[Route] | None = None,
        abstain: float | None = None,
    ) -> list[Request]:
        """Encode and route. `task` tells the learner whose inputs these are, and then it abstains only if asked to.

        `scoring` only sets the limits on length, unless the learner cannot answer without being told.
        `routes` spares the router's work where its result is already known.
        """
        task = task or (scoring if self.needs_task else None)
        self.check_task(task)
        most, limit = self._limits(task or scoring, max_new_tokens)
        if task:
            examples = [framed(example, self.specs[task]) for example in examples]
        if self.router is None:
            specs = [self.specs[task]] if task else list(self.specs.values())
            spec = functools.reduce(merge_specs, specs) if specs else TaskSpec(name="")
            decoding = Decoding(max_new_tokens=most, labels=self._tree(spec.labels))
            told = task if self.method.needs_task_id else None
            rows = [self._as_asked(example, spec, limit, most) for example in examples]
            requests = [
                Request(replace(row, task=told), decoding, keeps_indent=text_rules(spec).keeps_indents) for row in rows
            ]
        else:
            share = DEFAULT_ABSTAIN * (not task) if abstain is None else abstain
            base_most = most if scoring or max_new_tokens else max(most, DEFAULT_NEW_TOKENS)
            requests = [
                self._routed(example, route, limit, most if route.stage else base_most)
                for example, route in zip(
                    examples, self.route(examples, task, share) if routes is None else routes, strict=True
                )
            ]
        return [
            replace(request, abstained=True) if abstain != 0 and self.tokens.cannot_read(example.text) else request
            for example, request in zip(examples, requests, strict=True)
        ]

    def base_requests(self, examples: Sequence[Example], max_new_tokens: int | None = None) -> list[Request]:
        """For the untouched model: with no instruction, label set or route."""
        most, limit = self._limits(None, max_new_tokens)
        most = max_new_tokens or max(most, DEFAULT_NEW_TOKENS)
        return [self._routed(example, Route(None), limit, most) for example in examples]

    def _limits(self, task: str | None, max_new_tokens: int | None = None) -> tuple[int, int]:
        """The most tokens of an answer, and of a prompt."""
        specs = [self.specs[task]] if task else list(self.specs.values())
        most = max_new_tokens or max((spec.max_new_tokens or 0 for spec in specs), default=0) or DEFAULT_NEW_TOKENS
        longest = max((self.max_lengths[spec.name] for spec in specs), default=self.default_length)
        return most, self.prompt_limit(longest, most)

    def _routed(self, example: Example, route: Route, limit: int, most: int) -> Request:
        if (stage := route.stage) is None or self.router is None:
            rules = text_rules(*self.specs.values())
            row = self.base_tokens.encode(rules.trim(example), self._widened(limit, most))
            return Request(row, Decoding(max_new_tokens=most), route, keeps_indent=rules.keeps_indents)
        if route.message and stage.spec.labels and not stage.spec.history:
            example = route.message
        row = self._as_asked(example, stage.spec, limit, most)
        decoding = Decoding(max_new_tokens=most, labels=self._tree(tuple(self.router.labels(stage))))
        row = replace(row, task=stage.task, version=stage.version)
        return Request(row, decoding, route, route.abstained, text_rules(stage.spec).keeps_indents)

    def _as_asked(self, example: Example, spec: TaskSpec, limit: int, most: int) -> Row:
        example = text_rules(spec).model_input(example, spec)
        return self.tokens.encode(
            example, self._widened(limit, most) if example.chat.tools else limit, spec.instruction
        )

    def _widened(self, limit: int, most: int) -> int:
        """A task's limit is no reason to cut a chat for the base model, nor to refuse a client's list of tools."""
        return max(limit, self.prompt_limit(self.default_length, most)) if self.tokens.uses_chat_template else limit

    def _tree(self, labels: tuple[str, ...] | None) -> LabelTree | None:
        if labels and labels not in self._trees:
            self._trees[labels] = LabelTree.build(labels, self.tokens)
        return self._trees[labels] if labels else None

    def other_requests(
        self, examples: Sequence[Example], requests: Sequence[Request], max_new_tokens: int | None = None
    ) -> list[list[Request]]:
        """For each input, those of the other tasks that take the same inputs as its own."""
        routes = [
            [replace(one.route, stage=stage) for stage in one.route.others] if one.route else [] for one in requests
        ]
        return [
            self.requests([example] * len(own), max_new_tokens=max_new_tokens, routes=own) if own else []
            for example, own in zip(examples, routes, strict=True)
        ]

    def answer(self, requests: Sequence[Request], description: str = "answering") -> list[Answer]:
        """In the order of the requests. All processes call this together, and each gets every answer."""
        written = write_all(self.method, [SequenceState(one.row, one.decoding) for one in requests], description)
        if cut := sum(
            bool(one.decoding.grammar and found.reached_limit) for one, found in zip(requests, written, strict=True)
        ):
            input_log.warning("%d answers reached --max-new-tokens before they finished the schema.", cut)
        return [
            Answer(self.text_of(request, one), request.row.task, one.confidence, request.abstained, one.reached_limit)
            for request, one in zip(requests, written, strict=True)
        ]

    def text_of(self, request: Request, generated: Generated) -> str:
        generated.raise_if_stuck()
        if generated.label is not None:
            return generated.label
        return request.from_start(self.tokens.decode_reply(request.row, generated.tokens)).rstrip()


def held_to(grammar: Grammar, request: Request, max_new_tokens: int | None) -> Request:
    """The length of a task's own answers says nothing of what the schema needs."""
    most = max_new_tokens or max(request.decoding.max_new_tokens, _SCHEMA_TOKENS)
    return replace(request, decoding=replace(request.decoding, grammar=grammar, max_new_tokens=most))


def warn_of_shortened(rows: Sequence[Row], what: str) -> None:
    if count := sum(row.shortened for row in rows):
        input_log.warning(
            "%d of %d %s were too long, and their text was shortened to at most %d tokens. "
            "If the model has room for more, learn the task with a higher --max-length.",
            *(count, len(rows), what, max(len(row.prompt) for row in rows)),
        )


def framed(example: Example, spec: TaskSpec) -> Example:
    """A bare text in its benchmark's prompt. A text that is already such a prompt stays as it is."""
    if (
        example.prefix
        or example.suffix
        or (example.text.startswith(spec.prefix) and example.text.endswith(spec.suffix))
    ):
        return example
    return replace(example, prefix=spec.prefix, suffix=spec.suffix)
