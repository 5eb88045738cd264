"""Checks a text file while it is being read, so that one far over a limit is rejected before it fills the memory.

These checks count raw bytes and reject only what is clearly too large. Each reader applies the exact limits later.
"""

import codecs
from collections.abc import Callable
from typing import Literal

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
from everlearn.data.readers.decoding import decode_sample, wide_encoding
from everlearn.data.readers.delimited import SAMPLE_LENGTH, find_separator
from everlearn.data.readers.json_limits import JsonCounter
from everlearn.data.readers.parquet import PARQUET_MAGIC
from everlearn.data.readers.unsupported import ZIP_MAGIC
from everlearn.errors import InputError

TextFormat = Literal["CSV", "JSON", "YAML", "fastText", "lines"]

_MAX_FIELD_BYTES = 4 * MAX_FIELD  # in UTF-8


class SizeCheck:
    """Passes each chunk of a file to the counter for its format, which `detect_format(bytes, text)` names."""

    def __init__(self, detect_format: Callable[[bytes, str], TextFormat], reading: ReadOptions) -> None:
        self._detect_format, self._reading = detect_format, reading
        self._first_chunk: bytes | None = None
        self._counter: JsonCounter | _LineCounter | None = None
        self._decoder: codecs.IncrementalDecoder | None = None

    def feed(self, chunk: bytes) -> None:
        if self._first_chunk is None:  # a file of one chunk is cheap to parse, so wait for a second
            self._first_chunk = chunk
            return
        if self._first_chunk.startswith((PARQUET_MAGIC, ZIP_MAGIC)):  # Parquet and xlsx are measured by their readers
            return
        if self._counter is None:
            self._counter = self._make_counter(self._first_chunk)
            self._counter.feed(self._as_utf8(self._first_chunk))
        self._counter.feed(self._as_utf8(chunk))

    def _make_counter(self, first_chunk: bytes) -> "JsonCounter | _LineCounter":
        encoding = self._reading.encoding or wide_encoding(first_chunk) or "utf-8"
        sample = unix_lines(decode_sample(first_chunk[:SAMPLE_LENGTH], encoding).lstrip("\ufeff"))
        if codecs.lookup(encoding).name != "utf-8":
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        text_format = self._detect_format(first_chunk, sample)
        if text_format == "JSON":
            return JsonCounter()
        separator = find_separator(sample, self._reading).encode() if text_format == "CSV" else b""
        return _LineCounter(separator, is_yaml=text_format == "YAML")

    def _as_utf8(self, chunk: bytes) -> bytes:
        """Transcode the chunk, since in other encodings a byte inside a character can look like a quote or bracket."""
        return self._decoder.decode(chunk).encode(errors="replace") if self._decoder else chunk


class _LineCounter:
    """Counts lines as rows. With a `separator`, it also counts cells, and skips whatever is inside double quotes."""

    def __init__(self, separator: bytes, is_yaml: bool) -> None:
        self._separator = separator if len(separator) == 1 else b""  # only single bytes can be counted
        self._is_yaml = is_yaml
        syntax = b"\r\n" + (separator + b'"' if separator else b"")
        self._content_bytes = bytes(set(range(256)) - set(syntax))
        self._n_bytes = self._n_rows = self._n_cells = self._row_width = 0
        self._bytes_since_delimiter = self._bytes_since_quote = 0
        self._in_quotes = self._last_quote_starts_cell = False

    def feed(self, chunk: bytes) -> None:
        self._n_bytes += len(chunk)
        if self._is_yaml:
            check_limit(self._n_bytes, MAX_YAML_BYTES, "bytes of YAML")
        syntax = chunk.translate(None, self._content_bytes)  # only line ends, separators and quotes remain
        if b"\r" in syntax:
            syntax = syntax.replace(b"\r", b"" if b"\n" in syntax else b"\n")
        self._bytes_since_delimiter = 0 if syntax.strip(b'"') else self._bytes_since_delimiter + len(chunk)
        if self._bytes_since_delimiter > _MAX_FIELD_BYTES and not self._is_yaml:  # a line of YAML may hold many fields
            raise too_long_error()
        self._check_open_quote(chunk, has_quote=b'"' in syntax)

        delimiters = self._outside_quotes(syntax)
        self._n_rows += delimiters.count(b"\n")
        check_limit(self._n_rows - 1, MAX_ROWS, "rows")  # less the header
        if self._separator:
            n_separators = delimiters.count(self._separator)
            self._n_cells += n_separators
            check_limit(self._n_cells, MAX_CELLS, "cells")
            self._row_width = 0 if b"\n" in syntax else self._row_width + n_separators
            check_limit(self._row_width, MAX_COLUMNS, "columns")

    def _outside_quotes(self, syntax: bytes) -> bytes:
        """Return what lies outside quotes, and remember whether a quote is open at the end."""
        stretches = syntax.replace(b'""', b"").split(b'"')  # alternately outside and inside
        outside = stretches[1::2] if self._in_quotes else stretches[0::2]
        if len(stretches) % 2 == 0:  # an odd number of quotes
            self._in_quotes = not self._in_quotes
        return b"".join(outside)

    def _check_open_quote(self, chunk: bytes, has_quote: bool) -> None:
        """Handle a quote that stays open for longer than any field: it starts too long a cell, or is just text."""
        if has_quote:
            position = chunk.rfind(b'"')
            follows_delimiter = chunk[position - 1 : position] in (self._separator, b"\n")
            self._last_quote_starts_cell = follows_delimiter and self._separator != b"\t"  # TSV is often unquoted
        self._bytes_since_quote = 0 if has_quote else self._bytes_since_quote + len(chunk)
        if self._in_quotes and self._bytes_since_quote > _MAX_FIELD_BYTES:
            if self._last_quote_starts_cell:
                raise InputError(
                    f"Row {self._n_rows + 1} has a field longer than the limit of {MAX_FIELD:,} "
                    "characters. Shorten it, or close its double quote if that was left open."
                )
            self._in_quotes = False
