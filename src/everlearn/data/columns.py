"""Finding a table's header, and the columns that hold its inputs and answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from everlearn.data.table import MAX_COLUMNS, ReadOptions, Row, Table, as_text, is_empty, numbered, quoted, within
from everlearn.errors import InputError

HEADER_SEARCH = 50
"""The header is among this many first rows."""

CHAT_NAMES = ("messages", "conversations", "conversation", "chat")
TEXT_NAMES = (
    *("text", "input", "prompt", "question", "instruction", "sentence", "utterance", "query", "message"),
    *("body", "content", "description", "review", "comment", "ticket", "tweet", "document", "article"),
    *("problem", "inputs", "input_text", "source_text", "ticket_text", "review_text", *CHAT_NAMES),
)
LABEL_NAMES = (
    *("label", "labels", "class", "category", "intent", "sentiment", "topic", "tag"),
    *("label_text", "label_name"),
)
PLURAL_NAMES = ("classes", "categories", "intents", "topics", "tags", "cats")
"""The answers only where no column has another usual name, as they often stand beside a label."""
ANSWER_NAMES = (
    *LABEL_NAMES,
    *("answer", "output", "completion", "response", "target", "reply", "summary", "solution"),
    *("targets", "output_text", "target_text"),
)


@dataclass(frozen=True)
class Columns:
    """Positions in a row."""

    text: int
    answer: int | None = None
    instruction: int | None = None
    more_text: tuple[int, ...] = ()
    """Joined to the text, each on a new line."""
    verdict: int | None = None
    """KTO's label, which is false for a bad answer, or Prodigy's accept, reject or ignore."""
    more_answers: tuple[int, ...] = ()
    """Columns that repeat the answers' name, each with another label of the row."""

    @property
    def used(self) -> list[int]:
        places = (self.text, self.answer, self.instruction, self.verdict, *self.more_text, *self.more_answers)
        return [place for place in places if place is not None]


def plain(name: Any) -> str:
    """A column's name without its case, spacing and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", str(name)[:200].casefold()))


def find_header(rows: Sequence[Row], reading: ReadOptions) -> tuple[int, int]:
    """The header's position, and how many of the input and answer columns it names: 0, 1 or 2."""
    wanted = [
        {plain(name) for name in given if name and not name.isdecimal()} or set(usual)
        for given, usual in ((reading.text_columns, TEXT_NAMES), ([reading.answer_column or ""], ANSWER_NAMES))
    ]
    top = [[cell for cell in cells if not is_empty(cell)] for _, cells in rows[:HEADER_SEARCH]]
    named = [sum(not names.isdisjoint(map(plain, cells)) for names in wanted) for cells in top]
    if 2 in named:
        return named.index(2), 2
    # One usual name may be a label that happens to be "question", so only a title may stand above it.
    for index, cells in enumerate(top):
        if named[index] and (all(len(above) < len(cells) for above in top[:index]) or not top[index - 1]):
            return index, 1
    widths = [min(len(cells), 2) for cells in top]
    return (widths.index(max(widths)) if top else 0), 0


def with_header(rows: list[Row], reading: ReadOptions, unit: str) -> Table:
    """The table in a grid of cells: what lies under its header, down to the last row that holds anything."""
    within(max((len(cells) for _, cells in rows[:HEADER_SEARCH]), default=0), MAX_COLUMNS, "columns")
    while rows and all(map(is_empty, rows[-1][1])):
        rows.pop()
    start, named = find_header(rows, reading)
    by_number = not named and reading.by_number
    if reading.no_header or not rows or (by_number and _is_data(rows[start][1], rows[start + 1 :])):
        width = max((filled_width(cells) for _, cells in rows[:HEADER_SEARCH]), default=0)
        return Table(columns=[f"column {n + 1}" for n in range(width)], rows=rows, unit=unit)
    number, header = rows[start]
    names = [as_text(cell) for cell in header[: filled_width(header)]]
    table = Table(columns=[name or f"column {n + 1}" for n, name in enumerate(names)], rows=[], unit=unit)
    if title := [above for above, cells in rows[:start] if not all(map(is_empty, cells))]:
        table.notes.append(f"Passed over {numbered(unit, title)}, above the header.")
    if by_number:
        table.notes.append(f"Took {unit} {number} as the header. If it is data, give --no-header.")
    repeats = []
    for row in rows[start + 1 :]:
        cells = row[1]
        # Files joined end to end repeat their header, each perhaps with its byte-order mark.
        if len(header) > 1 and cells[1:] == header[1:] and plain(cells[0]) == plain(header[0]):
            repeats.append(row[0])
        else:
            table.rows.append(row)
    if repeats:
        table.notes.append(f"Passed over {numbered(unit, repeats)}: the header again.")
    return table


def _is_data(first: Sequence[Any], rows: Sequence[Row]) -> bool:
    """A column's name does not come again among its values, as a label does."""
    return any(
        cell == above and not is_empty(cell)
        for _, cells in rows
        if cells[1:] != first[1:] or plain(cells[0] if cells else "") != plain(first[0] if first else "")
        for cell, above in zip(cells, first, strict=False)
    )


def filled_width(cells: Sequence[Any]) -> int:
    width = len(cells)
    while width and is_empty(cells[width - 1]):
        width -= 1
    return width


