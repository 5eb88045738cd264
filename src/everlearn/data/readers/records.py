"""JSON and JSON Lines, and records in memory."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from everlearn.data.column_names import ANSWER_NAMES, CHAT_NAMES, TEXT_NAMES, normalize_name
from everlearn.data.limits import (
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_DEPTH,
    MAX_FIELD,
    MAX_ROWS,
    check_limit,
    too_deep_error,
    too_long_error,
)
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.readers.header import with_header
from everlearn.data.table import Table
from everlearn.errors import InputError, UnknownNameError

_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1e,]*")


def parse_json(text: str) -> list[tuple[int, Any]]:
    """Each top-level value with the line it starts on: one for JSON, and one a line for JSON Lines."""
    check_limit(text.count("\n{"), MAX_ROWS, "rows")  # quick, before any is parsed
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    values: list[tuple[int, Any]] = []
    line, start, end = 1, 0, 0
    while (following := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
            check_limit(len(value) if isinstance(value, list) else 1, MAX_ROWS, "rows")
            _check_limits(value)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" * (line != error.lineno and bool(values))
            raise InputError(
                f"It is not valid JSON at line {error.lineno}, column {error.colno}{begun}: "
                f"{_cause(error)}. Mend it there."
            ) from None
        except RecursionError:
            raise InputError(f"Line {line}: {too_deep_error()}") from None
        except InputError as error:
            raise InputError(f"In the value that starts on line {line}: {error}") from None
        except ValueError:
            raise InputError(f"A number from line {line} on has too many digits. Write it as text.") from None
        values.append((line, value))
        check_limit(len(values), MAX_ROWS, "rows")
    return values


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        return "it ends too soon"
    if before.endswith(",") and after[0] in "]}":
        return "a comma comes before a closing bracket"
    if after.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    if after[0] in "'“":
        return "JSON needs straight double quotes"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"An object has the key {quoted([key])} twice. Remove one.")
    return record


def _check_limits(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                if len(item) > MAX_FIELD:
                    raise too_long_error()
            elif isinstance(item, dict | list):
                below.extend(item.values() if isinstance(item, dict) else item)
        if not (level := below):
            return
    raise too_deep_error()


def read_json(text: str, reading: ReadOptions) -> Table:
    values = parse_json(text)
    if len(values) != 1:
        table = from_items(values, reading, "line")
        table.how["format"] = "JSON Lines"
        return table
    [(_, value)] = values
    if isinstance(value, dict):
        table = from_object(value, reading)
    else:
        table = from_items(enumerate(value if isinstance(value, list) else [value], 1), reading, "record")
    table.how["format"] = "JSON"
    return table


def from_object(value: Mapping[Any, Any], reading: ReadOptions) -> Table:
    """One object may be a record, a wrapper around records, or one of the layouts that pandas writes."""
    if not all(isinstance(cell, Mapping) for cell in value.values()):  # or else its keys may number the rows
        check_limit(len(value), MAX_COLUMNS, "columns")
    usual = {*TEXT_NAMES, *ANSWER_NAMES, *map(normalize_name, reading.text_columns)}
    known = {key: cell for key, cell in value.items() if normalize_name(key) in usual}
    lists = {
        str(key): cell
        for key, cell in value.items()
        if _list_of(Mapping, cell) and not (key in known and _holds_turns(cell))
    }
    if isinstance(value.get("columns"), list) and _list_of(list, value.get("data")):
        names = [str(name) for name in value["columns"]]
        return Table(columns=names, rows=list(enumerate(value["data"], 1)), unit="record")
    is_annotation = "_input_hash" in value  # of Prodigy's, whose options are no records
    if lists and not is_annotation and not any(normalize_name(key) in CHAT_NAMES and key not in lists for key in known):
        notes: list[str] = []
        key = choose_split(list(lists), reading.split, notes)
        table = from_items(enumerate(lists[key], 1), reading, "record")
        table.how["split"], table.notes = key, notes + table.notes
        return table
    records: list[Any] = [value]
    if all(isinstance(cell, Mapping) for cell in value.values()):
        records = list(value.values())
        if known:
            index = dict.fromkeys(row for column in records for row in column)
            check_limit(len(index) * len(value), MAX_CELLS, "cells")
            records = [{name: column.get(row) for name, column in value.items()} for row in index]
    elif known and all(isinstance(cell, list) and not _list_of(Mapping, cell) for cell in value.values()):
        if len({len(column) for column in value.values()}) > 1:
            raise InputError(f"Its columns {quoted(map(str, value))} differ in length. Make them equal.")
        records = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return from_items(enumerate(records, 1), reading, "record")


def _list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _holds_turns(records: list[Mapping[str, Any]]) -> bool:
    return "role" in records[0] or "from" in records[0]


def choose_split(names: list[str], wanted: str | None, notes: list[str]) -> str:
    if wanted is not None:
        if wanted not in names:
            raise UnknownNameError("split", wanted, names)
        return wanted
    if len(names) == 1:
        return names[0]
    if "train" not in names:
        raise InputError(f"It has several sets of records: {quoted(names)}. Choose one with --split.")
    notes.append(f"Read the split 'train' of {quoted(names)}. Choose another with --split.")
    return "train"


def from_items(numbered_items: Iterable[tuple[int, Any]], reading: ReadOptions, unit: str) -> Table:
    """A table of records. A text stands for a record with only an input, and a list for a row or a chat."""
    items = list(numbered_items)
    check_limit(len(items), MAX_ROWS, "rows")
    if items and all(isinstance(item, list | tuple) and not _list_of(Mapping, item) for _, item in items):
        return with_header(items, reading, "row")
    slots: dict[tuple[str, int], int] = {}
    places: dict[tuple[Any, ...], list[int]] = {}
    table = Table(columns=[], rows=[], unit=unit)
    for number, item in items:
        record = _as_record(item, f"{unit.capitalize()} {number}")
        if (keys := tuple(record)) not in places:
            check_limit(len(keys), MAX_COLUMNS, "columns")
            places[keys] = _place(keys, slots, table.columns)
            check_limit(len(table.columns), MAX_COLUMNS, "columns")
            check_limit(len(items) * len(table.columns), MAX_CELLS, "cells")
        cells = [None] * len(table.columns)
        for place, cell in zip(places[keys], record.values(), strict=True):
            cells[place] = cell
        table.rows.append((number, cells))
    return table


def _as_record(item: Any, where: str) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    if item is None:
        return {}
    if isinstance(item, str):
        return {"text": item}
    if _list_of(Mapping, item):
        return {"messages": item}
    raise InputError(f'{where} is not a record, such as {{"text": "...", "label": "..."}}. Mend it.')


def _place(keys: Iterable[Any], slots: dict[tuple[str, int], int], columns: list[str]) -> list[int]:
    """Each key's column. "Text" and "text" share one, unless a record has both."""
    seen: Counter[str] = Counter()
    found = []
    for key in keys:
        seen[name := normalize_name(key)] += 1
        found.append(slots.setdefault((name, seen[name]), len(slots)))
        if len(slots) > len(columns):
            columns.append(str(key).strip())
    return found
