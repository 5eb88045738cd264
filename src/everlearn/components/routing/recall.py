"""Recognises which free-text stage was trained on an input, or on a close rewording of it.

Two months of facts have the same distribution, so only their individual rows tell them apart. Kernel ridge regression
maps each row to 1 for its own stage and 0 for the others. It uses random Fourier features, so that serving needs only
the weights and not the rows' vectors.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from everlearn.components.random_features import RandomFourierFeatures
from everlearn.components.routing.stage import RoutedStage

MAX_ROWS = 8192  # over all stages. With more, the features could no longer fit every row
TRAINED_SCORE = 0.9  # the least score of a row that the stage was trained on
REWORDED_SCORE = 0.25  # the least score of a rewording of such a row
_N_FEATURES, _GAMMA = 16384, 2.0  # stored weights depend on these, so they are part of the format
_RIDGE = 1e-4
_SAME_TEXT_COSINE = 0.9999
_CHUNK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class RowRecall:
    """The fitted regression."""

    stages: Sequence[RoutedStage]
    weights: Tensor  # (features, stages)

    def scores(self, vectors: Tensor) -> Tensor:
        """Return (rows, stages): about 1 for a row that the stage was trained on, and about 0 for unrelated input."""
        random_features = _random_features(vectors.shape[1])
        return torch.cat([random_features(chunk) @ self.weights for chunk in vectors.split(_CHUNK_ROWS)])

    def is_trained_row(self, vectors: Tensor) -> Tensor:
        return (self.scores(vectors) >= TRAINED_SCORE).any(dim=1)


def fit_recall(vectors: Sequence[Tensor], tasks: Sequence[str]) -> Tensor:
    """Return the weights, (features, stages), given each stage's row vectors and task name, oldest first."""
    max_rows = _max_rows_per_stage([len(stage_rows) for stage_rows in vectors])
    kept = [stage_rows[:max_rows] for stage_rows in vectors]
    rows = torch.cat(kept)
    stage_of_row = torch.arange(len(kept)).repeat_interleave(torch.tensor([len(stage_rows) for stage_rows in kept]))
    targets = (is_same_text(rows, rows).float() @ one_hot(stage_of_row, len(kept)).float()).clamp(max=1)
    for older, task in enumerate(tasks):  # a row that its task learned again belongs only to the newer stage
        newer = [index for index in range(older + 1, len(tasks)) if tasks[index] == task]
        targets[targets[:, newer].any(dim=1), older] = 0
    features = _random_features(rows.shape[1])(rows)
    kernel = (features @ features.T).double()
    kernel.diagonal().add_(_RIDGE)
    return features.T @ torch.linalg.solve(kernel, targets.double()).float()


def is_same_text(vectors: Tensor, others: Tensor) -> Tensor:
    """Return (len(vectors), len(others)): whether two unit vectors are embeddings of the same text."""
    return vectors @ others.T > _SAME_TEXT_COSINE


@functools.cache
def _random_features(width: int) -> RandomFourierFeatures:
    return RandomFourierFeatures(width, _N_FEATURES, _GAMMA)


def _max_rows_per_stage(counts: Sequence[int]) -> int:
    """Return the largest cap that keeps the total within `MAX_ROWS`, so that small stages keep all their rows."""
    remaining = MAX_ROWS
    for index, count in enumerate(sorted(counts)):
        equal_share = remaining // (len(counts) - index)
        if count > equal_share:
            return equal_share
        remaining -= count
    return MAX_ROWS
