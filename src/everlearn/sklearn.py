"""The classifier as a scikit-learn estimator. It lives in memory, and has no folder, gate or rollback."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from everlearn.backend.history import LearnedTask
from everlearn.classifier.checks import check_inputs
from everlearn.classifier.fitting import encode_rows
from everlearn.classifier.gram import Gram
from everlearn.classifier.history import ClassifierTask
from everlearn.classifier.model import AnalyticOptions, ClassifierModel
from everlearn.classifier.predictor import ClassifierPredictor
from everlearn.classifier.state import solve_state
from everlearn.config import Hardware, build
from everlearn.data.indents import as_input
from everlearn.data.inputs import is_missing
from everlearn.data.task import Example, Task, TaskSpec, merge_specs
from everlearn.data.user_task import with_input_traits
from everlearn.models.files import model_name
from everlearn.models.sentence import SentenceEncoder, default_encoder

_TASK = "classes"


class ContinualClassifier(ClassifierMixin, BaseEstimator):
    """Classifies texts with the method `analytic`. `partial_fit` gives the model that `fit` would on all the rows.

    `X` holds texts: a list, a Series, or a table whose columns are joined. `model` names a sentence encoder, and
    `options` are the method's own. A text counts once, with its newest label.
    """

    def __init__(
        self, model: str | Path | None = None, *, options: Mapping[str, Any] | None = None, device: str = "auto"
    ) -> None:
        self.model, self.options, self.device = model, options, device

    def fit(self, X: Any, y: Any) -> Self:
        """Learn these rows, and nothing from earlier calls."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more rows. They may have new classes, so `classes` is not needed: it only adds to `classes_`."""
        examples, y = _examples(X), column_or_1d(y, warn=True)
        check_consistent_length(examples, y)
        check_classification_targets(y)
        is_first = not hasattr(self, "classes_")
        all_classes = unique_labels(y, *([] if is_first else [self.classes_]), *([] if classes is None else [classes]))
        # A head's labels are texts, so each class gets a name that does not change as others are added.
        names: dict[Any, str] = {} if is_first else dict(self.label_names_)
        for label in np.unique(y).tolist():
            names.setdefault(label, str(len(names)))
        rows = [replace(row, answer=names[label]) for row, label in zip(examples, y.tolist(), strict=True) if row.text]
        if not rows:
            raise ValueError("X has no text to learn from.")
        encoder = model_name(self.model or default_encoder([row.text for row in rows])) if is_first else self.encoder_
        model, history = self._load(encoder), [] if is_first else self.history_
        spec = with_input_traits(TaskSpec(name=_TASK, labels=tuple(sorted({row.answer for row in rows}))), rows)
        task = Task(spec=spec, train=rows, test=[])
        check_inputs(task, model)
        record = LearnedTask.for_new_stage(len(history) + 1, task, ()).record
        ledger, statistics, _ = encode_rows(model, replace(task, spec=record.spec), rows, history)
        history = [*history, ClassifierTask.from_ledger(len(history) + 1, record, 1, ledger, {}, None)]
        state = solve_state(model, statistics if is_first else self.statistics_ + statistics, history)
        self.classes_: np.ndarray = all_classes
        self.label_names_: dict[Any, str] = names
        self.encoder_: str = encoder
        self.history_: list[ClassifierTask] = history
        gram = state.statistics.gram  # as one block, which does not hold each row's features
        self.statistics_: Any = replace(state.statistics, gram=Gram.of(gram.to_block()))
        self.head_: Any = state.head
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each text. It never abstains."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return calibrated probabilities, of shape (texts, classes), in the order of `classes_`."""
        check_is_fitted(self)
        spec = functools.reduce(merge_specs, (task.spec for task in self.history_))
        predictor = ClassifierPredictor(self._load(self.encoder_), {_TASK: spec}, {1: self.head_}, {_TASK: 1})
        answers = predictor.predict(_examples(X), abstain=0, top=len(self.classes_))
        column_of = {self.label_names_.get(label): column for column, label in enumerate(self.classes_.tolist())}
        probabilities = np.zeros((len(answers), len(self.classes_)))
        for row, answer in enumerate(answers):
            for label in answer["labels"]:
                probabilities[row, column_of[label["label"]]] = label["confidence"]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _load(self, encoder: str) -> ClassifierModel:
        return _load_model(encoder, self.device, build(AnalyticOptions, self.options or {}, "analytic option"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        return tags


@functools.lru_cache(maxsize=2)
def _load_model(encoder: str, device: str, options: AnalyticOptions) -> ClassifierModel:
    """The encoder is frozen, so all clones share one, and a saved estimator holds only its name."""
    return ClassifierModel(SentenceEncoder(encoder, build(Hardware, {"device": device})), options)


def _examples(X: Any) -> list[Example]:
    cells = np.asarray(X, dtype=object)
    if cells.ndim not in (1, 2):
        raise ValueError(f"X must be a list of texts, or a table of them, not a {type(X).__name__}.")
    texts = [[cell for cell in row if not is_missing(cell)] for row in (cells[:, None] if cells.ndim == 1 else cells)]
    for cell in (cell for row in texts for cell in row if not isinstance(cell, str)):
        raise ValueError(f"X must hold texts, and it has a {type(cell).__name__}. Give only its columns of text.")
    return [Example("\n".join(filter(None, map(as_input, row)))) for row in texts]
