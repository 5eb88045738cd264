"""Continuous batching: sequences can join and leave a running batch at every token."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from everlearn.models.decoding.batches import DecodingBatch, start_batch
from everlearn.models.decoding.sequence import Decoding, Generated, SequenceState, choose_tokens
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row

_MAX_SEQUENCES = 256  # in one group
_STEPS_PER_TURN = 8  # before the next group runs, because switching groups may swap the model's weights


@dataclass(eq=False)
class _Group:
    """Sequences that share a forward pass, in the order of the batch's rows."""

    batch: DecodingBatch
    sequences: list[SequenceState]

    def step(self) -> None:
        """Generate one token for each sequence, and remove those that are done."""
        tokens = choose_tokens(self.sequences, self.batch.logits())
        running = [index for index, sequence in enumerate(self.sequences) if not sequence.done]
        # Rows from the end fill the gaps, so that the other rows' caches need not be copied.
        from_end = (index for index in running if index >= len(running))
        kept = [next(from_end) if self.sequences[index].done else index for index in range(len(running))]
        if kept:
            self.batch.advance(tokens)
            if len(kept) < len(tokens):
                self.batch.keep(kept)
        self.sequences = [self.sequences[index] for index in kept]


class Engine:
    """Generates many sequences at once. Those whose caches can be joined form a group, and groups take turns."""

    def __init__(
        self,
        backbone: Generator,
        condition: Callable[[Sequence[Row]], Sequence[Row]] = list,
        mixes_routes: bool = False,
    ) -> None:
        """`condition` and `mixes_routes` are the method's: see `Method`. The defaults use the model as it is."""
        self.backbone, self._condition, self._mixes_routes = backbone, condition, mixes_routes
        self._groups: deque[_Group] = deque()
        self._conditioned_on: list[SequenceState] = []
        self._steps_this_turn = 0

    @property
    def sequences(self) -> list[SequenceState]:
        """The sequences that are running."""
        return [sequence for group in self._groups for sequence in group.sequences]

    def can_batch(self, sequences: Sequence[SequenceState]) -> bool:
        """Return whether the sequences could join a running group within the cache budget, or nothing is running."""
        return not self._groups or self._find_group(sequences) is not None

    def has_room(self, sequences: Sequence[SequenceState]) -> bool:
        """Return whether the sequences would fit in the cache budget as a group of their own, or nothing is running."""
        return not self._groups or _cache_tokens(sequences) <= self._free_cache_tokens()

    @torch.no_grad()
    def add(self, sequences: Sequence[SequenceState]) -> None:
        """Process the prompts of sequences that all have the same route, and generate their first tokens."""
        self.invalidate_conditioning()
        backbone, rows = self.backbone, self._condition([sequence.row for sequence in sequences])
        for sequence, row in zip(sequences, rows, strict=True):
            used = 0 if backbone.encoder_decoder else len(row.prompt)
            sequence.start(backbone.tokens.stop_ids, backbone.max_positions - used if backbone.max_positions else None)
        group = _Group(start_batch(backbone, rows), list(sequences))
        group.step()
        if not group.sequences:
            return
        if group.batch.can_join and (running := self._find_group(group.sequences)):
            running.batch.join(group.batch)
            running.sequences += group.sequences
        else:
            self._groups.append(group)

    @torch.no_grad()
    def step(self) -> None:
        """Generate one more token for the group whose turn it is."""
        group = self._groups[0]
        if self._conditioned_on != group.sequences:
            rowwise = self.backbone.rowwise  # it only matters while prompts are processed, so leave it as it was
            self._condition([sequence.row for sequence in group.sequences])
            self.backbone.rowwise, self._conditioned_on = rowwise, list(group.sequences)
        group.step()
        self._steps_this_turn += 1
        if not group.sequences or self._steps_this_turn == _STEPS_PER_TURN:
            self._groups.popleft()
            if group.sequences:
                self._groups.append(group)
            self._steps_this_turn = 0

    def finish(self) -> None:
        """Run until every sequence is done."""
        while self._groups:
            self.step()

    def invalidate_conditioning(self) -> None:
        """Make the next step call `condition` again. Call this after using the method on other rows."""
        self._conditioned_on = []

    def _free_cache_tokens(self) -> int:
        return self.backbone.cache_tokens - sum(_cache_tokens(group.sequences) for group in self._groups)

    def _find_group(self, sequences: Sequence[SequenceState]) -> _Group | None:
        """Find a running group that the sequences can join."""
        for group in self._groups:
            together = [*group.sequences, *sequences]
            extra_tokens = _cache_tokens(together) - _cache_tokens(group.sequences)
            fits = len(together) <= _MAX_SEQUENCES and extra_tokens <= self._free_cache_tokens()
            compatible = self._mixes_routes or together[0].row.route == sequences[0].row.route
            if fits and compatible and group.batch.can_join:
                return group
        return None


def _cache_tokens(sequences: Sequence[SequenceState]) -> int:
    """Return the cache size of a group, in which every sequence is padded to the longest."""
    return len(sequences) * max(sequence.max_length for sequence in sequences)


def generate(backbone: Generator, rows: Sequence[Row], decodings: Sequence[Decoding]) -> list[Generated]:
    """Generate complete answers for one batch, with the model as it is. No adapter may hold state for each row."""
    sequences = [SequenceState(row, decoding) for row, decoding in zip(rows, decodings, strict=True)]
    engine = Engine(backbone)
    engine.add(sequences)
    engine.finish()
    return [sequence.result for sequence in sequences]
