"""One request on its way through the worker: its text as it grows, its stop strings and its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from everlearn.data.task import Example, label_set
from everlearn.inference.predictor import Request
from everlearn.models.generation import Generated
from everlearn.serve.follower import Served
from everlearn.serve.protocol import Ask, Classify, Refusal, Result

Event = str | Result | Refusal
"""A piece of a streamed answer, or else the last word on a request."""


@dataclass(eq=False)
class Job:
    ask: Ask
    examples: Sequence[Example]
    """One, unless it asks to classify."""
    tell: Callable[[Event], object]
    seed: int
    over: bool = False
    """It has been answered or refused, or its client has left."""
    sent: int = 0
    """Characters streamed so far."""
    others: dict[str, str] = field(default_factory=dict)
    """By task, the answers of the others that take the same inputs."""

    def end(self, event: Result | Refusal) -> None:
        if not self.over:
            self.over = True
            self.tell(event)

    def classified(self, served: Served, answers: list[dict[str, Any]]) -> None:
        """With what `predict` gave. A completion gets the label as its text, and several as a JSON list."""
        stage, [first, *_] = served.stages[-1].number, answers
        facts = {"data": answers, "stage": stage} if isinstance(self.ask, Classify) else first | {"stage": stage}
        text = label_set(first["prediction"]) if isinstance(first["prediction"], list) else first["prediction"]
        cut = "?" if first["abstained"] else before_stop(text, self.ask.stop)
        read = sum(len(served.predictor.tokens.plain(one.prompt)) for one in self.examples[:1])
        self.end(
            Result(
                text=text if cut is None else cut,
                finish_reason="stop",
                prompt_tokens=read,
                completion_tokens=0,
                facts=facts,
            )
        )

    def hear(self, served: Served, request: Request, so_far: Generated) -> bool:
        """After each token. A row is answered as soon as it ends, not when its batch does. True stops it."""
        labelled = request.decoding.labels is not None
        full = not labelled and (request.abstained or len(so_far.tokens) >= request.decoding.max_new_tokens)
        if so_far.ended or full:
            self.finish(served, request, so_far)
        elif not labelled and (self.ask.stream or self.ask.stop):
            text = served.predictor.tokens.said(request.row, so_far.tokens).lstrip()
            if before_stop(text, self.ask.stop) is not None:
                self.finish(served, request, so_far)
            elif self.ask.stream and (piece := settled(text, self.ask.stop)[self.sent :]):
                self.sent += len(piece)
                self.tell(piece)
        return self.over

    def finish(self, served: Served, request: Request, generated: Generated) -> None:
        text = generated.label or served.predictor.tokens.said(request.row, generated.tokens).lstrip()
        cut = before_stop(text, self.ask.stop)
        facts: dict[str, object] = {
            "task": None if request.abstained else request.row.task,
            "abstained": request.abstained,
            "confidence": generated.confidence,
            "stage": served.stages[-1].number,
            "shortened": request.row.shortened,
        }
        if self.others:
            facts["answers"] = {str(request.row.task): text} | self.others
        if request.abstained:
            facts["prediction"], cut = generated.label, "?"
        result = Result(
            text=(text if cut is None else cut).rstrip()[self.sent :],
            finish_reason="stop" if generated.ended or cut is not None else "length",
            prompt_tokens=len(request.row.prompt),
            completion_tokens=len(generated.tokens),
            facts=facts,
        )
        self.end(result)


def before_stop(text: str, stops: Sequence[str]) -> str | None:
    """None if no stop string is in the text."""
    found = [place for stop in stops if (place := text.find(stop)) >= 0]
    return text[: min(found)] if found else None


def settled(text: str, stops: Sequence[str]) -> str:
    """Without what later tokens may take back: half a character, a stop string's start, closing spaces."""
    text = text.rstrip("\ufffd")
    first = max(0, len(text) - max(map(len, stops), default=0))
    opened = (i for i in range(first, len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    return text[: next(opened, len(text))].rstrip()
