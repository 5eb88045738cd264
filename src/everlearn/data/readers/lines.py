"""Reads plain text with one input per line."""

from everlearn.data.limits import MAX_ROWS, check_limit
from everlearn.data.table import NumberedRow, Table


def read_lines(text: str) -> Table:
    check_limit(text.count("\n"), MAX_ROWS, "rows")
    lines = text.removesuffix("\n").split("\n") if text else []
    rows: list[NumberedRow] = [(number, [line]) for number, line in enumerate(lines, 1)]
    return Table(columns=["text"], rows=rows, unit="line", details={"format": "one input a line"})
