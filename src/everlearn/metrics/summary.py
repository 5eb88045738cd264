"""The standard continual-learning metrics of a score matrix."""

from collections.abc import Sequence
from statistics import fmean

ScoreRow = Sequence[float | None]


def summarise(matrix: Sequence[ScoreRow], learned_at: Sequence[int], base: ScoreRow) -> dict[str, float | None]:
    """Return the metrics of `matrix`, in which `matrix[i][j]` is the score of task j after stage i.

    Task j was learned at stage `learned_at[j]`, and `base[j]` is its score on the base model. The metrics are means
    over tasks:

    - `fp`, final performance: the score after the last stage.
    - `ap`, average performance: the score just after the task was learned.
    - `forget`: AP minus FP.
    - `bwt`, backward transfer: the change from then to the end, without the tasks of the last stage.
    - `fwt`, forward transfer: the gain over the base model just before the task, without the tasks of the first stage.

    A metric is None if any score that it needs is missing, since a mean over some tasks would be misleading.
    """
    final = matrix[-1] if matrix else []
    fp = _mean(final)
    if len(matrix) == 1 and len(final) > 1:  # joint training: no task has a stage of its own
        return {"fp": fp, "ap": None, "forget": None, "bwt": None, "fwt": None}
    task_stages = list(enumerate(learned_at))
    when_learned = [matrix[stage][task] for task, stage in task_stages]
    ap = _mean(when_learned)
    last_stage = len(matrix) - 1
    return {
        "fp": fp,
        "ap": ap,
        "forget": _minus(ap, fp),
        "bwt": _mean([_minus(final[task], when_learned[task]) for task, stage in task_stages if stage < last_stage]),
        "fwt": _mean([_minus(matrix[stage - 1][task], base[task]) for task, stage in task_stages if stage > 0]),
    }


def _mean(values: ScoreRow) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def _minus(left: float | None, right: float | None) -> float | None:
    return None if left is None or right is None else left - right
