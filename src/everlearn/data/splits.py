"""Which rows train and which are scored. Nothing here depends on a run's seed, so runs are paired."""

import logging
from collections.abc import Sequence

from everlearn.data.task import Example, hold_out, sample
from everlearn.errors import InputError

log = logging.getLogger(__name__)


def held_out_count(rows: int) -> int:
    """About 15% of the rows, and at most 500. Stored learners find their test rows again by this rule."""
    return max(1, min(500, round(0.15 * rows)))


def set_aside(name: str, rows: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Split into (rows to train on, rows to score)."""
    rest, held = hold_out(rows, held_out_count(len(rows)))
    if not held:
        raise InputError(f"The task {name!r} has too few different rows to set any aside for scoring. Add more rows.")
    return rest, held


def development_split(
    name: str, rows: Sequence[Example], train_size: int | None, test_size: int | None
) -> tuple[list[Example], list[Example]]:
    """Split training rows into (train, development), which share no prompt.

    Where `train_size` leaves enough over, the first are the very rows that an ordinary run trains on.
    """
    train = sample(rows, train_size)
    used = _prompts(train)
    spare = [row for row in rows if (row.history, row.prompt) not in used]
    usual = held_out_count(len(rows))
    if len(spare) >= min(usual, test_size or usual):
        return train, sample(spare, test_size or usual)
    rest, held = set_aside(name, rows)
    return sample(rest, train_size), sample(held, test_size)


def warn_of_overlap(name: str, train: Sequence[Example], test: Sequence[Example]) -> None:
    seen = _prompts(train)
    if count := sum((row.history, row.prompt) in seen for row in test):
        log.warning("%s: %d of %d test rows are also training rows, which flatters the score.", name, count, len(test))


def _prompts(rows: Sequence[Example]) -> set[tuple[object, str]]:
    return {(row.history, row.prompt) for row in rows}
