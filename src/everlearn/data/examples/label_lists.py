"""Parses answers that hold several labels: a list, a list written as text, or labels with a separator between them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from everlearn.data.cells import as_text
from everlearn.errors import InputError

_ITEM = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d++)?)"""  # a quoted string or a number
# Items are parsed one by one, because NumPy writes no commas and Python would read ['a' 'b'] as the one label "ab".
_LIST = re.compile(rf"\[\s*+(?:{_ITEM}[\s,]*+)*+\]")
_LABEL_STUDIO_PREFIX = '{"choices":'
_SAFE_SEPARATORS = ("|", ";", ",")
_SEPARATORS = (*_SAFE_SEPARATORS, "#")  # "#" is also part of labels such as "C#", so it is only ever suggested


def list_items(cell: Any) -> list[Any] | None:
    """Return the items of a cell that is a list of values, and otherwise None. A list of dicts is a chat."""
    if isinstance(cell, str):
        return None
    if isinstance(cell, dict) and cell.keys() == {"choices"}:  # Label Studio's JSON-MIN
        cell = cell["choices"]
    is_list = isinstance(cell, list | tuple | set) or getattr(cell, "ndim", 0) == 1
    return list(cell) if is_list and not any(isinstance(item, Mapping) for item in cell) else None


def parse_list(text: str) -> list[str] | None:
    """Parse a list as JSON, pandas, NumPy or Label Studio writes it. Any other text gives None."""
    if text.startswith(_LABEL_STUDIO_PREFIX):
        text = text.removeprefix(_LABEL_STUDIO_PREFIX).removesuffix("}").strip()
    if not _LIST.fullmatch(text):
        return None
    try:
        items = [ast.literal_eval(item) if item[0] == "'" else json.loads(item) for item in re.findall(_ITEM, text)]
    except (ValueError, SyntaxError):
        return None
    return list(filter(None, map(as_text, items)))


def are_written_lists(answers: Collection[str]) -> bool:
    """Whether the answers are lists written as text.

    One list of quoted strings is enough. Lists of numbers count only if all the answers are lists, because [0, 10]
    beside [10, 20) is a range.
    """
    lists = [answer for answer in answers if parse_list(answer) is not None]
    return 0 < len(lists) == len(answers) or any("'" in answer or '"' in answer for answer in lists)


def split_labels(answer: str, separator: str | None) -> list[str]:
    """Return the labels in an answer: the items of a written list, or else its parts between separators."""
    if (items := parse_list(answer)) is not None:
        return items
    if answer.startswith(("['", '["')):
        raise InputError('Its list of labels cannot be read. Write it as ["a", "b"].')
    if not separator:
        return [answer] if answer else []
    without_brackets = re.sub(r"^\[([^\[\]]*)\]$", r"\1", answer)
    parts = without_brackets.split({"space": None, "tab": "\t"}.get(separator, separator))
    return list(filter(None, map(as_text, parts)))


def guess_separator(answers: Collection[str], known: Collection[str]) -> tuple[str | None, bool]:
    """Return what seems to stand between labels in these distinct answers, and whether it is safe to split there.

    The parts of `card|lost` could be two labels, or two levels of one label's path. A level always keeps its
    position, whereas a label is independent: it also occurs alone, or both first and later.
    """
    candidates = []
    for separator in _SEPARATORS:
        splits = [[part.strip() for part in answer.split(separator)] for answer in answers if separator in answer]
        part_counts = Counter(part for parts in splits for part in set(parts) if part)
        first_and_later = {parts[0] for parts in splits} & {part for parts in splits for part in parts[1:]}
        independent = part_counts.keys() & {*answers, *known, *first_and_later}
        if independent or max(part_counts.values(), default=0) > 1:
            mostly_independent = len(independent) >= 2 and len(independent) > len(part_counts) / 2
            candidates.append((len(splits), separator, mostly_independent))
    if not candidates:
        return None, False
    _, separator, mostly_independent = max(candidates)
    return separator, mostly_independent and len(candidates) == 1 and separator in _SAFE_SEPARATORS


def are_multi_hot(lists: Collection[list[str]]) -> bool:
    """Whether each list has a 0 or a 1 for every label, and so names none of them."""
    lists = [items for items in lists if items]
    are_binary = all(item in ("0", "1", "true", "false") for items in lists for item in items)
    have_one_length = len(set(map(len, lists))) == 1
    return are_binary and have_one_length and any(len(set(items)) < len(items) for items in lists)
