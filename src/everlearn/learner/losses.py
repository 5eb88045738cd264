"""Which losses are over the gate's limit. This depends only on how the test rows were answered."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

from everlearn.data.phrases import quoted
from everlearn.metrics.labels import is_skewed
from everlearn.metrics.paired import RowResult, compare

_SIGNIFICANCE = 0.01  # for all of a stage's comparisons together
# Shares of a label's margin. On development rows, harmless months seldom left under a third, and never under a tenth.
CONTESTED, _TIED = 1 / 3, 0.1
_FEW_ROWS = 10  # test rows of one label


class Limit(NamedTuple):
    points: float
    allows_chance: bool = False
    """Whether a larger loss passes if chance could explain it."""


class JudgedRow(NamedTuple):
    key: Hashable
    """Near-duplicates share it."""
    accepted: RowResult
    """At the last level that the user accepted."""
    before: RowResult
    after: RowResult
    """Just before and after the new stage."""


@dataclass(frozen=True, kw_only=True)
class JudgedTask:
    name: str
    metric: str
    rows: Sequence[JudgedRow]
    question: Hashable
    """Tasks that ask the same question share it, and are also judged together."""
    labels: Collection[str] = ()
    kept_margins: Mapping[str, float] = field(default_factory=dict)
    """By label, the share of its margin over the next label that its mean input keeps. Only a head can tell."""
    multilabel: bool = False
    estimated: bool = False


class Verdict(NamedTuple):
    losses: list[str]
    """In words, each loss that rejects the stage."""
    doubts: list[str]
    """Each loss that is over the limit, but may be chance."""


def judge_losses(tasks: Sequence[JudgedTask], limit: Limit) -> Verdict:
    pools = defaultdict(list)
    for task in tasks:
        pools[task.question, task.metric].append(task)
    comparisons = len(tasks) + sum(len(pool) > 1 for pool in pools.values())
    # Bonferroni's correction: of many small tasks, one would always lose by chance.
    errors = NormalDist().inv_cdf(1 - _SIGNIFICANCE / max(1, comparisons)) if limit.allows_chance else None
    verdict = Verdict([], [])
    for pool in pools.values():
        judge = _PoolJudge(pool, limit.points, errors)
        findings = [judge.test_rows([task]) or _NOTHING for task in pool]
        if len(pool) > 1 and not any(finding.is_real for finding in findings):
            findings.append(judge.test_rows(pool) or _NOTHING)
        losses = [finding.text for finding in findings if finding.is_real]
        losses = losses or [text for task in pool if (text := judge.labels(task))]
        verdict.losses.extend(losses)
        # One task of a pool often moves by chance, so only the whole pool's loss is worth a warning.
        verdict.doubts.extend(finding.text for finding in findings[-1:] if finding.text and not losses)
    return verdict


class _Finding(NamedTuple):
    text: str
    is_real: bool


_NOTHING = _Finding("", False)


class _PoolJudge:
    """Judges tasks that ask one question. A real loss is over `points`, and over `errors` standard errors if given."""

    def __init__(self, pool: Sequence[JudgedTask], points: float, errors: float | None) -> None:
        self.points, self.errors = points, errors
        self.rows = [row for task in pool for row in task.rows]
        labels = [row.after.label for row in self.rows if row.after.label]
        self.metric = pool[0].metric
        if any(task.multilabel for task in pool):
            self.metric = "micro_f1" if self.metric == "f1" else self.metric
        elif len(labels) == len(self.rows) and is_skewed(labels):
            self.metric = "macro_f1"

    def test_rows(self, tasks: Sequence[JudgedTask]) -> _Finding | None:
        """The loss in this stage or, if this stage adds to it, since the accepted level. None if neither is over."""
        rows = [row for task in tasks for row in task.rows]
        after, keys, findings = [row.after for row in rows], [row.key for row in rows], []
        for moment in ("before", "accepted"):
            earlier = [getattr(row, moment) for row in rows]
            change = compare(self.metric, earlier, after, keys)
            if change.loss <= 1e-9:
                break
            if change.loss <= self.points + 1e-9:
                continue
            error = change.standard_error
            if moment == "before":
                error = min(error, self._largest_error(len(set(keys))))
            name = tasks[0].name if len(tasks) == 1 else f"{tasks[0].name} to {tasks[-1].name} together"
            text = (
                f"{name} {change.loss:.1f} points{' of macro F1' * (self.metric == 'macro_f1')}"
                f"{' since its last accepted score' * (moment == 'accepted')} "
                f"({change.before:.1f} to {change.after:.1f} on {len(rows)} test row{'s' * (len(rows) > 1)}"
                f"{', estimated' * any(task.estimated for task in tasks)}{_mistakes(earlier, after)})"
            )
            findings.append(_Finding(text, self.errors is None or change.loss > self.errors * error))
        return max(findings, key=lambda finding: finding.is_real, default=None)

    def _largest_error(self, count: int) -> float:
        """The most that the standard error of a mean over `count` rows can be, if the stage did no harm.

        Chance then turns as many rows right as wrong, and only wrong rows can turn right. So where the pool had few
        errors there is little noise, and a few lost rows are enough to show damage.
        """
        if self.metric == "macro_f1":
            return math.inf
        wrong = sum(1 - row.before.score / 100 for row in self.rows)
        return 100 * math.sqrt(2 * (wrong + 0.5) / (len(self.rows) + 1) / count)  # Jeffreys' estimate of the share

    def labels(self, task: JudgedTask) -> str | None:
        """A few test rows cannot measure the loss of a label, so its margin decides, and they confirm a close case."""
        lost = []
        for label in sorted(label for label in task.labels if task.kept_margins.get(label, 1) < CONTESTED):
            changes = [row.after.score - row.before.score for row in self.rows if row.after.label == label]
            if len(changes) < _FEW_ROWS and (task.kept_margins[label] < _TIED or sum(changes) < 0):
                lost.append(label)
        if 100 * len(lost) > self.points * len(task.labels):
            return f"{task.name} {len(lost)} of its {len(task.labels)} labels ({quoted(lost, 3)})"
        return None


def _mistakes(earlier: Sequence[RowResult], after: Sequence[RowResult]) -> str:
    """The commonest wrong answers among the rows that were right and no longer are."""
    pairs = Counter(
        (now.label, now.answer)
        for then, now in zip(earlier, after, strict=True)
        if now.score < then.score and now.label and now.answer and now.answer != now.label
    )
    named = (f"{count} of {quoted([label])} now {quoted([answer])}" for (label, answer), count in pairs.most_common(3))
    return "; " * bool(pairs) + ", ".join(named)
