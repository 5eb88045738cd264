"""Makes a table of Python lists and dicts, whether they were parsed from JSON or passed in by the caller."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from everlearn.caller import argument
from everlearn.data.column_names import ANSWER_NAMES, CHAT_NAMES, TEXT_NAMES, normalize_name
from everlearn.data.limits import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, check_limit
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.readers.header import table_from_grid
from everlearn.data.table import Table
from everlearn.errors import InputError, UnknownNameError


def table_from_records(numbered_items: Iterable[tuple[int, Any]], reading: ReadOptions, unit: str) -> Table:
    """Make a table with a column for every key. If all the items are lists of cells, they are read as a grid."""
    items = list(numbered_items)
    check_limit(len(items), MAX_ROWS, "rows")
    if items and all(isinstance(item, list | tuple) and not _is_list_of(Mapping, item) for _, item in items):
        return table_from_grid(items, reading, unit="row")
    table = Table(columns=[], rows=[], unit=unit)
    index_by_name: dict[tuple[str, int], int] = {}
    indices_by_keys: dict[tuple[Any, ...], list[int]] = {}  # a cache, since most records have the same keys
    for number, item in items:
        record = _as_record(item, unit, number)
        keys = tuple(record)
        if keys not in indices_by_keys:
            check_limit(len(keys), MAX_COLUMNS, "columns")
            indices_by_keys[keys] = _assign_columns(keys, index_by_name, table.columns)
            check_limit(len(table.columns), MAX_COLUMNS, "columns")
            check_limit(len(items) * len(table.columns), MAX_CELLS, "cells")
        cells = [None] * len(table.columns)
        for index, cell in zip(indices_by_keys[keys], record.values(), strict=True):
            cells[index] = cell
        table.rows.append((number, cells))
    return table


def _as_record(item: Any, unit: str, number: int) -> Mapping[Any, Any]:
    """Return the item as a dict. A string stands for an input, and a list of dicts for a chat."""
    if isinstance(item, Mapping):
        return item
    if item is None:
        return {}
    if isinstance(item, str):
        return {"text": item}
    if _is_list_of(Mapping, item):
        return {"messages": item}
    raise InputError(
        f'{unit.capitalize()} {number} is not a record, such as {{"text": "...", "label": "..."}}. Fix it.',
        line=number if unit == "line" else None,
    )


def _assign_columns(keys: Iterable[Any], index_by_name: dict[tuple[str, int], int], columns: list[str]) -> list[int]:
    """Return the column of each key, appending new ones to `columns` and `index_by_name`.

    "Text" and "text" share a column unless one record has both, so the index is by (normalised name, occurrence).
    """
    occurrences: Counter[str] = Counter()
    indices = []
    for key in keys:
        name = normalize_name(key)
        occurrences[name] += 1
        index = index_by_name.setdefault((name, occurrences[name]), len(columns))
        if index == len(columns):
            columns.append(str(key).strip())
        indices.append(index)
    return indices


def table_from_mapping(mapping: Mapping[Any, Any], reading: ReadOptions) -> Table:
    """Read one dict, which may be a single record, a wrapper around records, or a layout of pandas' `to_json`."""
    is_nested = all(isinstance(value, Mapping) for value in mapping.values())
    if not is_nested:  # the keys of a nested dict may be row numbers, which have a higher limit
        check_limit(len(mapping), MAX_COLUMNS, "columns")
    if isinstance(mapping.get("columns"), list) and _is_list_of(list, mapping.get("data")):  # pandas' "split" layout
        names = [str(name) for name in mapping["columns"]]
        return Table(columns=names, rows=list(enumerate(mapping["data"], 1)), unit="record")

    usual_names = {*TEXT_NAMES, *ANSWER_NAMES, *map(normalize_name, reading.text_columns)}
    column_keys = {key for key in mapping if normalize_name(key) in usual_names}
    if splits := _wrapped_records(mapping, column_keys):
        notes: list[str] = []
        split = choose_split(list(splits), reading.split, notes)
        table = table_from_records(enumerate(splits[split], 1), reading, "record")
        table.details["split"] = split
        table.notes = notes + table.notes
        return table

    records: list[Any]
    if is_nested and column_keys:  # {column: {row: cell}}
        row_keys = dict.fromkeys(row for column in mapping.values() for row in column)
        check_limit(len(row_keys) * len(mapping), MAX_CELLS, "cells")
        records = [{name: column.get(row) for name, column in mapping.items()} for row in row_keys]
    elif is_nested:  # {row: {column: cell}}
        records = list(mapping.values())
    elif column_keys and all(map(_is_list_of_cells, mapping.values())):  # {column: [cell]}
        if len({len(column) for column in mapping.values()}) > 1:
            raise InputError(f"Its columns {quoted(map(str, mapping))} differ in length. Make them equal.")
        records = [dict(zip(mapping, row, strict=True)) for row in zip(*mapping.values(), strict=True)]
    else:
        records = [mapping]
    return table_from_records(enumerate(records, 1), reading, "record")


def _wrapped_records(mapping: Mapping[Any, Any], column_keys: set[Any]) -> dict[str, list[Any]]:
    """Return the lists of records in a wrapper such as {"train": [...], "test": [...]}, or {} for a single record.

    A single record can hold lists of dicts too: a chat's messages and tools, or the options of a Prodigy annotation.
    """
    lists = {
        str(key): value
        for key, value in mapping.items()
        if _is_list_of(Mapping, value) and not (key in column_keys and ("role" in value[0] or "from" in value[0]))
    }
    is_chat = any(normalize_name(key) in CHAT_NAMES and key not in lists for key in column_keys)
    return {} if is_chat or "_input_hash" in mapping else lists


def choose_split(names: list[str], requested: str | None, notes: list[str]) -> str:
    """Return the requested split, or else the only one, or else "train"."""
    if requested is not None:
        if requested not in names:
            raise UnknownNameError("split", requested, names, argument="split")
        return requested
    if len(names) == 1:
        return names[0]
    if "train" not in names:
        raise InputError(
            f"It has several sets of records: {quoted(names)}. Choose one with {argument('split')}.", argument="split"
        )
    notes.append(f"Read the split 'train' of {quoted(names)}. Choose another with {argument('split')}.")
    return "train"


def _is_list_of(item_type: type, value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], item_type)


def _is_list_of_cells(value: Any) -> bool:
    return isinstance(value, list) and not _is_list_of(Mapping, value)