def choose(table: Table, reading: ReadOptions, need_answers: bool) -> Columns:
    names = [plain(name) for name in table.columns]
    given = [_given(table, name, "--text-column") for name in reading.text_columns]
    answer: int | None = None
    more_answers: tuple[int, ...] = ()
    if reading.answer_column is not None:
        answer, more_answers = _given_answers(table, reading.answer_column)
    if not set(given).isdisjoint((answer, *more_answers)):
        raise InputError("--text-column and --answer-column name the same column. Choose two.")
    if len(set(given)) < len(given):
        raise InputError("--text-column names a column twice. Name each once.")
    text, more = next(iter(given), None), tuple(given[1:])
    if more and any(holds_chats(table, n) for n in given):
        raise InputError("A column of chats cannot be joined to another. Give --text-column once.")
    if names == [f"column_{n + 1}" for n in range(len(names))]:
        return _by_position(len(names), text, answer, more, need_answers)
    instruction = None
    if text is None:
        texts = [n for n, name in enumerate(names) if name in TEXT_NAMES and n not in (answer, *more_answers)]
        inputs = [n for n, name in enumerate(names) if name in ("input", "context") and n != answer]
        if chats := [n for n in texts if holds_chats(table, n)]:
            texts = chats
        elif "instruction" in names and inputs:
            texts, instruction = inputs, names.index("instruction")
        text = _only(table, texts, "input", "--text-column")
    verdict = _verdict(table, text, answer)
    if answer is None and holds_chats(table, text) and "completion" in names:
        answer = names.index("completion")
    if answer is None and not holds_chats(table, text):
        free = [n for n in range(len(names)) if n not in (text, verdict, *more)]
        answers = [n for n in free if names[n] in ANSWER_NAMES] or [n for n in free if names[n] in PLURAL_NAMES]
        if answers and names[answers[0]] in (*LABEL_NAMES, *PLURAL_NAMES):
            more_answers = tuple(n for n in _repeats(table, answers[0]) if n in free)
            answers = [n for n in answers if n not in more_answers]
        if need_answers or len(answers) == 1:
            answer = _only(table, answers, "answer", "--answer-column")
    return Columns(text, answer, instruction, more, verdict, more_answers if answer is not None else ())


def _repeats(table: Table, place: int) -> tuple[int, ...]:
    """The later columns with the same name, as Jira writes them, or as pandas renames them: Labels.1, Labels.2."""
    repeated = re.compile(re.escape(table.columns[place]) + r"(\.\d+)?")
    return tuple(n for n in range(place + 1, len(table.columns)) if repeated.fullmatch(table.columns[n]))


def _given_answers(table: Table, name: str) -> tuple[int, tuple[int, ...]]:
    """The column that --answer-column names, and those that repeat its name. A number stands for one column."""
    if not (places := _named(table, name)):
        return _given(table, name, "--answer-column"), ()
    repeats = _repeats(table, places[0])
    return _only(table, [n for n in places if n not in repeats], f"column {name!r}", "--answer-column"), repeats


def _verdict(table: Table, text: int, answer: int | None) -> int | None:
    names = [plain(name) for name in table.columns]
    judged = holds_chats(table, text) or "completion" in names
    for place in (
        n for n, name in enumerate(names) if n != answer and (name == "kto_tag" or name == "label" and judged)
    ):
        if all(
            str(cells[place]).strip().lower() in ("true", "false")
            for _, cells in table.rows
            if cells[place:] and not is_empty(cells[place])
        ):
            return place
    return None


def is_chat(name: str, cell: Any) -> bool:
    """Whether a cell holds turns: as a list, or as JSON text in a column that is named for chats."""
    if isinstance(cell, str):
        return cell.lstrip().startswith("[") and plain(name) in CHAT_NAMES and "{" in cell[:20]
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    return is_list and (len(cell) == 0 or isinstance(cell[0], Mapping))


def holds_chats(table: Table, column: int) -> bool:
    name = table.columns[column]
    return plain(name) in (*CHAT_NAMES, "prompt") and any(
        column < len(cells) and is_chat(name, cells[column]) for _, cells in table.rows
    )


def _named(table: Table, name: str) -> list[int]:
    exact = [n for n, column in enumerate(table.columns) if column == name]
    return exact or [n for n, column in enumerate(table.columns) if plain(column) == plain(name)]


def _given(table: Table, name: str, flag: str) -> int:
    if places := _named(table, name):
        return _only(table, places, f"column {name!r}", flag)
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return int(name) - 1
    raise InputError(f"It has no column {name!r} for {flag}. Its columns are {quoted(table.columns)}.")


def _only(table: Table, candidates: list[int], role: str, flag: str) -> int:
    if len(candidates) > 1:
        listed = " or ".join(f"{table.columns[n]!r} (column {n + 1})" for n in candidates[:12])
        join = " Repeat it to join several." * (role == "input")
        raise InputError(f"The {role} could be {listed}. Choose one with {flag}, by name or number.{join}")
    if not candidates:
        raise InputError(
            f"No column has a usual name for the {role}, such as {'text' if role == 'input' else 'label'!r}. "
            f"Its columns are {quoted(table.columns)}. Name one with {flag}."
            + (" If those are data and the file has no header, give --no-header." * (table.unit != "record"))
        )
    return candidates[0]


def _by_position(
    width: int, text: int | None, answer: int | None, more: tuple[int, ...], need_answers: bool
) -> Columns:
    free = [n for n in range(width) if n not in (text, answer, *more)]
    if width <= 2:
        text = free.pop(0) if text is None and free else text
        answer = free.pop(0) if answer is None and free else answer
    if text is None or (answer is None and need_answers):
        way_out = "Give --text-column and --answer-column as numbers." if width > 2 or more else "Two are needed."
        raise InputError(f"It has {width} column{'s' * (width != 1)} and no header. {way_out}")
    return Columns(text, answer, more_text=more)
