"""Work without gradients on many rows: a batch holds one route, and the processes share the batches."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from everlearn import distributed
from everlearn.components.adapters import grouped
from everlearn.console import progress
from everlearn.errors import OutOfMemoryError, is_out_of_memory
from everlearn.methods.base import Method
from everlearn.models import Generator, Row
from everlearn.models.decoding import Engine, Generated, SequenceState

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
        for same_route in grouped(range(len(rows)), lambda index: rows[index].route)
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


def engine_of(method: Method) -> Engine:
    return Engine(method.backbone, method.condition, method.mixes_routes)


def prompt_batches(method: Method, writers: Sequence[SequenceState]) -> list[list[SequenceState]]:
    """Rows whose prompts are read in one pass. Those of a batch have one route, and their answers fit the cache."""
    backbone, batches = method.backbone, []
    for same_route in grouped(writers, lambda writer: writer.row.route):
        for places in backbone.batches([writer.row for writer in same_route], added=method.added_tokens):
            batch = [same_route[place] for place in places]
            most = max(1, backbone.cache_tokens // max(writer.max_length for writer in batch))
            batches += [batch[start : start + most] for start in range(0, len(batch), most)]
    return batches


def write_all(method: Method, writers: Sequence[SequenceState], description: str) -> list[Generated]:
    """Each row's answer, in order. All processes call this together, and each gets every answer."""
    batches = method.backbone.share(prompt_batches(method, writers))
    mine = [writer for batch in batches for writer in batch]
    with progress(description, len(mine), "row") as bar:
        most = None
        while not _write(method, batches, most, bar.update):
            most = (most or 2 * max(map(len, batches))) // 2
            if not most or method.backbone.sharded:  # whose other processes would wait
                raise OutOfMemoryError
            left = [[writer for writer in batch if not writer.done] for batch in batches]
            batches = [batch[start : start + most] for batch in left for start in range(0, len(batch), most)]
    place = {writer: index for index, writer in enumerate(writers)}
    found = distributed.gather([(place[writer], vars(writer.result)) for writer in mine])
    results = {index: Generated(**result) for part in found for index, result in part}
    return [results[index] for index in range(len(writers))]


def _write(
    method: Method, batches: Sequence[list[SequenceState]], most: int | None, ended: Callable[[int], object]
) -> bool:
    """False if memory ran out. With `most`, it has before, and so batches go one at a time."""
    engine, waiting = engine_of(method), deque(batches)
    try:
        while (running := len(engine.sequences)) or waiting:
            if waiting and (not running or most is None and engine.can_batch(waiting[0])):
                running += len(waiting[0])
                engine.add(waiting.popleft())
            else:
                engine.step()
            ended(running - len(engine.sequences))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
