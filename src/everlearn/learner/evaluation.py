"""What `evaluate` gives: a file's score, and what to fix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from everlearn.data.keys import key_of
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, TaskSpec, known_labels, label_set, labels_in
from everlearn.data.user_task import default_metric, read_dataset
from everlearn.errors import InputError, ScoreError, UnknownNameError
from everlearn.learner import errors_file
from everlearn.learner.history import LearnedTask
from everlearn.lm.predictor import Predictor
from everlearn.metrics import labels as label_metrics
from everlearn.metrics.answers import check_metric, score_answer, score_breakdown
from everlearn.metrics.uncertainty import score_summary
from everlearn.store import files
from everlearn.store.migrate.text import OLD_RULES, text_rules
from everlearn.store.records import Stage, task_specs

log = logging.getLogger(__name__)

Answer = Mapping[str, Any]


@dataclass(frozen=True)
class Question:
    """The keywords of `evaluate`."""

    task: str | None = None
    metric: str | None = None
    abstain: float | None = None
    by_label: bool = False
    errors: str | Path | None = None
    min_score: float | None = None
    out_of_scope: str | None = None

    def check(self, dataset: Dataset, source: Any, learner: Path) -> None:
        """All that can be refused without a model."""
        if self.metric:
            check_metric(self.metric)
        if self.min_score is not None and not 0 <= self.min_score <= 100:
            raise InputError(f"--min-score takes a score from 0 to 100, not {self.min_score}.")
        if self.by_label and dataset.labels is None:
            raise InputError("--by-label needs labels, and the answers were read as free text. Give --answers labels.")
        if self.out_of_scope is not None and self.out_of_scope not in (dataset.labels or ()):
            raise UnknownNameError(
                "label for --out-of-scope:", self.out_of_scope, dataset.labels or (), "No row has it."
            )
        if self.errors is not None:
            path = Path(self.errors).resolve()
            if path.suffix.lower() not in (".csv", ".jsonl") or path.is_dir():
                raise InputError(f"--errors takes a file that ends in .csv or .jsonl, not {self.errors}.")
            files.check_can_be_folder(path.parent)
            scored = isinstance(source, str | Path) and Path(source).resolve() == path
            if scored or path.is_relative_to(learner.resolve()):
                raise InputError(f"--errors would write into {self.errors}, which is in use. Choose a new file.")
            errors_file.check_replaceable(Path(self.errors))


def read(source: Any, reading: ReadOptions, stages: Sequence[Stage], task: str | None, has_heads: bool) -> Dataset:
    specs = task_specs(stages)
    multilabel = has_heads and all(spec.multilabel for name, spec in specs.items() if task in (None, name))
    if has_heads and reading.answers == "auto":
        reading = replace(reading, answers="labels")
    dataset = read_dataset(source, reading, specs.values(), allow_multilabel=has_heads, multilabel=multilabel)
    dataset.warn()
    return dataset


def evaluate(predictor: Predictor, dataset: Dataset, asked: Question, history: Sequence[LearnedTask]) -> dict[str, Any]:
    found = _of_the_files_head(predictor.predict(dataset.examples, asked.task, abstain=asked.abstain), dataset, history)
    multilabel = dataset.multilabel or isinstance(found[0]["prediction"], list)
    rows = [
        row if dataset.multilabel == multilabel else replace(row, answer=label_set([row.answer]))
        for row in dataset.examples
    ]
    answers = [_answer_to(row, one, predictor, multilabel) for row, one in zip(rows, found, strict=True)]
    outside = [asked.out_of_scope in (labels_in(row.answer) if multilabel else [row.answer]) for row in rows]
    specs = [
        spec for name, spec in predictor.specs.items() if asked.task in (None, name) and spec.multilabel == multilabel
    ]
    used = {spec.metric for spec in specs}
    metric = asked.metric or (used.pop() if len(used) == 1 else default_metric(rows, dataset.labels, multilabel))
    scores = [score_answer(metric, answer, row) for answer, row in zip(answers, rows, strict=True)]

    def summary(places: Sequence[int]) -> dict[str, Any]:
        labels = [rows[place].answer for place in places] if dataset.labels is not None else None
        distinct = max(len({keys[place] for place in places}) for keys in by_numbers.values())
        return score_summary(
            metric, [scores[i] for i in places], labels, [answers[i] for i in places], distinct, multilabel
        )

    by_numbers = {kind: [key_of(row, kind) for row in rows] for kind in {one.spec.numbers for one in history}}
    inside = [place for place, out in enumerate(outside) if not out]
    result: dict[str, Any] = {"score": None, "metric": metric, "rows": 0}
    if inside:
        result = summary(inside) | {"abstained": 100 * fmean(found[place]["abstained"] for place in inside)}
    if predictor.router and (lost := sum(not (found[i]["task"] or found[i]["abstained"]) for i in inside)):
        log.warning(
            "%d of %d rows are unlike every task, so the base model answered them. Learn more rows like them, or "
            "name their task with --task.",
            *(lost, len(inside)),
        )
    if parts := inside and score_breakdown(metric, [answers[i] for i in inside], [rows[i].answer for i in inside]):
        result[metric] = parts
    if inside and "familiarity" in found[0]:
        right = [answers[place] == rows[place].answer for place in inside]
        result["calibration_error"] = label_metrics.calibration_error([found[i]["confidence"] for i in inside], right)
    if seen := _trained_on(
        rows, multilabel, by_numbers, [one for one in history if asked.task in (None, one.spec.name)]
    ):
        fresh = [place for place in inside if place not in seen]
        result |= {"trained_rows": len(seen), "fresh_score": summary(fresh)["score"] if fresh else None}
    if asked.by_label:
        sides = [rows[place].answer for place in inside], [answers[place] for place in inside]
        result["labels"] = label_metrics.per_label_scores(
            *(label_metrics.label_sets(side, multilabel) for side in sides)
        )
    if asked.out_of_scope is not None:
        result["out_of_scope"] = _out_of_scope(found, outside)
    if asked.errors is not None:
        wrong = [i for i, out in enumerate(outside) if (not found[i]["abstained"] if out else scores[i] < 100)]
        errors_file.write(Path(asked.errors), [(dataset.examples[i], answers[i], found[i]) for i in wrong])
    if asked.min_score is not None and (result["score"] or 0) < asked.min_score - 1e-9:
        raise ScoreError(f"The {metric} is {result['score'] or 0:.2f}, below --min-score {asked.min_score:g}.", result)
    return result


def _of_the_files_head(found: list[Any], dataset: Dataset, history: Sequence[LearnedTask]) -> list[Answer]:
    """Where several heads answered, the file is scored by the one that has its labels."""
    if not (names := list(found[0].get("heads", ()))):
        return found
    counts, numbers = dataset.labels or {}, {one.spec.name: one.rows.head for one in history}
    specs = {name: [one.spec for one in history if one.rows.head == numbers[name]] for name in names}
    labels = {name: set(known_labels(specs[name])) for name in names}
    best, second, *_ = sorted(names, key=lambda name: -sum(counts.get(label, 0) for label in labels[name]))
    if labels[best] & counts.keys() == labels[second] & counts.keys():
        raise InputError(f"The labels do not tell whether {best} or {second} is to be scored. Give --task.")
    return [one["heads"][best] for one in found]


def _answer_to(row: Example, found: Answer, predictor: Predictor, multilabel: bool) -> str:
    """Where several tasks answered, a row is scored by the one that has its label."""
    each = found.get("answers", {})
    owners = [task for task in each if row.answer in (predictor.specs[task].labels or ())]
    answer = each[owners[0]] if owners else found["prediction"]
    return label_set(answer if isinstance(answer, list) else [answer]) if multilabel else answer


def _trained_on(
    rows: Sequence[Example], multilabel: bool, keys: Mapping[Any, Sequence[str]], history: Sequence[LearnedTask]
) -> set[int]:
    """The places of the rows that a stage learned. A row with another question's labels is new to that question."""
    seen, older = set(), {taught.spec.numbers for taught in history if text_rules(taught.spec).is_old}
    older_keys = {numbers: [OLD_RULES.key_of(row, numbers) for row in rows] for numbers in older}
    for taught in history:
        spec, learned = taught.spec, taught.all_learned
        asked = replace(spec, multilabel=multilabel)
        # Format 1 stored no keys, so those of its stages were computed just now, by the current rule.
        for some in [keys[spec.numbers], *[older_keys.get(spec.numbers, [])] * text_rules(spec).is_old]:
            for place in (place for place, key in enumerate(some) if key in learned):
                labels = _labels(asked, asked.label_of(rows[place]))
                if labels == _labels(spec, learned[some[place]]) or set(labels) & set(spec.labels or ()):
                    seen.add(place)
    return seen


def _labels(spec: TaskSpec, label: str) -> Sequence[str]:
    return spec.labels_in(label) if label else ()


def _out_of_scope(found: Sequence[Answer], outside: Sequence[bool]) -> dict[str, Any]:
    ours, others = ([one for one, out in zip(found, outside, strict=True) if out == side] for side in (False, True))
    result = {"rows": len(others), "caught": 100 * fmean(one["abstained"] for one in others)}
    if ours and "familiarity" in ours[0]:
        result["auroc"] = label_metrics.auroc(*([one["familiarity"] for one in side] for side in (ours, others)))
    return result
