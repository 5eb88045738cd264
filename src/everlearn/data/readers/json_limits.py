"""Counts the values of a JSON file while it is being read. Once parsed, a byte of JSON can take 20 bytes of memory."""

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

_CONTENT_BYTES = bytes(set(range(256)) - set(b'"[]{},\n'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_MAX_BYTES_PER_CHARACTER = 12  # as in \ud83d\ude00
_ROW_DEPTHS = (1, 2)  # rows are the items of the outermost value, or of a value directly inside it


class JsonCounter:
    """Checks the limits without parsing, from the syntax characters alone: quotes, brackets, commas and line ends."""

    def __init__(self) -> None:
        self._trailing_backslash = b""  # it ended one chunk, and escapes the first byte of the next
        self._in_string, self._string_bytes = False, 0
        self._pending = bytearray()  # syntax characters that have not been counted yet
        self._n_syntax = self._n_quotes = self._n_commas = self._n_containers = self._n_top_values = 0
        self._depth = 0
        self._commas_in_open_list = dict.fromkeys(_ROW_DEPTHS, 0)  # by depth
        self._is_invalid = False

    def feed(self, chunk: bytes) -> None:
        if self._is_invalid:  # the parser will stop at the same error, and can name its line
            return
        if not self._in_string and chunk.isspace():
            return
        chunk = self._without_escapes(chunk)
        syntax = chunk.translate(_BRACES_TO_BRACKETS, _CONTENT_BYTES)
        n_quotes = syntax.count(b'"')
        if n_quotes % 2 == 1:
            self._in_string = not self._in_string
        is_all_one_string = self._in_string and not n_quotes and b"\n" not in syntax
        self._string_bytes = self._string_bytes + len(chunk) if is_all_one_string else 0
        if self._string_bytes > _MAX_BYTES_PER_CHARACTER * MAX_FIELD:
            raise too_long_error()

        self._pending += syntax
        self._n_syntax += len(syntax)
        only_scalars = not (n_quotes or self._in_string or b"[" in syntax or b"]" in syntax)
        if self._n_syntax > MAX_ROWS or only_scalars:  # a smaller file is cheap to parse, and need not import NumPy
            self._count_pending()
        if only_scalars and self._depth == 0 and not self._is_invalid:  # numbers or nulls with nothing around them
            self._n_top_values += len(chunk.replace(b",", b" ").split()[1:])  # the first may have begun earlier
            check_limit(self._n_top_values, MAX_ROWS, "rows")

    def _without_escapes(self, chunk: bytes) -> bytes:
        """Blank out escaped quotes and backslashes, so that every remaining quote opens or closes a string."""
        chunk = self._trailing_backslash + chunk
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._trailing_backslash = b"\\" if chunk.endswith(b"\\") else b""
        return chunk

    def _count_pending(self) -> None:
        import numpy as np

        syntax = np.frombuffer(self._pending, np.uint8)
        self._pending = bytearray()
        is_quote = syntax == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ (self._n_quotes % 2 == 1)  # true at an opening quote too
        self._n_quotes += int(np.count_nonzero(is_quote))
        if (in_string & (syntax == ord("\n"))).any():  # a JSON string cannot hold a raw line end
            self._is_invalid = True
            return
        is_open, is_close, is_comma = ((syntax == ord(char)) & ~in_string for char in "[],")
        depths = self._depth + np.cumsum(is_open.view(np.int8) - is_close.view(np.int8), dtype=np.int32)
        if not len(depths):
            return
        if depths.max() > MAX_DEPTH + 1:
            raise too_deep_error()
        self._depth = int(depths[-1])

        starts_top_value = (is_open & (depths == 1)) | (is_quote & in_string & (depths == 0))
        self._n_top_values += int(np.count_nonzero(starts_top_value))
        check_limit(self._n_top_values, MAX_ROWS, "rows")
        for depth in _ROW_DEPTHS:
            # Only a list that is open at the start or the end of this stretch can be long enough to matter.
            at_depth = depths == depth
            openings, commas = np.flatnonzero(is_open & at_depth), is_comma & at_depth
            first_opening = openings[0] if len(openings) else len(syntax)
            self._commas_in_open_list[depth] += int(np.count_nonzero(commas[:first_opening]))
            check_limit(self._commas_in_open_list[depth] + 1, MAX_ROWS, "rows")
            if len(openings):
                self._commas_in_open_list[depth] = int(np.count_nonzero(commas[openings[-1] :]))
        self._n_commas += int(np.count_nonzero(is_comma))
        self._n_containers += int(np.count_nonzero(is_open))
        check_limit(self._n_commas, MAX_CELLS, "values")
        check_limit(self._n_containers, MAX_CONTAINERS, "lists and objects")
