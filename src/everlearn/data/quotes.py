"""Detects stray double quotes in CSV. Two of them turn all the rows between into one cell, and the file still parses.

To tell that from a real multi-line text, the cell's lines are split as if the quotes were absent. A line "is a row" if
its cells are laid out like those of some single-line row. The last line must be a row, since the closing quote ends
one. Then the file is refused if either rule holds:

1. A line is a row, and has in another column a value that other rows have there, such as a label.
2. Every line is a row. A few texts fit this by chance, so it is ignored in a file with many other multi-line cells,
   where a stray quote would soon meet a real one and fail to parse.
"""

import re
from collections import Counter
from collections.abc import Sequence

from everlearn.data.phrases import numbered
from everlearn.data.table import NumberedRow
from everlearn.errors import InputError

_BRACKETS_OR_THOUSANDS = re.compile(r"\([^()\n]*\)|\[[^][\n]*\]|(?<=\d),(?=\d{3}\b)")  # these commas separate nothing
_QUOTED_CELL = re.compile(r'"[^"]*"')
_PLACEHOLDER = "\0"
_SAMPLE_ROWS = 1000
_MIN_SUSPECT_SHARE = 0.1  # of the multi-line cells, for rule 2
_MIN_SINGLE_CELL_LINES = 4  # for rule 2, if some line has a single filled cell, as any line of prose does

_Layout = tuple[str, ...]


def check_quotes(text: str, rows: Sequence[NumberedRow], separator: str, width: int) -> list[str]:
    """Raise `InputError` if a quoted cell seems to have swallowed rows. Otherwise return notes for the user."""
    multiline = [(number, cells, column) for number, cells in rows for column, cell in enumerate(cells) if "\n" in cell]
    if not multiline:
        return []
    single_line = [(number, cells) for number, cells in rows if cells and not any("\n" in cell for cell in cells)]
    layouts = _row_layouts(text, single_line, separator, width)
    values = {(column, cell.strip()) for _, cells in single_line for column, cell in enumerate(cells) if cell.strip()}

    by_rule_1, by_rule_2 = [], []
    for number, cells, column in multiline:
        if re.search(f'[^{re.escape(separator)}\n]"', cells[column]):  # the writer escaped a quote, so meant to quote
            continue
        lines = _lines_without_quotes(cells, column, separator)
        if len(lines) < 2 or _layout(lines[-1]) not in layouts:
            continue
        row_lines = [line for line in lines if _layout(line) in layouts]
        others = {(index, cell.strip()) for line in row_lines for index, cell in enumerate(line) if index != column}
        two_cells_each = all(sum(map(bool, line)) > 1 for line in lines)
        if others & values:
            by_rule_1.append(number)
        elif row_lines == lines and (two_cells_each or len(lines) >= _MIN_SINGLE_CELL_LINES):
            by_rule_2.append(number)
    if len(by_rule_2) <= _MIN_SUSPECT_SHARE * len(multiline):
        by_rule_2 = []

    if suspects := sorted({*by_rule_1, *by_rule_2}):
        raise InputError(
            f"The double quote that opens a cell on {numbered('line', suspects)} is closed only on a later line, and "
            'what lies between looks like rows. Remove the quote, or write the cell as """a quote"" in a text". '
            "If those lines are one text, save the data as JSON Lines or xlsx.",
            line=suspects[0],
        )
    if width > 1:
        return []
    starts = numbered("line", [number for number, _, _ in multiline])
    return [f"Read a quoted text of several lines as one input, on {starts}."]


def _layout(cells: Sequence[str]) -> _Layout:
    """Describe each cell as empty, as starting with a space, or as neither. Commas in prose give the first two."""
    return tuple("empty" if not cell.strip() else "spaced" if cell.startswith(" ") else "text" for cell in cells)


def _row_layouts(text: str, rows: Sequence[NumberedRow], separator: str, width: int) -> set[_Layout]:
    """Return the layouts of the file's complete rows. They come from its raw lines, since parsing may strip spaces."""
    lines = text.split("\n")
    layouts = [_layout(_QUOTED_CELL.sub("_", lines[number - 1]).split(separator)) for number, _ in rows[:_SAMPLE_ROWS]]
    widths = {width, *dict(Counter(map(len, layouts)).most_common(1))}
    return {("text",) * width} | {layout for layout in layouts if len(layout) in widths}


def _lines_without_quotes(cells: Sequence[str], column: int, separator: str) -> list[list[str]]:
    """Return the cells of each line that a row would become if its cell in `column` were not quoted."""
    # Other cells are masked, as they may hold separators and line breaks of their own.
    masked = [_PLACEHOLDER if cell else "" for cell in cells]
    masked[column] = _BRACKETS_OR_THOUSANDS.sub("_", cells[column])
    # With several columns the reader skips blank lines. With one, they show that the cell is prose.
    return [line.split(separator) for line in separator.join(masked).split("\n") if line or len(cells) == 1]
