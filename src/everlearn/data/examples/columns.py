"""Decides which of a table's columns hold the inputs and the answers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from everlearn.caller import argument, either
from everlearn.data.cells import cell_at, filled_width, is_empty
from everlearn.data.column_names import (
    ANSWER_NAMES,
    CHAT_NAMES,
    LABEL_NAMES,
    PLURAL_NAMES,
    TEXT_NAMES,
    column_hash,
    normalize_name,
)
from everlearn.data.examples import prodigy
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered, quoted
from everlearn.data.table import Table
from everlearn.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The index of the column for each role."""

    text: int
    more_text: tuple[int, ...] = ()
    """Columns that are joined to the text, each on a new line."""
    instruction: int | None = None
    """Alpaca's instruction, which goes before the text."""
    answer: int | None = None
    more_answers: tuple[int, ...] = ()
    """Columns that repeat the answer column's name, each with another label of the row."""
    verdict: int | None = None
    """A judgement of the answer: true or false in KTO preference data, or accept, reject or ignore in Prodigy's."""
    is_prodigy: bool = False

    @property
    def used(self) -> list[int]:
        indices = (self.text, self.answer, self.instruction, self.verdict, *self.more_text, *self.more_answers)
        return [index for index in indices if index is not None]


def with_joined_columns(reading: ReadOptions, table: Table, joined: Sequence[Sequence[str]]) -> ReadOptions:
    """Unless the user named the input, take it from the first of the `joined` lists of columns that the table has."""
    if not reading.text_columns:
        available = set(map(normalize_name, table.columns)) - {normalize_name(reading.answer_column or "")}
        for names in joined:
            if available.issuperset(names):
                return replace(reading, text_column=list(names))
    return reading


def choose_columns(table: Table, reading: ReadOptions, need_answers: bool, learned: Collection[str]) -> Columns:
    """Use the columns that the user named, and find the rest by their usual names. Any ambiguity is an error."""
    if not table.columns:
        raise InputError("It has no rows of data.")
    if not table.rows:
        raise InputError(
            f"It has no rows of data. There is only a header. If that is a row, give {argument('no_header', True)}."
        )
    verdict = prodigy.find_verdict_column(table)
    if verdict is not None:
        reading = replace(reading, answer_column=prodigy.answer_column(table, reading, need_answers))
    columns = _choose(table, reading, need_answers, learned)
    if verdict is not None and columns.answer is not None and need_answers:
        columns = replace(columns, verdict=verdict, is_prodigy=True)
    if "separator" in table.details:  # checked only now, because a missing header explains wrong widths better
        _check_widths(table)
    return columns


def _choose(table: Table, reading: ReadOptions, need_answers: bool, learned: Collection[str]) -> Columns:
    texts = [_look_up(table, name, "text_column") for name in reading.text_columns]
    answers = [] if reading.answer_column is None else _look_up_answers(table, reading.answer_column)
    _check_distinct(table, texts, answers)
    names = [normalize_name(name) for name in table.columns]
    if names == [f"column_{index + 1}" for index in range(len(names))]:
        return _choose_by_position(len(names), texts, answers, need_answers)

    instruction = None
    if not texts:
        text, instruction = _guess_text(table, names, answers)
        texts = [text]
    verdict = _find_kto_verdict(table, names, texts[0], answers)
    if not answers:
        answers = _guess_answers(table, names, texts, verdict, need_answers, learned)
    return replace(_as_columns(texts, answers), instruction=instruction, verdict=verdict)


def _as_columns(texts: list[int], answers: list[int]) -> Columns:
    answer = answers[0] if answers else None
    return Columns(text=texts[0], more_text=tuple(texts[1:]), answer=answer, more_answers=tuple(answers[1:]))


def _look_up(table: Table, name: str, keyword: str) -> int:
    """Find the column that the user named with `keyword`, by its name or else by its number from 1."""
    if indices := _columns_named(table, name):
        return _single(table, indices, f"column {name!r}", keyword)
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return int(name) - 1
    raise InputError(
        f"It has no column {name!r} for {argument(keyword)}. Its columns are {quoted(table.columns)}.", argument=keyword
    )


def _look_up_answers(table: Table, name: str) -> list[int]:
    """Find the answer column that the user named, and any that repeat its name. A number means just one column."""
    indices = _columns_named(table, name)
    if not indices:
        return [_look_up(table, name, "answer_column")]
    repeats = _repeats(table, indices[0])
    originals = [index for index in indices if index not in repeats]
    return [_single(table, originals, f"column {name!r}", "answer_column"), *repeats]


def _columns_named(table: Table, name: str) -> list[int]:
    exact = [index for index, column in enumerate(table.columns) if column == name]
    return exact or [
        index for index, column in enumerate(table.columns) if normalize_name(column) == normalize_name(name)
    ]


def _repeats(table: Table, first: int) -> list[int]:
    """Find the later columns with the same name, as Jira writes them, or as pandas renames them: Labels.1, Labels.2."""
    pattern = re.compile(re.escape(table.columns[first]) + r"(\.\d+)?")
    return [index for index in range(first + 1, len(table.columns)) if pattern.fullmatch(table.columns[index])]


def _check_distinct(table: Table, texts: list[int], answers: list[int]) -> None:
    text_column = argument("text_column")
    if not set(texts).isdisjoint(answers):
        raise InputError(f"{text_column} and {argument('answer_column')} name the same column. Choose two.")
    if len(set(texts)) < len(texts):
        raise InputError(f"{text_column} names a column twice. Name each once.", argument="text_column")
    if len(texts) > 1 and any(holds_chats(table, index) for index in texts):
        raise InputError(
            f"A column of chats cannot be joined to another. Name only one with {text_column}.", argument="text_column"
        )


