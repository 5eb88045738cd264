"""Applying the gate to a stage: scoring the earlier tasks before and after it, and explaining a rejection."""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from everlearn.backend.history import LearnedTask, ScoredRow, scored_rows
from everlearn.backend.scorer import Scorer
from everlearn.backend.values import NO_LIMIT, Estimates, FittedStage, StagePlan
from everlearn.caller import argument, either
from everlearn.data.phrases import quoted
from everlearn.data.task import TaskSpec, known_labels
from everlearn.errors import ForgettingError, InputError, Regression
from everlearn.learner.accepted import accepted_results, results_of, row_ids
from everlearn.learner.backends import AnyBackend
from everlearn.learner.gate import CONTESTED_MARGIN, JudgedRow, JudgedTask, Limit, find_regressions
from everlearn.metrics.paired import RowResult
from everlearn.store.records import Score, task_specs

log = logging.getLogger(__name__)


def check_max_forget(points: float | None) -> None:
    if points is not None and not (math.isfinite(points) and points >= 0):
        raise InputError(f"{argument('max_forget')} takes points from 0 to 100, not {points}.", argument="max_forget")


@dataclass(frozen=True)
class _Baseline:
    """An earlier task's results just before the stage, on the rows that it will be judged on."""

    spec: TaskSpec
    rows: Sequence[ScoredRow]
    score: Score
    accepted: Sequence[RowResult]
    """Each row's result at the last level that the user accepted."""
    taught: Mapping[Hashable, float]


class Gate:
    """Scores the earlier tasks when it is created, which must be before training, and again in `judge`."""

    def __init__(self, backend: AnyBackend, plan: StagePlan, history: Sequence[LearnedTask]) -> None:
        self._plan = plan
        self.limit = Limit(backend.max_forget(plan.options), allows_chance=plan.options.max_forget is None)
        self._baselines = self._score_before(backend, history) if history and self.limit.points < NO_LIMIT else []

    def _score_before(self, backend: AnyBackend, history: Sequence[LearnedTask]) -> list[_Baseline]:
        stages = backend.stages()
        scorer, recorded = backend.scorer(stages, history), backend.folder.scores(stages[-1].number)
        accepted = accepted_results(stages, history, backend.folder.scores, self.limit.points)
        baselines = []
        for name, spec in task_specs(stages).items():
            if name in self._plan.estimated_tasks or not (rows := _uncorrected_rows(history, name, self._plan.tasks)):
                continue
            if (score := scorer.score(spec, rows, recorded.get(name))) is None:
                raise _unverifiable(history, name)
            scored, levels = scorer.scorable(rows), accepted.get(name, {})
            results = [levels.get(row_id, now) for row_id, now in zip(row_ids(scored), results_of(score), strict=True)]
            baselines.append(_Baseline(spec, scored, score, results, scorer.taught_scores(name)))
        return baselines

    def judge(self, fitted: FittedStage) -> tuple[list[Score], ForgettingError | None]:
        """Return the earlier tasks' new scores, and the error to raise if the stage must be rejected."""
        margins = fitted.scorer.kept_margins()
        if contested := sorted(label for label, share in margins.items() if share < CONTESTED_MARGIN):
            log.warning(
                "The typical input of these labels is now close to another label, or gets it: %s.", quoted(contested, 5)
            )
        scores, tasks = self._score_after(fitted.scorer, margins)
        tasks += [_estimated_task(name, estimates) for name, estimates in fitted.estimates.items()]
        verdict = find_regressions(tasks, self.limit)
        for doubt in verdict.doubts:
            log.warning("This costs %s, which may be chance. Check with `evaluate` on more rows.", doubt.description)
        if weakened := _weakened_labels(tasks):
            log.warning("These labels lose half their test rows or more: %s.", quoted(weakened, 5))
        return scores, self._rejection(verdict.regressions, fitted)

    def _score_after(self, scorer: Scorer, margins: Mapping[str, float]) -> tuple[list[Score], list[JudgedTask]]:
        scores, tasks, questions = [], [], scorer.questions()
        for baseline in self._baselines:
            name = baseline.spec.name
            score = scorer.rescore(baseline.spec, baseline.rows, baseline.score)
            assert score is not None
            keys = [row.key or (row.stage, row.index) for row in baseline.rows]
            taught = scorer.taught_scores(name)
            task = JudgedTask(
                name=name,
                metric=score.metric,
                rows=list(map(JudgedRow, keys, baseline.accepted, results_of(baseline.score), results_of(score))),
                question=questions[name],
                labels=baseline.spec.labels or (),
                kept_margins=margins if questions[name] == questions[self._plan.names[-1]] else {},
                taught=[(before, taught[row]) for row, before in baseline.taught.items() if row in taught],
                multilabel=score.multilabel,
                estimated=score.estimated,
            )
            scores.append(score)
            tasks.append(task)
        return scores, tasks

    def _rejection(self, regressions: Sequence[Regression], fitted: FittedStage) -> ForgettingError | None:
        max_drift = self._plan.options.max_drift
        drift = fitted.drift if max_drift is not None and (fitted.drift or 0) > max_drift else None
        exceeded = [argument("max_forget")] if regressions else []
        if drift is not None:
            exceeded.append(argument("max_drift"))
        if not exceeded:
            return None
        reasons = ForgettingError("", regressions=regressions, drift=drift).reasons
        return ForgettingError(
            f"Learning {', '.join(self._plan.names)} would cost {' and '.join(reasons)}, which is more than "
            f"{' or '.join(exceeded)} allows. The learner is as it was. To accept the loss, repeat the "
            f"{either(shell='command', python='call')} with a higher {' and '.join(exceeded)}, such as 100. "
            f"{fitted.advice_if_rejected}",
            regressions=regressions,
            drift=drift,
        )


