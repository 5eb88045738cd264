"""What a folder says of its learner: the score matrix and what follows from it. Derived, never stored."""

from dataclasses import asdict
from typing import Any, cast

from everlearn.metrics.labels import is_skewed, label_sets
from everlearn.metrics.summary import summarise
from everlearn.metrics.uncertainty import score_summary
from everlearn.results import Status
from everlearn.store.folder import Folder
from everlearn.store.migrate.layout import refused_stages
from everlearn.store.records import PRIVATE_FILES, REPLAY, TESTS, Score, Stage, task_specs
from everlearn.store.unfinished import UnfinishedStages

_PRIVATE = set(PRIVATE_FILES.values())


def status(folder: Folder, *, verify: bool = False) -> Status:
    """The JSON of `everlearn status`. Rows of a matrix are stages and its columns are tasks.

    With `verify`, every file is checked first, so that damage shows here and not in production.
    """

    def read() -> Status:
        for stage in folder.stages() if verify else ():
            folder.verify(stage)
        return cast(Status, _status(folder))

    return folder.consistently(read)


def _status(folder: Folder) -> dict[str, Any]:
    config, stages = folder.config(), folder.stages()
    specs = task_specs(stages)
    tasks = list(specs)
    learned_at = [next(row for row, stage in enumerate(stages) if name in stage.names) for name in tasks]
    scores = [folder.scores(stage.number) for stage in stages]
    matrix = [_row(found, tasks, estimated=False) for found in scores]
    base = _row(folder.scores(0), tasks, estimated=False)
    private = folder.private.state() if config.key_check else "not separated"
    undone, unfinished = (
        folder.readable(config.undone),
        [*UnfinishedStages(folder.private).records(), *refused_stages(folder.path)],
    )
    on_disk = [*stages, *undone]
    keeps = [kept for stage in on_disk for kept in stage.keeps if private != "absent" or kept not in _PRIVATE]
    all_scores = [*scores, *(folder.scores(stage.number) for stage in undone)]
    if answers := private != "absent" and any(s.predictions is not None for row in all_scores for s in row.values()):
        keeps.append("TEXT: the model's answers to the test rows")
    heads: dict[int, dict[str, None]] = {}
    for stage in stages:
        if stage.head:
            heads.setdefault(stage.head, {})[stage.names[0]] = None
    return {
        "model": config.model,
        "method": config.method,
        "tasks": tasks,
        "matrix": matrix,
        **summarise(matrix, learned_at, base),
        "taught": [[row[task].taught_score if task in row else None for task in tasks] for row in scores],
        "estimates": [_row(found, tasks, estimated=True) for found in scores],
        "scores": _latest_scores(scores[-1] if scores else {}, stages),
        "shared_inputs": _shared_inputs(stages),
        "heads": [*map(list, heads.values())],
        "undone": [{"number": stage.number, "tasks": stage.names} for stage in undone],
        "refused": [stage for stage in unfinished if stage["losses"]],
        "interrupted": [{"tasks": stage["tasks"]} for stage in unfinished if not stage["losses"]],
        "private": private,
        "base": base,
        "options": config.options,
        "needs_task_id": config.needs_task_id or any(stage.needs_task_id for stage in stages[-1:]),
        "keeps_examples": answers or (private != "absent" and any({REPLAY, TESTS} & set(s.files) for s in on_disk)),
        "keeps": list(dict.fromkeys(keeps)),
        "bytes": folder.size(),
        "run": config.run,
        "general": {"base": folder.general(0), "stages": [folder.general(stage.number) for stage in stages]},
        "drift": [folder.base_record(stage.number, "drift") for stage in stages],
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


def _latest_scores(scores: dict[str, Score], stages: list[Stage]) -> dict[str, dict[str, Any]]:
    """One small month may not show that its labels are skewed, so the other months' rows of them count too."""
    heads = {name: stage.head for stage in stages for name in stage.names}
    described = {}
    for name, spec in task_specs(stages).items():
        if name not in scores:
            continue
        described[name] = _described(scores[name], spec.labels)
        if "skewed" in described[name]:
            known, months = set(spec.labels or ()), (s for s in scores.values() if heads.get(s.task) == heads[name])
            described[name]["skewed"] |= is_skewed(
                [label for s in months for label in s.labels or () if label in known]
            )
    return described


def _described(score: Score, labels: tuple[str, ...] | None) -> dict[str, Any]:
    found = score_summary(
        score.metric, score.row_scores, score.labels, score.answers, score.distinct_rows, score.multilabel
    )
    scored = {label for row in label_sets(score.labels or (), score.multilabel) for label in row}
    unscored = sorted(set(labels or ()) - scored) if score.labels else []
    if score.taught_score is not None:
        found |= {"taught_score": score.taught_score, "taught_rows": score.taught_rows}
    return found | {"estimated": score.estimated, "labels_without_test_rows": unscored}


def _shared_inputs(stages: list[Stage]) -> list[list[str]]:
    """Pairs of tasks that ask different questions of the same inputs."""
    names = {stage.number: stage.names[0] for stage in stages}
    pairs = [
        (names[number], stage.names[0])
        for stage in stages
        for number in (stage.routing.shares_inputs if stage.routing else ())
        if number in names
    ]
    return [*map(list, dict.fromkeys(pairs))]


def _row(scores: dict[str, Score], tasks: list[str], *, estimated: bool) -> list[float | None]:
    return [scores[task].score if task in scores and scores[task].estimated == estimated else None for task in tasks]
