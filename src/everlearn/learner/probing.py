"""Scoring a routed stage under its own adapter. That never changes, so these scores outlive the rows."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from everlearn.components.routing import Route
from everlearn.data.task import Example
from everlearn.learner.history import LearnedTask
from everlearn.learner.plan import Plan
from everlearn.learner.routes import recalled_rows
from everlearn.lm.predictor import Predictor, warn_of_shortened
from everlearn.metrics.answers import score_answer

_TAUGHT_SAMPLE = 50  # rows


def score_test_rows(predictor: Predictor, plan: Plan) -> tuple[LearnedTask, float | None]:
    """The stage's test rows under its own adapter, and the milliseconds that each took."""
    taught, test, started = plan.parts[0].taught, plan.parts[0].task.test, time.perf_counter()
    assert taught.probes is not None
    answers, scores = _answer_with_own_adapter(predictor, plan, test, "test rows")
    ms_per_row = 1000 * (time.perf_counter() - started) / len(test) + plan.routing_ms if test else None
    return replace(taught, probes=replace(taught.probes, scores=scores, answers=answers)), ms_per_row


def with_taught_scores(predictor: Predictor, plan: Plan, taught: LearnedTask) -> LearnedTask:
    """Held-out rows cannot show whether facts were learned, so a sample of the taught rows is scored too."""
    if taught.inputs is None or taught.inputs.vectors is None:
        return taught
    rows = recalled_rows(plan.parts[0].task, taught)[:_TAUGHT_SAMPLE]
    scores = _answer_with_own_adapter(predictor, plan, rows, "taught rows")[1]
    return replace(taught, inputs=replace(taught.inputs, scores=torch.tensor(scores, dtype=torch.double)))


def _answer_with_own_adapter(
    predictor: Predictor, plan: Plan, examples: Sequence[Example], what: str
) -> tuple[list[str], list[float]]:
    assert plan.router is not None
    spec = plan.parts[0].taught.spec
    requests = predictor.requests(examples, scoring=spec.name, routes=[Route(plan.router.stages[-1])] * len(examples))
    warn_of_shortened([request.row for request in requests], f"{what} of {spec.name}")
    answers = [answer.text for answer in predictor.answer(requests, description=f"scoring {spec.name}")]
    return answers, [round(score_answer(spec.metric, *pair), 4) for pair in zip(answers, examples, strict=True)]
