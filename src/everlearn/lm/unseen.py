"""Scoring a task on a model that has not learned it yet, which forward transfer needs."""

from dataclasses import replace
from statistics import fmean

from everlearn.data.task import Task, digest
from everlearn.lm.predictor import Predictor
from everlearn.metrics.answers import score_answer
from everlearn.store.records import Score, Stage


def score_unseen(predictor: Predictor, stage: Stage, task: Task) -> Score:
    """Score `task` as `stage` will ask it. A method that must be told a task is told the newest that it has."""
    spec = stage.tasks[0].spec
    name = predictor.method.tasks[-1] if predictor.method.needs_task_id else task.name
    tasks = [(known, predictor.max_lengths[known.name]) for known in predictor.specs.values() if known.name != name]
    tasks.append((replace(spec, name=name), stage.settings["max_length"]))
    ahead = Predictor(predictor.method).with_tasks(tasks, predictor.router)
    answers = ahead.answer(ahead.requests(task.test, scoring=name), description=f"scoring {task.name}")
    scores = [
        round(score_answer(spec.metric, answer.text, row), 4) for answer, row in zip(answers, task.test, strict=True)
    ]
    return Score(
        task=task.name, metric=spec.metric, score=fmean(scores), row_scores=scores, test_sha256=digest(task.test)
    )
