"""Records which columns were used, and warns about those that were not."""

from everlearn.caller import argument, either
from everlearn.data.column_names import normalize_name
from everlearn.data.examples.chat_columns import ChatColumns
from everlearn.data.examples.columns import Columns, holds_chats
from everlearn.data.examples.draft import Draft
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.table import Table

_OFTEN_PART_OF_INPUT = ("subject", "title", "headline", "summary", "context", "passage")


def describe_columns(table: Table, columns: Columns, chat_columns: ChatColumns, reading: ReadOptions) -> Draft:
    """Start a draft with the table's details and notes, and those about its columns. It has no examples yet."""
    draft = Draft(unit=table.unit, details=dict(table.details), notes=list(table.notes), unannotated=table.unannotated)
    text_columns = [table.columns[index] for index in (columns.text, *columns.more_text)]
    draft.details["text column"] = " + ".join(text_columns)
    roles = {"answer": columns.answer, "instruction": columns.instruction, "verdict": columns.verdict}
    for role, index in (roles | vars(chat_columns)).items():
        if index is not None:
            draft.details[f"{role} column"] = table.columns[index]

    others = [index for index in range(len(table.columns)) if index not in columns.used]
    if columns.answer is not None:
        draft.answer_column = normalize_name(table.columns[columns.answer])
    # A learner stores these names. If columns were chosen by number, what was taken for names may be a row's text.
    if not reading.by_number:
        if reading.text_columns:
            draft.joined_columns = tuple(map(normalize_name, text_columns))
        if columns.answer is not None:
            names = (table.columns[index] for index in (columns.answer, *others))
            draft.answer_and_unused_columns = tuple(map(normalize_name, names))

    if columns.more_answers:
        draft.notes.append(
            f"Read {len(columns.more_answers) + 1} columns named {quoted([draft.details['answer column']])} as each "
            f"row's labels. To read just one, give its number with {argument('answer_column')}."
        )
    if unused := [index for index in others if index not in vars(chat_columns).values()]:
        draft.notes += _unused_column_notes(table, unused, columns.text, reading)
    for name, requested in (("sheet", reading.sheet), ("split", reading.split)):
        if requested is not None and name not in table.details:
            draft.notes.append(f"Read all of it: it has no {name}s for {argument(name)} to choose from.")
    return draft


def _unused_column_notes(table: Table, unused: list[int], text: int, reading: ReadOptions) -> list[str]:
    shown = [str(index + 1) if reading.by_number else table.columns[index] for index in unused]
    notes = [f"Columns not used: {quoted(shown)}."]
    parts = [table.columns[index] for index in unused if normalize_name(table.columns[index]) in _OFTEN_PART_OF_INPUT]
    if parts and not reading.text_columns and not holds_chats(table, text):
        parts.append(table.columns[text])
        arguments = either(
            shell=" ".join(f"{argument('text_column')} {quoted([name])}" for name in parts),
            python=argument("text_column", parts),
        )
        notes.append(f"If the input has more than one column, give {arguments}.")
    return notes
