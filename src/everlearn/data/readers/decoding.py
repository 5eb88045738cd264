"""From a file to its text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chardet

from everlearn.data.cells import unix_lines
from everlearn.data.limits import MAX_BYTES, check_limit
from everlearn.errors import InputError

_PACKED: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CHUNK = 1 << 20
_BEST_GZIP_RATIO = 1032
_COMMON_IN_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f")


def read_bytes(path: Path, check: Callable[[bytes], None]) -> bytes:
    """The file's content, unpacked if it is compressed. `check` sees each chunk, and may refuse the file."""
    try:
        check_limit(path.stat().st_size, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            head = file.peek(16)
            module = next((module for start, module in _PACKED.items() if re.match(start, head)), None)
            return _unpacked(file, module, check) if module else _read(file, check, "bytes")
    except FileNotFoundError:
        raise InputError("There is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from None


def _unpacked(file: io.BufferedReader, module: Any, check: Callable[[bytes], None]) -> bytes:
    if file.seekable() and module is not bz2:  # bzip2 does not record the size
        size = file.seek(0, io.SEEK_END)
        stated = _gzip_size(file, size) if module is gzip else _xz_size(file, size)
        if stated > MAX_BYTES:
            raise InputError(
                f"It has more than {MAX_BYTES:,} bytes once unpacked, which is the limit, or it is cut short. "
                "Use a part of the data, or get the file again."
            )
        file.seek(0)
    try:
        with module.open(file) as unpacked:
            return _read(unpacked, check, "bytes once unpacked")
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        raise InputError("The compressed file is damaged or cut short. Get it again.") from None


def _gzip_size(file: io.BufferedReader, size: int) -> int:
    """A lower bound on the unpacked size, from the last four bytes. A file that was cut has any number there."""
    file.seek(max(size - 4, 0))
    stated = int.from_bytes(file.read(4), "little")
    return stated if stated <= _BEST_GZIP_RATIO * size else 0


def _xz_size(file: io.BufferedReader, size: int) -> int:
    """A lower bound on the unpacked size, from the index before the last stream's footer of 12 bytes."""
    file.seek(max(size - 12, 0))
    footer = file.read(12)
    length = 4 * (int.from_bytes(footer[4:8], "little") + 1)
    if not footer.endswith(b"YZ") or length > min(size - 12, _CHUNK):
        return 0
    file.seek(size - 12 - length)
    # Numbers of seven bits a byte: a zero, the count of blocks, and then each block's packed and unpacked size.
    packed = re.findall(rb"[\x80-\xff]{0,8}[\x00-\x7f]", file.read(length - 4))
    return sum((byte & 0x7F) << 7 * place for number in packed[3::2] for place, byte in enumerate(number))


def _read(file: io.BufferedIOBase, check: Callable[[bytes], None], what: str) -> bytes:
    data = io.BytesIO()  # it gives up its content without a copy
    while chunk := file.read(_CHUNK):  # a pipe does not tell its size, and a packed file may understate it
        check_limit(data.tell() + len(chunk), MAX_BYTES, what)
        check(chunk)
        data.write(chunk)
    return data.getvalue()


def decode(data: bytes, encoding: str | None, notes: list[str]) -> tuple[str, str]:
    """The text with Unix line ends, and the name of its encoding."""
    encoding = encoding or _detect(data, notes)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"Line {line} is not valid {encoding}. Mend it, or name the file's encoding with --encoding."
        ) from None
    except (LookupError, ValueError):
        raise _unknown(encoding) from None
    # Some programs pad a file with NULs, and DOS tools end it with Ctrl-Z.
    text = unix_lines(text.lstrip("\ufeff").rstrip("\0\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"Line {line} holds a NUL character, so the file is damaged, is not text, or is in another "
            f"encoding than {encoding}. Save it again as UTF-8, or give --encoding."
        )
    return text, encoding


def decode_loosely(sample: bytes, encoding: str) -> str:
    try:
        return sample.decode(encoding, "replace")
    except (LookupError, ValueError):
        raise _unknown(encoding) from None


def _unknown(encoding: str) -> InputError:
    return InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or cp1251.")


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, if the text is in one of them."""
    if data.startswith(_WIDE_MARKS):
        return str(chardet.detect(data[:4])["encoding"]).lower()
    return _unmarked_utf16(data[:1024])


def without_fence(text: str) -> str:
    """What lies in a Markdown code block that is the whole text, as when pasted from a chat."""
    opening = re.match(r"```\w*(?=\n)", text)
    if opening and (body := text.rstrip()).endswith("\n```"):
        return body[opening.end() : -3]  # its first line end stays, so that lines keep their numbers
    return text


def _detect(data: bytes, notes: list[str]) -> str:
    """Valid UTF-8 is taken as such, since a detector misjudges a short file that has one accent or emoji."""
    if wide := wide_encoding(data):
        if not data.startswith(_WIDE_MARKS):
            notes.append(f"Read as {wide}, judging by its zero bytes. If that is wrong, give --encoding.")
        return wide
    if data.isascii():  # which needs no copy
        return "utf-8"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if b"\0" in data:  # not text at all, which `decode` goes on to say
            return "latin-1"
        guess = chardet.detect(data[max(0, error.start - 10_000) : error.start + 100_000])
        if guess["confidence"] < 0.5 or _COMMON_IN_UTF8.search(data):
            raise InputError(
                f"Line {line} is not UTF-8, and the file's encoding cannot be told, or it mixes two. "
                "Save it as UTF-8, or give --encoding, such as cp1251."
            ) from None
        notes.append(f"Read as {guess['encoding']}, as line {line} is not UTF-8. If that is wrong, give --encoding.")
        return codecs.lookup(str(guess["encoding"])).name
    return "utf-8"


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16 every separator and line end has a zero byte, always on the same side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(3, head.count(b"\n"), 2 * min(even, odd)):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
