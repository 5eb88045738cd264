"""Scoring a language model on a task's test rows or, if it has a router, from their stored features."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import torch

from everlearn.backend.history import ScoredRow, hash_test_rows
from everlearn.backend.scorer import Scorer
from everlearn.components.routing import Features, Route, Router
from everlearn.components.routing.recall import is_same_text
from everlearn.data.task import TaskSpec
from everlearn.lm.history import LanguageModelTask, TestResults
from everlearn.lm.predictor import Predictor
from everlearn.lm.requests import warn_if_shortened
from everlearn.metrics.answers import score_answer
from everlearn.store.records import Score


class _Outcome(NamedTuple):
    score: float
    answer: str | None
    """None if it was not stored."""


@dataclass(frozen=True)
class LanguageModelScorer(Scorer):
    """Answers only the rows whose result cannot be known otherwise, since generation is the costly part."""

    history: Sequence[LanguageModelTask]
    router: Router | None
    load: Callable[[], Predictor]
    """Returns the model. It is called only if some row must be answered."""
    tasks_are_isolated: bool

    @classmethod
    def of(cls, predictor: Predictor, history: Sequence[LanguageModelTask]) -> Self:
        return cls(history, predictor.router, lambda: predictor, predictor.method.traits.isolated)

    def scorable(self, rows: Sequence[ScoredRow]) -> Sequence[ScoredRow]:
        """Without a router, only rows with text can be scored, and they must cover every label and stage."""
        if self.router:
            return rows
        with_text = [row for row in rows if row.example]
        covers_all = {row.label or row.stage for row in with_text} == {row.label or row.stage for row in rows}
        return with_text if covers_all else []

    def questions(self) -> dict[str, Hashable]:
        """Tasks ask the same question if shared labels link them, directly or through other tasks."""
        groups: list[set[tuple[str, str]]] = []
        for task in self.history:
            group = {("task", task.spec.name), *(("label", label) for label in task.spec.labels or ())}
            linked = [other for other in groups if other & group]
            groups = [*(other for other in groups if other not in linked), group.union(*linked)]
        return {name: index for index, group in enumerate(groups) for kind, name in group if kind == "task"}

    def rescore(self, spec: TaskSpec, rows: Sequence[ScoredRow], before: Score) -> Score | None:
        return self.score(spec, rows, before if self.router else None)  # a routed stage changes no old adapter

    def score(
        self, spec: TaskSpec, rows: Sequence[ScoredRow], reuse: Score | None = None, *, keep_predictions: bool = False
    ) -> Score | None:
        if not (rows := self.scorable(rows)):
            return None
        test_hash, routes = hash_test_rows(self.history, spec.name, rows), self.routes(spec.name, rows)
        known: dict[int, _Outcome] = {}
        is_comparable = reuse is not None and (reuse.test_sha256, reuse.metric) == (test_hash, spec.metric)
        if reuse and is_comparable and not reuse.estimated and not keep_predictions:
            known = self._reusable_outcomes(reuse, routes)
        for index, route in enumerate(routes):
            if outcome := self._outcome_without_model(rows[index], route, keep_predictions):
                known[index] = outcome
        unknown, started = [index for index in range(len(rows)) if index not in known], time.perf_counter()
        answered = self._answer(spec, [rows[i] for i in unknown], [routes[i] for i in unknown] if routes else [])
        known.update(zip(unknown, answered, strict=True))
        ms_per_row = 1000 * (time.perf_counter() - started) / len(rows) if len(unknown) == len(rows) else None

        scores, answers = [known[i].score for i in range(len(rows))], [known[i].answer for i in range(len(rows))]
        has_labels = bool(spec.labels) and all(row.label for row in rows) and None not in answers
        tasks, versions = destinations(routes)
        taught = self.taught_scores(spec.name)
        return Score(
            task=spec.name,
            metric=spec.metric,
            score=fmean(scores),
            row_scores=scores,
            test_sha256=test_hash,
            routes=tasks or None,
            versions=versions or None,
            estimated=not all(row.example for row in rows),
            distinct_rows=len({row.key or row for row in rows}),
            labels=[row.label or "" for row in rows] if has_labels else None,
            answers=[a if a and a in (spec.labels or ()) else "" for a in answers] if has_labels else None,
            taught_score=fmean(taught.values()) if taught else None,
            taught_rows=len(taught),
            ms_per_row=ms_per_row,
            predictions=[answer or "" for answer in answers] if keep_predictions else None,
        )

    def routes(self, name: str, rows: Sequence[ScoredRow]) -> list[Route]:
        """Route the test rows of the task `name` from their stored features. With no router, the list is empty."""
        if self.router is None:
            return []
        routes = []
        for stage in dict.fromkeys(row.stage for row in rows):
            task = self._task(stage)
            features = self._results(stage).features.take([row.index for row in rows if row.stage == stage])
            # The router would recognise a held-out row of free text that was learned afterwards.
            recall = bool(task.spec.labels) or not task.record.test_learned
            routes += self.router.route(features, prefer=name, abstain=0, recall=recall)
        return routes

    def taught_scores(self, name: str) -> Mapping[Hashable, float]:
        """With a router, a sampled training row keeps its first score while it reaches its own stage, or else has 0."""
        if self.router is None:
            return self._answer_taught_rows(name)
        stages = [(task.stage, task.inputs) for task in self.history if task.spec.name == name and task.inputs]
        scores: dict[Hashable, float] = {}
        for position, (number, inputs) in enumerate(stages):
            if inputs.vectors is None or inputs.scores is None:
                continue
            vectors = inputs.vectors[: len(inputs.scores)]
            later = [other.vectors for _, other in stages[position + 1 :] if other.vectors is not None]
            is_relearned = is_same_text(vectors, torch.cat([vectors[:0], *later])).any(dim=1).tolist()
            routes = self.router.route(Features(vectors, torch.ones(len(vectors))), prefer=name, abstain=0)
            for index, route in enumerate(routes):
                if not is_relearned[index]:
                    reaches_own_stage = route.stage is not None and route.stage.number == number
                    scores[number, index] = float(inputs.scores[index]) if reaches_own_stage else 0.0
        return scores

    def _answer_taught_rows(self, name: str) -> dict[Hashable, float]:
        tasks = [task for task in self.history if task.spec.name == name]
        rows = [ScoredRow(task.stage, index, example=row) for task in tasks for index, row in enumerate(task.taught)]
        outcomes = self._answer(tasks[-1].spec, rows, []) if rows else []
        return {(row.stage, row.index): outcome.score for row, outcome in zip(rows, outcomes, strict=True)}

    def _task(self, stage: int) -> LanguageModelTask:
        return next(task for task in self.history if task.stage == stage)

    def _results(self, stage: int) -> TestResults:
        results = self._task(stage).test_results
        assert results is not None
        return results

    def _first_outcome(self, row: ScoredRow) -> _Outcome:
        """Return what the row's own adapter made of it when it was held out."""
        results = self._results(row.stage)
        return _Outcome(results.scores[row.index], results.answers[row.index] if results.answers else None)

    def _has_all_labels(self, route: Route) -> bool:
        """Return whether the route's stage still chooses among all the labels that it learned."""
        if route.stage is None or self.router is None:
            return True
        return len(self.router.labels(route.stage)) >= len(route.stage.spec.labels or ())

    def _reusable_outcomes(self, score: Score, routes: Sequence[Route]) -> dict[int, _Outcome]:
        """Return the results in an earlier score of the rows that still reach the same adapter with the same labels."""
        old_routes = dict(enumerate(zip(score.routes or (), score.versions or (), strict=False)))
        new_routes = list(zip(*destinations(routes), strict=True))
        return {
            index: _Outcome(points, score.answers[index] if score.answers else None)
            for index, points in enumerate(score.row_scores)
            if not routes or (old_routes.get(index) == new_routes[index] and self._has_all_labels(routes[index]))
        }

    def _outcome_without_model(self, row: ScoredRow, route: Route, needs_answer: bool) -> _Outcome | None:
        """Return a routed row's known or estimated result, or None if the model should answer it."""
        assert self.router is not None
        task, stage = self._task(row.stage), route.stage
        reaches_own_stage = stage is not None and stage.number == row.stage
        is_unchanged = reaches_own_stage and self._has_all_labels(route)
        if row.example and (not is_unchanged or (needs_answer and not task.record.test_learned)):
            return None
        if stage is None:
            return _Outcome(0.0, "")
        labels, nearest = self.router.labels(stage), route.nearest_label or ""
        if reaches_own_stage and (not row.label or row.label in labels):
            return self._first_outcome(row)
        needed = [row.label] if row.label else task.spec.labels
        can_be_right = set(needed) <= set(labels) if needed else stage.task == task.spec.name
        if not can_be_right:
            return _Outcome(0.0, nearest)
        if row.label and nearest != row.label and self.router.redefines(stage, row.stage, row.label):
            return _Outcome(0.0, nearest)
        # Another adapter that learned this row's label is assumed to do as well as on its own test rows.
        if (results := self._task(stage.number).test_results) and results.scores:
            return _Outcome(fmean(results.scores), nearest)
        return _Outcome(100.0 if nearest and nearest == row.label else 0.0, nearest)

    def _answer(self, spec: TaskSpec, rows: Sequence[ScoredRow], routes: Sequence[Route]) -> list[_Outcome]:
        if not rows:
            return []
        predictor, examples = self.load(), [row.example for row in rows if row.example]
        requests = predictor.requests(examples, scoring=spec.name, routes=routes or None)
        if not routes and self.history[-1].spec.name == spec.name:
            warn_if_shortened([request.row for request in requests], examples, f"test rows of {spec.name}")
        answers = predictor.answer(requests, description=f"scoring {spec.name}")
        outcomes = [
            _Outcome(round(score_answer(spec.metric, answer.text, example), 4), answer.text)
            for answer, example in zip(answers, examples, strict=True)
        ]
        return list(map(self._capped, rows, routes, outcomes)) if routes else outcomes

    def _capped(self, row: ScoredRow, route: Route, outcome: _Outcome) -> _Outcome:
        """Cap the result of a test row that its task later trained on. It can show damage, but no improvement.

        Another task's adapter never learned the row, so its answer counts either way. Otherwise chance could only lose.
        """
        task = self._task(row.stage)
        was_trained_on = task.record.test_learned and route.stage is not None and route.stage.task == task.spec.name
        if was_trained_on and outcome.score > (first := self._first_outcome(row)).score:
            return first
        return outcome


def destinations(routes: Sequence[Route]) -> tuple[list[str | None], list[int | None]]:
    """Return each route's task, and which of that task's adapters it uses. None stands for the base model."""
    stages = [route.stage for route in routes]
    return [stage.task if stage else None for stage in stages], [stage.version if stage else None for stage in stages]
