"""Where a router sent each task's test rows."""

from collections.abc import Mapping, Sequence
from typing import Any


def confusion(routes: Mapping[str, Sequence[str | None]], tasks: Sequence[str]) -> dict[str, Any]:
    """`counts[input][task]` of each set's rows went to a task, and `base[input]` to the base model."""
    return {
        "inputs": list(routes),
        "tasks": list(tasks),
        "counts": [[sent.count(task) for task in tasks] for sent in routes.values()],
        "base": [sent.count(None) for sent in routes.values()],
    }
