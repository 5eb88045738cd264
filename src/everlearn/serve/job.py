"""One request on its way through the worker: its rows, their text as it grows, its stop strings and its result."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from everlearn.data.task import Example
from everlearn.lm.requests import Request
from everlearn.models.decoding import Generated, SequenceState
from everlearn.models.tokens import ExampleTokenizer
from everlearn.results import Prediction
from everlearn.serve import shapes
from everlearn.serve.follower import Served
from everlearn.serve.protocol import Ask, Classify, Refusal
from everlearn.serve.replies import Choice, Piece, Result, Token
from everlearn.training.seeds import seed_of

Event = Piece | Result | Refusal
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

    def end(self, event: Result | Refusal) -> None:
        if not self.over:
            self.over = True
            self.tell(event)

    def classified(self, served: Served, answers: list[Prediction]) -> None:
        """With what `predict` gave. A completion gets the label as its text, and several as a JSON list."""
        ask, stage, [first, *_] = self.ask, served.stages[-1].number, answers
        if isinstance(ask, Classify):
            self.end(Result(facts={"data": answers, "stage": stage}))
            return
        choice = shapes.labelled(ask, first["prediction"], first["confidence"], first["abstained"])
        if ask.alternatives is not None:
            likeliest = [(one["label"], _log(one["confidence"])) for one in first.pop("labels", ())]
            whole = Token(shapes.as_text(first["prediction"]), _log(first["confidence"] or 0.0), likeliest)
            choice = replace(choice, logprobs=[] if first["abstained"] else [whole])
        read = served.predictor.count_tokens(self.examples[0].prompt)
        self.end(Result(choices=[choice] * ask.n, prompt_tokens=read, facts=first | {"stage": stage}))


@dataclass(eq=False)
class Writing:
    """A job's rows: one for each choice, and then one for each other task that takes the same inputs."""

    job: Job
    served: Served
    request: Request
    others: Sequence[Request]
    writers: list[SequenceState] = field(default_factory=list)
    sent: dict[int, int] = field(default_factory=dict)
    """By choice, the characters streamed so far."""
    ended: set[int] = field(default_factory=set)

    def begin(self, most_tokens: int) -> None:
        ask, tokens = self.job.ask, self.served.generator.tokens
        if grammar := shapes.grammar_for(ask, self.request, tokens):
            self.request = self.request.with_grammar(grammar, ask.max_tokens)
        for index, request in enumerate([self.request] * ask.n + [*self.others]):
            decoding = replace(request.decoding, max_new_tokens=min(request.decoding.max_new_tokens, most_tokens))
            if index < ask.n:
                decoding = replace(
                    decoding,
                    seed=seed_of(self.job.seed, index),
                    logprobs=ask.alternatives,
                    **ask.model_dump(include={"temperature", "top_p", "frequency_penalty", "presence_penalty"}),
                )
            self.writers.append(SequenceState(request.row, decoding, partial(self._listen, index)))

    def _listen(self, index: int, so_far: Generated) -> bool:
        """A job is answered as soon as its own rows end, and its fault is no other job's."""
        try:
            if not self.job.over and (so_far.ended or so_far.reached_limit or self._hear(index, so_far)):
                self.ended.add(index)
                if len(self.ended) == len(self.writers):
                    self.job.end(self._result())
        except Exception as error:
            self.job.end(Refusal.of(error))
        return self.job.over or index in self.ended

    def _hear(self, index: int, so_far: Generated) -> bool:
        """Streams what is new. True ends the row."""
        ask = self.job.ask
        if index >= ask.n or self.request.decoding.labels:
            return False
        if self.request.abstained or not (ask.stream or ask.stop):
            return self.request.abstained
        tokens = self.served.generator.tokens
        text = self.request.strip_leading(tokens.decode_reply(self.request.row, so_far.tokens, finished=False))
        if before_stop(text, ask.stop) is not None:
            return True
        sent = self.sent.get(index, 0)
        if ask.stream and (piece := shapes.before_calls(ask, settled(text, ask.stop))[sent:]):
            self.sent[index] = sent + len(piece)
            self.job.tell(Piece(index, piece))
        return False

    def _result(self) -> Result:
        request, count, written = self.request, self.job.ask.n, [writer.result for writer in self.writers]
        facts: dict[str, object] = {
            "task": None if request.abstained else request.row.task,
            "abstained": request.abstained,
            "confidence": written[0].confidence,
            "stage": self.served.stages[-1].number,
            "shortened": request.row.shortened,
        }
        if self.others:
            pairs = zip([request, *self.others], [written[0], *written[count:]], strict=True)
            facts["answers"] = {one.row.task: self.served.generator.decode(one, found) for one, found in pairs}
        if request.abstained:
            facts["prediction"] = written[0].label
        return Result(
            choices=[self._choice(index, one) for index, one in enumerate(written[:count])],
            prompt_tokens=len(request.row.prompt),
            completion_tokens=sum(len(one.tokens) for one in written[:count]),
            facts=facts,
        )

    def _choice(self, index: int, written: Generated) -> Choice:
        ask, abstained, tokens = self.job.ask, self.request.abstained, self.served.generator.tokens
        if written.label is not None or abstained:
            choice = shapes.labelled(ask, written.label or "", written.confidence, abstained)
        else:
            written.raise_if_stuck()
            text = self.request.strip_leading(tokens.decode_reply(self.request.row, written.tokens))
            choice = _stopped(ask, Choice(text=text, finish_reason="stop" if written.ended else "length"))
            if calls := shapes.calls_of(ask, choice.text):
                choice = Choice(text=shapes.words_of(ask, choice.text), calls=calls, finish_reason="tool_calls")
        logprobs = None if ask.alternatives is None else [] if abstained else _logprobs(tokens, written)
        return replace(choice, text=choice.text.rstrip()[self.sent.get(index, 0) :], logprobs=logprobs)


def together_or_alone(jobs: Sequence[Job], work: Callable[[Sequence[Job]], object]) -> None:
    """If the work fails, each unfinished job gets another try by itself, so only one at fault is refused."""
    try:
        work(jobs)
        return
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].end(Refusal.of(error))
    # Outside the handler, whose traceback holds the tensors of a batch that may have run out of memory.
    for job in jobs:
        if not job.over:
            together_or_alone([job], work)


def _log(probability: float) -> float:
    return math.log(max(probability, sys.float_info.min))


def _logprobs(tokens: ExampleTokenizer, written: Generated) -> list[Token]:
    """The rest of a label is certain once it has been told from the others, which may take its end token."""
    ids = (
        written.tokens if written.label is None else max([*tokens.encode_text(written.label)], written.tokens, key=len)
    )
    noted = [*written.logprobs, *((0.0, {}) for _ in ids)]
    found = []
    for place, (token, (own, likeliest)) in enumerate(zip(ids, noted, strict=False)):
        before = ids[max(0, place - 1) : place]  # without it, some tokenizers drop a token's opening space
        texts = {one: tokens.decode([*before, one]).removeprefix(tokens.decode(before)) for one in (token, *likeliest)}
        found.append(Token(texts[token], own, [(texts[one], logprob) for one, logprob in likeliest.items()]))
    return found


def _stopped(ask: Ask, choice: Choice) -> Choice:
    cut = before_stop(choice.text, ask.stop)
    return choice if cut is None else replace(choice, text=cut, finish_reason="stop")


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
