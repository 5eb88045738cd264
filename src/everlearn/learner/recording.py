"""Filling in a stage's row of the score matrix."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from everlearn.backend.history import LearnedTask, score_when_learned, scored_rows
from everlearn.backend.values import FittedStage, StageOptions
from everlearn.caller import argument
from everlearn.learner.backends import AnyBackend
from everlearn.store.records import Score, Stage, task_specs

log = logging.getLogger(__name__)

_MAX_MISROUTED_SHARE = 0.1  # of a task's test rows that may be lost to one other task without a warning


def missing_scores(
    backend: AnyBackend,
    stages: Sequence[Stage],
    options: StageOptions,
    history: Sequence[LearnedTask] = (),
    fitted: FittedStage | None = None,
    judged: Sequence[Score] = (),
) -> Iterator[Score]:
    """Yield each score that the last of `stages` lacks. If it lacks none, no model is loaded.

    If that stage has just been trained, it is `fitted`, and the gate has already `judged` some of the tasks.
    """
    folder, last = backend.folder, stages[-1]
    scores = folder.scores(last.number)
    specs = [
        spec
        for name, spec in task_specs(stages).items()
        if name not in scores and (options.score_earlier_tasks or name in last.names)
    ]
    if not specs:
        return
    scorer = fitted.scorer if fitted else backend.scorer(stages, history or backend.history(stages))
    previous = folder.scores(stages[-2].number) if scorer.tasks_are_isolated and len(stages) > 1 else {}
    reusable = {name: score for name, score in previous.items() if name not in last.names}
    reusable |= {score.task: score for score in judged}
    for spec in specs:
        rows = scored_rows(scorer.history, spec.name)
        if fitted and spec.name in fitted.estimates and spec.name in last.names:
            # The task's older test rows are gone, but this stage is its next teacher and needs a measured score.
            rows = [row for row in rows if row.stage == last.number]
        if score := scorer.score(spec, rows, reusable.get(spec.name), keep_predictions=options.save_predictions):
            if fitted and fitted.ms_per_row and spec.name in last.names:
                score = replace(score, ms_per_row=fitted.ms_per_row)
            scores[spec.name] = score
            yield score
        elif fitted and spec.name in fitted.estimates:
            measured = score_when_learned(stages, spec.name, folder.scores)
            assert measured is not None, "a task has probes only if it has a score"
            yield _scaled(measured, fmean(fitted.estimates[spec.name].after))
        elif rows and not scorer.scorable(rows):
            log.warning("Test rows of %s are gone, so this method cannot measure its current score.", spec.name)
    _warn_of_misrouting(scores, last.names)
    if not scorer.tasks_are_isolated and (own := scores.get(last.names[0])) and own.memorised_points > last.max_forget:
        log.warning(
            "%s was mostly memorised, as facts are, so this method will lose more of it with each later task. To "
            "keep facts, learn them in a new folder with %s.",
            *(own.task, argument("method", "routed")),
        )


def _scaled(measured: Score, estimate: float) -> Score:
    """Scale a task's measured score down to an estimate. Its test rows stay, since they set the uncertainty."""
    row_scores = [points * estimate / (measured.score or 1) for points in measured.row_scores]
    return Score(
        task=measured.task,
        metric=measured.metric,
        score=estimate,
        row_scores=row_scores,
        test_sha256=measured.test_sha256,
        distinct_rows=measured.distinct_rows,
        estimated=True,
    )


def _warn_of_misrouting(scores: Mapping[str, Score], new_tasks: Collection[str]) -> None:
    for name, score in scores.items():
        routes = zip(score.routes or (), score.row_scores, strict=False)
        for other, count in Counter(task for task, points in routes if points < 50).items():
            share = count / len(score.row_scores)
            if other not in (name, None) and share > _MAX_MISROUTED_SHARE and (name in new_tasks or other in new_tasks):
                log.warning(
                    "%.0f%% of the test rows of %s are routed to %s. Name the task when you predict (%s), "
                    "or teach the two as one task.",
                    *(100 * share, name, other, argument("task")),
                )
