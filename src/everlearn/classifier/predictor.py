"""Heads on one sentence encoder, ready to answer."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from everlearn.classifier.head import Head
from everlearn.classifier.model import Analytic
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.console import progress
from everlearn.data.language import is_non_latin
from everlearn.data.task import Example, TaskSpec
from everlearn.data.wrapping import Assessment, normalize_text
from everlearn.errors import InputError
from everlearn.lm.predictor import Predictor
from everlearn.models.sentence import ENGLISH_ENCODERS
from everlearn.store.migrate.text import TextRules, text_rules

log = logging.getLogger("everlearn.lm.predictor")  # whose warnings a server gives only once

_CHUNK = 512  # inputs whose features, and those of their parts, are in memory at once


class Reading(NamedTuple):
    """How a head reads an input. It follows from the rows that the head has learned."""

    rules: TextRules
    history: bool
    one_sentence: bool
    quotations: bool

    @classmethod
    def of(cls, specs: Sequence[TaskSpec]) -> "Reading":
        history = any(spec.history and text_rules(spec).classifier_reads_history for spec in specs)
        one_sentence = not history and all(spec.one_sentence for spec in specs)
        return cls(text_rules(*specs), history, one_sentence, any(spec.quotations for spec in specs))

    def text_of(self, example: Example) -> str:
        return self.rules.classifier_input(example, history=self.history)


class _Encoded:
    """The vectors and features of texts, so that each is encoded once for all heads."""

    def __init__(self, method: Analytic) -> None:
        self._method, self._rows = method, dict[str, tuple[Tensor, Tensor]]()

    def of(self, texts: Sequence[str], bar: Any = None) -> tuple[Tensor, Tensor]:
        texts = [*map(normalize_text, texts)]
        if new := [text for text in dict.fromkeys(texts) if text not in self._rows]:
            vectors = self._method.vectors(new, bar)
            self._rows.update(zip(new, zip(vectors, self._method.lift(vectors), strict=True), strict=True))
        vectors, features = (torch.stack(side) for side in zip(*map(self._rows.__getitem__, texts), strict=True))
        return vectors, features


class Classifier(Predictor):
    method: Analytic

    def __init__(self, method: Analytic) -> None:
        super().__init__(method)
        self.heads: dict[int, Head] = {}
        self.head_of: dict[str, int] = {}
        """By task, in the order of first learning."""

    @property
    def needs_task(self) -> bool:
        return False

    @property
    def default_length(self) -> int:
        return 4096  # recorded in a stage's settings, but never used

    def answering(self, task: str | None = None) -> dict[str, Head]:
        """Each head under the name of its first task or, for one `task`, its head with only that task's labels."""
        self.check_task(task)
        first = {number: name for name, number in reversed(self.head_of.items()) if task in (None, name)}
        heads = {first[number]: head for number, head in sorted(self.heads.items()) if number in first}
        if task and heads:
            heads[task] = heads[task].among(self.specs[task].labels or ())
        if not (heads := {name: head for name, head in heads.items() if head.labels}):
            raise InputError(f"{task or 'The learner'} has no label left. Teach it some with `everlearn learn`.")
        return heads

    def owners(self, name: str) -> dict[str, str]:
        """By label, the first task that taught it to the head of the task `name`."""
        tasks = [task for task, number in self.head_of.items() if number == self.head_of[name]]
        return {label: task for task in reversed(tasks) for label in self.specs[task].labels or ()}

    def reading(self, name: str) -> Reading:
        """Of the head of the task `name`."""
        return Reading.of([self.specs[task] for task, number in self.head_of.items() if number == self.head_of[name]])

    def cannot_read(self, text: str) -> bool:
        return self.tokens.cannot_read(text) or self.method.encoder.name in ENGLISH_ENCODERS and is_non_latin(text)

    def warn_of_long(self, texts: Sequence[str]) -> None:
        encoder, most = self.method.encoder, self.method.options.windows
        long = (text for text in texts if len(text) > most * encoder.window)  # a token has a character at least
        if cut := sum(len(encoder.windows([text], most + 1)[0]) > most for text in long):
            log.warning(
                "%d of %d inputs have over %d tokens, and lose their end. See the option `windows`.",
                cut,
                len(texts),
                most * encoder.window,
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
    ) -> list[dict[str, Any]]:
        if schema is not None:
            raise InputError("analytic gives only labels. Leave out --schema.")
        self.check_abstain(abstain)
        heads, share = self.answering(task), DEFAULT_ABSTAIN * (not task) if abstain is None else abstain
        readings = {name: self.reading(name) for name in heads}
        texts = {reading: [*map(reading.text_of, examples)] for reading in set(readings.values())}
        shown = [*map(normalize_text, texts[next(iter(readings.values()))])]
        if unreadable := sum(map(self.cannot_read, shown)):
            log.warning("This model's tokenizer cannot read %d of the %d inputs.", unreadable, len(shown))
        self.warn_of_long(shown)
        results: list[dict[str, Any]] = [{}] * len(shown)
        order = sorted(range(len(shown)), key=lambda place: len(shown[place]))
        with progress("answering", len(order), "row") as bar:
            for places in (order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK)):
                encoded, by_head = _Encoded(self.method), {}
                encoded.of([shown[place] for place in places], bar)
                for name, head in heads.items():
                    read = _read([texts[readings[name]][place] for place in places], head, readings[name], encoded)
                    by_head[name] = self._answers(name, head, *encoded.of(read), share, top, task)
                    for text, answer in zip(map(normalize_text, read), by_head[name], strict=True):
                        if abstain != 0 and (not text or self.cannot_read(text)):
                            answer.update(task=None, abstained=True)
                for index, place in enumerate(places):
                    results[place] = _joined({name: answers[index] for name, answers in by_head.items()})
        return results

    def _answers(
        self, name: str, head: Head, vectors: Tensor, features: Tensor, share: float, top: int | None, task: str | None
    ) -> list[dict[str, Any]]:
        probabilities, familiarity = head(vectors, features)
        least, owners = head.threshold(share), self.owners(name)
        best = probabilities.topk(min(top or 1, len(head.labels)), dim=1)
        rows = zip(
            head.choose(probabilities), familiarity.tolist(), best.indices.tolist(), best.values.tolist(), strict=True
        )
        answers = []
        for (labels, confidence), familiar, indices, values in rows:
            answer = {
                "prediction": labels if head.multilabel else labels[0],
                "task": None if familiar < least else task or owners[head.labels[indices[0]]],
                "confidence": confidence,
                "abstained": familiar < least,
                "familiarity": familiar,
            }
            if top:
                answer["labels"] = [
                    {"label": head.labels[i], "confidence": p} for i, p in zip(indices, values, strict=True)
                ]
            answers.append(answer)
        return answers


def _read(texts: Sequence[str], head: Head, reading: Reading, encoded: _Encoded) -> Sequence[str]:
    """What the head is to read of each text. Scope is judged at the default share, so `abstain` changes no label."""
    least = head.threshold(DEFAULT_ABSTAIN)

    def judge(candidates: Sequence[str]) -> list[Assessment]:
        probabilities, familiarities = head(*encoded.of(candidates))
        confidences, labels = probabilities.max(dim=1)
        columns = -familiarities, familiarities >= least, labels, confidences
        return [*map(Assessment, *(column.tolist() for column in columns))]

    return reading.rules.shorten_for_classifier(
        texts, judge, one_sentence=reading.one_sentence, quotations=reading.quotations
    )


def _joined(answers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The oldest head's answer, which a later head does not disturb, and where there are several those of all."""
    first = next(iter(answers.values()))
    if len(answers) == 1:
        return first
    return first | {"answers": {name: answer["prediction"] for name, answer in answers.items()}, "heads": answers}
