"""The score that forward transfer needs: of a task before it is learned."""

from dataclasses import replace
from statistics import fmean

from everlearn.data.task import Task, digest
from everlearn.inference.predictor import Predictor
from everlearn.metrics.answers import score_answer
from everlearn.store.records import Score, Stage


def score_unseen(predictor: Predictor, stage: Stage, task: Task) -> Score:
    """`stage` is the one that will learn it. A method that must be told a task is told the newest that it has."""
    ahead, spec = Predictor(predictor.method, predictor.router), stage.tasks[0].spec
    name = predictor.method.tasks[-1] if predictor.method.needs_task_id else task.name
    for known in (known for known in predictor.specs.values() if known.name != name):
        ahead.know(known, predictor.max_lengths[known.name])
    ahead.know(replace(spec, name=name), stage.settings["max_length"])
    answers = ahead.answer(ahead.requests(task.test, scoring=name), description=f"scoring {task.name}")
    scores = [round(score_answer(spec.metric, one.text, row), 4) for one, row in zip(answers, task.test, strict=True)]
    return Score(
        task=task.name, metric=spec.metric, score=fmean(scores), row_scores=scores, test_sha256=digest(task.test)
    )
