"""Scoring one task: on its test rows, or from their kept router features once they are gone."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from everlearn.data.task import Example, digest
from everlearn.evaluation.predictor import Predictor, warn_of_shortened
from everlearn.metrics.answers import score_answer
from everlearn.routing import Features, Router
from everlearn.store.records import Score, TaskRecord


@dataclass(frozen=True)
class Probes:
    """What a routed learner keeps of a task's test rows, in place of their text."""

    features: Features
    told: list[float]
    """Each row's score under the task's own adapter, which never changes."""


def score_task(
    predictor: Predictor,
    name: str,
    examples: Sequence[Example],
    *,
    told: bool = False,
    routes: Sequence[str | None] | None = None,
    known: dict[int, float] | None = None,
    keep_predictions: bool = False,
) -> Score:
    """Unless `told`, the learner gets the task's name only if it cannot do without.

    `known` holds the scores of rows whose answers cannot have changed, and `routes` those of all the rows.
    """
    metric, scores = predictor.specs[name].metric, {} if keep_predictions else dict(known or {})
    asked = [index for index in range(len(examples)) if index not in scores]
    answered_all, started = len(asked) == len(examples), time.perf_counter()
    requests = predictor.requests(
        [examples[index] for index in asked],
        name if told else None,
        scoring=name,
        routes=routes and [routes[index] for index in asked],
    )
    answers = predictor.answer(requests, description=f"scoring {name}")
    milliseconds = 1000 * (time.perf_counter() - started)
    if answered_all and name == (predictor.method.tasks or [name])[-1]:
        warn_of_shortened([request.row for request in requests], f"test rows of {name}")
    for index, answer in zip(asked, answers, strict=True):
        scores[index] = round(score_answer(metric, answer.text, examples[index]), 4)
    if predictor.method.router and routes is None:
        routes = [answer.task for answer in answers]
    return Score(
        task=name,
        metric=metric,
        score=fmean(scores.values()),
        row_scores=[scores[index] for index in range(len(examples))],
        test_sha256=digest(examples),
        routes=list(routes) if routes else None,
        ms_per_row=milliseconds / len(asked) if answered_all else None,
        predictions=[answer.text for answer in answers] if keep_predictions else None,
    )


def probe(predictor: Predictor, router: Router, name: str, examples: Sequence[Example]) -> tuple[Probes, float]:
    """The probes of a task just learned, and the milliseconds a row that routing and answering took."""
    score = score_task(predictor, name, examples, told=True)
    rows = [request.row for request in predictor.requests(examples, name)]
    started = time.perf_counter()
    features = router.features(rows)
    routing = 1000 * (time.perf_counter() - started) / len(rows)
    return Probes(features, score.row_scores), routing + (score.ms_per_row or 0.0)


def estimate(router: Router, record: TaskRecord, probes: Probes) -> Score:
    """A row keeps its score while it is routed to its own task. Sent elsewhere it counts 0, at worst."""
    name, routes = record.spec.name, router.route(probes.features)
    rows = [told if route == name else 0.0 for told, route in zip(probes.told, routes, strict=True)]
    return Score(
        task=name,
        metric=record.spec.metric,
        score=fmean(rows),
        row_scores=rows,
        test_sha256=record.test_sha256,
        routes=routes,
        estimated=True,
    )
