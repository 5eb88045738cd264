"""How each test row was answered at the last level that the user accepted. It is read from the recorded scores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from everlearn.learner.history import LearnedTask, ScoredRow, scored_rows
from everlearn.learner.scores import sha256_of_tests
from everlearn.metrics.paired import RowResult
from everlearn.store.records import Score, Stage


def accepted_results(
    stages: Sequence[Stage],
    history: Sequence[LearnedTask],
    scores_of: Callable[[int], Mapping[str, Score]],
    limit: float,
) -> dict[str, dict[Hashable, RowResult]]:
    """By task and `row_ids`, each row's first result since the last stage that had a higher limit than `limit`."""
    start = max((index for index, stage in enumerate(stages) if stage.max_forget > limit), default=0)
    accepted: dict[str, dict[Hashable, RowResult]] = defaultdict(dict)
    for stage in stages[start:]:
        past = [task for task in history if task.stage <= stage.number]
        for name, score in scores_of(stage.number).items():
            if name in accepted and name not in stage.names:  # only its own stages bring a task new rows
                continue
            rows = scored_rows(past, name)
            # A score of only those rows whose text was at hand does not say which they were.
            if rows and score.test_sha256 == sha256_of_tests(past, name, rows):
                accepted[name] = dict(zip(row_ids(rows), results_of(score), strict=True)) | accepted[name]
    return accepted


def row_ids(rows: Sequence[ScoredRow]) -> list[Hashable]:
    """A row keeps its id when a later file repeats it with the same label."""
    copies: Counter[Hashable] = Counter()
    ids: list[Hashable] = []
    for row in rows:
        content = (row.key, row.label) if row.key else (row.stage, row.index)
        copies[content] += 1
        ids.append((content, copies[content]))
    return ids


def results_of(score: Score) -> list[RowResult]:
    if score.labels and score.answers:
        return [*map(RowResult, score.row_scores, score.labels, score.answers)]
    return [*map(RowResult, score.row_scores)]
