"""The batching engine: rows join and leave a running batch at each token."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from everlearn.models import stepping
from everlearn.models.generation import Decoding, Generated, Writer, choose
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row

_MOST_ROWS = 256
_TURN = 8  # tokens that a cohort writes before the next, since a change of cohort may swap a model's weights


@dataclass(eq=False)
class _Cohort:
    """Rows that share a pass."""

    batch: stepping.Batch
    writers: list[Writer]

    def write(self) -> None:
        """A token of each row. Those that end then leave."""
        tokens = choose(self.writers, self.batch.logits())
        going = [place for place, writer in enumerate(self.writers) if not writer.done]
        # The last rows fill the gaps, so that the others stay where they are.
        last = (place for place in going if place >= len(going))
        places = [next(last) if writer.done else place for place, writer in enumerate(self.writers[: len(going)])]
        if places:
            self.batch.advance(tokens)
            if len(places) < len(tokens):
                self.batch.keep(places)
        self.writers = [self.writers[place] for place in places]


class Engine:
    """Rows share a pass where their caches can be joined, and otherwise take turns."""

    def __init__(
        self, backbone: Generator, condition: Callable[[Sequence[Row]], Sequence[Row]] = list, mixes: bool = False
    ) -> None:
        """`condition` is a method's. It `mixes` if it can serve rows of several routes at once."""
        self.backbone, self._condition, self._mixes = backbone, condition, mixes
        self._cohorts: deque[_Cohort] = deque()
        self._conditioned: list[Writer] = []
        self._turn = 0

    @property
    def writers(self) -> list[Writer]:
        """Those that are running."""
        return [writer for cohort in self._cohorts for writer in cohort.writers]

    def welcomes(self, writers: Sequence[Writer]) -> bool:
        """Whether these would share the running rows' pass, within the budget of memory."""
        return not self._cohorts or self._home(writers) is not None

    def has_room(self, writers: Sequence[Writer]) -> bool:
        """Whether these would fit the budget, in a pass of their own if need be."""
        return not self._cohorts or _slots(writers) <= self._free_slots()

    @torch.no_grad()
    def add(self, writers: Sequence[Writer]) -> None:
        """Read the prompts of one route's rows, and write their first tokens."""
        self.disturb()
        backbone, rows = self.backbone, self._condition([writer.row for writer in writers])
        for writer, row in zip(writers, rows, strict=True):
            used = 0 if backbone.encoder_decoder else len(row.prompt)
            writer.begin(backbone.tokens.stops, backbone.positions and backbone.positions - used)
        cohort = _Cohort(stepping.begin(backbone, rows), list(writers))
        cohort.write()
        if not cohort.writers:
            return
        if cohort.batch.joins and (home := self._home(cohort.writers)):
            home.batch.join(cohort.batch)
            home.writers += cohort.writers
        else:
            self._cohorts.append(cohort)

    @torch.no_grad()
    def step(self) -> None:
        """One more token of the rows whose turn it is."""
        cohort = self._cohorts[0]
        if self._conditioned != cohort.writers:
            rowwise = self.backbone.rowwise  # it bears only on reading prompts
            self._condition([writer.row for writer in cohort.writers])
            self.backbone.rowwise, self._conditioned = rowwise, list(cohort.writers)
        cohort.write()
        self._turn += 1
        if not cohort.writers or self._turn == _TURN:
            self._cohorts.popleft()
            self._cohorts.extend([cohort] if cohort.writers else [])
            self._turn = 0

    def finish(self) -> None:
        while self._cohorts:
            self.step()

    def disturb(self) -> None:
        """Say that the method has been conditioned on other rows since the last step."""
        self._conditioned = []

    def _free_slots(self) -> int:
        return self.backbone.cache_tokens - sum(_slots(cohort.writers) for cohort in self._cohorts)

    def _home(self, writers: Sequence[Writer]) -> _Cohort | None:
        for cohort in self._cohorts:
            together = [*cohort.writers, *writers]
            fits = len(together) <= _MOST_ROWS and _slots(together) - _slots(cohort.writers) <= self._free_slots()
            if fits and cohort.batch.joins and (self._mixes or together[0].row.route == writers[0].row.route):
                return cohort
        return None


def _slots(writers: Sequence[Writer]) -> int:
    """In one pass, every row's cache is as wide as the longest."""
    return len(writers) * max(writer.most_tokens for writer in writers)


def generate(backbone: Generator, rows: Sequence[Row], decodings: Sequence[Decoding]) -> list[Generated]:
    """Of one batch, to its end, on the model as it stands. No adapter may hold state for each row."""
    engine, writers = Engine(backbone), [Writer(*pair) for pair in zip(rows, decodings, strict=True)]
    engine.add(writers)
    engine.finish()
    return [writer.result for writer in writers]
