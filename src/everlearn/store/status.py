"""What a folder says of its learner: the score matrix and what follows from it. Derived, never stored."""

from dataclasses import asdict
from typing import Any

from everlearn.metrics.summary import summarise
from everlearn.store.folder import Folder
from everlearn.store.records import Score


def status(folder: Folder) -> dict[str, Any]:
    """The JSON of `everlearn status`. Rows of a matrix are stages and its columns are tasks."""
    header, stages = folder.header(), folder.stages()
    learned_at = {name: row for row, stage in enumerate(stages) for name in stage.names}
    tasks = list(learned_at)
    scores = [folder.scores(stage.number) for stage in stages]
    matrix = [_row(found, tasks, estimated=False) for found in scores]
    base = _row(folder.scores(0), tasks, estimated=False)
    keeps = [kept for stage in stages for kept in stage.keeps]
    if any(score.predictions is not None for found in scores for score in found.values()):
        keeps.append("TEXT: the model's answers to the test rows")
    return {
        "model": header.model,
        "method": header.method,
        "tasks": tasks,
        "matrix": matrix,
        **summarise(matrix, list(learned_at.values()), base),
        "estimates": [_row(found, tasks, estimated=True) for found in scores],
        "base": base,
        "options": header.options,
        "needs_task_id": header.needs_task_id or any(stage.needs_task_id for stage in stages[-1:]),
        "keeps_examples": any(kept.startswith("TEXT") for kept in keeps),
        "keeps": list(dict.fromkeys(keeps)),
        "bytes": folder.size(),
        "run": header.run,
        "general": {"base": folder.general(0), "stages": [folder.general(stage.number) for stage in stages]},
        "stages": [
            {
                "number": stage.number,
                "tasks": stage.names,
                "train_rows": sum(task.train_rows for task in stage.tasks),
                "test_rows": sum(task.test_rows for task in stage.tasks),
                "settings": stage.settings,
                "cost": asdict(stage.cost),
            }
            for stage in stages
        ],
    }


def _row(scores: dict[str, Score], tasks: list[str], *, estimated: bool) -> list[float | None]:
    return [scores[task].score if task in scores and scores[task].estimated == estimated else None for task in tasks]
