"""Which stage of free text was taught an input, or one worded almost like it.

Two months of facts look alike as distributions, so only their rows tell them apart. Kernel ridge regression maps each
row to 1 for its own stage and 0 for the others. On random features its weights can be served without the rows' vectors.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from everlearn.components.random_features import RandomFourierFeatures

MOST_ROWS = 8192  # over all stages. With more, the features could no longer fit each row
_FEATURES, _GAMMA = 16384, 2.0  # they are applied on loading, so are part of the format
_RIDGE = 1e-4
_SAME = 0.9999  # cosine of two rows with the same text
_CHUNK = 1024  # rows


@functools.cache
def _random_features(width: int) -> RandomFourierFeatures:
    return RandomFourierFeatures(width, _FEATURES, _GAMMA)


def fit_recall(vectors: Sequence[Tensor], tasks: Sequence[str]) -> Tensor:
    """(features, stages), from each stage's row vectors and its task, oldest first."""
    most = _rows_per_stage([len(rows) for rows in vectors])
    kept = [rows[:most] for rows in vectors]
    rows = torch.cat(kept)
    stage_of_row = torch.arange(len(kept)).repeat_interleave(torch.tensor([len(part) for part in kept]))
    targets = (repeats(rows, rows).float() @ one_hot(stage_of_row, len(kept)).float()).clamp(max=1)
    for older, task in enumerate(tasks):  # a row that its task learned again belongs to the newer stage alone
        newer = [index for index in range(older + 1, len(tasks)) if tasks[index] == task]
        targets[targets[:, newer].any(dim=1), older] = 0
    features = _random_features(rows.shape[1])(rows)
    kernel = (features @ features.T).double()
    kernel.diagonal().add_(_RIDGE)
    return features.T @ torch.linalg.solve(kernel, targets.double()).float()


def repeats(vectors: Tensor, others: Tensor) -> Tensor:
    """(vectors, others): whether the two are of the same text."""
    return vectors @ others.T > _SAME


def _rows_per_stage(counts: Sequence[int]) -> int:
    """The largest limit that keeps the total within `MOST_ROWS`. Small stages, as of facts, stay whole."""
    room = MOST_ROWS
    for index, count in enumerate(sorted(counts)):
        if count > (share := room // (len(counts) - index)):
            return share
        room -= count
    return MOST_ROWS


def recall_scores(weights: Tensor, vectors: Tensor) -> Tensor:
    """(rows, stages): about 1 for a row that the stage was taught, and about 0 for an unrelated input."""
    return torch.cat([_random_features(vectors.shape[1])(part) @ weights for part in vectors.split(_CHUNK)])
