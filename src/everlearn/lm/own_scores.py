"""Scoring a routed stage under its own adapter. That adapter never changes, so these scores outlive the rows."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from everlearn.components.routing import Route
from everlearn.data.task import Example
from everlearn.lm.history import TAUGHT_SAMPLE, LanguageModelTask
from everlearn.lm.planning import LanguageModelPlan
from everlearn.lm.predictor import Predictor
from everlearn.lm.requests import warn_if_shortened
from everlearn.lm.routing import recalled_rows
from everlearn.metrics.answers import score_answer


def score_test_rows(predictor: Predictor, plan: LanguageModelPlan) -> tuple[LanguageModelTask, float | None]:
    """Return the planned task with the results of its test rows, and the milliseconds that each row took."""
    task, test, started = plan.parts[0].task, plan.parts[0].data.test, time.perf_counter()
    assert task.test_results is not None
    answers, scores = _answer_with_own_adapter(predictor, plan, test, "test rows")
    ms_per_row = 1000 * (time.perf_counter() - started) / len(test) + plan.routing_ms if test else None
    return replace(task, test_results=replace(task.test_results, scores=scores, answers=answers)), ms_per_row


def score_taught_rows(predictor: Predictor, plan: LanguageModelPlan, task: LanguageModelTask) -> LanguageModelTask:
    """For free text, add the scores of a sample of training rows. Held-out rows cannot show that facts were learned."""
    if task.inputs is None or task.inputs.vectors is None:
        return task
    rows = recalled_rows(plan.parts[0].data, task)[:TAUGHT_SAMPLE]
    _, scores = _answer_with_own_adapter(predictor, plan, rows, "taught rows")
    return replace(task, inputs=replace(task.inputs, scores=torch.tensor(scores, dtype=torch.double)))


def _answer_with_own_adapter(
    predictor: Predictor, plan: LanguageModelPlan, examples: Sequence[Example], description: str
) -> tuple[list[str], list[float]]:
    assert plan.router is not None
    spec = plan.tasks[0].spec
    requests = predictor.requests(examples, scoring=spec.name, routes=[Route(plan.router.stages[-1])] * len(examples))
    warn_if_shortened([request.row for request in requests], examples, f"{description} of {spec.name}")
    answers = [answer.text for answer in predictor.answer(requests, description=f"scoring {spec.name}")]
    return answers, [round(score_answer(spec.metric, *pair), 4) for pair in zip(answers, examples, strict=True)]
