"""A key-value cache for continuous batching, in which adding or removing a row rarely copies the other rows."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
"""The name of the cache in a model's arguments and output, which differs between versions of Transformers 5."""
_SPARE_TOKENS = 16


class CacheBuffer:
    """One layer's keys or values, in a tensor with spare rows and columns.

    Rows are right-aligned. The columns to the left of a shorter row hold stale values, which the caller must mask.
    """

    def __init__(self, states: Tensor) -> None:
        self._buffer = states  # (rows, heads, tokens, head size)
        self._rows, self._start, self._end = len(states), 0, states.shape[2]

    @property
    def states(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def append(self, states: Tensor) -> Tensor:
        """Append new tokens to every row, and return the states of all tokens so far."""
        count = states.shape[2]
        self._reserve(self._rows, 0, count)
        self._buffer[: self._rows, :, self._end : self._end + count] = states
        self._end += count
        return self.states

    def keep(self, indices: list[int], width: int) -> None:
        """Keep only these rows, and their last `width` tokens. A row that keeps its index is not copied."""
        self._start = self._end - width
        if moves := {new: old for new, old in enumerate(indices) if new != old}:
            self.states[[*moves]] = self.states[[*moves.values()]]
        self._rows = len(indices)

    def join(self, other: "CacheBuffer") -> None:
        """Append the rows of another buffer."""
        states, first_new_row = other.states, self._rows
        extra_columns = max(0, states.shape[2] - (self._end - self._start))
        self._reserve(first_new_row + len(states), extra_columns, 0)
        self._rows, self._start = first_new_row + len(states), self._start - extra_columns
        self._buffer[first_new_row : self._rows, :, self._end - states.shape[2] : self._end] = states

    def _reserve(self, rows: int, left: int, right: int) -> None:
        """Reallocate, unless there is room for `rows` rows and for that many more columns on the left and right."""
        if rows <= len(self._buffer) and left <= self._start and self._end + right <= self._buffer.shape[2]:
            return
        states = self.states
        _, heads, width, size = states.shape
        self._start, self._end = left, left + width
        columns = self._end + right + max(_SPARE_TOKENS, self._end // 4)
        # Zeros and not uninitialised memory, because an attention mask does not hide a NaN.
        self._buffer = states.new_zeros(rows + rows // 4, heads, columns, size)
        self.states.copy_(states)


class BufferedCacheLayer(DynamicLayer):
    """A layer of Transformers' `DynamicCache` that is stored in two `CacheBuffer`s."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.device, self.is_initialized = layer.keys.device, True
        self.buffers = CacheBuffer(layer.keys), CacheBuffer(layer.values)
        self.refresh()

    def refresh(self) -> None:
        """Update `keys` and `values` right the buffers have changed."""
        self.keys, self.values = (buffer.states for buffer in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self.buffers[0].append(key_states), self.buffers[1].append(value_states)
        return self.keys, self.values
