"""Recovering, from the recorded scores, how each test row was answered at the last level that the user accepted.

The gate compares with this level too, so that small losses cannot add up unnoticed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from everlearn.backend.history import LearnedTask, ScoredRow, hash_test_rows, last_accepted_index, scored_rows
from everlearn.metrics.paired import RowResult
from everlearn.store.records import Score, Stage


def accepted_results(
    stages: Sequence[Stage],
    history: Sequence[LearnedTask],
    scores_after: Callable[[int], Mapping[str, Score]],
    limit: float,
) -> dict[str, dict[Hashable, RowResult]]:
    """Return each row's first result, by task and row id, since the last stage that had a limit above `limit`."""
    accepted: dict[str, dict[Hashable, RowResult]] = defaultdict(dict)
    for stage in stages[last_accepted_index(stages, limit) :]:
        history_then = [task for task in history if task.stage <= stage.number]
        for name, score in scores_after(stage.number).items():
            if name in accepted and name not in stage.names:  # only its own stages bring a task new rows
                continue
            if score.estimated and not score.routes:  # an estimate from generated inputs says nothing of single rows
                continue
            rows = scored_rows(history_then, name)
            # A score of only the rows whose text was available does not say which rows those were.
            if rows and score.test_sha256 == hash_test_rows(history_then, name, rows):
                accepted[name] = dict(zip(row_ids(rows), results_of(score), strict=True)) | accepted[name]
    return accepted


def row_ids(rows: Sequence[ScoredRow]) -> list[Hashable]:
    """Return an id for each row, which it keeps when a later file repeats it with the same label."""
    copies: Counter[Hashable] = Counter()
    ids: list[Hashable] = []
    for row in rows:
        content = (row.key, row.label) if row.key else (row.stage, row.index)
        copies[content] += 1
        ids.append((content, copies[content]))
    return ids


def results_of(score: Score) -> list[RowResult]:
    if score.labels and score.answers:
        return list(map(RowResult, score.row_scores, score.labels, score.answers))
    return list(map(RowResult, score.row_scores))
