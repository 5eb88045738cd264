"""From a file to its text."""

import codecs
import re
from pathlib import Path

from everlearn.data.table import MAX_BYTES, unix_lines, within
from everlearn.errors import InputError

# UTF-32's marks come first, as one of them begins with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# UTF-8's commonest sequences, or the long runs of high bytes that other alphabets make.
_NOT_LATIN = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f|[\xc0-\xff]{4}|[\x80-\xff]{8}|[\x81\x8d\x8f\x90\x9d]"
)
# Polish and Czech letters where Windows-1252 would put ³, ¹, ì, ù or øí inside a word. Detectors that go by
# statistics, such as charset-normalizer, take many French, Portuguese and English files for Windows-1250.
_CENTRAL = re.compile(r"\w\w[łą][a-z]|\w[łą][a-z]{2}|[b-df-hj-np-tvz][ěů][a-z]|ří")


def read_bytes(path: Path) -> bytes:
    try:
        within(path.stat().st_size, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            data = bytearray()
            while chunk := file.read(1 << 20):  # a pipe does not tell its size
                data += chunk
                within(len(data), MAX_BYTES, "bytes")
    except FileNotFoundError:
        raise InputError("There is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from None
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
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if wide := _unmarked_utf16(data[:1024]):
        notes.append(f"Read as {wide}, judging by its zero bytes. If that is wrong, give --encoding.")
        return wide
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if b"\0" in data:  # not text at all, which `decode` goes on to say
            return "latin-1"
        if _NOT_LATIN.search(data):
            raise InputError(
                f"Line {line} is not UTF-8, and the file does not look like Windows-1252 or 1250 either: it is in "
                "another encoding, or mixes two. Save it as UTF-8, or give --encoding, such as cp1251."
            ) from None
        page = 1250 if _CENTRAL.search(data.decode("cp1250", "replace")) else 1252
        notes.append(f"Read as Windows-{page}, as line {line} is not UTF-8. If that is wrong, give --encoding.")
        return f"cp{page}"
    return "utf-8"


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16 every separator and line end has a zero byte, always on the same side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(3, head.count(b"\n"), 2 * min(even, odd)):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
