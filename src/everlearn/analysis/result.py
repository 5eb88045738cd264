"""The type of the result of `Learner.analyze`. This module does not import torch."""

from typing import Any, NotRequired, TypedDict


class Analysis(TypedDict):
    """The analyses of a learner. Each is present only if it applies to the method and could be computed."""

    model: str
    """The base model."""
    method: str
    """The method's name."""
    stage: int
    """The number of the latest stage."""
    effective_rank: NotRequired[dict[str, Any]]
    """The effective rank and singular values of each stage's update, by layer."""
    similarity: NotRequired[dict[str, Any]]
    """The similarity between the subspaces of each pair of stages' updates."""
    rank_growth: NotRequired[dict[str, Any]]
    """CP-Rank's ranks, by task, layer and step."""
    router_weights: NotRequired[dict[str, Any]]
    """The weight that SPARTA's routers give to each task's components."""
    branches: NotRequired[dict[str, Any]]
    """How well the output of each of SPARTA's branches separates the tasks."""
    routes: NotRequired[dict[str, Any]]
    """The confusion matrix of `routed`: where it sent each task's test rows."""
    skipped: dict[str, str]
    """The reason for each analysis that could not be computed."""
    files: list[str]
    """The paths of the files that were written."""
