"""What `predict` and `evaluate` give."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from everlearn.components.routing import Route
from everlearn.data.keys import key_of
from everlearn.data.reading import Dataset, example_from_messages
from everlearn.data.table import as_text
from everlearn.data.task import Example
from everlearn.data.user_task import default_metric
from everlearn.errors import InputError
from everlearn.inference.predictor import Predictor, warn_of_shortened
from everlearn.learner.history import LearnedTask
from everlearn.metrics.answers import check_metric, score_answer
from everlearn.metrics.uncertainty import describe

log = logging.getLogger(__name__)


def as_examples(inputs: str | Iterable[Any]) -> list[Example]:
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating it would give its keys
        raise InputError(
            f'Give a list of inputs, not a {type(inputs).__name__}: of a table, its column, as table["text"].'
        )
    return [_as_example(one) for one in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def _as_example(given: Any) -> Example:
    if isinstance(given, Example):
        return given
    if isinstance(given, list):
        return example_from_messages(given, need_answer=False)
    if not isinstance(given, str):
        raise InputError(f"An input must be a text or a list of chat messages, not a {type(given).__name__}.")
    return Example(as_text(given))


def predictions(
    predictor: Predictor,
    examples: Sequence[Example],
    task: str | None,
    max_new_tokens: int | None,
    abstain: float | None,
    base: bool = False,
) -> list[dict[str, Any]]:
    predictor.check_abstain(abstain)
    routes = [Route(None)] * len(examples) if base else None
    requests = predictor.requests(examples, task, max_new_tokens=max_new_tokens, abstain=abstain, routes=routes)
    warn_of_shortened([request.row for request in requests], "inputs")
    if unreadable := sum(predictor.tokens.cannot_read(example.text) for example in examples):
        log.warning("This model's tokenizer cannot read %d of the %d inputs.", unreadable, len(examples))
    others = predictor.each_answer(examples, requests, max_new_tokens)
    return [
        {
            "prediction": answer.text,
            "task": None if answer.abstained else answer.task,
            "confidence": answer.confidence,
            "abstained": answer.abstained,
        }
        | ({"answers": {answer.task: answer.text} | more} if more else {})
        for answer, more in zip(predictor.answer(requests), others, strict=True)
    ]


def evaluation(
    predictor: Predictor,
    dataset: Dataset,
    task: str | None,
    metric: str | None,
    abstain: float | None,
    history: Sequence[LearnedTask],
) -> dict[str, Any]:
    predictor.check_task(task)
    specs = [spec for name, spec in predictor.specs.items() if task in (None, name)]
    used = {spec.metric for spec in specs}
    metric = metric or (used.pop() if len(used) == 1 else default_metric(dataset.labels))
    check_metric(metric)
    rows, found = dataset.examples, predictions(predictor, dataset.examples, task, None, abstain)
    answers = [_answer_to(row, one, predictor) for row, one in zip(rows, found, strict=True)]
    scores = [score_answer(metric, answer, row) for answer, row in zip(answers, rows, strict=True)]
    labels = [row.answer for row in rows] if dataset.labels else None
    keys = {numbers: [key_of(row, numbers) for row in rows] for numbers in {spec.numbers for spec in specs}}
    result = describe(metric, scores, labels, answers, max(len(set(some)) for some in keys.values()))
    result["abstained"] = 100 * fmean(one["abstained"] for one in found)
    seen = {
        index
        for taught in history
        if task in (None, taught.spec.name)
        for index, key in enumerate(keys[taught.spec.numbers])
        if taught.trained.get(key) == taught.spec.label_of(rows[index])
    }
    if seen:
        fresh = [score for index, score in enumerate(scores) if index not in seen]
        result |= {"trained_rows": len(seen), "fresh_score": fmean(fresh) if fresh else None}
    return result


def _answer_to(row: Example, found: Mapping[str, Any], predictor: Predictor) -> str:
    """Where several tasks answered, a row is scored by the one that has its label."""
    each = found.get("answers", {})
    owners = [task for task in each if row.answer in (predictor.specs[task].labels or ())]
    return each[owners[0]] if owners else found["prediction"]
