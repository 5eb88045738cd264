"""Turns examples into generation requests: routes each one, encodes its prompt, and sets its decoding options."""

import copy
import functools
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from everlearn.backend.predictor import BasePredictor, input_log
from everlearn.caller import argument
from everlearn.components.routing import Route, RoutedStage, Router
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.data.message import split_sentences
from everlearn.data.task import Example, TaskSpec, merge_specs, where
from everlearn.errors import InputError
from everlearn.methods.base import Method
from everlearn.models.decoding import Decoding, LabelTree
from everlearn.models.decoding.schema import Grammar
from everlearn.models.tokens import ExampleTokenizer, Row
from everlearn.store.migrate.text import text_rules

DEFAULT_NEW_TOKENS = 128
_SCHEMA_NEW_TOKENS = 512
_DECODER_LENGTH = 4096
_ENCODER_DECODER_LENGTH = 2048  # T5 holds every attention weight, so its memory grows with the square of the length
_INDENT = re.compile(r"\n?(?:\t| [ \t])[ \t]*\Z")  # a single space is not an indent, as when a file is read


@dataclass(frozen=True)
class Request:
    """An encoded prompt, with all that is needed to generate its answer."""

    row: Row
    decoding: Decoding
    route: Route | None = None
    """The router's choice. None if the learner has no router."""
    abstained: bool = False
    keeps_indent: bool = False

    def strip_leading(self, text: str) -> str:
        """Remove the leading white space of a generated text. With `keeps_indent`, its first line's indent stays."""
        stripped = text.lstrip()
        if not (stripped and self.keeps_indent):
            return stripped
        indent = _INDENT.search(text, 0, len(text) - len(stripped))
        return indent[0] + stripped if indent else stripped

    def with_grammar(self, grammar: Grammar, max_new_tokens: int | None) -> "Request":
        """Constrain the answer to a JSON schema. By default it gets more room, as a task's answers may be short."""
        max_new_tokens = max_new_tokens or max(self.decoding.max_new_tokens, _SCHEMA_NEW_TOKENS)
        return replace(self, decoding=replace(self.decoding, grammar=grammar, max_new_tokens=max_new_tokens))


