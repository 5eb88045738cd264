"""Scoring a task from the stored vectors of its test rows, with a head that is fitted without any test row."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch

from everlearn.backend.history import ScoredRow, hash_test_rows, scored_rows
from everlearn.backend.scorer import Scorer
from everlearn.classifier.head import Head
from everlearn.classifier.history import ClassifierTask, current_rows, in_head
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.solving import solve_head
from everlearn.classifier.split_labels import candidates, is_split
from everlearn.classifier.state import HeadState
from everlearn.data.task import Example, TaskSpec, label_set
from everlearn.metrics.answers import score_answer
from everlearn.metrics.labels import micro_f1
from everlearn.store.records import Score

_MIN_PROBABILITY = 0.05  # of a label that a test row records


@dataclass(frozen=True)
class ClassifierScorer(Scorer):
    history: Sequence[ClassifierTask]
    model: ClassifierModel
    state_of: Callable[[int], HeadState]
    """Returns a head, by its number, as the `history` left it."""
    margins: Mapping[str, float] = field(default_factory=dict)
    _scoring_heads: dict[int, Head | None] = field(default_factory=dict)

    def with_stage(self, task: ClassifierTask, state: HeadState) -> "ClassifierScorer":
        """Return a scorer with one more stage, which is not on disk yet."""
        return ClassifierScorer(
            [*self.history, task],
            self.model,
            lambda head: state if head == task.head else self.state_of(head),
            self._compare_margins(task, state.head),
        )

    def kept_margins(self) -> Mapping[str, float]:
        return self.margins

    def questions(self) -> dict[str, Hashable]:
        return {task.spec.name: task.head for task in self.history}

    def score(
        self, spec: TaskSpec, rows: Sequence[ScoredRow], reuse: Score | None = None, *, keep_predictions: bool = False
    ) -> Score | None:
        if not rows:
            return None
        test_hash = hash_test_rows(self.history, spec.name, rows)
        if reuse and reuse.test_sha256 == test_hash and not keep_predictions:
            return reuse
        tasks = {task.stage: task for task in self.history}
        if (head := self._scoring_head(tasks[rows[0].stage].head)) is None:
            return None
        tests = [(tasks[row.stage].ledger, row.index) for row in rows]
        expected = [ledger.tested[index].labels for ledger, index in tests]
        vectors = torch.stack([ledger.vectors[ledger.tested[index].id] for ledger, index in tests])
        probabilities, familiarities = head(vectors, self.model.features(vectors))
        predicted, confidences = zip(*head.predict_labels(probabilities), strict=True)
        labels = [label_set(row_labels) if head.multilabel else row_labels[0] for row_labels in expected]
        answers = [label_set(row_labels) if head.multilabel else row_labels[0] for row_labels in predicted]
        metric = "f1" if head.multilabel and not spec.multilabel else spec.metric
        row_scores = [
            round(score_answer(metric, answer, Example("", label)), 4)
            for answer, label in zip(answers, labels, strict=True)
        ]
        return Score(
            task=spec.name,
            metric=metric,
            score=micro_f1(expected, predicted) if metric == "f1" else fmean(row_scores),
            row_scores=row_scores,
            test_sha256=test_hash,
            distinct_rows=len({row.key for row in rows}),
            labels=labels,
            answers=answers,
            multilabel=head.multilabel,
            confidences=[round(confidence, 4) for confidence in confidences],
            familiarities=[round(familiarity, 4) for familiarity in familiarities.tolist()],
            probabilities=[
                {
                    label: round(value, 3)
                    for label, value in zip(head.labels, row, strict=True)
                    if value >= _MIN_PROBABILITY
                }
                for row in probabilities.tolist()
            ],
            predictions=answers if keep_predictions else None,
        )

    def _scoring_head(self, number: int) -> Head | None:
        if number not in self._scoring_heads:
            self._scoring_heads[number] = self._fit_without_test_rows(number)
        return self._scoring_heads[number]

    def _fit_without_test_rows(self, number: int) -> Head | None:
        """Leave out the test rows and their near-duplicates, but keep the full head's ridge and calibration."""
        tasks, state = in_head(self.history, number), self.state_of(number)
        if state.head is None:
            return None
        test_keys = {
            row.key for name in {task.spec.name for task in tasks} for row in scored_rows(self.history, name) if row.key
        }
        head = solve_head(self.model, tasks, state.sums_after, ridge=state.head.ridge, left_out=test_keys)
        return replace(head, scaling=state.head.scaling) if head else None

    def _compare_margins(self, task: ClassifierTask, after: Head | None) -> dict[str, float]:
        """Divide each old label's margin under the new head by its margin under the old, both at its mean input."""
        earlier = in_head(self.history, task.head)
        before = self.state_of(task.head).head if earlier else None
        if before is None or after is None or after.multilabel:  # multilabel labels do not compete
            return {}
        if before.ridge not in (None, after.ridge):  # a larger ridge narrows every margin, which is no damage
            before = solve_head(self.model, earlier, self.state_of(task.head).sums_after, ridge=after.ridge) or before
        # A label whose rows were corrected is left out, since its old mean came from the wrong rows.
        old_rows, ledger = current_rows(earlier)[task.spec.name], task.ledger
        corrected = [row_id for row_id, row in ledger.learned.items() if old_rows.get(row_id, row).labels != row.labels]
        unchanged = set(after.labels).difference(*(old_rows[row_id].labels for row_id in (*corrected, *ledger.retired)))
        # So is one from a split, whose mean is shared with the other parts.
        unchanged.difference_update(*map(candidates, filter(is_split, self.state_of(task.head).statistics.labels)))
        compared = before.restrict_to(list(unchanged))
        features = self.model.features(compared.means)
        old, new = (head.margins(features, compared.labels).tolist() for head in (before, after))
        return {
            label: new_margin / old_margin
            for label, old_margin, new_margin in zip(compared.labels, old, new, strict=True)
            if 0 < old_margin < math.inf
        }
