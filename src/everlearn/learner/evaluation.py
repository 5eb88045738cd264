"""`Learner.evaluate`: scoring a labelled file, and showing what to fix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from everlearn.backend.history import LearnedTask
from everlearn.backend.predictor import BasePredictor
from everlearn.caller import argument
from everlearn.data.keys import key_of
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, TaskSpec, known_labels, label_set, labels_in, where
from everlearn.data.user_task import default_metric
from everlearn.errors import InputError, ScoreError, UnknownNameError
from everlearn.learner import errors_file
from everlearn.learner.backends import AnyBackend
from everlearn.metrics.answers import check_metric, score_answer, score_breakdown
from everlearn.metrics.labels import auroc, calibration_error, label_sets, per_label_scores
from everlearn.metrics.uncertainty import score_summary
from everlearn.results import Evaluation, OutOfScopeScore, Prediction
from everlearn.store.migrate.text import text_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationOptions:
    """The keywords of `Learner.evaluate`."""

    task: str | None = None
    metric: str | None = None
    abstain: float | None = None
    by_label: bool = False
    errors: str | Path | None = None
    min_score: float | None = None
    out_of_scope: str | None = None
    threshold: Mapping[str, float] | None = None


@dataclass(frozen=True)
class _AnsweredRow:
    example: Example
    """As it is scored. If predictions are lists, its answer is a `label_set`."""
    prediction: Prediction
    answer: str
    """The prediction, in the same form as the example's answer."""
    score: float
    out_of_scope: bool
    keys: tuple[str, ...]
    """Its key under each way of treating numbers that the learner's tasks use."""

    @property
    def is_mistake(self) -> bool:
        return not self.prediction["abstained"] if self.out_of_scope else self.score < 100


def evaluate(backend: AnyBackend, data: Any, reading: ReadOptions, options: EvaluationOptions) -> Evaluation:
    dataset = backend.read_labelled(data, reading, options.task)
    dataset.warn()
    _check_options(options, dataset)
    if options.errors is not None:
        errors_file.check_destination(Path(options.errors), data, backend.folder.path)
    if not backend.folder.can_read_rows():
        log.warning("Without private/, this cannot tell whether some of the rows were trained on.")
    history = backend.folder.consistently(lambda: backend.history(backend.stages()), repeat=False)
    result = _Evaluator(backend.trained_predictor().with_thresholds(options.threshold), dataset, options, history).run()
    if options.min_score is not None and (score := result["score"] or 0) < options.min_score - 1e-9:
        limit = argument("min_score", int(options.min_score) if options.min_score % 1 == 0 else options.min_score)
        raise ScoreError(f"The {result['metric']} is {score:.2f}, below {limit}.", result)
    return result


def _check_options(options: EvaluationOptions, dataset: Dataset) -> None:
    if options.metric:
        check_metric(options.metric)
    if options.min_score is not None and not 0 <= options.min_score <= 100:
        raise InputError(
            f"{argument('min_score')} takes a score from 0 to 100, not {options.min_score}.", argument="min_score"
        )
    if options.by_label and dataset.labels is None:
        raise InputError(
            f"{argument('by_label', True)} needs labels, and the answers were read as free text. "
            f"Give {argument('answers', 'labels')}.",
            argument="answers",
        )
    if options.out_of_scope is not None and options.out_of_scope not in (dataset.labels or ()):
        raise UnknownNameError(
            "label", options.out_of_scope, dataset.labels or (), "No row has it.", argument="out_of_scope"
        )


