"""Chooses the reader for a source. A file is recognised by its content first and by its name second."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from everlearn.data.options import ReadOptions
from everlearn.data.readers.dataframe import read_dataframe
from everlearn.data.readers.decoding import decode, without_code_fence
from everlearn.data.readers.delimited import has_columns, read_delimited
from everlearn.data.readers.fasttext import is_fasttext, read_fasttext
from everlearn.data.readers.file_bytes import read_bytes
from everlearn.data.readers.huggingface import read_hf_dataset, read_hub, read_saved_dataset
from everlearn.data.readers.json_text import read_json
from everlearn.data.readers.label_studio import is_label_studio, read_label_studio
from everlearn.data.readers.lines import read_lines
from everlearn.data.readers.parquet import PARQUET_MAGIC, read_parquet
from everlearn.data.readers.rasa import read_rasa
from everlearn.data.readers.records import table_from_mapping, table_from_records
from everlearn.data.readers.size_check import SizeCheck, TextFormat
from everlearn.data.readers.unsupported import ZIP_MAGIC, document_error, reject_unsupported
from everlearn.data.readers.workbook import read_workbook
from everlearn.data.table import Table
from everlearn.errors import InputError

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_LOOKS_LIKE_RASA = re.compile(r"\s*(version:.*\n\s*)?nlu: *\n")


def read_table(source: Any, reading: ReadOptions, need_answers: bool) -> Table:
    """Read any supported source. Without `need_answers`, a .txt file is read as one input per line."""
    table = _read_source(source, reading, need_answers)
    if is_label_studio(table):  # its export is ordinary JSON, with the real columns nested inside each record
        table = read_label_studio(table, reading)
    return table


def _read_source(source: Any, reading: ReadOptions, need_answers: bool) -> Table:
    if isinstance(source, str) and source.startswith("hf:"):
        return read_hub(source.removeprefix("hf:"), reading)
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own fails on "~$book.xlsx"
        is_folder = os.path.isdir(path)  # noqa: PTH112 - Path's own fails on a name that is too long
        return read_saved_dataset(path, reading) if is_folder else _read_file(path, reading, need_answers)
    # These two are recognised by their methods, since datasets and pandas are optional and slow to import.
    if hasattr(source, "with_format"):
        return read_hf_dataset(source, reading)
    if hasattr(source, "itertuples"):
        return read_dataframe(source)
    if isinstance(source, bytes) or not isinstance(source, Iterable) or hasattr(source, "read"):
        raise InputError(
            f"Cannot read data from a value of type {type(source).__name__}. "
            "Pass a path, a list of dicts, a pandas DataFrame or a datasets.Dataset."
        )
    if isinstance(source, Mapping):
        table = table_from_mapping(source, reading)
    else:
        table = table_from_records(enumerate(source, 1), reading, "record")
    table.details["format"] = "records"
    return table


def _read_file(path: Path, reading: ReadOptions, need_answers: bool) -> Table:
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix

    def format_of_first_chunk(chunk: bytes, text: str) -> TextFormat:
        reject_unsupported(chunk, suffix, need_answers)
        return _text_format(re.sub(r"^```\w*\n", "", text), suffix, reading, need_answers)

    data = read_bytes(path, SizeCheck(format_of_first_chunk, reading).feed)
    reject_unsupported(data, suffix, need_answers)
    if data.startswith(PARQUET_MAGIC):
        return read_parquet(data)
    if data.startswith(ZIP_MAGIC):
        return read_workbook(data, reading)
    notes: list[str] = []
    text, encoding = decode(data, reading.encoding, notes)
    del data  # up to 500 MB that parsing does not need
    table = _read_text(text, suffix, reading, need_answers)
    table.details["encoding"] = encoding
    table.notes = notes + table.notes
    return table


def _read_text(text: str, suffix: str, reading: ReadOptions, need_answers: bool) -> Table:
    unfenced = without_code_fence(text)
    match _text_format(unfenced, suffix, reading, need_answers):
        case "fastText":
            return read_fasttext(unfenced)
        case "lines":
            return read_lines(text)
        case "JSON":
            return read_json(unfenced, reading)
        case "YAML":
            return read_rasa(unfenced)
    was_fenced = len(unfenced) < len(text)
    if _describes_columns(reading) or suffix in (".csv", ".tsv") or was_fenced or has_columns(text):
        return read_delimited(unfenced, reading)
    raise document_error("text with no columns", need_answers)


def _text_format(text: str, suffix: str, reading: ReadOptions, need_answers: bool) -> TextFormat:
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text)
    if not is_json and not _describes_columns(reading) and is_fasttext(text):
        return "fastText"
    if suffix == ".txt" and not (need_answers or reading.separator or reading.text_column):
        return "lines"
    if is_json:
        return "JSON"
    return "YAML" if suffix in (".yml", ".yaml") or _LOOKS_LIKE_RASA.match(text) else "CSV"


def _describes_columns(reading: ReadOptions) -> bool:
    """Whether the user gave an option that makes sense only for a file with columns."""
    return bool(reading.separator or reading.no_header or reading.text_column or reading.answer_column)
