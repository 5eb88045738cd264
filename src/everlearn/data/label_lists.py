"""Answers that hold several labels: a list, a list written as text, or labels with a separator between them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from everlearn.data.table import as_text, quoted
from everlearn.errors import InputError

_ITEM = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d++)?)"""
# NumPy writes no commas, and Python would read its ['a' 'b'] as the one label ab.
_LIST = re.compile(rf"\[\s*+(?:{_ITEM}[\s,]*+)*+\]")
SURE_SEPARATORS = ("|", ";", ",")
SEPARATORS = (*SURE_SEPARATORS, "#")


def is_list(cell: Any) -> bool:
    """Whether a cell is a list of values. One of objects is a chat."""
    listed = isinstance(cell, list | tuple | set) or getattr(cell, "ndim", 0) == 1
    return listed and not any(isinstance(item, Mapping) for item in cell)


def written_list(text: str) -> list[str] | None:
    """The items of a list as JSON, pandas or NumPy writes it."""
    if not _LIST.fullmatch(text):
        return None
    try:
        items = [ast.literal_eval(item) if item[0] == "'" else json.loads(item) for item in re.findall(_ITEM, text)]
    except (ValueError, SyntaxError):
        return None
    return list(filter(None, map(as_text, items)))


def labels_of(answer: str, separator: str | None) -> list[str]:
    if (items := written_list(answer)) is not None:
        return items
    if answer.startswith(("['", '["')):
        raise InputError('Its list of labels cannot be read. Write it as ["a", "b"].')
    parts = answer.split({"space": None, "tab": "\t"}.get(separator, separator)) if separator else [answer]
    return list(filter(None, map(as_text, parts)))


def likely_separator(answers: Collection[str], known: Collection[str]) -> tuple[str | None, bool]:
    """What seems to stand between labels in these distinct answers, and whether there is no doubt of it.

    A level of a path such as `card|lost` keeps its place. A label also stands alone, or both first and later.
    """
    found = []
    for separator in SEPARATORS:
        joined = [[part.strip() for part in one.split(separator)] for one in answers if separator in one]
        parts = Counter(part for some in joined for part in set(some) if part)
        moving = {some[0] for some in joined} & {part for some in joined for part in some[1:]}
        free = parts.keys() & {*answers, *known, *moving}
        if free or max(parts.values(), default=0) > 1:
            found.append((len(joined), separator, 2 * len(free) > max(len(parts), 2)))
    if not found:
        return None, False
    _, separator, sure = max(found)
    return separator, sure and len(found) == 1 and separator in SURE_SEPARATORS


def are_indicators(lists: Collection[list[str]]) -> bool:
    """Whether each list has a 0 or a 1 for every label, and so names none."""
    filled = [items for items in lists if items]
    binary = all(item in ("0", "1", "true", "false") for items in filled for item in items)
    return binary and len(set(map(len, filled))) == 1 and any(len(set(items)) < len(items) for items in filled)


def separator_hint(separator: str) -> str:
    return (
        f"Some answers look like several labels with {quoted([separator])} between them. If they are, give "
        f"--label-separator {quoted([separator])}; if not, give --label-separator none."
    )
