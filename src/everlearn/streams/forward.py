"""The scores that forward transfer needs: of each task before it is learned."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from everlearn import world
from everlearn.data.task import Task
from everlearn.evaluation.predictor import Predictor
from everlearn.evaluation.scoring import score_task
from everlearn.learner.scores import write_score
from everlearn.learner.workbench import Workbench
from everlearn.store import files
from everlearn.store.records import Score, Stage


def score_before_learning(bench: Workbench, tasks: Sequence[Task], shared: Path | None) -> None:
    """Each task on the base model, and on the stage before the one that learned it."""
    stages, base = bench.stages(), None
    for stage, task in zip(stages, tasks, strict=True):
        if task.name in bench.folder.scores(0):
            continue
        record, max_length = stage.tasks[0], stage.settings["max_length"]
        key = [bench.header.fingerprint, asdict(record.spec), record.test_sha256, max_length]
        cached = shared and shared / f"{files.sha256_of_json(key)}.json"
        if cached and cached.exists():
            score = Score(**files.read_json(cached))
        else:
            base = base or bench.base()
            base.specs.clear()
            base.know(record.spec, max_length)
            score = score_task(base, task.name, task.test)
            if cached and world.rank() == 0:
                files.write_json(cached, asdict(score))
        write_score(bench, 0, score)
    del base
    for index, task in enumerate(tasks[1:], 1):
        if task.name not in bench.folder.scores(stages[index - 1].number):
            predictor = bench.predictor(stages[:index])
            write_score(bench, stages[index - 1].number, _score_unseen(predictor, stages[index], task))


def _score_unseen(predictor: Predictor, stage: Stage, task: Task) -> Score:
    """A method that must be told a task is told the newest that it has."""
    ahead, spec = Predictor(predictor.method), stage.tasks[0].spec
    for name, known in predictor.specs.items():
        ahead.know(known, predictor.max_lengths[name])
    name = predictor.method.tasks[-1] if predictor.method.needs_task_id else task.name
    ahead.know(replace(spec, name=name), stage.settings["max_length"])
    return replace(score_task(ahead, name, task.test), task=task.name)