def _estimated_task(name: str, estimates: Estimates) -> JudgedTask:
    log.info(
        "The test rows of %s are gone. From %d generated inputs, its score is estimated to go from %.1f to %.1f.",
        *(name, len(estimates.after), fmean(estimates.before), fmean(estimates.after)),
    )
    rows = [JudgedRow(index, *map(RowResult, scores)) for index, scores in enumerate(zip(*estimates, strict=True))]
    return JudgedTask(name=name, metric="estimate", rows=rows, question=("generated", name), generated=True)


def _unverifiable(history: Sequence[LearnedTask], name: str) -> ForgettingError:
    sources = [task.record.test_source for task in history if task.spec.name == name]
    paths = " and ".join(dict.fromkeys(source.path for source in sources if source))
    put_back = f"Put back {paths} (from the learner's folder). " if paths else ""
    return ForgettingError(
        f"The gate cannot tell what {name} would lose: its test rows are gone, and its weights would change. "
        f"Nothing was learned. {put_back}To learn unchecked, give {argument('max_forget', 100)}. "
        f"For later tasks, {argument('keep_test', True)} stores their test rows.",
        unverifiable=name,
    )


def _uncorrected_rows(history: Sequence[LearnedTask], name: str, new_tasks: Sequence[LearnedTask]) -> list[ScoredRow]:
    """Return the task's test rows, except those whose label the new rows correct. Dropping such a label is no loss."""
    rows = scored_rows(history, name)
    update = next((task for task in new_tasks if task.spec.name == name), None)
    if update is None or _is_not_a_correction([task for task in history if task.spec.name == name], update):
        return rows
    new_labels, answers = update.labels_by_key, set(update.answers)
    return [
        row
        for row in rows
        if new_labels.get(row.key or "", row.label) == row.label
        if row.label in answers or row.label not in update.replaces.get(row.stage, ())
    ]


def _is_not_a_correction(earlier: Sequence[LearnedTask], update: LearnedTask) -> bool:
    """Return whether a task's rows come back with what looks like the wrong column of labels."""
    old_labels = {key: label for task in earlier for key, label in task.labels_by_key.items()}
    new_labels = update.labels_by_key
    # One label on every row, where there were several, is a column that was filled down by mistake.
    if len(set(new_labels.values())) == 1 and old_labels.keys() <= new_labels.keys():
        return len(set(old_labels.values())) > 1
    # Otherwise, most rows must get labels that the task never had, and that are more than new names for the old.
    known = set(known_labels(task.spec for task in earlier))
    changes = [
        (old_labels[key], label)
        for key, label in new_labels.items()
        if key in old_labels and label != old_labels[key] and known.isdisjoint(update.spec.labels_in(label))
    ]
    is_renaming = len(set(changes)) == len(dict(changes))  # each old label has one new label
    return 2 * len(changes) > len(old_labels) and not is_renaming


def _weakened_labels(tasks: Sequence[JudgedTask]) -> list[str]:
    """Return the labels that lose half their rows. One label of many can vanish without its task passing the limit."""
    losses = defaultdict(list)
    for task in tasks:
        for row in task.rows:
            losses[task.question, row.after.label].append(row.before.score - row.after.score)
    return sorted(
        {label for (_, label), points in losses.items() if label and len(points) >= 3 and fmean(points) >= 50}
    )
