"""The score that forward transfer needs: of a task before it is learned."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from everlearn.data.task import Task, digest
from everlearn.learner.recording import write_score
from everlearn.lm.predictor import Predictor
from everlearn.metrics.answers import score_answer
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import Score, Stage


def score_on_base(folder: Folder, tasks: Sequence[Task], load: Callable[[], Predictor], shared: Path | None) -> None:
    base = functools.cache(load)
    for stage, task in zip(folder.stages(), tasks, strict=True):
        if task.name in folder.scores(0):
            continue
        record = stage.tasks[0]
        key = [folder.config().fingerprint, asdict(record.spec), record.test_sha256, stage.settings["max_length"]]
        cached = shared and shared / f"{files.sha256_of_json(key)}.json"
        score = Score(**files.read_json(cached)) if cached and cached.exists() else score_unseen(base(), stage, task)
        if cached and not cached.exists():
            files.write_json(cached, asdict(score))
        write_score(folder, 0, score)


def score_on_stage_before(folder: Folder, tasks: Sequence[Task], load: Callable[[Sequence[Stage]], Predictor]) -> None:
    stages = folder.stages()
    for count, task in enumerate(tasks[1:], 1):
        if task.name not in folder.scores(number := stages[count - 1].number):
            write_score(folder, number, score_unseen(load(stages[:count]), stages[count], task))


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
