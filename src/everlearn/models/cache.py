"""Keys and values of rows that come and go, held so that one row's change copies no other row."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 16


class Slots:
    """Rows end in the same column, in a buffer with room to spare. What lies left of a row must be masked."""

    def __init__(self, states: Tensor) -> None:
        self._buffer = states  # (rows, heads, tokens, head size)
        self._rows, self._start, self._end = len(states), 0, states.shape[2]

    @property
    def states(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def append(self, states: Tensor) -> Tensor:
        """More tokens of every row. Gives all so far."""
        count = states.shape[2]
        self._reserve(self._rows, 0, count)
        self._buffer[: self._rows, :, self._end : self._end + count] = states
        self._end += count
        return self.states

    def keep(self, places: list[int], width: int) -> None:
        """These rows, and their last `width` tokens. A row that keeps its place is not copied."""
        self._start = self._end - width
        if moved := [(new, old) for new, old in enumerate(places) if new != old]:
            states, (new, old) = self.states, map(list, zip(*moved, strict=True))
            states[new] = states[old]
        self._rows = len(places)

    def join(self, other: "Slots") -> None:
        states, first = other.states, self._rows
        wider = max(0, states.shape[2] - (self._end - self._start))
        self._reserve(first + len(states), wider, 0)
        self._rows, self._start = first + len(states), self._start - wider
        self._buffer[first : self._rows, :, self._end - states.shape[2] : self._end] = states

    def _reserve(self, rows: int, before: int, after: int) -> None:
        if rows <= len(self._buffer) and before <= self._start and self._end + after <= self._buffer.shape[2]:
            return
        states = self.states
        _, heads, width, size = states.shape
        self._start, self._end = before, before + width
        columns = self._end + after + max(_SPARE_TOKENS, self._end // 4)
        # Zeros, since a mask does not hide a value that is not a number.
        self._buffer = states.new_zeros(rows + rows // 4, heads, columns, size)
        self.states.copy_(states)


class SlotLayer(DynamicLayer):
    """A layer of Transformers' cache, on `Slots`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.device, self.is_initialized = layer.keys.device, True
        self.slots = Slots(layer.keys), Slots(layer.values)
        self.refresh()

    def refresh(self) -> None:
        self.keys, self.values = (slots.states for slots in self.slots)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self.slots[0].append(key_states), self.slots[1].append(value_states)
        return self.keys, self.values
