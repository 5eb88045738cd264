"""Solving and scoring a classifier's stages again, after their rows or labels have been changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from everlearn.backend.history import scored_rows
from everlearn.classifier.gram import Gram
from everlearn.classifier.history import ClassifierTask, in_head
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.scoring import ClassifierScorer
from everlearn.classifier.split_labels import is_split
from everlearn.classifier.state import solve_state, stage_contents
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.classifier.stored_sums import PreviousStage, SumsReader
from everlearn.console import progress
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Folder
from everlearn.store.records import SUMS_FILE, Score, Stage

Change = tuple[Stage, ClassifierTask, RidgeStatistics | None]
"""A stage that stays, with its new task and its head's new sums. Those are None if the head has not changed so far."""


def as_lists(replaces: Mapping[int, Sequence[str]]) -> dict[int, list[str]]:
    return {number: list(labels) for number, labels in replaces.items()}


def rewritten_stages(
    model: ClassifierModel,
    folder: Folder,
    old_sums: SumsReader,
    remaining: Sequence[ClassifierTask],
    changes: Iterable[Change],
) -> Iterator[StageEdit]:
    """Yield an edit for each of the `remaining` stages. This is a generator, so that few are in memory at a time.

    `old_sums` is the reader that the `changes` were derived from.
    """
    scores: dict[str, Score] = {}  # after the previous stage
    stages: dict[int, Stage] = {}
    new_sums: dict[int, bytes] = {}  # by stage. Only fading and split labels need those of earlier stages
    needs_earlier_sums = any(
        task.half_life or any(is_split(label) for row in task.ledger.learned.values() for label in row.labels)
        for task in remaining
    )
    sums_after = SumsReader(lambda number: new_sums.get(number) or folder.read(stages[number], SUMS_FILE))
    new_grams: dict[int, Gram] = {}  # by head, after its newest stage so far
    bar = progress("Solving the stages again", len(remaining), "stage")
    for count, (stage, task, statistics) in enumerate(changes, 1):
        stages[stage.number], kept = stage, remaining[:count]
        # The scores of other heads' tasks carry over from the stage before.
        specs, recorded = {old.spec.name: old.spec for old in in_head(kept, task.head)}, folder.scores(stage.number)
        scores = {name: score for name, score in scores.items() if name not in specs}
        if statistics is None:
            edit = StageEdit(stage.number)
            scores |= {name: recorded[name] for name in specs if name in recorded}
        else:
            head_stages, previous = in_head(kept, task.head), None
            if len(head_stages) > 1:
                number = head_stages[-2].stage
                previous = PreviousStage(number, new_grams.get(task.head) or old_sums(number).gram)
            state, new_grams[task.head] = solve_state(model, statistics, head_stages, sums_after), statistics.gram
            contents = stage_contents(task, state, previous)
            edit = StageEdit(
                stage.number, replace(stage, tasks=[task.record], replaces=as_lists(task.replaces)), contents
            )
            if needs_earlier_sums:
                new_sums[stage.number] = contents[SUMS_FILE]
            scorer = ClassifierScorer(kept, model, {task.head: state}.__getitem__)
            scores |= {name: score for name in specs if (score := scorer.score(specs[name], scored_rows(kept, name)))}
        changed = [score for name, score in scores.items() if score != recorded.get(name)]
        yield replace(edit, scores=changed, removed_scores=recorded.keys() - scores.keys())
        bar.update()
    bar.close()
