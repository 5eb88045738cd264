"""The forgetting gate as a pure function: from test results before and after a stage, to the losses over a limit."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import NamedTuple

from everlearn.data.phrases import quoted
from everlearn.errors import Regression
from everlearn.metrics.labels import is_skewed
from everlearn.metrics.paired import Change, RowResult, compare

_SIGNIFICANCE = 0.01  # for all of a stage's comparisons together
_TOLERANCE = 1e-9  # for rounding
# Shares of a label's margin. On development rows, harmless updates seldom left under a third, and never under a tenth.
CONTESTED_MARGIN, _LOST_MARGIN = 1 / 3, 0.1
_MIN_LABEL_ROWS = 10  # a label with fewer test rows is judged by its margin


class Limit(NamedTuple):
    points: float
    allows_chance: bool = False
    """Whether a larger loss passes if chance could explain it."""


class JudgedRow(NamedTuple):
    """One test row's results at three moments."""

    key: Hashable
    """Near-duplicates share a key, and count as one sample."""
    accepted: RowResult
    """At the last level that the user accepted."""
    before: RowResult
    """Just before the new stage."""
    after: RowResult


@dataclass(frozen=True, kw_only=True)
class JudgedTask:
    """What the gate knows of one earlier task."""

    name: str
    metric: str
    rows: Sequence[JudgedRow]
    question: Hashable
    """Tasks that ask the same question share this value. They form a pool, which is also judged as a whole."""
    labels: Collection[str] = ()
    kept_margins: Mapping[str, float] = field(default_factory=dict)
    """As `Scorer.kept_margins` returns them."""
    taught: Sequence[tuple[float, float]] = ()
    """The scores before and after of a sample of training rows, where those are measured."""
    multilabel: bool = False
    estimated: bool = False
    generated: bool = False
    """Whether the rows are generated inputs, which stand in for test rows that are gone."""


class Verdict(NamedTuple):
    regressions: list[Regression]
    """The losses that reject the stage."""
    doubts: list[Regression]
    """The losses that are over the limit, but that chance could explain."""


def find_regressions(tasks: Sequence[JudgedTask], limit: Limit) -> Verdict:
    """Judge each task by itself, and each pool of tasks that ask the same question."""
    pools = defaultdict(list)
    for task in tasks:
        pools[task.question, task.metric].append(task)
    n_comparisons = len(tasks) + sum(len(pool) > 1 for pool in pools.values())
    # Bonferroni's correction: among many small tasks, one would always lose by chance.
    critical_z = NormalDist().inv_cdf(1 - _SIGNIFICANCE / max(1, n_comparisons)) if limit.allows_chance else None
    verdict = Verdict([], [])
    for pool in pools.values():
        judge = _PoolJudge(pool, limit.points, critical_z)
        losses = [judge.test_row_loss([task]) for task in pool]
        if len(pool) > 1 and not any(loss and loss.is_significant for loss in losses):
            losses.append(judge.test_row_loss(pool))
        regressions = [loss.regression for loss in losses if loss and loss.is_significant]
        regressions = regressions or [lost for task in pool if (lost := judge.label_loss(task))]
        verdict.regressions.extend(regressions)
        # One task of a pool often moves by chance, so only the whole pool's loss is worth a warning.
        if (pooled := losses[-1]) and not regressions:
            verdict.doubts.append(pooled.regression)
    verdict.regressions.extend(lost for task in tasks if (lost := _taught_row_loss(task, limit.points)))
    return verdict


class _Loss(NamedTuple):
    regression: Regression
    is_significant: bool


