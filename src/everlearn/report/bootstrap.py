"""The difference in FP between two methods, with a paired bootstrap interval."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlearn.report.runs import Run

RESAMPLES = 2000


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    """The ends of the 95% interval."""
    pairs: int
    wins: int

    @property
    def clear(self) -> bool:
        return self.low > 0 or self.high < 0


def difference(runs: Sequence[Run], baseline: Sequence[Run]) -> Difference | None:
    """FP of `runs` minus that of `baseline`, over the pairs that share an order, a seed and their test rows.

    Each resample draws the pairs, and each task's test rows, with replacement. The same draw of rows serves
    both methods and every pair that was scored on those rows, since a hard row is hard in all of them.
    """
    pairs = _pairs(runs, baseline)
    if not pairs:
        return None
    gaps: dict[tuple[str, int], np.ndarray] = {}  # by test set: [pair, row], in points of FP
    for index, pair in enumerate(pairs):
        for run, sign in zip(pair, (1, -1), strict=True):
            for task in run.tasks:
                key = task.test_sha256, task.test_rows
                gap = gaps.setdefault(key, np.zeros((len(pairs), task.test_rows), dtype=np.int64))
                gap[index] += sign * np.array(task.row_scores)
    random = np.random.default_rng(0)
    observed, resampled = np.zeros(len(pairs)), np.zeros((RESAMPLES, len(pairs)))
    for (_, rows), gap in sorted(gaps.items(), key=lambda item: item[0]):
        # Rows with the same gaps are interchangeable, so it is enough to draw how many of each kind.
        kinds, counts = np.unique(gap.T, axis=0, return_counts=True)
        observed += gap.mean(axis=1)
        resampled += random.multinomial(rows, counts / rows, size=RESAMPLES) @ kinds.astype(float) / rows
    drawn = random.integers(len(pairs), size=resampled.shape)
    to_points = 1 / (100 * len(pairs[0][0].tasks))
    low, high = np.percentile(np.take_along_axis(resampled, drawn, axis=1).mean(axis=1), [2.5, 97.5]) * to_points
    wins = int((observed > 1e-9).sum())
    return Difference(float(observed.mean() * to_points), float(low), float(high), len(pairs), wins)


def _pairs(runs: Sequence[Run], baseline: Sequence[Run]) -> list[tuple[Run, Run]]:
    sides: dict[tuple, tuple[list[Run], list[Run]]] = defaultdict(lambda: ([], []))
    for side, members in enumerate((runs, baseline)):
        for run in members:
            if all(task.row_scores for task in run.tasks):
                rows = tuple(sorted((task.name, task.test_sha256) for task in run.tasks))
                sides[run.order, run.seed, rows][side].append(run)
    return [pair for key in sorted(sides) for pair in zip(*sides[key], strict=False)]
