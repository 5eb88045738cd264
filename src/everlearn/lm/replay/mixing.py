"""Mixing generated rows into a task's training steps."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace

from everlearn.models.tokens import Row
from everlearn.training.loop import plan_steps
from everlearn.training.seeds import seed_of

_MIN_GENERATED_PER_ROW = 1 / 3
_REHEARSED_WEIGHT = 2  # against a row of the new task. It costs nothing, where twice the rows would cost time


def mixed_steps(
    rows: Sequence[Row], generated: Sequence[Row], epochs: int, batch_size: int, *seed: object
) -> list[list[Row]]:
    """Give each epoch all of `rows`, and the next part of the generated rows."""
    queue = generated_queue(generated, epochs * len(rows), *seed)
    total = len(queue)
    parts = [queue[epoch * total // epochs : (epoch + 1) * total // epochs] for epoch in range(epochs)]
    return [
        step for epoch, part in enumerate(parts) for step in plan_steps([*rows, *part], 1, batch_size, *seed, epoch)
    ]


def generated_queue(generated: Sequence[Row], n_other_rows: int, *seed: object) -> list[Row]:
    """Return the generated rows that a stage trains on, in order, beside this many other rows over all its epochs.

    Each is trained on once, or more often if a long stage would otherwise drown them out. If every epoch had them
    all, a small task with its many epochs would take many times as long.
    """
    total = max(len(generated), round(_MIN_GENERATED_PER_ROW * n_other_rows))
    shuffled = random.Random(seed_of(*seed, "generated")).sample(generated, len(generated))
    return list(itertools.islice(itertools.cycle(shuffled), total))


def weigh_rows(step: Sequence[Row]) -> list[Row]:
    """Weight by row and not by token, or long answers would drown out a task of short ones.

    A rehearsed row is one with soft targets.
    """
    mean_length = sum(len(row.targets) for row in step) / len(step)
    return [
        replace(row, weight=(_REHEARSED_WEIGHT if row.soft_targets else 1) * mean_length / len(row.targets))
        for row in step
    ]
