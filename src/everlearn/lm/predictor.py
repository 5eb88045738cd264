"""Answers inputs with a language model. Scoring, `predict` and the server all go through `Predictor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from everlearn.backend.checks import warn_of_unreadable
from everlearn.backend.predictor import input_log
from everlearn.caller import argument
from everlearn.data.phrases import counted
from everlearn.data.task import Example, where
from everlearn.errors import InputError
from everlearn.lm.batched import generate_all
from everlearn.lm.requests import Request, RequestBuilder, warn_if_shortened
from everlearn.models.decoding import Generated, SequenceState
from everlearn.models.decoding.schema import Grammar, read_schema
from everlearn.results import Prediction


@dataclass(frozen=True)
class Answer:
    """The decoded result of one `Request`."""

    text: str
    task: str | None
    """The task whose weights answered, if tasks have their own."""
    confidence: float | None
    abstained: bool = False
    cut_short: bool = False
    """Whether generation stopped at the token limit."""


class Predictor(RequestBuilder):
    """A language model with its method, its tasks and its router. `requests` encodes inputs, and `answer` runs them."""

    def count_tokens(self, text: str) -> int:
        return len(self.tokens.encode_text(text))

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
            raise InputError(
                f"Only the method analytic gives a confidence for every label. Leave out {argument('top')}.",
                argument="top",
            )
        self.check_abstain(abstain)
        if base:
            requests = self.base_requests(examples, max_new_tokens)
        else:
            requests = self.requests(examples, task, max_new_tokens=max_new_tokens, abstain=abstain)
        if schema is not None:
            requests = self._with_schema(requests, schema, max_new_tokens)
        warn_if_shortened([request.row for request in requests], examples, "inputs")
        warn_of_unreadable(examples, (self.tokens.cannot_read(example.text) for example in examples))

        others = self.other_requests(examples, requests, max_new_tokens)
        answers = self.answer([*requests, *chain(*others)])
        truncated = sum(answer.cut_short for answer in answers)
        if truncated and max_new_tokens is None and schema is None:
            rows = where(example for example, answer in zip(examples, answers, strict=False) if answer.cut_short)
            input_log.warning(
                "%s reached the token limit%s. Raise it with %s.",
                counted(truncated, "answer"),
                rows,
                argument("max_new_tokens"),
            )
        other_answers = iter(answers[len(requests) :])
        return [
            _prediction(answer, list(islice(other_answers, len(other_requests))))
            for answer, other_requests in zip(answers[: len(requests)], others, strict=True)
        ]

    def answer(self, requests: Sequence[Request], description: str = "answering") -> list[Answer]:
        """Generate an answer for each request. All processes must call this together, and each gets every answer."""
        sequences = [SequenceState(request.row, request.decoding) for request in requests]
        answers, unfinished = [], 0
        for request, output in zip(requests, generate_all(self.method, sequences, description), strict=True):
            text = self.decode(request, output)
            answers.append(Answer(text, request.row.task, output.confidence, request.abstained, output.reached_limit))
            if request.decoding.grammar and output.reached_limit:
                unfinished += 1
        if unfinished:
            input_log.warning(
                "%s reached %s before the schema was complete.",
                counted(unfinished, "answer"),
                argument("max_new_tokens"),
            )
        return answers

    def decode(self, request: Request, generated: Generated) -> str:
        """Return the label that was chosen, or else the generated text without the white space around it."""
        generated.raise_if_stuck()
        if generated.label is not None:
            return generated.label
        return request.strip_leading(self.tokens.decode_reply(request.row, generated.tokens)).rstrip()

    def _with_schema(self, requests: Sequence[Request], schema: Any, max_new_tokens: int | None) -> list[Request]:
        if any(request.decoding.labels or request.row.thinks for request in requests):
            raise InputError(
                f"{argument('schema')} cannot be applied to a task of labels or one that reasons. Give "
                f"{argument('task')} with another task, or {argument('base', True)}.",
                argument="schema",
            )
        grammar = Grammar(self.tokens, read_schema(schema))
        return [request.with_grammar(grammar, max_new_tokens) for request in requests]


def _prediction(answer: Answer, other_answers: Sequence[Answer]) -> Prediction:
    """`other_answers` come from the other tasks that take the same inputs."""
    prediction = Prediction(
        prediction=answer.text,
        task=None if answer.abstained else answer.task,
        confidence=answer.confidence,
        abstained=answer.abstained,
    )
    if other_answers:
        prediction["answers"] = {each.task or "": each.text for each in (answer, *other_answers)}
    return prediction