class RequestBuilder(BasePredictor):
    """The part of `Predictor` that knows the tasks and the router, and builds a `Request` for each example."""

    def __init__(self, method: Method) -> None:
        """Start with no task. `with_tasks` adds them."""
        self.method, self.backbone, self.tokens = method, method.backbone, method.backbone.tokens
        self.router: Router | None = None
        self.specs = {}
        self.max_lengths: dict[str, int] = {}
        self.can_abstain, self.needs_task = method.traits.routes, method.needs_task_id
        self._label_trees: dict[tuple[str, ...], LabelTree] = {}

    def with_tasks(self, tasks: Iterable[tuple[TaskSpec, int]], router: Router | None = None) -> Self:
        """Return a predictor on the same method that also knows these tasks, each with its `max_length`."""
        new = copy.copy(self)
        new.specs, new.max_lengths, new.router = dict(self.specs), dict(self.max_lengths), router
        for spec, max_length in tasks:
            new.specs[spec.name] = merge_specs(new.specs.get(spec.name), spec)
            new.max_lengths[spec.name] = max_length
        new.falls_back_to_base = router is not None
        # Without a router, only the task's name can say which instruction an input gets, or whether it gets a label.
        # Generative replay keeps every task's kind of answer, so its model can write a label as free text.
        constrains = not self.method.options.rehearses_generated
        kinds = {(spec.instruction, constrains and bool(spec.labels), spec.thinks) for spec in new.specs.values()}
        tasks_differ = len(kinds) > 1
        new.needs_task = self.method.needs_task_id or (tasks_differ and not (self.method.traits.routes or router))
        return new

    def check_task(self, task: str | None) -> None:
        super().check_task(task)
        if task is not None or not self.needs_task:
            return
        if self.method.needs_task_id:
            subject = "This method"
        elif len({spec.instruction for spec in self.specs.values()}) > 1:
            subject = "The tasks' instructions differ, so this learner"
        else:
            subject = "The tasks' kinds of answer differ, so this learner"
        raise InputError(
            f"{subject} must be told the task. Give {argument('task')} with one of: {', '.join(self.specs)}.",
            argument="task",
        )

    @functools.cached_property
    def base_tokens(self) -> ExampleTokenizer:
        """The tokenizer for the base model's prompts. Its chat template writes today's date, not that of training."""
        return self.tokens.with_current_date()

    @property
    def default_length(self) -> int:
        """The maximum length of a prompt, and of an answer, unless a user, recipe or benchmark sets one."""
        return _ENCODER_DECODER_LENGTH if self.backbone.encoder_decoder else _DECODER_LENGTH

    def answer_limit(self, prompt_tokens: int) -> int:
        """Return how many tokens of an answer fit in the model's context after a prompt of this length."""
        used = 0 if self.backbone.encoder_decoder else prompt_tokens + self.method.added_tokens
        return (self.backbone.max_positions or sys.maxsize) - used

    def prompt_limit(self, max_length: int, new_tokens: int) -> int:
        """Return `max_length`, lowered if necessary so that the answer also fits in the model's context."""
        if (positions := self.backbone.max_positions) is None:
            return max_length
        reserved = 0 if self.backbone.encoder_decoder else min(new_tokens, positions // 2)
        return min(max_length, positions - reserved - self.method.added_tokens)

    def route(self, examples: Sequence[Example], task: str | None = None, abstain: float | None = 0.0) -> list[Route]:
        """Choose a stage for each example, among those of `task` if it is given. This needs a router.

        With `abstain=None`, the default share applies, unless a task is named.
        """
        assert self.router is not None
        if abstain is None:
            abstain = 0.0 if task else DEFAULT_ABSTAIN
        stages = self.router.stages_of(task) if task else []
        if len(stages) == 1 and not abstain and not any(_has_parts(example, stages[0]) for example in examples):
            return [Route(stages[0])] * len(examples)  # there is nothing to choose, so no features are computed
        _, max_length = self._length_limits(task)
        features, messages = self.router.read(examples, max_length)
        routes = self.router.route(features, task=task, abstain=abstain)
        return [replace(route, message=message) for route, message in zip(routes, messages, strict=True)]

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
        """Route and encode the examples.

        `task` tells the learner which task they belong to. `scoring` names the task that is being scored without
        telling the learner: it only sets the length limits, unless the learner cannot answer without a task.
        Pass `routes` if they are already known, to skip the router.
        """
        if not task:
            task = scoring if self.needs_task else None
        self.check_task(task)
        new_tokens, max_length = self._length_limits(task or scoring, max_new_tokens)
        if task:
            examples = [with_benchmark_prompt(example, self.specs[task]) for example in examples]
        if self.router is None:
            requests = self._unrouted_requests(examples, task, max_length, new_tokens)
        else:
            if routes is None:
                routes = self.route(examples, task, abstain)
            # The tasks' answers may be a few tokens long, which is too short for a reply from the base model.
            base_new_tokens = new_tokens if scoring or max_new_tokens else max(new_tokens, DEFAULT_NEW_TOKENS)
            requests = [
                self._stage_request(example, route, max_length, new_tokens)
                if route.stage
                else self._base_request(example, route, max_length, base_new_tokens)
                for example, route in zip(examples, routes, strict=True)
            ]
        return [
            replace(request, abstained=True) if abstain != 0 and self.tokens.cannot_read(example.text) else request
            for example, request in zip(examples, requests, strict=True)
        ]

    def base_requests(self, examples: Sequence[Example], max_new_tokens: int | None = None) -> list[Request]:
        """Encode the examples for the base model, with no instruction, label set or adapter."""
        new_tokens, max_length = self._length_limits(None, max_new_tokens)
        new_tokens = max_new_tokens or max(new_tokens, DEFAULT_NEW_TOKENS)
        return [self._base_request(example, Route(None), max_length, new_tokens) for example in examples]

    def other_requests(
        self, examples: Sequence[Example], requests: Sequence[Request], max_new_tokens: int | None = None
    ) -> list[list[Request]]:
        """Return, for each example, a request for every other task that takes the same inputs as its own task."""
        others = []
        for example, request in zip(examples, requests, strict=True):
            if request.route and request.route.others:
                routes = [replace(request.route, stage=stage) for stage in request.route.others]
                others.append(self.requests([example] * len(routes), max_new_tokens=max_new_tokens, routes=routes))
            else:
                others.append([])
        return others

    def _specs_of(self, task: str | None) -> list[TaskSpec]:
        return [self.specs[task]] if task else list(self.specs.values())

    def _length_limits(self, task: str | None, max_new_tokens: int | None = None) -> tuple[int, int]:
        """Return the maximum number of tokens in an answer, and in a prompt."""
        specs = self._specs_of(task)
        longest_answer = max((spec.max_new_tokens or 0 for spec in specs), default=0)
        new_tokens = max_new_tokens or longest_answer or DEFAULT_NEW_TOKENS
        max_length = max((self.max_lengths[spec.name] for spec in specs), default=self.default_length)
        return new_tokens, self.prompt_limit(max_length, new_tokens)

    def _unrouted_requests(
        self, examples: Sequence[Example], task: str | None, max_length: int, new_tokens: int
    ) -> list[Request]:
        """Without a task, an answer may be any label of any task, or any text if some task's answers are free text."""
        specs = self._specs_of(task)
        specs = [spec for spec in specs if not spec.labels] or specs
        spec = functools.reduce(merge_specs, specs) if specs else TaskSpec(name="")
        decoding = Decoding(max_new_tokens=new_tokens, labels=self._label_tree(spec.labels))
        task_id = task if self.method.needs_task_id else None
        keeps_indent = text_rules(spec).keeps_indents
        rows = [self._encode(example, spec, max_length, new_tokens) for example in examples]
        return [Request(replace(row, task=task_id), decoding, keeps_indent=keeps_indent) for row in rows]

    def _stage_request(self, example: Example, route: Route, max_length: int, new_tokens: int) -> Request:
        stage = route.stage
        assert stage is not None and self.router is not None
        if route.message and stage.spec.labels and not stage.spec.history:
            example = route.message  # the part of the input that the router recognised
        row = replace(self._encode(example, stage.spec, max_length, new_tokens), task=stage.task, version=stage.version)
        decoding = Decoding(max_new_tokens=new_tokens, labels=self._label_tree(tuple(self.router.labels(stage))))
        return Request(row, decoding, route, route.abstained, text_rules(stage.spec).keeps_indents)

    def _base_request(self, example: Example, route: Route, max_length: int, new_tokens: int) -> Request:
        rules = text_rules(*self.specs.values())
        row = self.base_tokens.encode(rules.trim(example), self._chat_limit(max_length, new_tokens))
        return Request(row, Decoding(max_new_tokens=new_tokens), route, keeps_indent=rules.keeps_indents)

    def _encode(self, example: Example, spec: TaskSpec, max_length: int, new_tokens: int) -> Row:
        """Encode a prompt in the way that the task's training rows were encoded."""
        example = text_rules(spec).model_input(example, spec)
        if example.chat.tools:
            max_length = self._chat_limit(max_length, new_tokens)
        return self.tokens.encode(example, max_length, spec.instruction)

    def _chat_limit(self, max_length: int, new_tokens: int) -> int:
        """Raise a task's `max_length`, which should not truncate a chat with the base model or a list of tools."""
        if not self.tokens.uses_chat_template:
            return max_length
        return max(max_length, self.prompt_limit(self.default_length, new_tokens))

    def _label_tree(self, labels: tuple[str, ...] | None) -> LabelTree | None:
        if not labels:
            return None
        if labels not in self._label_trees:
            self._label_trees[labels] = LabelTree.build(labels, self.tokens)
        return self._label_trees[labels]


def _has_parts(example: Example, stage: RoutedStage) -> bool:
    """Return whether the router may pick out part of the input: an earlier turn or, for labels, some sentences."""
    if example.history:
        return True
    return bool(stage.spec.labels) and len(split_sentences(example)) > 1


def with_benchmark_prompt(example: Example, spec: TaskSpec) -> Example:
    """Add the benchmark's prefix and suffix to a bare text. A text that already has them is returned unchanged."""
    if example.prefix or example.suffix:
        return example
    if example.text.startswith(spec.prefix) and example.text.endswith(spec.suffix):
        return example
    return replace(example, prefix=spec.prefix, suffix=spec.suffix)


def warn_if_shortened(rows: Sequence[Row], examples: Sequence[Example], description: str) -> None:
    if count := sum(row.shortened for row in rows):
        longest = max(len(row.prompt) for row in rows)
        places = where(example for example, row in zip(examples, rows, strict=True) if row.shortened)
        input_log.warning(
            "%d of %d %s were too long, and their text was shortened to at most %d tokens%s. "
            "If the model has room for more, learn the task with a higher %s.",
            *(count, len(rows), description, longest, places, argument("max_length")),
        )
