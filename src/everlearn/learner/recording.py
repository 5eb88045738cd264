"""The scores that follow a stage. They are written apart from it, so a crash here costs no training."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from everlearn import distributed
from everlearn.classifier.predictor import Classifier
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.heads.solving import read_solved
from everlearn.learner.history import LearnedTask, scored_rows
from everlearn.learner.scores import Scorer, warn_of_confusion
from everlearn.lm.predictor import Predictor
from everlearn.store.folder import Folder
from everlearn.store.records import Score, Stage, task_specs

log = logging.getLogger(__name__)


def scorer_of(
    predictor: Predictor, folder: Folder, stages: Sequence[Stage], history: Sequence[LearnedTask]
) -> Scorer | HeadScorer:
    if isinstance(predictor, Classifier):
        return HeadScorer(history, predictor.method, functools.cache(functools.partial(read_solved, folder, stages)))
    return Scorer(history, predictor.router, lambda: predictor)


def unscored(folder: Folder, stages: Sequence[Stage], score_old: bool) -> list[str]:
    """The tasks whose scores the last of `stages` still lacks."""
    have = folder.scores(stages[-1].number)
    return [name for name in task_specs(stages) if name not in have and (score_old or name in stages[-1].names)]


def record_scores(
    folder: Folder,
    stages: Sequence[Stage],
    scorer: Scorer | HeadScorer,
    names: Sequence[str],
    isolated: bool,
    judged: Mapping[str, Score] | None = None,
    ms_per_row: float | None = None,
) -> None:
    """The gate has `judged` some already. Where tasks are `isolated`, the stage before has the others' answers."""
    last, specs = stages[-1], task_specs(stages)
    previous = folder.scores(stages[-2].number) if isolated and stages[1:] else {}
    standing = {name: score for name, score in previous.items() if name not in last.names} | dict(judged or {})
    for name in names:
        rows = scored_rows(scorer.history, name)
        if score := scorer.score(specs[name], rows, standing.get(name)):
            write_score(
                folder,
                last.number,
                replace(score, ms_per_row=ms_per_row) if ms_per_row and name in last.names else score,
            )
        elif not last.head:
            log.warning("Test rows of %s are gone, so this method cannot tell how well it still does.", name)
    warn_of_confusion(folder.scores(last.number), last.names)


def write_score(folder: Folder, number: int, score: Score) -> None:
    distributed.once(lambda: folder.write_score(number, score))
