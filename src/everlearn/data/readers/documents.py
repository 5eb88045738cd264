"""Documents, which people give to `learn` in the hope that it will learn what they say."""

import io
import re
import zipfile
from contextlib import suppress

from everlearn.errors import InputError

_STARTS = {
    rb"%PDF-": "a PDF document",
    rb"\{\\rtf": "an RTF document",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page or XML",
}
_ZIPPED_PARTS = {
    "word/document.xml": "a Word document",
    "ppt/presentation.xml": "a PowerPoint presentation",
    "META-INF/container.xml": "an e-book",
}
_SUFFIXES = {".doc": "a Word document", ".odt": "an OpenDocument text", ".ppt": "a PowerPoint presentation"}


def document_kind(data: bytes, suffix: str) -> str | None:
    """What kind of document this is, if its format shows that. Plain prose is recognised by having no columns."""
    if data.startswith(b"PK\x03\x04"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            for part in _ZIPPED_PARTS.keys() & archive.namelist():
                return _ZIPPED_PARTS[part]
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _SUFFIXES.get(suffix)
    return next((kind for start, kind in _STARTS.items() if re.match(start, data[:300])), None)


def document_error(kind: str, need_answers: bool) -> InputError:
    if not need_answers:
        return InputError(f"It is {kind}. Give the inputs as CSV or JSON Lines, or as a .txt file with one a line.")
    return InputError(
        f"It is {kind}. Documents are not learned, but question-and-answer rows are. Write what it says as rows "
        "with the columns question and answer, in CSV, JSON Lines or xlsx."
    )