class _Evaluator:
    """Answers a file's rows when it is created. `run` then sums up the results."""

    def __init__(
        self, predictor: BasePredictor, dataset: Dataset, options: EvaluationOptions, history: Sequence[LearnedTask]
    ) -> None:
        self.predictor, self.dataset, self.options, self.history = predictor, dataset, options, history
        predictions = predictor.predict_labelled(dataset, options.task, options.abstain)
        self._warn_of_unknown_labels()
        self.multilabel = dataset.multilabel or isinstance(predictions[0]["prediction"], list)
        examples = dataset.examples
        if self.multilabel and not dataset.multilabel:
            examples = [replace(example, answer=label_set([example.answer])) for example in examples]
        self.metric = options.metric or self._default_metric(examples)
        self.number_rules = sorted({task.spec.numbers for task in history})
        self.rows = list(map(self._answered, examples, predictions))

    def _warn_of_unknown_labels(self) -> None:
        specs = [spec for name, spec in self.predictor.specs.items() if self.options.task in (None, name)]
        labels = set(self.dataset.labels or ()) - {self.options.out_of_scope}
        if labels and all(spec.labels for spec in specs) and labels.isdisjoint(known_labels(specs)):
            log.warning(
                "%s has none of these rows' labels, so no answer can be right.", self.options.task or "The learner"
            )

    def _default_metric(self, examples: Sequence[Example]) -> str:
        """Use the tasks' own metric if they agree on one."""
        specs = (spec for name, spec in self.predictor.specs.items() if self.options.task in (None, name))
        metrics = {spec.metric for spec in specs if spec.multilabel == self.multilabel}
        return metrics.pop() if len(metrics) == 1 else default_metric(examples, self.dataset.labels, self.multilabel)

    def _answered(self, example: Example, prediction: Prediction) -> _AnsweredRow:
        # Where several tasks answered, the row is scored by the one that has its label.
        by_task = prediction.get("answers", {})
        owner = next((task for task in by_task if example.answer in (self.predictor.specs[task].labels or ())), None)
        predicted = by_task[owner] if owner else prediction["prediction"]
        if isinstance(predicted, list):
            answer = label_set(predicted)
        else:
            answer = label_set([predicted]) if self.multilabel else predicted
        labels = labels_in(example.answer) if self.multilabel else [example.answer]
        keys = tuple(key_of(example, numbers) for numbers in self.number_rules)
        score = score_answer(self.metric, answer, example)
        return _AnsweredRow(example, prediction, answer, score, self.options.out_of_scope in labels, keys)

    def run(self) -> Evaluation:
        options, in_scope = self.options, [row for row in self.rows if not row.out_of_scope]
        result: dict[str, Any] = {"score": None, "metric": self.metric, "rows": 0}
        if in_scope:
            result = self._summary(in_scope) | self._diagnostics(in_scope)
        if trained := self._trained_rows():
            fresh = [row for index, row in enumerate(self.rows) if not row.out_of_scope and index not in trained]
            result |= {"trained_rows": len(trained), "fresh_score": self._summary(fresh)["score"] if fresh else None}
        if options.by_label:
            expected = label_sets([row.example.answer for row in in_scope], self.multilabel)
            result["labels"] = per_label_scores(expected, label_sets([row.answer for row in in_scope], self.multilabel))
        if options.out_of_scope is not None:
            result["out_of_scope"] = self._out_of_scope_score(in_scope)
        if options.errors is not None:
            pairs = zip(self.dataset.examples, self.rows, strict=True)
            mistakes = [(example, row.answer, row.prediction) for example, row in pairs if row.is_mistake]
            errors_file.write(Path(options.errors), mistakes)
        return cast(Evaluation, result)

    def _summary(self, rows: Sequence[_AnsweredRow]) -> dict[str, Any]:
        labels = None if self.dataset.labels is None else [row.example.answer for row in rows]
        n_distinct = max(len(set(keys)) for keys in zip(*(row.keys for row in rows), strict=True))
        scores, answers = [row.score for row in rows], [row.answer for row in rows]
        return dict(score_summary(self.metric, scores, labels, answers, n_distinct, self.multilabel))

    def _diagnostics(self, rows: Sequence[_AnsweredRow]) -> dict[str, Any]:
        predictions = [row.prediction for row in rows]
        result: dict[str, Any] = {"abstained": 100 * fmean(prediction["abstained"] for prediction in predictions)}
        unrouted = [row.example for row in rows if not (row.prediction["task"] or row.prediction["abstained"])]
        if unrouted and self.predictor.falls_back_to_base:
            log.warning(
                "%d of %d rows are unlike every task, so the base model answered them%s. Learn more rows like them, "
                "or name their task with %s.",
                *(len(unrouted), len(rows), where(unrouted), argument("task")),
            )
        if breakdown := score_breakdown(
            self.metric, [row.answer for row in rows], [row.example.answer for row in rows]
        ):
            result[self.metric] = breakdown
        if self.predictor.is_calibrated:
            confidences = [prediction["confidence"] or 0.0 for prediction in predictions]
            result["calibration_error"] = calibration_error(confidences, [r.answer == r.example.answer for r in rows])
        return result

    def _trained_rows(self) -> set[int]:
        """Return the indices of the rows that a stage learned. With another question's labels, a row counts as new."""
        trained = set()
        stored_keys: dict[Any, list[set[str]]] = {}
        for task in self.history:
            spec, learned = task.spec, task.all_learned
            if self.options.task not in (None, spec.name):
                continue
            rules, column = text_rules(spec), self.number_rules.index(spec.numbers)
            if (rules, column) not in stored_keys:
                stored_keys[rules, column] = [
                    rules.possible_keys(row.example, spec.numbers, row.keys[column]) for row in self.rows
                ]
            file_spec = replace(spec, multilabel=self.multilabel)
            for index, keys in enumerate(stored_keys[rules, column]):
                for key in keys & learned.keys():
                    labels = _labels(file_spec, file_spec.label_of(self.rows[index].example))
                    if labels == _labels(spec, learned[key]) or not set(labels).isdisjoint(spec.labels or ()):
                        trained.add(index)
        return trained

    def _out_of_scope_score(self, in_scope: Sequence[_AnsweredRow]) -> OutOfScopeScore:
        outside = [row.prediction for row in self.rows if row.out_of_scope]
        score = OutOfScopeScore(rows=len(outside), caught=100 * fmean(answer["abstained"] for answer in outside))
        if in_scope and self.predictor.is_calibrated:
            inside = [row.prediction["familiarity"] for row in in_scope]
            score["auroc"] = auroc(inside, [answer["familiarity"] for answer in outside])
        return score


def _labels(spec: TaskSpec, answer: str) -> Sequence[str]:
    return spec.labels_in(answer) if answer else ()
