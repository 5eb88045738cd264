"""Scoring a task from its test rows' vectors, with a head from whose sums every test row is taken out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch

from everlearn.classifier.head import Head
from everlearn.classifier.model import Analytic
from everlearn.data.task import Example, TaskSpec, label_set
from everlearn.learner.heads.solving import Solved, kept_vectors, of_head
from everlearn.learner.history import LearnedTask, ScoredRow, live_rows, scored_rows
from everlearn.learner.scores import sha256_of_tests
from everlearn.metrics.answers import score_answer
from everlearn.metrics.labels import micro_f1
from everlearn.store.records import Score


@dataclass(frozen=True)
class HeadScorer:
    """`solved` gives a head as the `history` left it."""

    history: Sequence[LearnedTask]
    method: Analytic
    solved: Callable[[int], Solved]
    keep_predictions: bool = False
    router: None = None
    kept_margins: Mapping[str, float] = field(default_factory=dict)
    """For a stage that is not yet written: the share of its margin that each old label's mean input keeps."""
    _heads: dict[int, Head | None] = field(default_factory=dict)

    def after(self, taught: LearnedTask, result: Solved) -> "HeadScorer":
        """With one more stage, which is not yet written."""
        return HeadScorer(
            [*self.history, taught],
            self.method,
            lambda head: result if head == taught.rows.head else self.solved(head),
            kept_margins=self._kept_margins(taught, result.head),
        )

    def _kept_margins(self, taught: LearnedTask, after: Head | None) -> dict[str, float]:
        """Labels with corrected rows are left out, since their mean input is of the wrong rows."""
        stages = of_head(self.history, taught.rows.head)
        before = self.solved(taught.rows.head).head if stages else None
        if not (before and after) or after.multilabel:  # multilabel: the labels do not compete
            return {}
        if before.ridge not in (None, after.ridge):  # a larger ridge narrows every margin, and that is no damage
            before = (
                self.method.solve(self.solved(taught.rows.head).sums, before.multilabel, ridge=after.ridge) or before
            )
        old_rows = live_rows(stages)[taught.spec.name]
        corrected = (
            old_rows[id] for id, row in taught.rows.learned.items() if old_rows.get(id, row).labels != row.labels
        )
        changed = [*corrected, *(old_rows[id] for id in taught.rows.retired)]
        means = before.among([*set(after.labels).difference(*(row.labels for row in changed))])
        features = self.method.lift(means.means)
        then, now = (head.margins(features, means.labels).tolist() for head in (before, after))
        return {label: new / old for label, old, new in zip(means.labels, then, now, strict=True) if 0 < old < math.inf}

    def usable(self, rows: Sequence[ScoredRow]) -> Sequence[ScoredRow]:
        return rows

    def score(self, spec: TaskSpec, rows: Sequence[ScoredRow], earlier: Score | None = None) -> Score | None:
        """`earlier` is a score of these very heads, which stands if it is of the same rows."""
        if not rows:
            return None
        sha256 = sha256_of_tests(self.history, spec.name, rows)
        if earlier and earlier.test_sha256 == sha256 and not self.keep_predictions:
            return earlier
        ledgers = {one.stage: one.rows for one in self.history}
        if (head := self._blind(ledgers[rows[0].stage].head)) is None:
            return None
        tests = [ledgers[row.stage].tested[row.index] for row in rows]
        vectors = torch.stack([ledgers[row.stage].vectors[test.id] for row, test in zip(rows, tests, strict=True)])
        found = head(vectors, self.method.lift(vectors))
        given, confidences = zip(*head.choose(found.probabilities), strict=True)
        truth = [test.labels for test in tests]
        labels, answers = ([label_set(one) if head.multilabel else one[0] for one in side] for side in (truth, given))
        metric = "f1" if head.multilabel and not spec.multilabel else spec.metric
        scores = [
            round(score_answer(metric, one, Example("", label)), 4) for one, label in zip(answers, labels, strict=True)
        ]
        return Score(
            task=spec.name,
            metric=metric,
            score=micro_f1(truth, given) if metric == "f1" else fmean(scores),
            row_scores=scores,
            test_sha256=sha256,
            distinct_rows=len({row.key for row in rows}),
            labels=labels,
            answers=answers,
            multilabel=head.multilabel,
            confidences=[round(one, 4) for one in confidences],
            familiarities=[round(one, 4) for one in found.familiarity.tolist()],
            predictions=answers if self.keep_predictions else None,
        )

    def _blind(self, number: int) -> Head | None:
        """The head fitted without the test rows and their near-duplicates, with the whole head's ridge and scaling."""
        if number not in self._heads:
            stages, whole = of_head(self.history, number), self.solved(number)
            tasks, vectors = live_rows(stages), kept_vectors(stages)
            keys = {row.key for name in tasks for row in scored_rows(self.history, name)}
            out = [
                (id, row) for rows in tasks.values() for id, row in rows.items() if row.key in keys and id in vectors
            ]
            sums = whole.sums
            if out:
                sums -= self.method.sums(torch.stack([vectors[id] for id, _ in out]), [row.labels for _, row in out])
            head = whole.head and self.method.solve(sums, whole.head.multilabel, ridge=whole.head.ridge)
            self._heads[number] = head and whole.head and replace(head, scaling=whole.head.scaling)
        return self._heads[number]
