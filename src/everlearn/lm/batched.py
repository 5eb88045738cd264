"""Batched inference. The rows of a batch have the same route, and the batches are divided among the processes."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from everlearn import distributed
from everlearn.components.adapters import grouped
from everlearn.console import progress
from everlearn.errors import OutOfMemoryError, is_out_of_memory
from everlearn.methods.base import Method
from everlearn.models.decoding import Engine, Generated, SequenceState
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row

T = TypeVar("T")


def in_batches(
    backbone: Generator,
    rows: Sequence[Row],
    make_batches: Callable[[list[int]], list[list[int]]],
    run_batch: Callable[[list[int]], Sequence[T]],
    description: str | None,
) -> list[T]:
    """Return the result of `run_batch` for each row. All processes must call this together, and each gets them all.

    `make_batches` receives the indices of the rows of one route, and returns batches of positions in that list.
    `run_batch` receives indices into `rows`.
    """
    batches = [
        [same_route[position] for position in batch]
        for same_route in grouped(range(len(rows)), lambda index: rows[index].route)
        for batch in make_batches(same_route)
    ]
    local_batches = backbone.share(batches)
    local_results: list[tuple[int, T]] = []
    with progress(description, sum(map(len, local_batches)), "row") as bar:
        for batch in local_batches:
            local_results += zip(batch, run_batch(batch), strict=True)
            bar.update(len(batch))
    results = {index: result for part in distributed.gather(local_results) for index, result in part}
    return [results[index] for index in range(len(rows))]


def make_engine(method: Method) -> Engine:
    return Engine(method.backbone, method.condition, method.mixes_routes)


def prompt_batches(method: Method, sequences: Sequence[SequenceState]) -> list[list[SequenceState]]:
    """Group sequences for prefill. A batch has one route, and fits in the key-value cache at its full length."""
    backbone, batches = method.backbone, []
    for same_route in grouped(sequences, lambda sequence: sequence.row.route):
        for indices in backbone.batches([sequence.row for sequence in same_route], added=method.added_tokens):
            batch = [same_route[index] for index in indices]
            max_size = max(1, backbone.cache_tokens // max(sequence.max_length for sequence in batch))
            batches += _split(batch, max_size)
    return batches


def generate_all(method: Method, sequences: Sequence[SequenceState], description: str) -> list[Generated]:
    """Generate every sequence to its end. All processes must call this together, and each gets every result.

    If memory runs out, the unfinished sequences continue one batch at a time, and then in batches of half the size.
    """
    batches = method.backbone.share(prompt_batches(method, sequences))
    local_sequences = [sequence for batch in batches for sequence in batch]
    with progress(description, len(local_sequences), "row") as bar:
        max_size = None
        while not _try_to_generate(method, batches, bar.update, merge_batches=max_size is None):
            max_size = max(map(len, batches)) if max_size is None else max_size // 2
            # A sharded model cannot retry in one process, since the others would wait for it.
            if max_size == 0 or method.backbone.sharded:
                raise OutOfMemoryError
            unfinished = [[sequence for sequence in batch if not sequence.done] for batch in batches]
            batches = [part for batch in unfinished for part in _split(batch, max_size)]
    index_of = {sequence: index for index, sequence in enumerate(sequences)}
    gathered = distributed.gather([(index_of[sequence], vars(sequence.result)) for sequence in local_sequences])
    results = {index: Generated(**fields) for part in gathered for index, fields in part}
    return [results[index] for index in range(len(sequences))]


def _try_to_generate(
    method: Method, batches: Sequence[list[SequenceState]], on_finished: Callable[[int], object], *, merge_batches: bool
) -> bool:
    """Return False if memory ran out. With `merge_batches`, a batch may join those that are still running."""
    engine, waiting = make_engine(method), deque(batches)
    try:
        while engine.sequences or waiting:
            n_running = len(engine.sequences)
            if waiting and (n_running == 0 or (merge_batches and engine.can_batch(waiting[0]))):
                n_running += len(waiting[0])
                engine.add(waiting.popleft())
            else:
                engine.step()
            on_finished(n_running - len(engine.sequences))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _split(batch: list[SequenceState], size: int) -> list[list[SequenceState]]:
    return [batch[start : start + size] for start in range(0, len(batch), size)]
