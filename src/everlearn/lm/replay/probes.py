"""Estimating an earlier task's score without its test rows, from generated inputs that are not trained on.

A probe is such an input with its teacher's answer. A model that gives the same answer keeps the teacher's whole score
for it. One that does not keeps a part: the teacher's probability of the first token that differs, over that of its own
token. So a choice between two answers that the teacher found equally likely costs little, and a wrong one costs all.
Where the teacher had to choose a label, an answer that is not one of the labels costs all too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from everlearn.backend.values import Estimates
from everlearn.data.task import Example
from everlearn.lm.batched import generate_all
from everlearn.lm.predictor import Predictor
from everlearn.models.decoding import Generated, SequenceState
from everlearn.models.tokens import Ids, Row


@dataclass(frozen=True)
class Probes:
    """One task's probes, and their scores so far."""

    name: str
    answered: Sequence[tuple[Example, Row]]
    """Each prompt, with a row of the teacher's answer and soft targets."""
    teacher_score: float
    """What the teacher scored on the task's real test rows."""
    accepted: Sequence[float]
    before: Sequence[float]

    @classmethod
    def of_teacher(cls, name: str, answered: Sequence[tuple[Example, Row]], score: float) -> Self:
        return cls(name, answered, score, [score] * len(answered), [score] * len(answered))

    def with_accepted(self, model: Predictor) -> Self:
        return replace(self, accepted=self.scores(model))

    def with_before(self, model: Predictor) -> Self:
        return replace(self, before=self.scores(model))

    def estimates(self, trained: Predictor) -> Estimates:
        return Estimates(self.accepted, self.before, self.scores(trained))

    def scores(self, student: Predictor) -> list[float]:
        """Return each probe's estimated score. The student is not told the task, unless it has to be."""
        (prompts, rows), tokens = zip(*self.answered, strict=True), student.tokens
        requests = student.requests(prompts, scoring=self.name, abstain=0)
        labels = [tokens.encode_answer(label) for label in student.specs[self.name].labels or ()]
        sequences = [
            SequenceState(request.row, request.decoding, _StopUnlessStartOf(labels or [row.answer]))
            for request, row in zip(requests, rows, strict=True)
        ]
        scores = []
        for output, row in zip(generate_all(student.method, sequences, f"checking {self.name}"), rows, strict=True):
            answer = (*output.tokens, tokens.end_id) if output.label is None else tokens.encode_answer(output.label)
            scores.append(0.0 if labels and answer not in labels else self.teacher_score * kept_share(answer, row))
        return scores


@dataclass(frozen=True)
class _StopUnlessStartOf:
    """Stops generating once the output can become none of these answers, since its score is then settled."""

    answers: Sequence[Ids]

    def __call__(self, output: Generated) -> bool:
        return all(tuple(output.tokens) != answer[: len(output.tokens)] for answer in self.answers)


def kept_share(answer: Sequence[int], teacher: Row) -> float:
    """Return the share of the teacher's score that `answer` keeps, from 0 to 1."""
    assert teacher.soft_targets is not None
    for token, expected, ids, probabilities in zip(answer, teacher.answer, *teacher.soft_targets, strict=False):
        if token != expected:
            chosen, best = (float(probabilities[ids == candidate].sum()) for candidate in (token, expected))
            return chosen / max(chosen, best) if chosen else 0.0
    return 1.0
