"""Interprets Prodigy's annotations, whose column `answer` is a verdict on the row: accept, reject or ignore.

The labels are under `accept` if the annotator chose among options, or under `label` if Prodigy proposed one.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from everlearn.data.cells import cell_at, is_empty
from everlearn.data.column_names import normalize_name
from everlearn.data.examples.label_lists import parse_list
from everlearn.data.options import ReadOptions
from everlearn.data.table import Table
from everlearn.errors import InputError

_VERDICTS = ("accept", "reject", "ignore")
_BOOKKEEPING_COLUMNS = ("_input_hash", "_task_hash", "_view_id")
_LABEL_COLUMNS = ("accept", "label")


def find_verdict_column(table: Table) -> int | None:
    """Return the index of the verdicts, or None if the table is not from Prodigy."""
    if "answer" not in table.columns or set(table.columns).isdisjoint((*_BOOKKEEPING_COLUMNS, *_LABEL_COLUMNS)):
        return None
    index = table.columns.index("answer")
    values = [cell_at(cells, index) for _, cells in table.rows if not is_empty(cell_at(cells, index))]
    return index if values and all(isinstance(value, str) and value.strip() in _VERDICTS for value in values) else None


def answer_column(table: Table, reading: ReadOptions, need_answers: bool) -> str | None:
    """Return the name of the column that holds the labels, if there is one."""
    if reading.answer_column or (not need_answers and "spans" in map(normalize_name, table.columns)):
        return reading.answer_column
    for name in _LABEL_COLUMNS:
        if name in table.columns:
            return name
    if "spans" in table.columns:
        raise InputError(
            "These Prodigy annotations mark spans, which cannot be learned. Give each text a label or an answer."
        )
    return None


def apply_verdicts(
    table: Table, text: int, answer: int, verdict: int, known: Collection[str]
) -> tuple[Table, dict[int, str]]:
    """Return the table with each row's true labels and, by row number, why the other rows cannot be learned from.

    `text`, `answer` and `verdict` are the indices of those columns.
    """
    width = len(table.columns)
    rows = {number: [cell_at(cells, index) for index in range(width)] for number, cells in table.rows}
    is_proposal = table.columns[answer] == "label"
    negative = _negative_label([cells[answer] for cells in rows.values()], known) if is_proposal else None
    accepted, unusable = {}, {}
    for number, cells in rows.items():
        decision = str(cells[verdict] or "").strip()
        if decision == "accept":
            accepted[number] = cells
        elif decision == "reject" and negative:
            cells[answer] = negative
        elif decision != "reject" or answer != verdict:  # where the verdict itself is the label, "reject" is a class
            unusable[number] = f"marked {decision} in Prodigy" if decision else "no verdict"
    if is_proposal:
        merged = _merge_accepted(accepted, text, answer)
        unusable |= dict.fromkeys(merged, "the label was added to an earlier row with the same text")
    elif table.columns[answer] == "accept":
        for cells in accepted.values():  # a CSV file holds a list as text
            if isinstance(cells[answer], str) and (options := parse_list(cells[answer].strip())) is not None:
                cells[answer] = options
    return replace(table, rows=list(rows.items())), unusable


def _negative_label(proposals: list[Any], known: Collection[str]) -> str | None:
    """Return a label for the rejected rows if every row proposes the same label, which makes it a yes/no question."""
    proposed = {str(cell).strip() for cell in proposals if not is_empty(cell)}
    if len(proposed) != 1:
        return None
    [label] = proposed
    negative = f"not {label}"
    is_one_of_many_classes = label in known and negative not in known
    return None if is_one_of_many_classes else negative


def _merge_accepted(accepted: dict[int, list[Any]], text: int, answer: int) -> list[int]:
    """Collect all of a text's accepted labels in its first row, since Prodigy shows it once for each proposed label.

    Returns the numbers of the rows whose label was moved.
    """
    first_rows: dict[str, tuple[list[Any], list[Any]]] = {}  # by text, the first row's cells and the labels so far
    moved = []
    for number, cells in accepted.items():
        if is_empty(cells[answer]) or is_empty(cells[text]):
            continue
        first_row, labels = first_rows.setdefault(str(cells[text]), (cells, [cells[answer]]))
        if cells[answer] not in labels:
            labels.append(cells[answer])
            first_row[answer] = labels
            moved.append(number)
    return moved