class _PoolJudge:
    """Judges tasks of one pool. A loss must exceed `points` and, if it is given, `critical_z` standard errors."""

    def __init__(self, pool: Sequence[JudgedTask], points: float, critical_z: float | None) -> None:
        self.points, self.critical_z = points, critical_z
        self.rows = [row for task in pool for row in task.rows]
        labels = [row.after.label for row in self.rows if row.after.label]
        self.metric = pool[0].metric
        if any(task.multilabel for task in pool):
            self.metric = "micro_f1" if self.metric == "f1" else self.metric
        elif len(labels) == len(self.rows) and is_skewed(labels):
            self.metric = "macro_f1"

    def test_row_loss(self, tasks: Sequence[JudgedTask]) -> _Loss | None:
        """Return the loss in this stage or, if this stage adds to it, since the accepted level, if it is too large."""
        rows = [row for task in tasks for row in task.rows]
        after, keys, losses = [row.after for row in rows], [row.key for row in rows], []
        for cumulative in (False, True):
            earlier = [row.accepted if cumulative else row.before for row in rows]
            change = compare(self.metric, earlier, after, keys)
            if change.loss <= _TOLERANCE:
                break
            if change.loss <= self.points + _TOLERANCE:
                continue
            error = change.standard_error
            if not cumulative:
                error = min(error, self._max_null_error(len(set(keys))))
            regression = Regression(
                tasks=tuple(task.name for task in tasks),
                measure="generated inputs" if tasks[0].generated else "test rows",
                metric=self.metric,
                before=change.before,
                after=change.after,
                count=len(rows),
                cumulative=cumulative,
                description=_describe(tasks, self.metric, change, cumulative, earlier, after),
            )
            losses.append(_Loss(regression, self.critical_z is None or change.loss > self.critical_z * error))
        return max(losses, key=lambda loss: loss.is_significant, default=None)

    def _max_null_error(self, n_samples: int) -> float:
        """Return the largest standard error that a mean over `n_samples` rows can have if the stage did no harm.

        Chance then turns as many rows right as wrong, and only wrong rows can turn right. So where the pool had few
        errors there is little noise, and a few lost rows are enough to show damage.
        """
        if self.metric == "macro_f1":
            return math.inf
        n_wrong = sum(1 - row.before.score / 100 for row in self.rows)
        error_rate = (n_wrong + 0.5) / (len(self.rows) + 1)  # Jeffreys' estimate
        return 100 * math.sqrt(2 * error_rate / n_samples)

    def label_loss(self, task: JudgedTask) -> Regression | None:
        """Judge labels with too few test rows by their margins. Their test rows only confirm a close case."""
        lost = []
        for label in sorted(task.labels):
            if (margin := task.kept_margins.get(label, 1)) < CONTESTED_MARGIN:
                changes = [row.after.score - row.before.score for row in self.rows if row.after.label == label]
                if len(changes) < _MIN_LABEL_ROWS and (margin < _LOST_MARGIN or sum(changes) < 0):
                    lost.append(label)
        if 100 * len(lost) <= self.points * len(task.labels):
            return None
        return Regression(
            tasks=(task.name,),
            measure="labels",
            metric=task.metric,
            before=100.0,
            after=100 * (1 - len(lost) / len(task.labels)),
            count=len(task.labels),
            description=f"{task.name} {len(lost)} of its {len(task.labels)} labels ({quoted(lost, 3)})",
        )


def _taught_row_loss(task: JudgedTask, points: float) -> Regression | None:
    """Training rows are the facts themselves, and not a sample of other inputs, so chance explains no loss."""
    if not task.taught:
        return None
    before, after = map(fmean, zip(*task.taught, strict=True))
    if before - after <= points + _TOLERANCE:
        return None
    count = len(task.taught)
    return Regression(
        tasks=(task.name,),
        measure="taught rows",
        metric=task.metric,
        before=before,
        after=after,
        count=count,
        description=f"{task.name} {before - after:.1f} points ({before:.1f} to {after:.1f} on {count} taught rows)",
    )


def _describe(
    tasks: Sequence[JudgedTask],
    metric: str,
    change: Change,
    cumulative: bool,
    earlier: Sequence[RowResult],
    after: Sequence[RowResult],
) -> str:
    """Put a loss on test rows into words, with the most common mistakes among the rows that used to be right."""
    name = tasks[0].name if len(tasks) == 1 else f"{tasks[0].name} to {tasks[-1].name} together"
    loss = f"{name} {change.loss:.1f} points"
    if metric == "macro_f1":
        loss += " of macro F1"
    if cumulative:
        loss += " since its last accepted score"
    noun = "generated input" if tasks[0].generated else "test row"
    detail = f"{change.before:.1f} to {change.after:.1f} on {len(after)} {noun}{'s' if len(after) > 1 else ''}"
    if any(task.estimated or task.generated for task in tasks):
        detail += ", estimated"
    mistakes = Counter(
        (new.label, new.answer)
        for old, new in zip(earlier, after, strict=True)
        if new.score < old.score and new.label and new.answer and new.answer != new.label
    )
    if mistakes:
        detail += "; " + ", ".join(
            f"{count} of {quoted([label])} now {quoted([answer])}" for (label, answer), count in mistakes.most_common(3)
        )
    return f"{loss} ({detail})"
