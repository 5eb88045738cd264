"""Recognises files that cannot be read, in order to say what to do with them.

Documents get a message of their own, because people pass them to `learn` in the hope that it learns what they say.
"""

import io
import re
import zipfile
from contextlib import suppress

from everlearn.errors import InputError

ZIP_MAGIC = b"PK\x03\x04"  # also xlsx, docx, pptx and epub
_OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"
_MAGIC_LENGTH = 300  # a tar archive's signature starts at byte 257

_DOCUMENT_BY_MAGIC = {
    rb"%PDF-": "a PDF document",
    rb"\{\\rtf": "an RTF document",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page or XML",
}
_DOCUMENT_BY_ZIP_MEMBER = {
    "word/document.xml": "a Word document",
    "ppt/presentation.xml": "a PowerPoint presentation",
    "META-INF/container.xml": "an e-book",
}
_DOCUMENT_BY_SUFFIX = {".doc": "a Word document", ".odt": "an OpenDocument text", ".ppt": "a PowerPoint presentation"}
_ADVICE_BY_MAGIC = {
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "It is compressed twice, or with zstd. Unpack it first.",
    rb"(?s).{257}ustar[\0 ][0 ]": "It is a tar archive. Unpack it, and name a file in it.",
    _OLD_OFFICE_MAGIC: "It is an old xls workbook, or one with a password. Save it as plain xlsx or CSV.",
    rb"\x80[\x02-\x05]": "It is a pickle, which could run code. Save the data as JSON Lines or Parquet.",
    rb"version https://git-lfs": "It is a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


def reject_unsupported(data: bytes, suffix: str, need_answers: bool) -> None:
    if kind := _document_kind(data, suffix):
        raise document_error(kind, need_answers)
    for magic, advice in _ADVICE_BY_MAGIC.items():
        if re.match(magic, data[:_MAGIC_LENGTH]):
            raise InputError(advice)


def _document_kind(data: bytes, suffix: str) -> str | None:
    """Name the kind of document, if the file format shows it. Plain prose is found later, by having no columns."""
    if data.startswith(ZIP_MAGIC):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member, kind in _DOCUMENT_BY_ZIP_MEMBER.items():
                if member in archive.namelist():
                    return kind
    if data.startswith((ZIP_MAGIC, _OLD_OFFICE_MAGIC)):
        return _DOCUMENT_BY_SUFFIX.get(suffix)
    return next((kind for magic, kind in _DOCUMENT_BY_MAGIC.items() if re.match(magic, data[:_MAGIC_LENGTH])), None)


def document_error(kind: str, need_answers: bool) -> InputError:
    if not need_answers:
        return InputError(f"It is {kind}. Give the inputs as CSV or JSON Lines, or as a .txt file with one a line.")
    return InputError(
        f"It is {kind}. Documents are not learned, but question-and-answer rows are. Write what it says as rows "
        "with the columns question and answer, in CSV, JSON Lines or xlsx."
    )
