"""Two stray double quotes make valid CSV of all the rows between them. This tells that from a text of many lines."""

import re
from collections import Counter
from collections.abc import Sequence

from everlearn.data.phrases import numbered
from everlearn.data.table import NumberedRow
from everlearn.errors import InputError

_BRACKETS_OR_THOUSANDS = re.compile(r"\([^()\n]*\)|\[[^][\n]*\]|(?<=\d),(?=\d{3}\b)")
_OTHER_CELL = "\0"


def check_quotes(text: str, rows: Sequence[NumberedRow], separator: str, width: int) -> list[str]:
    """Refuse a quoted cell whose lines are rows like the file's others. Returns notes."""
    long = [(number, cells, n) for number, cells in rows for n, cell in enumerate(cells) if "\n" in cell]
    if not long:
        return []
    plain = [(number, cells) for number, cells in rows if cells and not any("\n" in cell for cell in cells)]
    widths = {width, *dict(Counter(len(cells) for _, cells in plain).most_common(1))}
    values = {(n, cell.strip()) for _, cells in plain for n, cell in enumerate(cells) if cell.strip()}
    between = _between_cells(text, plain, separator) if width > 1 else re.compile(re.escape(separator))
    alike, certain = [], []
    for number, cells, place in long:
        if re.search(f'[^{re.escape(separator)}\n]"', cells[place]):  # it was doubled, so quoting was meant
            continue
        inside = _BRACKETS_OR_THOUSANDS.sub("_", cells[place])
        joined = separator.join(inside if n == place else _OTHER_CELL for n in range(len(cells)))
        lines = [between.split(line) for line in joined.split("\n") if line or width == 1]
        whole = [line for line in lines if len(line) in widths and any(line)]
        if not whole or lines[-1] != whole[-1]:
            continue
        if _has_value(whole, place, values):
            certain.append(number)
        elif lines[0] == whole[0] and _are_rows(lines, whole, between.split(inside)):
            alike.append(number)
    # Where many texts have several lines, a few look like rows by chance, and a stray quote soon meets a real one.
    if suspects := sorted({*certain, *(alike if 10 * len(alike) > len(long) else ())}):
        raise InputError(
            f"The double quote that opens a cell on {numbered('line', suspects)} is closed only on a later line, and "
            'what lies between looks like rows. Remove the quote, or write the cell as """a quote"" in a text". '
            "If those lines are one text, save the data as JSON Lines or xlsx."
        )
    starts = numbered("line", [number for number, _, _ in long])
    return [f"Read a quoted text of several lines as one input, on {starts}."] * (width == 1)


def _between_cells(text: str, plain: Sequence[NumberedRow], separator: str) -> re.Pattern[str]:
    """A separator before a space or at either end of a line is prose, unless the file's rows have it there too."""
    lines = text.split("\n")
    bare = [line for number, _ in plain[:1000] if '"' not in (line := lines[number - 1])]
    mark = re.escape(separator)
    prose = {f"{mark} ": "(?! )", rf"{mark}\s*$": r"(?!\s*$)", f"^{mark}": f"(?<!^{mark})"}
    habits = [habit for habit in prose if 2 * sum(1 for line in bare if re.search(habit, line)) >= max(len(bare), 1)]
    return re.compile(mark + "".join(ruled_out for habit, ruled_out in prose.items() if habit not in habits))


def _has_value(lines: list[list[str]], place: int, values: set[tuple[int, str]]) -> bool:
    """Whether a line has, in another column, what some row has there: a label, say."""
    return any((n, cell.strip()) in values for line in lines for n, cell in enumerate(line) if n != place)


def _are_rows(lines: list[list[str]], whole: list[list[str]], pieces: list[str]) -> bool:
    if any(piece and not piece.startswith("\n") for piece in pieces[1:]):
        return 3 * len(whole) > 2 * len(lines)
    # With no second cell to go by, any short text of several lines would fit.
    return len(whole) == len(lines) > 3
