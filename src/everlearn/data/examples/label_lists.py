"""Answers that hold several labels: a list, a list written as text, or labels with a separator between them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from everlearn.data.cells import as_text
from everlearn.data.phrases import quoted
from everlearn.errors import InputError

_ITEM = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d++)?)"""
# NumPy writes no commas, and Python would read its ['a' 'b'] as the one label ab.
_LIST = re.compile(rf"\[\s*+(?:{_ITEM}[\s,]*+)*+\]")
_CHOICES = '{"choices":'
SURE_SEPARATORS = ("|", ";", ",")
SEPARATORS = (*SURE_SEPARATORS, "#")


def listed(cell: Any) -> list[Any] | None:
    """The items of a cell that is a list of values. A list of objects is a chat."""
    if isinstance(cell, str):
        return None
    if isinstance(cell, dict) and cell.keys() == {"choices"}:
        cell = cell["choices"]
    is_list = isinstance(cell, list | tuple | set) or getattr(cell, "ndim", 0) == 1
    return list(cell) if is_list and not any(isinstance(item, Mapping) for item in cell) else None


def written_list(text: str) -> list[str] | None:
    """The items of a list as JSON, pandas, NumPy or Label Studio writes it."""
    if text.startswith(_CHOICES):
        text = text.removeprefix(_CHOICES).removesuffix("}").strip()
    if not _LIST.fullmatch(text):
        return None
    try:
        items = [ast.literal_eval(item) if item[0] == "'" else json.loads(item) for item in re.findall(_ITEM, text)]
    except (ValueError, SyntaxError):
        return None
    return list(filter(None, map(as_text, items)))


def are_written_lists(answers: Collection[str]) -> bool:
    """Numbers in brackets may be a range, as in [0, 10] beside [10, 20), so they count only if all are lists."""
    lists = [answer for answer in answers if written_list(answer) is not None]
    return 0 < len(lists) == len(answers) or any("'" in answer or '"' in answer for answer in lists)


def labels_of(answer: str, separator: str | None) -> list[str]:
    if (items := written_list(answer)) is not None:
        return items
    if answer.startswith(("['", '["')):
        raise InputError('Its list of labels cannot be read. Write it as ["a", "b"].')
    if not separator:
        return [answer] if answer else []
    bare = re.sub(r"^\[([^\[\]]*)\]$", r"\1", answer)
    parts = bare.split({"space": None, "tab": "\t"}.get(separator, separator))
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
