"""The confusion matrix of a router."""

from collections.abc import Mapping, Sequence
from typing import Any


def confusion_matrix(routes: Mapping[str, Sequence[str | None]], tasks: Sequence[str]) -> dict[str, Any]:
    """Count the rows of each set that went to each task (`counts[input][task]`) or the base model (`base[input]`)."""
    return {
        "inputs": list(routes),
        "tasks": list(tasks),
        "counts": [[targets.count(task) for task in tasks] for targets in routes.values()],
        "base": [targets.count(None) for targets in routes.values()],
    }
