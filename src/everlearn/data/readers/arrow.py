"""Makes a table of Arrow record batches, which is what both Parquet files and Hugging Face data sets hold."""

from collections.abc import Iterable, Mapping
from typing import Any

from everlearn.data.limits import MAX_BYTES, MAX_CELLS, MAX_ROWS, check_limit
from everlearn.data.table import Table

# Batches are small, because a repeated value is stored once and shows its true size only as it is unpacked.
BATCH_ROWS = 256


def table_from_batches(
    names: list[str], n_rows: int, batches: Iterable[Any], class_names: Mapping[str, list[str]]
) -> Table:
    """Convert the batches to Python values. A `ClassLabel` column's numbers are replaced by its `class_names`."""
    check_limit(n_rows, MAX_ROWS, "rows")
    check_limit(n_rows * len(names), MAX_CELLS, "cells")
    table, n_bytes = Table(columns=list(names), rows=[]), 0
    for batch in batches:
        columns = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if hasattr(column.type, "index_type"):  # dictionary-encoded, so `nbytes` would count each text only once
                column = column.cast(column.type.value_type)
            n_bytes += column.nbytes
            check_limit(n_bytes, MAX_BYTES, "bytes once unpacked")
            cells = column.to_pylist()
            if name in class_names:
                by_number = dict(enumerate(class_names[name])) | {-1: None}  # -1 marks a row with no label
                cells = [_with_class_names(cell, by_number) for cell in cells]
            columns.append(cells)
        table.rows.extend(enumerate(zip(*columns, strict=True), len(table.rows) + 1))
    return table


def _with_class_names(cell: Any, by_number: Mapping[int, Any]) -> Any:
    if isinstance(cell, list):
        return [_with_class_names(item, by_number) for item in cell]
    return by_number.get(cell, cell)
