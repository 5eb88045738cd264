"""Answering with one or more heads on a shared sentence encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from everlearn.backend.checks import warn_of_unreadable
from everlearn.backend.predictor import BasePredictor
from everlearn.caller import argument, command
from everlearn.classifier.head import Head
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.thresholds import check_thresholds
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.console import progress
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, TaskSpec, known_labels
from everlearn.data.wrapping import Assessment, normalize_text
from everlearn.errors import InputError
from everlearn.results import Group, Prediction
from everlearn.store.migrate.text import TextRules, text_rules

_CHUNK = 512  # inputs whose features, and those of their parts, are in memory at once


class Preprocessing(NamedTuple):
    """How a head prepares an input. It follows from the rows that the head has learned, as `TaskSpec` records them."""

    rules: TextRules
    history: bool
    one_sentence: bool
    quotations: bool

    @classmethod
    def of(cls, specs: Sequence[TaskSpec]) -> Self:
        history = any(spec.history and text_rules(spec).classifier_reads_history for spec in specs)
        one_sentence = not history and all(spec.one_sentence for spec in specs)
        return cls(text_rules(*specs), history, one_sentence, any(spec.quotations for spec in specs))


class _EncodingCache:
    """Encodes each distinct text once, however many heads ask for it."""

    def __init__(self, model: ClassifierModel, exact: bool) -> None:
        self._model, self._exact, self._rows = model, exact, dict[str, tuple[Tensor, Tensor]]()

    def encode(self, texts: Sequence[str], bar: Any = None) -> tuple[Tensor, Tensor]:
        """Return the texts' vectors and their random features."""
        texts = list(map(normalize_text, texts))
        if new := [text for text in dict.fromkeys(texts) if text not in self._rows]:
            vectors = self._model.encode(new, bar, exact=self._exact)
            self._rows.update(zip(new, zip(vectors, self._model.features(vectors), strict=True), strict=True))
        rows = [self._rows[text] for text in texts]
        return torch.stack([vector for vector, _ in rows]), torch.stack([features for _, features in rows])


