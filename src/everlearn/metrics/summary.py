"""The figures that sum up a score matrix."""

from collections.abc import Sequence
from statistics import fmean

Scores = Sequence[float | None]


def summarise(matrix: Sequence[Scores], learned_at: Sequence[int], base: Scores) -> dict[str, float | None]:
    """FP, AP, Forget, BWT and FWT. Task j was first learned at row `learned_at[j]`; `base` is the untuned model.

    A figure is None when a score that it needs is missing: a mean over some tasks would pass for one over all.
    """
    final = matrix[-1] if matrix else []
    fp = _mean(final)
    if len(matrix) == 1 and len(final) > 1:  # joint training: no task has a score of its own stage
        return {"fp": fp, "ap": None, "forget": None, "bwt": None, "fwt": None}
    own = [matrix[row][task] for task, row in enumerate(learned_at)]
    ap = _mean(own)
    rows = list(enumerate(learned_at))
    return {
        "fp": fp,
        "ap": ap,
        "forget": _minus(ap, fp),
        "bwt": _mean([_minus(final[task], own[task]) for task, row in rows if row < len(matrix) - 1]),
        "fwt": _mean([_minus(matrix[row - 1][task], base[task]) for task, row in rows if row > 0]),
    }


def _mean(values: Scores) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def _minus(left: float | None, right: float | None) -> float | None:
    return None if left is None or right is None else left - right
