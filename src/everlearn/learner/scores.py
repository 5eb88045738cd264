"""Scoring a task: on its test rows, and from their kept router features once they are gone."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from everlearn.components.routing import Features, Route, Router
from everlearn.components.routing.recall import is_same_text
from everlearn.data.task import TaskSpec
from everlearn.learner.history import LearnedTask, ScoredRow
from everlearn.lm.predictor import Predictor, warn_of_shortened
from everlearn.metrics.answers import score_answer
from everlearn.store.files import sha256_of_json
from everlearn.store.records import Score

log = logging.getLogger(__name__)

_CONFUSED = 0.1  # share of a task's test rows that may be lost to one other task without a warning

Result = tuple[float, str | None]
"""A row's score and its answer, if that is known."""


@dataclass(frozen=True)
class Scorer:
    """Scores a learner as some stages left it. `load` gives its model, only if some row must be answered."""

    history: Sequence[LearnedTask]
    router: Router | None
    load: Callable[[], Predictor]
    keep_predictions: bool = False

    def usable(self, rows: Sequence[ScoredRow]) -> Sequence[ScoredRow]:
        return rows if self.router else measurable(rows)

    def score(self, spec: TaskSpec, rows: Sequence[ScoredRow], earlier: Score | None = None) -> Score | None:
        """None if there is no way to tell. `earlier` is a score that stands wherever a row's route is the same."""
        if not (rows := self.usable(rows)):
            return None
        sha256 = sha256_of_tests(self.history, spec.name, rows)
        routes = self.routes(spec.name, rows)
        sent, versions = destinations(routes or ())
        results: dict[int, Result] = {}
        if (
            earlier
            and (earlier.test_sha256, earlier.metric) == (sha256, spec.metric)
            and not (earlier.estimated or self.keep_predictions)
        ):
            then = list(zip(earlier.routes or (), earlier.versions or (), strict=False))
            for i, score in enumerate(earlier.row_scores):
                if not routes or then[i : i + 1] == [(sent[i], versions[i])] and self._whole(routes[i]):
                    results[i] = score, earlier.answers[i] if earlier.answers else None
        for i, (row, route) in enumerate(zip(rows, routes, strict=True) if routes else ()):
            if known := self._without_the_model(row, route):
                results[i] = known
        asked = [i for i in range(len(rows)) if i not in results]
        started = time.perf_counter()
        answers = self._answer(spec.name, [rows[i] for i in asked], routes and [routes[i] for i in asked])
        milliseconds = 1000 * (time.perf_counter() - started) / len(rows) if len(asked) == len(rows) else None
        for i, answer in zip(asked, answers, strict=True):
            score = round(score_answer(spec.metric, answer, rows[i].example), 4)  # type: ignore[arg-type]
            results[i] = self._no_better_than_held_out(rows[i], routes[i] if routes else None, (score, answer))
        scores, given = [results[i][0] for i in range(len(rows))], [results[i][1] for i in range(len(rows))]
        labelled = bool(spec.labels) and all(row.label for row in rows) and None not in given
        return Score(
            task=spec.name,
            metric=spec.metric,
            score=fmean(scores),
            row_scores=scores,
            test_sha256=sha256,
            routes=sent or None,
            versions=versions or None,
            estimated=not all(row.example for row in rows),
            distinct_rows=len({row.key or row for row in rows}),
            labels=[row.label or "" for row in rows] if labelled else None,
            answers=[one if one and one in (spec.labels or ()) else "" for one in given] if labelled else None,
            taught_score=fmean(taught.values()) if (taught := self.taught_scores(spec.name)) else None,
            taught_rows=len(taught),
            ms_per_row=milliseconds,
            predictions=[one or "" for one in given] if self.keep_predictions else None,
        )

    def _taught(self, stage: int) -> LearnedTask:
        return next(one for one in self.history if one.stage == stage)

    def routes(self, name: str, rows: Sequence[ScoredRow]) -> list[Route] | None:
        if self.router is None:
            return None
        routes = []
        for stage in dict.fromkeys(row.stage for row in rows):
            taught = self._taught(stage)
            assert taught.probes is not None
            features = taught.probes.features.take([row.index for row in rows if row.stage == stage])
            # The router would recognise a held-out row of free text that was learned afterwards.
            recall = bool(taught.spec.labels) or not taught.record.test_learned
            routes += self.router.route(features, prefer=name, abstain=0, recall=recall)
        return routes

    def _no_better_than_held_out(self, row: ScoredRow, route: Route | None, result: Result) -> Result:
        """A row that was learned after it was scored can still show damage, but no longer an improvement.

        Another task's adapter never learned the row, so its answer counts either way. Otherwise chance could only lose.
        """
        taught = self._taught(row.stage)
        learned = taught.record.test_learned and route and route.stage and route.stage.task == taught.spec.name
        if not (learned and taught.probes) or result[0] <= taught.probes.scores[row.index]:
            return result
        return taught.probes.scores[row.index], taught.probes.answers[row.index] if taught.probes.answers else None

    def taught_scores(self, name: str) -> dict[tuple[int, int], float]:
        """By stage and index. A taught row keeps its first score while it reaches its stage, and otherwise has 0."""
        stages = [taught for taught in self.history if taught.spec.name == name]
        scores = {}
        for index, taught in enumerate(stages):
            if not (self.router and (kept := taught.inputs) and kept.vectors is not None and kept.scores is not None):
                continue
            vectors = kept.vectors[: len(kept.scores)]
            later = [stage.inputs.vectors for stage in stages[index + 1 :] if stage.inputs]
            relearned = is_same_text(vectors, torch.cat([vectors[:0], *(rows for rows in later if rows is not None)]))
            routes = self.router.route(Features(vectors, torch.ones(len(vectors))), prefer=name, abstain=0)
            for row in (~relearned.any(dim=1)).nonzero()[:, 0].tolist():
                stage = routes[row].stage
                scores[taught.stage, row] = float(kept.scores[row]) if stage and stage.number == taught.stage else 0.0
        return scores

    def _whole(self, route: Route) -> bool:
        """Whether its stage still chooses among all the labels that it was taught."""
        stage = route.stage
        return not (stage and self.router and len(self.router.labels(stage)) < len(stage.spec.labels or ()))

    def _without_the_model(self, row: ScoredRow, route: Route) -> Result | None:
        """A row that reaches its own stage scores as it first did. Any other is answered, or else estimated."""
        own, stage = self._taught(row.stage), route.stage
        assert own.probes is not None and self.router is not None
        wants_answer = self.keep_predictions and not own.record.test_learned
        if row.example and (wants_answer or not (stage and stage.number == row.stage and self._whole(route))):
            return None
        if stage is None:
            return 0.0, ""
        labels = self.router.labels(stage)
        if stage.number == row.stage and (not row.label or row.label in labels):
            return own.probes.scores[row.index], own.probes.answers[row.index] if own.probes.answers else None
        wanted = [row.label] if row.label else own.spec.labels
        if not (set(wanted) <= set(labels) if wanted else stage.task == own.spec.name):
            return 0.0, route.nearest_label or ""
        if row.label and route.nearest_label != row.label and self.router.redefines(stage, row.stage, row.label):
            return 0.0, route.nearest_label or ""
        # Another adapter that was taught this row's label is taken to do as well as on its own test rows.
        there = self._taught(stage.number).probes
        usual = fmean(there.scores) if there and there.scores else 100.0 * (route.nearest_label == row.label != "")
        return usual, route.nearest_label or ""

    def _answer(self, name: str, rows: Sequence[ScoredRow], routes: Sequence[Route] | None) -> list[str]:
        if not rows:
            return []
        predictor = self.load()
        requests = predictor.requests([row.example for row in rows if row.example], scoring=name, routes=routes)
        if not routes and self.history[-1].spec.name == name:
            warn_of_shortened([request.row for request in requests], f"test rows of {name}")
        return [answer.text for answer in predictor.answer(requests, description=f"scoring {name}")]


