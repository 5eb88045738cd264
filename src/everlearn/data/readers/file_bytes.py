"""Reads a file's bytes within the size limit, and decompresses gzip, bzip2 and xz."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from everlearn.data.limits import MAX_BYTES, check_limit
from everlearn.errors import InputError

_CODEC_BY_MAGIC = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
_CHUNK = 1 << 20
_MAX_GZIP_RATIO = 1032  # the best compression that DEFLATE can achieve
_XZ_FOOTER_BYTES = 12


def read_bytes(path: Path, check_chunk: Callable[[bytes], None]) -> bytes:
    """Return the file's decompressed content. `check_chunk` sees each chunk, and may raise to stop the read early."""
    try:
        check_limit(path.stat().st_size, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            head = file.peek(16)
            for magic, codec in _CODEC_BY_MAGIC.items():
                if re.match(magic, head):
                    return _decompress(file, codec, check_chunk)
            return _read_chunks(file, check_chunk, "bytes")
    except FileNotFoundError:
        raise InputError("There is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from None


def _read_chunks(file: io.BufferedIOBase, check_chunk: Callable[[bytes], None], unit: str) -> bytes:
    buffer = io.BytesIO()  # its `getvalue` makes no copy
    while chunk := file.read(_CHUNK):
        # A pipe has no size, and a compressed file may understate its size, so count what really arrives.
        check_limit(buffer.tell() + len(chunk), MAX_BYTES, unit)
        check_chunk(chunk)
        buffer.write(chunk)
    return buffer.getvalue()


def _decompress(file: io.BufferedReader, codec: ModuleType, check_chunk: Callable[[bytes], None]) -> bytes:
    if file.seekable() and codec is not bz2:  # bzip2 does not record the decompressed size
        file_size = file.seek(0, io.SEEK_END)
        stated_size = _gzip_size(file, file_size) if codec is gzip else _xz_size(file, file_size)
        if stated_size > MAX_BYTES:
            raise InputError(
                f"It has more than {MAX_BYTES:,} bytes once unpacked, which is the limit, or it is cut short. "
                "Use a part of the data, or get the file again."
            )
        file.seek(0)
    try:
        with codec.open(file) as decompressed:
            return _read_chunks(decompressed, check_chunk, "bytes once unpacked")
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        raise InputError("The compressed file is damaged or cut short. Get it again.") from None


def _gzip_size(file: io.BufferedReader, file_size: int) -> int:
    """Return a lower bound on the decompressed size, which gzip records in the last four bytes."""
    file.seek(max(file_size - 4, 0))
    stated_size = int.from_bytes(file.read(4), "little")
    is_possible = stated_size <= _MAX_GZIP_RATIO * file_size  # a truncated file ends with arbitrary bytes
    return stated_size if is_possible else 0


def _xz_size(file: io.BufferedReader, file_size: int) -> int:
    """Return a lower bound on the decompressed size, from the index that comes before the last stream's footer."""
    footer_start = file_size - _XZ_FOOTER_BYTES
    file.seek(max(footer_start, 0))
    footer = file.read(_XZ_FOOTER_BYTES)
    index_length = 4 * (int.from_bytes(footer[4:8], "little") + 1)
    if not footer.endswith(b"YZ") or index_length > min(footer_start, _CHUNK):
        return 0
    file.seek(footer_start - index_length)
    # The index is a list of varints: a zero, the number of blocks, and each block's compressed and decompressed size.
    varints = re.findall(rb"[\x80-\xff]{0,8}[\x00-\x7f]", file.read(index_length - 4))
    return sum((byte & 0x7F) << (7 * position) for varint in varints[3::2] for position, byte in enumerate(varint))
