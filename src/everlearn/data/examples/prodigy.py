"""Prodigy's annotations, in which the column `answer` is a verdict on the row: accept, reject or ignore."""

from collections.abc import Collection
from typing import Any

from everlearn.data.cells import cell_at, is_empty
from everlearn.data.examples.label_lists import written_list
from everlearn.data.options import ReadOptions
from everlearn.data.table import Table
from everlearn.errors import InputError

_VERDICTS = ("accept", "reject", "ignore")
_BOOKKEEPING = ("_input_hash", "_task_hash", "_view_id")
_LABEL_COLUMNS = ("accept", "label")  # the options that were chosen, or the one label that was proposed


def find_verdicts(table: Table) -> int | None:
    """The position of the verdicts, or None if these are not Prodigy's annotations."""
    if "answer" not in table.columns or not any(name in table.columns for name in (*_BOOKKEEPING, *_LABEL_COLUMNS)):
        return None
    place = table.columns.index("answer")
    verdicts = [cell for _, cells in table.rows if not is_empty(cell := cell_at(cells, place))]
    return place if verdicts and all(isinstance(cell, str) and cell.strip() in _VERDICTS for cell in verdicts) else None


def label_column(table: Table, reading: ReadOptions) -> str | None:
    if name := reading.answer_column or next((name for name in _LABEL_COLUMNS if name in table.columns), None):
        return name
    if "spans" in table.columns:
        raise InputError(
            "These Prodigy annotations mark spans, which cannot be learned. Give each text a label or an answer."
        )
    return None


def apply_verdicts(table: Table, verdict: int, text: int, answer: int, known: Collection[str]) -> None:
    """Mark the rows that cannot be learned from, and give each of the others its labels."""
    rows = {number: [*cells, *[""] * (len(table.columns) - len(cells))] for number, cells in table.rows}
    table.rows = list(rows.items())
    is_proposal = table.columns[answer] == "label"
    negative = _negative_label(table, answer, known) if is_proposal else None
    accepted = {}
    for number, cells in rows.items():
        said = str(cells[verdict] or "").strip()
        if said == "accept":
            accepted[number] = cells
        elif said == "reject" and negative:
            cells[answer] = negative
        elif said != "reject" or answer != verdict:
            table.unusable[number] = f"marked {said} in Prodigy" if said else "no verdict"
    if is_proposal:
        _merge_accepted(table, accepted, text, answer)
    elif table.columns[answer] == "accept":
        for cells in accepted.values():  # CSV holds a list as text
            if isinstance(cells[answer], str) and (options := written_list(cells[answer].strip())) is not None:
                cells[answer] = options


def _negative_label(table: Table, answer: int, known: Collection[str]) -> str | None:
    """Where every row proposes the same label, the question is yes or no, and the rejected rows are the other class."""
    proposed = {str(cells[answer]).strip() for _, cells in table.rows if not is_empty(cells[answer])}
    if len(proposed) != 1:
        return None
    [label] = proposed
    negative = f"not {label}"
    return negative if negative in known or label not in known else None


def _merge_accepted(table: Table, accepted: dict[int, list[Any]], text: int, answer: int) -> None:
    """A text is shown once for each proposed label, so the labels that were accepted for it belong together."""
    first_rows: dict[str, tuple[list[Any], list[Any]]] = {}
    for number, cells in accepted.items():
        if is_empty(cells[answer]) or is_empty(cells[text]):
            continue
        first, labels = first_rows.setdefault(str(cells[text]), (cells, [cells[answer]]))
        if cells[answer] not in labels:
            labels.append(cells[answer])
            first[answer] = labels
            table.unusable[number] = "the label was added to an earlier row with the same text"
