"""Finding a table's header, and the columns that hold its inputs and answers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from everlearn.data.cells import is_empty
from everlearn.data.column_names import ANSWER_NAMES, CHAT_NAMES, LABEL_NAMES, PLURAL_NAMES, TEXT_NAMES, normalize_name
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.table import Table
from everlearn.errors import InputError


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


def choose(table: Table, reading: ReadOptions, need_answers: bool) -> Columns:
    names = [normalize_name(name) for name in table.columns]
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
    names = [normalize_name(name) for name in table.columns]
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
        return cell.lstrip().startswith("[") and normalize_name(name) in CHAT_NAMES and "{" in cell[:20]
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    return is_list and (len(cell) == 0 or isinstance(cell[0], Mapping))


def holds_chats(table: Table, column: int) -> bool:
    name = table.columns[column]
    return normalize_name(name) in (*CHAT_NAMES, "prompt") and any(
        column < len(cells) and is_chat(name, cells[column]) for _, cells in table.rows
    )


def _named(table: Table, name: str) -> list[int]:
    exact = [n for n, column in enumerate(table.columns) if column == name]
    return exact or [n for n, column in enumerate(table.columns) if normalize_name(column) == normalize_name(name)]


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
