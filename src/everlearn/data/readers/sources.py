"""Which reader a source needs. A file is known by its content first and by its name second."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from everlearn.data.limits import MAX_CELLS, MAX_ROWS, check_limit
from everlearn.data.options import ReadOptions
from everlearn.data.readers.arrow import from_dataset, read_hub, read_parquet, read_saved
from everlearn.data.readers.decoding import decode, read_bytes, without_fence
from everlearn.data.readers.delimited import has_columns, read_delimited
from everlearn.data.readers.documents import document_error, document_kind
from everlearn.data.readers.fasttext import is_fasttext, read_fasttext
from everlearn.data.readers.rasa import read_rasa
from everlearn.data.readers.records import from_items, from_object, read_json
from everlearn.data.readers.size_check import SizeCheck
from everlearn.data.readers.workbook import read_workbook
from everlearn.data.table import Table
from everlearn.errors import InputError

_OTHER_FORMATS = {
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "It is compressed twice, or with zstd. Unpack it first.",
    rb"(?s).{257}ustar[\0 ][0 ]": "It is a tar archive. Unpack it, and name a file in it.",
    rb"\xd0\xcf\x11\xe0": "It is an old xls workbook, or one with a password. Save it as plain xlsx or CSV.",
    rb"\x80[\x02-\x05]": "It is a pickle, which could run code. Save the data as JSON Lines or Parquet.",
    rb"version https://git-lfs": "It is a Git LFS pointer. Fetch the data with `git lfs pull`.",
}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_LOOKS_LIKE_RASA = re.compile(r"\s*(version:.*\n\s*)?nlu: *\n")


def read_table(source: Any, reading: ReadOptions, need_answers: bool) -> Table:
    if isinstance(source, str) and source.startswith("hf:"):
        return read_hub(source.removeprefix("hf:"), reading)
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own fails on "~$book.xlsx"
        is_folder = os.path.isdir(path)  # noqa: PTH112 - Path's own fails on a name that is too long
        return read_saved(path, reading) if is_folder else _read_file(path, reading, need_answers)
    if hasattr(source, "with_format"):
        return from_dataset(source, reading)
    if hasattr(source, "itertuples"):
        return _from_frame(source)
    if isinstance(source, bytes) or not isinstance(source, Iterable) or hasattr(source, "read"):
        raise InputError(
            f"Cannot read data from a value of type {type(source).__name__}. "
            "Pass a path, a list of dicts, a pandas DataFrame or a datasets.Dataset."
        )
    if isinstance(source, Mapping):
        table = from_object(source, reading)
    else:
        table = from_items(enumerate(source, 1), reading, "record")
    table.how["format"] = "records"
    return table


def _read_file(path: Path, reading: ReadOptions, need_answers: bool) -> Table:
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix

    def format_of_start(start: bytes, text: str) -> str:
        _refuse_other_formats(start, suffix, need_answers)
        return _text_format(re.sub(r"^```\w*\n", "", text), suffix, reading, need_answers)

    data = read_bytes(path, SizeCheck(format_of_start, reading))
    _refuse_other_formats(data, suffix, need_answers)
    if data.startswith(b"PAR1"):
        return read_parquet(data)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, reading)
    notes: list[str] = []
    text, encoding = decode(data, reading.encoding, notes)
    del data
    unfenced = without_fence(text)
    kind = _text_format(unfenced, suffix, reading, need_answers)
    if kind == "fastText":
        table = read_fasttext(unfenced)
    elif kind == "lines":
        table = _from_lines(text)
    elif kind == "JSON":
        table = read_json(unfenced, reading)
    elif kind == "YAML":
        table = read_rasa(unfenced)
    elif _names_columns(reading) or suffix in (".csv", ".tsv") or unfenced is not text or has_columns(text):
        table = read_delimited(unfenced, reading)
    else:
        raise document_error("text with no columns", need_answers)
    table.how["encoding"] = encoding
    table.notes[:0] = notes
    return table


def _refuse_other_formats(data: bytes, suffix: str, need_answers: bool) -> None:
    if kind := document_kind(data, suffix):
        raise document_error(kind, need_answers)
    for start, message in _OTHER_FORMATS.items():
        if re.match(start, data[:300]):
            raise InputError(message)


def _text_format(text: str, suffix: str, reading: ReadOptions, need_answers: bool) -> str:
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text)
    if not is_json and not _names_columns(reading) and is_fasttext(text):
        return "fastText"
    if suffix == ".txt" and not (need_answers or reading.separator or reading.text_column):
        return "lines"
    if is_json:
        return "JSON"
    return "YAML" if suffix in (".yml", ".yaml") or _LOOKS_LIKE_RASA.match(text) else "CSV"


def _names_columns(reading: ReadOptions) -> bool:
    return bool(reading.separator or reading.no_header or reading.text_column or reading.answer_column)


def _from_lines(text: str) -> Table:
    check_limit(text.count("\n"), MAX_ROWS, "rows")
    lines = text.removesuffix("\n").split("\n") if text else []
    rows = [(number, [line]) for number, line in enumerate(lines, 1)]
    return Table(columns=["text"], rows=list(rows), unit="line", how={"format": "one input a line"})


def _from_frame(frame: Any) -> Table:
    check_limit(len(frame), MAX_ROWS, "rows")
    check_limit(frame.size, MAX_CELLS, "cells")
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    names = [str(name) for name in frame.columns]
    return Table(columns=names, rows=list(enumerate(cells, 1)), how={"format": "DataFrame"})
