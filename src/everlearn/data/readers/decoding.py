"""Decodes a file's bytes into text."""

import codecs
import re
from typing import Any

from everlearn.caller import argument
from everlearn.data.cells import unix_lines
from everlearn.errors import InputError

_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE's starts with UTF-16 LE's
_COMMON_UTF8_SEQUENCE = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f")  # accents, punctuation, emoji


def decode(data: bytes, encoding: str | None, notes: list[str]) -> tuple[str, str]:
    """Return the text, with LF line ends, and its encoding. If the encoding has to be guessed, `notes` says so."""
    encoding = encoding or _detect_encoding(data, notes)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"Line {line} is not valid {encoding}. Fix it, or name the file's encoding with {argument('encoding')}.",
            argument="encoding",
            line=line,
        ) from None
    except (LookupError, ValueError):
        raise _unknown_encoding_error(encoding) from None
    # Some programs pad a file with NULs, and DOS tools end it with Ctrl-Z.
    text = unix_lines(text.lstrip("\ufeff").rstrip("\0\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"Line {line} holds a NUL character, so the file is damaged, is not text, or is in another "
            f"encoding than {encoding}. Save it again as UTF-8, or give {argument('encoding')}.",
            argument="encoding",
            line=line,
        )
    return text, encoding


def decode_sample(sample: bytes, encoding: str) -> str:
    """Decode the start of a file, which may end in the middle of a character."""
    try:
        return sample.decode(encoding, "replace")
    except (LookupError, ValueError):
        raise _unknown_encoding_error(encoding) from None


def _unknown_encoding_error(encoding: str) -> InputError:
    return InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or cp1251.", argument="encoding")


def _detect_encoding(data: bytes, notes: list[str]) -> str:
    """Take valid UTF-8 as UTF-8 without asking chardet, which misjudges a short file with one accent or emoji."""
    if_wrong = f"If that is wrong, give {argument('encoding')}."
    if encoding := wide_encoding(data):
        if not data.startswith(_WIDE_BOMS):
            notes.append(f"Read as {encoding}, judging by its zero bytes. {if_wrong}")
        return encoding
    if data.isascii():  # unlike decoding, this check makes no copy
        return "utf-8"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        if b"\0" in data:  # it is not text at all, which `decode` will report
            return "latin-1"
        line = data.count(b"\n", 0, error.start) + 1
        guess = _detect(data[max(0, error.start - 10_000) : error.start + 100_000])
        if guess["confidence"] < 0.5 or _COMMON_UTF8_SEQUENCE.search(data):
            raise InputError(
                f"Line {line} is not UTF-8, and the file's encoding cannot be detected, or it mixes two encodings. "
                f"Save it as UTF-8, or give {argument('encoding')}, such as cp1251.",
                argument="encoding",
                line=line,
            ) from None
        notes.append(f"Read as {guess['encoding']}, as line {line} is not UTF-8. {if_wrong}")
        return codecs.lookup(str(guess["encoding"])).name
    return "utf-8"


def wide_encoding(data: bytes) -> str | None:
    """Return the name of the encoding if it is UTF-16 or UTF-32, and otherwise None."""
    if data.startswith(_WIDE_BOMS):
        return str(_detect(data[:4])["encoding"]).lower()
    # In UTF-16 with no byte-order mark, every separator and line end has a zero byte, always on the same side.
    head = data[:1024]
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) < max(3, head.count(b"\n"), 2 * min(even_zeros, odd_zeros)):
        return None
    return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"


def without_code_fence(text: str) -> str:
    """Remove a Markdown code fence around the whole text, as when data was pasted from a chat."""
    opening = re.match(r"```\w*(?=\n)", text)
    if opening and (fenced := text.rstrip()).endswith("\n```"):
        return fenced[opening.end() : -3]  # the first line end stays, so that lines keep their numbers
    return text


def _detect(data: bytes) -> Any:
    import chardet  # slow to import, and not needed for UTF-8

    return chardet.detect(data)
