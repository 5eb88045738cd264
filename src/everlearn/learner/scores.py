"""Scoring the tasks after a stage, each by the best means that is left."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from everlearn import world
from everlearn.evaluation.predictor import Predictor
from everlearn.evaluation.scoring import estimate, score_task
from everlearn.learner import kept
from everlearn.learner.workbench import Workbench
from everlearn.store.records import Score, Stage, TaskRecord, newest_records

log = logging.getLogger(__name__)

_CONFUSED = 0.15  # share of a task's test rows that may go to one other task without a warning


def measure(
    bench: Workbench,
    predictor: Predictor,
    stage: Stage,
    record: TaskRecord,
    *,
    before: Score | None = None,
    changed: Collection[str] = (),
    keep_predictions: bool = False,
) -> Score | None:
    """The present score of a task that `stage` learned. None if there is no way to tell.

    `before` is an earlier score of it, since which only the tasks in `changed` have been learned.
    """
    name, method = record.spec.name, predictor.method
    examples = kept.find_test(bench, stage, record)
    probes = kept.read_probes(bench.folder, stage)
    if examples is None:
        return estimate(method.router, record, probes) if method.router and probes and name not in changed else None
    routes = method.router.route(probes.features) if method.router and probes else None
    known: dict[int, float] = {}
    if method.isolated:  # an answer stands as long as its route, and what lies behind that, is unchanged
        now = routes or [name] * len(examples)
        if before and not before.estimated and before.test_sha256 == record.test_sha256:
            then = before.routes or now
            known = {
                i: score for i, score in enumerate(before.row_scores) if then[i] == now[i] and now[i] not in changed
            }
        if probes and name not in changed:
            known |= {i: score for i, score in enumerate(probes.told) if now[i] == name}
    return score_task(predictor, name, examples, routes=routes, known=known, keep_predictions=keep_predictions)


def fill_scores(
    bench: Workbench,
    stages: Sequence[Stage],
    *,
    score_old: bool = True,
    keep_predictions: bool = False,
    ms_per_row: float | None = None,
) -> None:
    """Write the scores that the last of `stages` still lacks."""
    number = stages[-1].number
    have = bench.folder.scores(number)
    previous = bench.folder.scores(stages[-2].number) if len(stages) > 1 else {}
    for name, (stage, record) in newest_records(stages).items():
        just_learned = stage.number == number
        if name not in have and (just_learned or score_old):
            score = measure(
                bench,
                bench.predictor(stages),
                stage,
                record,
                before=None if just_learned else previous.get(name),
                changed=() if just_learned else stages[-1].names,
                keep_predictions=keep_predictions,
            )
            if score is None:
                log.warning("The test rows of %s are gone, so this method cannot tell how well it still does.", name)
                continue
            have[name] = replace(score, ms_per_row=ms_per_row) if just_learned and ms_per_row else score
            write_score(bench, number, have[name])
    _warn_of_confusion(have, stages[-1].names)


def write_score(bench: Workbench, number: int, score: Score) -> None:
    world.once(lambda: bench.folder.write_score(number, score))


def _warn_of_confusion(scores: dict[str, Score], newest: Collection[str]) -> None:
    for name, score in scores.items():
        for other, count in Counter(score.routes or ()).items():
            share = count / len(score.row_scores)
            if other not in (name, None) and share > _CONFUSED and (name in newest or other in newest):
                log.warning(
                    "The inputs of %s cannot be told from those of %s: %.0f%% of its test rows are routed there. "
                    "Name the task when you predict (--task), start each task's inputs with a word of its own, "
                    "or teach the two as one task.",
                    *(name, other, 100 * share),
                )