def sha256_of_tests(history: Sequence[LearnedTask], name: str, rows: Sequence[ScoredRow]) -> str:
    records = {one.stage: one.record for one in history if one.spec.name == name}
    if len({row.stage for row in rows}) == 1 and len(rows) == (record := records[rows[0].stage]).test_rows:
        return record.test_sha256
    return sha256_of_json([[records[row.stage].test_sha256, row.index] for row in rows])


def destinations(routes: Sequence[Route]) -> tuple[list[str | None], list[int | None]]:
    """Each route's task, and which of its adapters."""
    stages = [route.stage for route in routes]
    return [stage.task if stage else None for stage in stages], [stage.version if stage else None for stage in stages]


def measurable(rows: Sequence[ScoredRow]) -> list[ScoredRow]:
    """The rows whose text is at hand, or none if they lack a label or a stage that a score must cover."""
    found = [row for row in rows if row.example]
    kinds = [{row.label or row.stage for row in some} for some in (rows, found)]
    return found if kinds[0] == kinds[1] else []


def warn_of_confusion(scores: Mapping[str, Score], newest: Collection[str]) -> None:
    for name, score in scores.items():
        lost = Counter(task for task, points in zip(score.routes or (), score.row_scores, strict=False) if points < 50)
        for other, count in lost.items():
            share = count / len(score.row_scores)
            if other not in (name, None) and share > _CONFUSED and (name in newest or other in newest):
                log.warning(
                    "%.0f%% of the test rows of %s are routed to %s. Name the task when you predict (--task), "
                    "or teach the two as one task.",
                    *(100 * share, name, other),
                )
