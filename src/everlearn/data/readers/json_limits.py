"""Counts the values of a JSON file as it is read. Parsed, a byte of JSON can take over 20 bytes of memory."""

from everlearn.data.limits import (
    MAX_CELLS,
    MAX_CONTAINERS,
    MAX_DEPTH,
    MAX_FIELD,
    MAX_ROWS,
    check_limit,
    too_deep_error,
    too_long_error,
)

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},\n'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_MOST_BYTES_A_CHARACTER = 12  # as in \ud83d\ude00
_ROW_DEPTHS = (1, 2)  # rows are the items of the outermost value, or of a value directly inside it


class JsonCounter:
    """Follows only the marks of structure: quotes, brackets, commas and line ends."""

    def __init__(self) -> None:
        self._backslash = b""  # one that ended a chunk, and escapes the start of the next
        self._in_text, self._text_bytes = False, 0
        self._waiting, self._marks = bytearray(), 0
        self._quotes = self._depth = self._top_values = self._commas = self._containers = 0
        self._items = dict.fromkeys(_ROW_DEPTHS, 0)  # by depth, the commas so far in the list that is open there
        self._is_broken = False

    def feed(self, chunk: bytes) -> None:
        if self._is_broken:  # the parser stops at the same place, and names the line
            return
        if not self._in_text and chunk.isspace():
            return
        chunk = self._without_escapes(chunk)
        marks = chunk.translate(_ONE_KIND_OF_BRACKET, _NOT_MARKS)
        quotes = marks.count(b'"')
        self._in_text ^= quotes % 2 == 1
        self._text_bytes = self._text_bytes + len(chunk) if self._in_text and not quotes and b"\n" not in marks else 0
        if self._text_bytes > _MOST_BYTES_A_CHARACTER * MAX_FIELD:
            raise too_long_error()
        self._waiting += marks
        self._marks += len(marks)
        is_bare = not (quotes or self._in_text or b"[" in marks or b"]" in marks)
        if self._marks > MAX_ROWS or is_bare:  # a file with fewer marks is cheap to parse, and need not import NumPy
            self._count_waiting()
        if is_bare and self._depth == 0 and not self._is_broken:  # numbers or nulls with nothing around them
            self._top_values += len(chunk.replace(b",", b" ").split()[1:])
            check_limit(self._top_values, MAX_ROWS, "rows")

    def _without_escapes(self, chunk: bytes) -> bytes:
        chunk = self._backslash + chunk
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._backslash = b"\\" if chunk.endswith(b"\\") else b""
        return chunk

    def _count_waiting(self) -> None:
        import numpy as np

        marks, self._waiting = np.frombuffer(self._waiting, np.uint8), bytearray()
        is_quote = marks == ord('"')
        in_text = np.logical_xor.accumulate(is_quote) ^ (self._quotes % 2 == 1)  # true at an opening quote too
        self._quotes += int(np.count_nonzero(is_quote))
        if (in_text & (marks == ord("\n"))).any():
            self._is_broken = True
            return
        opens, closes, commas = ((marks == ord(mark)) & ~in_text for mark in "[],")
        depths = self._depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        if not len(depths):
            return
        if depths.max() > MAX_DEPTH + 1:
            raise too_deep_error()
        self._depth = int(depths[-1])
        self._top_values += int(np.count_nonzero(opens & (depths == 1) | is_quote & in_text & (depths == 0)))
        check_limit(self._top_values, MAX_ROWS, "rows")
        for depth in _ROW_DEPTHS:
            # Only a list that is open at either end of these marks can be long enough to matter.
            here = depths == depth
            starts, between = np.flatnonzero(opens & here), commas & here
            first, last = (starts[0], starts[-1]) if len(starts) else (len(marks), len(marks))
            self._items[depth] += int(np.count_nonzero(between[:first]))
            check_limit(self._items[depth] + 1, MAX_ROWS, "rows")
            if len(starts):
                self._items[depth] = int(np.count_nonzero(between[last:]))
        self._commas += int(np.count_nonzero(commas))
        self._containers += int(np.count_nonzero(opens))
        check_limit(self._commas, MAX_CELLS, "values")
        check_limit(self._containers, MAX_CONTAINERS, "lists and objects")