def _choose_by_position(width: int, texts: list[int], answers: list[int], need_answers: bool) -> Columns:
    """With no header, the first of two columns is the input and the second is the answer."""
    free = [index for index in range(width) if index not in (*texts, *answers)]
    if width <= 2:
        if not texts and free:
            texts = [free.pop(0)]
        answers = answers or free[:1]
    if not texts or (need_answers and not answers):
        advice = "Two are needed."
        if width > 2 or len(texts) > 1:
            advice = f"Give {argument('text_column')} and {argument('answer_column')} as numbers."
        raise InputError(f"It has {_count_columns(width)} and no header. {advice}")
    return _as_columns(texts, answers)


def _guess_text(table: Table, names: list[str], answers: list[int]) -> tuple[int, int | None]:
    """Return the input column, and the instruction column if the table is in Alpaca's format."""
    free = [index for index in range(len(names)) if index not in answers]
    candidates = [index for index in free if names[index] in TEXT_NAMES]
    if chats := [index for index in candidates if holds_chats(table, index)]:
        return _single(table, chats, "input", "text_column"), None
    alpaca_inputs = [index for index in free if names[index] in ("input", "context")]
    if "instruction" in names and alpaca_inputs:
        return _single(table, alpaca_inputs, "input", "text_column"), names.index("instruction")
    return _single(table, candidates, "input", "text_column"), None


def _find_kto_verdict(table: Table, names: list[str], text: int, answers: list[int]) -> int | None:
    """Find the column that marks each answer good or bad. Beside a chat or a completion, it may be called `label`."""
    verdict_names = ("kto_tag", "label") if holds_chats(table, text) or "completion" in names else ("kto_tag",)
    for index, name in enumerate(names):
        if name in verdict_names and index not in answers[:1]:
            cells = (cell_at(row, index) for _, row in table.rows)
            if all(is_empty(cell) or str(cell).strip().lower() in ("true", "false") for cell in cells):
                return index
    return None


def _guess_answers(
    table: Table, names: list[str], texts: list[int], verdict: int | None, need_answers: bool, learned: Collection[str]
) -> list[int]:
    """Return the answer column and any that repeat its name, or nothing if there need not be one."""
    if holds_chats(table, texts[0]):  # a chat holds its own answers, unless it is only the prompt
        return [names.index("completion")] if "completion" in names else []
    free = [index for index in range(len(names)) if index not in (*texts, verdict)]
    candidates = [index for index in free if names[index] in ANSWER_NAMES]
    candidates = candidates or [index for index in free if names[index] in PLURAL_NAMES]
    known = [index for index in free if column_hash(names[index]) in learned]
    if set(known).isdisjoint(candidates):  # the file may hold more of the learned answers, or those to a new question
        candidates = sorted(candidates + known)
    repeats = []
    if candidates and (candidates[0] in known or names[candidates[0]] in (*LABEL_NAMES, *PLURAL_NAMES)):
        repeats = [index for index in _repeats(table, candidates[0]) if index in free]
        candidates = [index for index in candidates if index not in repeats]
    if not need_answers and len(candidates) != 1:
        return []
    return [_single(table, candidates, "answer", "answer_column"), *repeats]


def _single(table: Table, candidates: list[int], role: str, keyword: str) -> int:
    """Return the only candidate, or raise an error that asks the user to choose with `keyword`."""
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        listed = " or ".join(f"{table.columns[index]!r} (column {index + 1})" for index in candidates[:12])
        message = f"The {role} could be {listed}. Choose one with {argument(keyword)}, by name or number."
        if role == "input":
            message += either(shell=" Repeat it to join several.", python=" Pass a list to join several.")
    else:
        message = (
            f"No column has a usual name for the {role}, such as {'text' if role == 'input' else 'label'!r}. "
            f"Its columns are {quoted(table.columns)}. Name one with {argument(keyword)}."
        )
        if table.unit != "record":
            message += f" If those are data and the file has no header, give {argument('no_header', True)}."
    raise InputError(message, argument=keyword)


def _check_widths(table: Table) -> None:
    """Reject delimited text with rows that are wider than the header, as their cells may be under the wrong names."""
    width = len(table.columns)
    if too_wide := [number for number, cells in table.rows if len(cells) > width and filled_width(cells) > width]:
        raise InputError(
            f"There are more cells than its {_count_columns(width)} on {numbered('line', too_wide)}. "
            f"Put double quotes around a text that holds the separator ({table.details['separator']}), "
            "or give each column a name.",
            line=too_wide[0],
        )
    if too_short := [number for number, cells in table.rows if 0 < len(cells) < width]:
        table.notes.append(
            f"There are fewer cells than columns on {numbered('line', too_short)}. "
            "A text with a line break needs double quotes around it."
        )


def _count_columns(count: int) -> str:
    return "1 column" if count == 1 else f"{count} columns"


def holds_chats(table: Table, column: int) -> bool:
    name = table.columns[column]
    if normalize_name(name) not in (*CHAT_NAMES, "prompt"):
        return False
    return any(is_chat(cell_at(cells, column), name) for _, cells in table.rows)


def is_chat(cell: Any, column_name: str = "") -> bool:
    """Whether a cell holds chat messages: as a list of dicts, or as JSON text in a column that is named for chats."""
    if isinstance(cell, str):
        return cell.lstrip().startswith("[") and normalize_name(column_name) in CHAT_NAMES and "{" in cell[:20]
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    return is_list and (len(cell) == 0 or isinstance(cell[0], Mapping))
