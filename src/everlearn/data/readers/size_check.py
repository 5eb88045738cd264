"""Checks on a text file while it is read, so that one far past a limit is refused before it fills the memory.

They count bytes, and refuse only what is clearly too large. Each reader applies the exact limits afterwards.
"""

import codecs
from collections.abc import Callable

from everlearn.data.cells import unix_lines
from everlearn.data.limits import (
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_FIELD,
    MAX_ROWS,
    MAX_YAML_BYTES,
    check_limit,
    too_long_error,
)
from everlearn.data.options import ReadOptions
from everlearn.data.readers.decoding import decode_loosely, wide_encoding
from everlearn.data.readers.delimited import find_separator
from everlearn.data.readers.json_limits import JsonCounter
from everlearn.errors import InputError

_MOST_BYTES_A_FIELD = 4 * MAX_FIELD
_SAMPLE = 200_000


class SizeCheck:
    """Is called with each chunk of a file. `format_of` names its format from its first bytes and their text."""

    def __init__(self, format_of: Callable[[bytes, str], str], reading: ReadOptions) -> None:
        self._format_of, self._reading = format_of, reading
        self._first: bytes | None = None
        self._counter: JsonCounter | _LineCounter | None = None
        self._decoder: codecs.IncrementalDecoder | None = None

    def __call__(self, chunk: bytes) -> None:
        if self._first is None:  # a file of one chunk is cheap to parse
            self._first = chunk
            return
        if self._first.startswith((b"PAR1", b"PK\x03\x04")):  # Parquet and xlsx are measured by their readers
            return
        if self._counter is None:
            self._counter = self._start(self._first)
            self._counter.feed(self._as_utf8(self._first))
        self._counter.feed(self._as_utf8(chunk))

    def _start(self, first: bytes) -> "JsonCounter | _LineCounter":
        # In other encodings than UTF-8, a part of a character can have the byte of a quote or a bracket.
        encoding = self._reading.encoding or wide_encoding(first) or "utf-8"
        sample = decode_loosely(first[:_SAMPLE], encoding)
        if codecs.lookup(encoding).name != "utf-8":
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        sample = unix_lines(sample.lstrip("\ufeff"))
        kind = self._format_of(first, sample)
        if kind == "JSON":
            return JsonCounter()
        separator = find_separator(sample, self._reading).encode() if kind == "CSV" else b""
        return _LineCounter(separator, is_yaml=kind == "YAML")

    def _as_utf8(self, chunk: bytes) -> bytes:
        return self._decoder.decode(chunk).encode(errors="replace") if self._decoder else chunk


class _LineCounter:
    """A row is a line. In a file that has a separator, a quoted cell may span several lines."""

    def __init__(self, separator: bytes, is_yaml: bool) -> None:
        self._separator, self._is_yaml = separator if len(separator) == 1 else b"", is_yaml
        self._not_marks = bytes(set(range(256)) - set(b"\r\n" + separator + b'"' * bool(separator)))
        self._bytes = self._rows = self._cells = self._width = 0
        self._in_quotes = self._opens_cell = False
        self._since_mark = self._since_quote = 0

    def feed(self, chunk: bytes) -> None:
        self._bytes += len(chunk)
        if self._is_yaml:
            check_limit(self._bytes, MAX_YAML_BYTES, "bytes of YAML")
        marks = chunk.translate(None, self._not_marks)
        if b"\r" in marks:
            marks = marks.replace(b"\r", b"" if b"\n" in marks else b"\n")
        self._since_mark = 0 if marks.strip(b'"') else self._since_mark + len(chunk)
        if self._since_mark > _MOST_BYTES_A_FIELD and not self._is_yaml:  # a line of YAML may hold many fields
            raise too_long_error()
        self._follow_open_quote(chunk, b'"' in marks)
        outside = self._outside_quotes(marks)
        self._rows += outside.count(b"\n")
        check_limit(self._rows - 1, MAX_ROWS, "rows")  # less the header
        if self._separator:
            self._cells += outside.count(self._separator)
            check_limit(self._cells, MAX_CELLS, "cells")
            self._width = 0 if b"\n" in marks else self._width + outside.count(self._separator)
            check_limit(self._width, MAX_COLUMNS, "columns")

    def _outside_quotes(self, marks: bytes) -> bytes:
        parts = marks.replace(b'""', b"").split(b'"')
        outside = b"".join(parts[self._in_quotes :: 2])
        self._in_quotes ^= len(parts) % 2 == 0
        return outside

    def _follow_open_quote(self, chunk: bytes, has_quote: bool) -> None:
        """A quote that stays open for longer than any field either starts too long a cell, or is just a character."""
        if has_quote:
            last = chunk.rfind(b'"')
            self._opens_cell = self._separator != b"\t" and chunk[last - 1 : last] in (self._separator, b"\n")
        self._since_quote = 0 if has_quote else self._since_quote + len(chunk)
        if self._in_quotes and self._since_quote > _MOST_BYTES_A_FIELD:
            if self._opens_cell:
                raise InputError(
                    f"Row {self._rows + 1} has a field longer than the limit of {MAX_FIELD:,} "
                    "characters. Shorten it, or close its double quote if that was left open."
                )
            self._in_quotes = False