class ClassifierPredictor(BasePredictor):
    can_abstain = is_calibrated = True
    exact = False
    """Whether inputs are encoded in fp32 even on a processor that is faster in bf16."""

    def __init__(
        self, model: ClassifierModel, specs: dict[str, TaskSpec], heads: Mapping[int, Head], head_of: dict[str, int]
    ) -> None:
        """`head_of` has the number of each task's head, with the tasks in the order of first learning."""
        self.model, self.specs, self.heads, self.head_of = model, specs, heads, head_of

    def count_tokens(self, text: str) -> int:
        return len(self.model.encoder.tokens.encode_text(text))

    def with_thresholds(self, thresholds: Mapping[str, float] | None) -> Self:
        if thresholds is None:
            return self
        check_thresholds(thresholds, {label for head in self.heads.values() for label in head.labels})
        heads = {number: replace(head, label_thresholds=thresholds) for number, head in self.heads.items()}
        return type(self)(self.model, self.specs, heads, self.head_of)

    def discover(self, examples: Sequence[Example], task: str | None) -> list[Group]:
        from everlearn.classifier.discovery import find_groups

        name = next(iter(self.active_heads(task)))
        head, step = self.heads[self.head_of[name]], self.preprocessing(name)
        texts = [step.rules.classifier_input(example, history=step.history) for example in examples]
        rows = [row for row, text in enumerate(texts) if normalize_text(text) and not self.model.cannot_read(text)]
        shortened, vectors = list[str](), []
        with progress("encoding", len(rows), "row") as bar:
            for start in range(0, len(rows), _CHUNK):
                chunk, cache = (
                    [texts[row] for row in rows[start : start + _CHUNK]],
                    _EncodingCache(self.model, self.exact),
                )
                cache.encode(chunk, bar)
                shortened += _shorten(chunk, head, step, cache)
                vectors.append(cache.encode(shortened[start:])[0])
        groups = find_groups(self.model, head, shortened, torch.cat(vectors)) if rows else []
        return [{**group, "rows": [rows[index] for index in group["rows"]]} for group in groups]

    def active_heads(self, task: str | None = None) -> dict[str, Head]:
        """Return each head under the name of its first task or, given a `task`, its head with only its labels."""
        self.check_task(task)
        names = {number: name for name, number in reversed(self.head_of.items()) if task in (None, name)}
        heads = {names[number]: head for number, head in sorted(self.heads.items()) if number in names}
        if task and heads:
            heads[task] = heads[task].restrict_to(self.specs[task].labels or ())
        if not (heads := {name: head for name, head in heads.items() if head.labels}):
            raise InputError(f"{task or 'The learner'} has no label left. Teach it some with {command('learn')}.")
        return heads

    def head_specs(self, task: str) -> list[TaskSpec]:
        """Return all the tasks that share this task's head."""
        return [self.specs[name] for name, number in self.head_of.items() if number == self.head_of[task]]

    def label_owners(self, task: str) -> dict[str, str]:
        """For each label of this task's head, return the first task that taught it."""
        return {label: spec.name for spec in reversed(self.head_specs(task)) for label in spec.labels or ()}

    def preprocessing(self, task: str) -> Preprocessing:
        return Preprocessing.of(self.head_specs(task))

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
    ) -> list[Prediction]:
        if schema is not None:
            raise InputError(
                f"The method analytic predicts only labels. Leave out {argument('schema')}.", argument="schema"
            )
        self.check_abstain(abstain)
        heads = self.active_heads(task)
        preprocessing = {name: self.preprocessing(name) for name in heads}
        texts = {
            step: [step.rules.classifier_input(example, history=step.history) for example in examples]
            for step in dict.fromkeys(preprocessing.values())
        }
        first_texts = list(map(normalize_text, next(iter(texts.values()))))
        warn_of_unreadable(examples, map(self.model.cannot_read, first_texts))
        self.model.warn_of_truncation(examples, first_texts)
        predictions: dict[int, Prediction] = {}
        order = sorted(range(len(examples)), key=lambda index: len(first_texts[index]))
        with progress("answering", len(order), "row") as bar:
            for start in range(0, len(order), _CHUNK):
                chunk, cache, by_head = order[start : start + _CHUNK], _EncodingCache(self.model, self.exact), {}
                cache.encode([first_texts[index] for index in chunk], bar)
                for name, head in heads.items():
                    step = preprocessing[name]
                    shortened = _shorten([texts[step][index] for index in chunk], head, step, cache)
                    by_head[name] = self._classify(name, head, shortened, cache, task, abstain, top)
                for position, index in enumerate(chunk):
                    predictions[index] = _combine({name: answers[position] for name, answers in by_head.items()})
        return [predictions[index] for index in range(len(examples))]

    def _classify(
        self,
        name: str,
        head: Head,
        texts: Sequence[str],
        cache: _EncodingCache,
        task: str | None,
        abstain: float | None,
        top: int | None,
    ) -> list[Prediction]:
        probabilities, familiarities = head(*cache.encode(texts))
        default_share = 0 if task else DEFAULT_ABSTAIN  # naming the task says that the input is in scope
        threshold, owners = head.threshold(default_share if abstain is None else abstain), self.label_owners(name)
        top_values, top_indices = (part.tolist() for part in probabilities.topk(min(top or 1, len(head.labels)), dim=1))
        predictions = []
        for row, ((labels, confidence), familiarity) in enumerate(
            zip(head.predict_labels(probabilities), familiarities.tolist(), strict=True)
        ):
            text, top_labels = normalize_text(texts[row]), [head.labels[index] for index in top_indices[row]]
            abstained = familiarity < threshold or (abstain != 0 and (not text or self.model.cannot_read(text)))
            prediction = Prediction(
                prediction=labels if head.multilabel else labels[0],
                task=None if abstained else task or owners[top_labels[0] if head.multilabel else labels[0]],
                confidence=confidence,
                abstained=abstained,
                familiarity=familiarity,
            )
            if top:
                pairs = zip(top_labels, top_values[row], strict=True)
                prediction["labels"] = [{"label": label, "confidence": value} for label, value in pairs]
            predictions.append(prediction)
        return predictions

    def predict_labelled(self, dataset: Dataset, task: str | None, abstain: float | None) -> list[Prediction]:
        """Where several heads answer, return the answers of the head that has the file's labels."""
        predictions, names = self.predict(dataset.examples, task, abstain=abstain), list(self.active_heads(task))
        if len(names) == 1:
            return predictions
        counts = dataset.labels or {}
        shared = {name: counts.keys() & known_labels(self.head_specs(name)) for name in names}
        best, second, *_ = sorted(names, key=lambda name: -sum(counts[label] for label in shared[name]))
        if shared[best] == shared[second]:
            raise InputError(
                f"The labels do not show whether {best} or {second} should be scored. Give {argument('task')}.",
                argument="task",
            )
        return [prediction["heads"][best] for prediction in predictions]


def _shorten(texts: Sequence[str], head: Head, step: Preprocessing, cache: _EncodingCache) -> Sequence[str]:
    """Drop the parts of each text that are out of scope, judged at the default share so `abstain` changes no label."""
    threshold = head.threshold(DEFAULT_ABSTAIN)

    def assess(candidates: Sequence[str]) -> list[Assessment]:
        probabilities, familiarities = head(*cache.encode(candidates))
        confidences, labels = probabilities.max(dim=1)
        columns = -familiarities, familiarities >= threshold, labels, confidences
        return list(map(Assessment, *(column.tolist() for column in columns)))

    return step.rules.shorten_for_classifier(texts, assess, one_sentence=step.one_sentence, quotations=step.quotations)


def _combine(by_head: dict[str, Prediction]) -> Prediction:
    """Return the oldest head's answer, so that a new head disturbs no client, with those of all heads beside it."""
    oldest = next(iter(by_head.values()))
    if len(by_head) == 1:
        return oldest
    answers = {name: prediction["prediction"] for name, prediction in by_head.items()}
    return {**oldest, "answers": answers, "heads": by_head}
