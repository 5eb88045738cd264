"""Parquet files and Hugging Face data sets, which both hold Arrow tables."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from everlearn.data.limits import MAX_BYTES, MAX_CELLS, MAX_COLUMNS, MAX_ROWS, check_limit
from everlearn.data.options import ReadOptions
from everlearn.data.readers.records import choose_split
from everlearn.data.table import Table
from everlearn.errors import InputError, require

# Small, because repeated values are stored once and only show their size as they are unpacked.
_BATCH_ROWS = 256


def read_parquet(data: bytes) -> Table:
    pyarrow = require("pyarrow", "files", "Reading Parquet")
    parquet = require("pyarrow.parquet", "files", "Reading Parquet")
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        _check_size(parquet, pyarrow.BufferReader(data), file.metadata)
        pyarrow.default_memory_pool().release_unused()
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        schema = file.schema_arrow
        table = _from_batches(schema.names, file.metadata.num_rows, batches, _class_names(schema.metadata))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise InputError(f"The Parquet file is damaged or cut short. Write it again. ({error})") from None
    table.how["format"] = "Parquet"
    return table


def _check_size(parquet: Any, source: Any, metadata: Any) -> None:
    """Measure the file before it is unpacked. It stores a run of values as a count, and a repeated text only once."""
    check_limit(metadata.num_rows, MAX_ROWS, "rows")
    check_limit(metadata.num_columns, MAX_COLUMNS, "columns")
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    check_limit(sum(group.total_byte_size for group in groups), MAX_BYTES, "bytes once unpacked")
    chunks = [(n, place, group.column(place)) for n, group in enumerate(groups) for place in range(group.num_columns)]
    check_limit(sum(chunk.num_values for *_, chunk in chunks), MAX_CELLS, "cells")
    size = sum(chunk.num_values * max(metadata.schema.column(place).length, 0) for _, place, chunk in chunks)
    check_limit(size, MAX_BYTES, "bytes once unpacked")  # of the values that have a fixed length
    texts = [
        (n, place, chunk)
        for n, place, chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and not any(name.startswith("DELTA") for name in chunk.encodings)
    ]
    if sum(chunk.num_values * chunk.total_uncompressed_size for *_, chunk in texts) <= MAX_BYTES:
        return
    file = parquet.ParquetFile(source, metadata=metadata, read_dictionary=sorted({place for _, place, _ in texts}))
    for n, place, chunk in texts:
        if chunk.has_dictionary_page:
            column = file.reader.read_row_group(n, [place], use_threads=False).column(0)
            size += sum(map(_text_bytes, column.chunks))
        else:
            size += chunk.total_uncompressed_size
        check_limit(size, MAX_BYTES, "bytes once unpacked")


def _text_bytes(array: Any) -> int:
    """The size of the texts in an array that holds each distinct one once, however deep in lists and structs."""
    if hasattr(array, "dictionary"):
        compute = require("pyarrow.compute", "files", "Reading Parquet")
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if hasattr(array, "values"):
        return _text_bytes(array.values)
    return sum(map(_text_bytes, array.flatten())) if hasattr(array, "field") else array.nbytes


def _class_names(metadata: Mapping[bytes, bytes] | None) -> dict[str, list[str]]:
    """The names of the ClassLabel columns, where the datasets library wrote the file."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    kinds = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    return {
        column: kind["names"]
        for column, kind in kinds.items()
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel" and "names" in kind
    }


def read_hub(address: str, reading: ReadOptions) -> Table:
    """`address` is NAME or NAME:CONFIG."""
    datasets = require("datasets", "files", "Reading a Hugging Face data set")
    name, _, config = address.partition(":")
    if not name:
        raise InputError("Name a data set after hf:, as in hf:fancyzhx/ag_news or hf:nyu-mll/glue:sst2.")
    try:
        loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # the network, the hub and each file format raise kinds of their own
        raise InputError(f"The data set could not be loaded: {error}") from error
    return from_dataset(loaded, reading)


def read_saved(folder: Path, reading: ReadOptions) -> Table:
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise InputError("It is a folder, and not one that save_to_disk wrote. Name a file in it.")
    datasets = require("datasets", "files", "Reading a saved data set")
    try:
        loaded = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"The saved data set is damaged. Save it again. ({error})") from error
    return from_dataset(loaded, reading)


def from_dataset(dataset: Any, reading: ReadOptions) -> Table:
    """A `datasets.Dataset`, or one split of a `DatasetDict`."""
    how = {"format": "Hugging Face data set"}
    notes: list[str] = []
    if isinstance(dataset, Mapping):
        how["split"] = choose_split([str(name) for name in dataset], reading.split, notes)
        dataset = dataset[how["split"]]
    if not hasattr(dataset, "num_rows"):
        raise InputError("A streamed data set has no known end. Pass list(dataset.take(N)) instead.")
    kinds = {name: getattr(kind, "feature", kind) for name, kind in dataset.features.items()}
    classes = {name: kind.names for name, kind in kinds.items() if hasattr(kind, "int2str")}
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    table = _from_batches(dataset.column_names, dataset.num_rows, batches, classes)
    table.how, table.notes = how, notes
    return table


def _named(cell: Any, names: Mapping[int, Any]) -> Any:
    return [_named(item, names) for item in cell] if isinstance(cell, list) else names.get(cell, cell)


def _from_batches(names: list[str], count: int, batches: Iterable[Any], classes: dict[str, Any]) -> Table:
    check_limit(count, MAX_ROWS, "rows")
    check_limit(count * len(names), MAX_CELLS, "cells")
    table, size = Table(columns=list(names), rows=[]), 0
    for batch in batches:
        columns = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if hasattr(column.type, "index_type"):  # a category, whose size counts each text only once
                column = column.cast(column.type.value_type)
            check_limit(size := size + column.nbytes, MAX_BYTES, "bytes once unpacked")
            cells = column.to_pylist()
            if name in classes:  # -1 marks a row with no label
                by_number = dict(enumerate(classes[name])) | {-1: None}
                cells = [_named(cell, by_number) for cell in cells]
            columns.append(cells)
        table.rows.extend(enumerate(zip(*columns, strict=True), len(table.rows) + 1))
    return table
