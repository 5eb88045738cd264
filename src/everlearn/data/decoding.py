"""From a file to its text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

import chardet

from everlearn.data.table import MAX_BYTES, unix_lines, within
from everlearn.errors import InputError

_PACKED: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
_COMMON_IN_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f")


def read_bytes(path: Path) -> bytes:
    try:
        within(path.stat().st_size, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            data = _read(file)
    except FileNotFoundError:
        raise InputError("There is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from None
    return _unpacked(data)


def _unpacked(data: bytes) -> bytes:
    for start, module in _PACKED.items():
        if re.match(start, data):
            try:
                with module.open(io.BytesIO(data)) as file:
                    return _read(file, "bytes once unpacked")
            except (OSError, EOFError, zlib.error, lzma.LZMAError):
                raise InputError("The compressed file is damaged or cut short. Get it again.") from None
    return data


def _read(file: io.BufferedIOBase, what: str = "bytes") -> bytes:
    data = bytearray()
    while chunk := file.read(1 << 20):  # neither a pipe nor a packed file tells its size
        data += chunk
        within(len(data), MAX_BYTES, what)
    return bytes(data)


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
        raise InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or cp1251.") from None
    # Some programs pad a file with NULs, and DOS tools end it with Ctrl-Z.
    text = unix_lines(text.lstrip("\ufeff").rstrip("\0\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"Line {line} holds a NUL character, so the file is damaged, is not text, or is in another "
            f"encoding than {encoding}. Save it again as UTF-8, or give --encoding."
        )
    return text, encoding


def without_fence(text: str) -> str:
    """What lies in a Markdown code block that is the whole text, as when pasted from a chat."""
    opening = re.match(r"```\w*(?=\n)", text)
    if opening and (body := text.rstrip()).endswith("\n```"):
        return body[opening.end() : -3]  # its first line end stays, so that lines keep their numbers
    return text


def _detect(data: bytes, notes: list[str]) -> str:
    """Valid UTF-8 is taken as such, since a detector misjudges a short file that has one accent or emoji."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return str(chardet.detect(data[:4])["encoding"]).lower()
    if wide := _unmarked_utf16(data[:1024]):
        notes.append(f"Read as {wide}, judging by its zero bytes. If that is wrong, give --encoding.")
        return wide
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
