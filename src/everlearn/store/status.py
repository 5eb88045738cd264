"""Builds a learner's status from its folder. The score matrix and its metrics are derived here, and never stored."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TypedDict

from everlearn.metrics.labels import is_skewed, label_sets
from everlearn.metrics.summary import summarise
from everlearn.metrics.uncertainty import score_summary
from everlearn.results import StageSummary, Status, TaskScore
from everlearn.store.folder import Folder
from everlearn.store.migrate.layout import refused_stages
from everlearn.store.records import PRIVATE_FILES, REPLAY_FILE, TESTS_FILE, Score, Stage, task_specs
from everlearn.store.unfinished import UnfinishedStages


def status(folder: Folder, *, verify: bool = False) -> Status:
    """Return what `everlearn status --json` prints.

    With `verify`, every file is first checked against its hash, so that damage shows here and not in production.
    """

    def read() -> Status:
        if verify:
            for stage in folder.stages():
                folder.verify(stage)
        return _read_status(folder)

    return folder.consistently(read)


def _read_status(folder: Folder) -> Status:
    config, stages = folder.config(), folder.stages()
    tasks = list(task_specs(stages))
    learned_at = [next(index for index, stage in enumerate(stages) if name in stage.names) for name in tasks]
    scores_by_stage = [folder.scores(stage.number) for stage in stages]
    matrix = [_matrix_row(scores, tasks, estimated=False) for scores in scores_by_stage]
    base = _matrix_row(folder.scores(0), tasks, estimated=False)
    metrics = summarise(matrix, learned_at, base)

    private = folder.private.state() if config.key_check else "not separated"
    undone = folder.readable(config.undone)
    unfinished = [*UnfinishedStages(folder.private).records(), *refused_stages(folder.path)]
    stored_scores = [*scores_by_stage, *(folder.scores(stage.number) for stage in undone)]
    keeps, keeps_text = _kept_data([*stages, *undone], stored_scores, has_private=private != "absent")
    return {
        "model": config.model,
        "method": config.method,
        "tasks": tasks,
        "matrix": matrix,
        "fp": metrics["fp"],
        "ap": metrics["ap"],
        "forget": metrics["forget"],
        "bwt": metrics["bwt"],
        "fwt": metrics["fwt"],
        "taught": [
            [scores[task].taught_score if task in scores else None for task in tasks] for scores in scores_by_stage
        ],
        "estimates": [_matrix_row(scores, tasks, estimated=True) for scores in scores_by_stage],
        "scores": _latest_scores(scores_by_stage[-1], stages) if stages else {},
        "shared_inputs": _shared_inputs(stages),
        "heads": _tasks_by_head(stages),
        "undone": [{"number": stage.number, "tasks": stage.names} for stage in undone],
        "refused": [stage for stage in unfinished if stage["losses"]],
        "interrupted": [{"tasks": stage["tasks"]} for stage in unfinished if not stage["losses"]],
        "private": private,
        "base": base,
        "options": config.options,
        "needs_task_id": config.needs_task_id or (bool(stages) and stages[-1].needs_task_id),
        "keeps_examples": keeps_text,
        "keeps": keeps,
        "bytes": folder.size(),
        "run": config.run,
        "general": {"base": folder.general(0), "stages": [folder.general(stage.number) for stage in stages]},
        "drift": [folder.base_record(stage.number, "drift") for stage in stages],
        "stages": [_stage_summary(stage) for stage in stages],
    }


def _matrix_row(scores: Mapping[str, Score], tasks: Sequence[str], *, estimated: bool) -> list[float | None]:
    """Return one stage's measured scores or, with `estimated`, its estimated ones. Other tasks get None."""
    return [scores[task].score if task in scores and scores[task].estimated == estimated else None for task in tasks]


def _kept_data(
    stages: Sequence[Stage], scores_by_stage: Sequence[Mapping[str, Score]], *, has_private: bool
) -> tuple[list[str], bool]:
    """Describe what the folder keeps of the data, and return whether any of that is text."""
    descriptions = list(dict.fromkeys(description for stage in stages for description in stage.keeps))
    if not has_private:
        return [description for description in descriptions if description not in PRIVATE_FILES.values()], False
    if any(score.predictions is not None for scores in scores_by_stage for score in scores.values()):
        return [*descriptions, "TEXT: the model's answers to the test rows"], True
    return descriptions, any(REPLAY_FILE in stage.files or TESTS_FILE in stage.files for stage in stages)


def _latest_scores(scores: Mapping[str, Score], stages: Sequence[Stage]) -> dict[str, TaskScore]:
    head_of = {name: stage.head for stage in stages for name in stage.names}
    summaries = {}
    for name, spec in task_specs(stages).items():
        if name not in scores:
            continue
        labels = set(spec.labels or ())
        same_head = [score for score in scores.values() if head_of.get(score.task) == head_of[name]]
        tested_elsewhere = map(_tested_labels, same_head if head_of[name] else ())
        summaries[name] = summary = _task_score(scores[name], labels.difference(*tested_elsewhere))
        if "skewed" in summary:
            # One small month may not show that its labels are skewed, so other months' rows of those labels count too.
            pooled = [label for score in same_head for label in score.labels or () if label in labels]
            summary["skewed"] |= is_skewed(pooled)
    return summaries


def _tested_labels(score: Score) -> set[str]:
    return set().union(*label_sets(list(set(score.labels or ())), score.multilabel))


class _TaughtScore(TypedDict, total=False):
    taught_score: float
    taught_rows: int


def _task_score(score: Score, labels: set[str]) -> TaskScore:
    summary = score_summary(
        score.metric, score.row_scores, score.labels, score.answers, score.distinct_rows, score.multilabel
    )
    taught: _TaughtScore = {}
    if score.taught_score is not None:
        taught = {"taught_score": score.taught_score, "taught_rows": score.taught_rows}
    untested = labels - _tested_labels(score) if score.labels else set()
    return {**summary, **taught, "estimated": score.estimated, "labels_without_test_rows": sorted(untested)}


def _shared_inputs(stages: Sequence[Stage]) -> list[list[str]]:
    """Return the pairs of tasks that ask different questions about the same inputs."""
    names = {stage.number: stage.names[0] for stage in stages}
    pairs = [
        (names[number], stage.names[0])
        for stage in stages
        if stage.routing
        for number in stage.routing.shares_inputs
        if number in names
    ]
    return [list(pair) for pair in dict.fromkeys(pairs)]


def _tasks_by_head(stages: Sequence[Stage]) -> list[list[str]]:
    """Return the names of the tasks of each classifier head, oldest first."""
    heads: dict[int, list[str]] = {}
    for stage in stages:
        if stage.head:
            heads.setdefault(stage.head, []).append(stage.names[0])
    return [list(dict.fromkeys(names)) for names in heads.values()]


def _stage_summary(stage: Stage) -> StageSummary:
    return {
        "number": stage.number,
        "tasks": stage.names,
        "train_rows": sum(task.train_rows for task in stage.tasks),
        "test_rows": sum(task.test_rows for task in stage.tasks),
        "half_life": stage.details.get("half_life"),
        "settings": stage.settings,
        "cost": asdict(stage.cost),
    }
