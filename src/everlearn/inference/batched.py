"""Work without gradients on many rows: a batch holds one route, and the processes share the batches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from everlearn import distributed
from everlearn.components.adapters import grouped
from everlearn.console import progress
from everlearn.models import Generator, Row

T = TypeVar("T")


def in_batches(
    backbone: Generator,
    rows: Sequence[Row],
    cut: Callable[[list[int]], list[list[int]]],
    work: Callable[[list[int]], Sequence[T]],
    description: str | None,
) -> list[T]:
    """`work`'s result for each row, in order. All processes call this together, and each gets every result.

    `cut` is given the indices of one route's rows, and gives batches of places among those.
    """
    batches = [
        [same_route[place] for place in batch]
        for same_route in grouped(range(len(rows)), lambda index: (rows[index].task, rows[index].version))
        for batch in cut(same_route)
    ]
    mine = backbone.share(batches)
    found: list[tuple[int, T]] = []
    with progress(description, sum(map(len, mine)), "row") as bar:
        for batch in mine:
            found += zip(batch, work(batch), strict=True)
            bar.update(len(batch))
    results = {index: result for part in distributed.gather(found) for index, result in part}
    return [results[index] for index in range(len(rows))]
