"""Reads JSON and JSON Lines."""

import json
import re
from collections import Counter
from typing import Any

from everlearn.data.limits import MAX_DEPTH, MAX_FIELD, MAX_ROWS, check_limit, too_deep_error, too_long_error
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.readers.records import table_from_mapping, table_from_records
from everlearn.data.table import Table, row_error
from everlearn.errors import InputError

# Top-level values may be separated by white space, byte-order marks, RFC 7464's record separator or commas.
_VALUE_START = re.compile(r"[^\s\ufeff\x1e,]")


def read_json(text: str, reading: ReadOptions) -> Table:
    values = parse_json_values(text)
    if len(values) != 1:
        table = table_from_records(values, reading, "line")
        table.details["format"] = "JSON Lines"
        return table
    [(_, value)] = values
    if isinstance(value, dict):
        table = table_from_mapping(value, reading)
    else:
        table = table_from_records(enumerate(value if isinstance(value, list) else [value], 1), reading, "record")
    table.details["format"] = "JSON"
    return table


def parse_json_values(text: str) -> list[tuple[int, Any]]:
    """Return each top-level value with the line that it starts on. JSON has one value, and JSON Lines has many."""
    check_limit(text.count("\n{"), MAX_ROWS, "rows")  # a quick check, before anything is parsed
    decoder = json.JSONDecoder(object_pairs_hook=_dict_without_duplicates)
    values: list[tuple[int, Any]] = []
    line, start, end = 1, 0, 0
    while match := _VALUE_START.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            _check_limits(value)
        except json.JSONDecodeError as error:
            context = f", in the value that starts on line {line}" if values and line != error.lineno else ""
            raise InputError(
                f"It is not valid JSON at line {error.lineno}, column {error.colno}{context}: "
                f"{_explain(error)}. Fix it there.",
                line=error.lineno,
            ) from None
        except RecursionError:
            raise row_error("line", line, too_deep_error()) from None
        except InputError as error:
            raise InputError(f"In the value that starts on line {line}: {error}", line=line) from None
        except ValueError:  # Python's limit on the digits of an int
            raise InputError(
                f"A number from line {line} on has too many digits. Write it as text.", line=line
            ) from None
        values.append((line, value))
        check_limit(len(values), MAX_ROWS, "rows")
    return values


def _explain(error: json.JSONDecodeError) -> str:
    """Describe a syntax error, in plainer words than the json module's if it is a common one."""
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


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"An object has the key {quoted([key])} twice. Remove one.")
    return record


def _check_limits(value: Any) -> None:
    """Check the number of rows, and then the depth and the length of every string, one level at a time."""
    if isinstance(value, list):
        check_limit(len(value), MAX_ROWS, "rows")
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if isinstance(item, str):
                if len(item) > MAX_FIELD:
                    raise too_long_error()
            elif isinstance(item, dict | list):
                children.extend(item.values() if isinstance(item, dict) else item)
        if not children:
            return
        level = children
    raise too_deep_error()
