"""Reads Parquet files."""

import json
from collections.abc import Mapping
from typing import Any

from everlearn.data.limits import MAX_BYTES, MAX_CELLS, MAX_COLUMNS, MAX_ROWS, check_limit
from everlearn.data.readers.arrow import BATCH_ROWS, table_from_batches
from everlearn.data.table import Table
from everlearn.errors import InputError, require

PARQUET_MAGIC = b"PAR1"


def read_parquet(data: bytes) -> Table:
    pyarrow = require("pyarrow", "files", "Reading Parquet")
    parquet = require("pyarrow.parquet", "files", "Reading Parquet")
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        _check_size(parquet, pyarrow.BufferReader(data), file.metadata)
        pyarrow.default_memory_pool().release_unused()
        batches = file.iter_batches(BATCH_ROWS, use_threads=False)
        schema = file.schema_arrow
        table = table_from_batches(schema.names, file.metadata.num_rows, batches, _class_names(schema.metadata))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise InputError(f"The Parquet file is damaged or cut short. Write it again. ({error})") from None
    table.details["format"] = "Parquet"
    return table


def _class_names(metadata: Mapping[bytes, bytes] | None) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column, if the datasets library wrote the file."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    class_names = {}
    for column, feature in features.items():
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)  # a list's item type
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature:
            class_names[column] = feature["names"]
    return class_names


def _check_size(parquet: Any, source: Any, metadata: Any) -> None:
    """Measure the file before unpacking it. Run-length and dictionary encoding let a tiny file hold huge data."""
    check_limit(metadata.num_rows, MAX_ROWS, "rows")
    check_limit(metadata.num_columns, MAX_COLUMNS, "columns")
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    check_limit(sum(group.total_byte_size for group in groups), MAX_BYTES, "bytes once unpacked")
    chunks = {
        (group_index, column): group.column(column)
        for group_index, group in enumerate(groups)
        for column in range(group.num_columns)
    }
    check_limit(sum(chunk.num_values for chunk in chunks.values()), MAX_CELLS, "cells")

    # First the values of fixed length, and then the texts.
    n_bytes = sum(chunk.num_values * max(metadata.schema.column(col).length, 0) for (_, col), chunk in chunks.items())
    check_limit(n_bytes, MAX_BYTES, "bytes once unpacked")
    text_chunks = {
        position: chunk
        for position, chunk in chunks.items()
        if chunk.physical_type == "BYTE_ARRAY" and not any(name.startswith("DELTA") for name in chunk.encodings)
    }
    worst_case = sum(chunk.num_values * chunk.total_uncompressed_size for chunk in text_chunks.values())
    if worst_case <= MAX_BYTES:
        return
    text_columns = sorted({column for _, column in text_chunks})
    file = parquet.ParquetFile(source, metadata=metadata, read_dictionary=text_columns)
    for (group_index, column), chunk in text_chunks.items():
        if chunk.has_dictionary_page:
            arrays = file.reader.read_row_group(group_index, [column], use_threads=False).column(0).chunks
            n_bytes += sum(map(_unpacked_bytes, arrays))
        else:
            n_bytes += chunk.total_uncompressed_size
        check_limit(n_bytes, MAX_BYTES, "bytes once unpacked")


def _unpacked_bytes(array: Any) -> int:
    """Return the size that a dictionary-encoded array's texts will have, however deep in lists and structs they are."""
    if hasattr(array, "dictionary"):
        compute = require("pyarrow.compute", "files", "Reading Parquet")
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if hasattr(array, "values"):  # a list
        return _unpacked_bytes(array.values)
    if hasattr(array, "field"):  # a struct
        return sum(map(_unpacked_bytes, array.flatten()))
    return array.nbytes
