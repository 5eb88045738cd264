"""Reads fastText's format, in which each line is a text and its labels, written as __label__NAME."""

import re

from everlearn.data.limits import MAX_ROWS, check_limit
from everlearn.data.table import Table

_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)[ \t]*(?:,[ \t]*)?")


def is_fasttext(text: str) -> bool:
    first_line = text[:100_000].lstrip().partition("\n")[0]
    return bool(_LABEL.search(first_line))


def read_fasttext(text: str) -> Table:
    check_limit(text.count("\n"), MAX_ROWS, "rows")
    table = Table(columns=["text", "label"], rows=[], unit="line", details={"format": "fastText"})
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        table.rows.append((number, [_LABEL.sub("", line), _LABEL.findall(line) or None]))
    return table
