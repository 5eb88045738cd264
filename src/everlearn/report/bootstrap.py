"""The difference in final performance (FP) between two methods, with a paired bootstrap interval."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlearn.report.runs import Run

_RESAMPLES = 2000


@dataclass(frozen=True)
class Difference:
    """One method's FP minus another's, in points. `low` and `high` bound its 95% interval."""

    mean: float
    low: float
    high: float
    pairs: int
    """The number of pairs of runs that were compared."""
    wins: int
    """The number of pairs in which the first method scored higher."""

    @property
    def significant(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_difference(runs: Sequence[Run], baseline: Sequence[Run]) -> Difference | None:
    """Compare `runs` with the `baseline` runs that have the same order, seed and test rows. Return None if none do.

    Each resample draws the pairs of runs, and each task's test rows, with replacement. The same draw of rows is used
    for both methods and for every pair that was scored on those rows, since a hard row is hard in all of them.
    """
    pairs = _pair_runs(runs, baseline)
    if not pairs:
        return None
    by_test_set: dict[tuple[str, int], np.ndarray] = {}  # (pairs, rows) differences, in hundredths of a point
    for index, pair in enumerate(pairs):
        for run, sign in zip(pair, (1, -1), strict=True):
            for task in run.tasks:
                key = task.test_sha256, task.test_rows
                differences = by_test_set.setdefault(key, np.zeros((len(pairs), task.test_rows), dtype=np.int64))
                differences[index] += sign * np.array(task.row_scores)
    rng = np.random.default_rng(0)
    observed, resampled = np.zeros(len(pairs)), np.zeros((_RESAMPLES, len(pairs)))
    for (_, n_rows), differences in sorted(by_test_set.items(), key=lambda item: item[0]):
        # Rows with the same differences are interchangeable, so it is enough to draw a count for each pattern.
        patterns, counts = np.unique(differences.T, axis=0, return_counts=True)
        observed += differences.mean(axis=1)
        resampled += rng.multinomial(n_rows, counts / n_rows, size=_RESAMPLES) @ patterns.astype(float) / n_rows
    drawn_pairs = rng.integers(len(pairs), size=resampled.shape)
    means = np.take_along_axis(resampled, drawn_pairs, axis=1).mean(axis=1)
    to_points = 1 / (100 * len(pairs[0][0].tasks))
    low, high = np.percentile(means, [2.5, 97.5]) * to_points
    wins = int((observed > 1e-9).sum())
    return Difference(float(observed.mean() * to_points), float(low), float(high), len(pairs), wins)


def _pair_runs(runs: Sequence[Run], baseline: Sequence[Run]) -> list[tuple[Run, Run]]:
    matches: dict[tuple, tuple[list[Run], list[Run]]] = defaultdict(lambda: ([], []))
    for side, side_runs in enumerate((runs, baseline)):
        for run in side_runs:
            if all(task.row_scores for task in run.tasks):
                test_sets = tuple(sorted((task.name, task.test_sha256) for task in run.tasks))
                matches[run.order, run.seed, test_sets][side].append(run)
    return [pair for key in sorted(matches) for pair in zip(*matches[key], strict=False)]
