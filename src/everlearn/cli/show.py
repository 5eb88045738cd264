"""Output that several commands share."""

import json

from everlearn import distributed
from everlearn.results import Evaluation, TaskScore

# Guessing gives two labels a macro F1 of at most 50, and more labels less.
_MAX_CHANCE_MACRO_F1 = 50


def show(result: object, as_json: bool, text: str) -> None:
    """Print `result` as JSON, or else `text`. Under `torchrun`, only the first process prints."""
    if distributed.rank() == 0:
        print(json.dumps(result) if as_json else text)


def baseline_warning(subject: str, result: TaskScore | Evaluation) -> str | None:
    """Return a sentence about `subject` if its score is not clearly above always predicting the most common label."""
    score, baseline = result["score"], result.get("commonest")
    if score is None or baseline is None or result["interval"][0] > baseline:
        return None
    if result.get("skewed") and result["macro_f1"] > _MAX_CHANCE_MACRO_F1:  # finding rare labels costs accuracy
        return None
    qualifier = "" if score <= baseline else ", within its interval,"
    return f"{subject} is{qualifier} no better than always giving the commonest label ({baseline:.1f})."
