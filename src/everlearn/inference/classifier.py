"""Heads on one sentence encoder, ready to answer."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from everlearn.components.head import Head
from everlearn.components.routing import ABSTAIN
from everlearn.console import progress
from everlearn.data.language import other_script
from everlearn.data.message import plain_text
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.inference.predictor import Predictor
from everlearn.methods.analytic import Analytic
from everlearn.models.sentences import ENGLISH_ENCODERS

log = logging.getLogger("everlearn.inference.predictor")  # whose warnings a server gives only once

_CHUNK = 4096  # inputs whose features are in memory at once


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

    def cannot_read(self, text: str) -> bool:
        return self.tokens.cannot_read(text) or self.method.encoder.name in ENGLISH_ENCODERS and other_script(text)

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
        heads, texts = self.answering(task), [plain_text(example) for example in examples]
        share = ABSTAIN * (not task) if abstain is None else abstain
        unreadable = [*map(self.cannot_read, texts)]
        if any(unreadable):
            log.warning("This model's tokenizer cannot read %d of the %d inputs.", sum(unreadable), len(texts))
        self.warn_of_long(texts)
        refused = [abstain != 0 and (unread or not text) for text, unread in zip(texts, unreadable, strict=True)]
        found: list[dict[str, Any]] = [{}] * len(texts)
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))
        with progress("answering", len(order), "row") as bar:
            for places in (order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK)):
                vectors = self.method.vectors([texts[place] for place in places], bar)
                features = self.method.lift(vectors)
                each = [self._answers(name, head, vectors, features, share, top, task) for name, head in heads.items()]
                for place, answers in zip(places, zip(*each, strict=True), strict=True):
                    for answer in answers if refused[place] else ():
                        answer.update(task=None, abstained=True)
                    found[place] = _joined(dict(zip(heads, answers, strict=True)))
        return found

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
                "prediction": labels if head.several else labels[0],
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


def _joined(answers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The oldest head's answer, which a later head does not disturb, and where there are several those of all."""
    first = next(iter(answers.values()))
    if len(answers) == 1:
        return first
    return first | {"answers": {name: answer["prediction"] for name, answer in answers.items()}, "heads": answers}
