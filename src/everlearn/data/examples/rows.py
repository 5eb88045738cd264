"""Converts each row of a table into an example."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from everlearn.data.cells import as_text, cell_at, is_empty
from everlearn.data.column_names import normalize_name
from everlearn.data.examples import prodigy
from everlearn.data.examples.chat import InvalidChatError, as_list, example_from_messages
from everlearn.data.examples.chat_columns import ChatColumns
from everlearn.data.examples.columns import Columns, is_chat
from everlearn.data.examples.draft import Draft
from everlearn.data.examples.label_lists import list_items
from everlearn.data.indents import answer_indent, as_input
from everlearn.data.phrases import numbered
from everlearn.data.table import Table, row_error
from everlearn.data.task import Example
from everlearn.errors import InputError

# These count as empty, because a workbook holds them as cells with no value while its CSV export spells them out.
_FORMULA_ERRORS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_NO_CHAT_COLUMNS = ChatColumns()


def add_examples(
    draft: Draft, table: Table, columns: Columns, chat_columns: ChatColumns, need_answers: bool, known: Collection[str]
) -> None:
    """Add an example to the draft for each row. With `need_answers`, mark the rows that must not be learned from."""
    if columns.is_prodigy:
        assert columns.answer is not None and columns.verdict is not None
        table, draft.unusable = prodigy.apply_verdicts(table, columns.text, columns.answer, columns.verdict, known)
    text_name, blank = table.columns[columns.text], []
    has_verdicts = need_answers and columns.verdict is not None
    for number, cells in table.rows:
        if need_answers and all(map(is_empty, cells)):
            blank.append(number)
            continue
        try:
            answer = _answer_cell(cells, columns)
            if is_chat(cell_at(cells, columns.text), text_name) and not columns.more_text:
                example = _chat_example(cells, answer, columns, chat_columns, text_name, need_answers)
            else:
                example = _text_example(cells, answer, columns, chat_columns)
            if has_verdicts and _clean(cell_at(cells, columns.verdict)).lower() == "false":
                draft.unusable[number] = "marked as a bad answer"
        except InputError as error:
            if not (need_answers and isinstance(error, InvalidChatError)):
                raise row_error(table.unit, number, error) from None
            example, draft.unusable[number] = Example(""), str(error).removesuffix(".")
        draft.examples[number] = replace(example, place=(table.unit, number))
        if list_items(answer):
            draft.has_list_answers = True
        if example.answer and not example.chat.later and (indent := answer_indent(answer, example.prompt)):
            draft.answer_indents[number] = indent
    if blank:
        draft.notes.append(f"Skipped blank {numbered(table.unit, blank)}.")


def _answer_cell(cells: Sequence[Any], columns: Columns) -> Any:
    """Return the row's answer. Columns that share the answer column's name hold a label each, and become one list."""
    if not columns.more_answers:
        return cell_at(cells, columns.answer)
    labels = (_clean(cell_at(cells, index)) for index in (columns.answer, *columns.more_answers))
    return [label for label in labels if label]


def _text_example(cells: Sequence[Any], answer: Any, columns: Columns, chat_columns: ChatColumns) -> Example:
    text = _clean_input(cell_at(cells, columns.text))
    for index in columns.more_text:
        text = "\n".join(filter(None, (text.rstrip(), _clean_input(cell_at(cells, index)))))
    answer = _clean(_serialize(answer))
    instruction = "" if columns.instruction is None else _clean(cell_at(cells, columns.instruction))
    if text and instruction:
        example = Example(text, answer, prefix=instruction + "\n\n")
    else:
        example = Example(text or instruction, answer)
    if chat_columns == _NO_CHAT_COLUMNS or not example.prompt:
        return example
    chat = _with_context([{"role": "user", "content": example.prompt}], cells, chat_columns, need_answer=False)
    return replace(example, history=chat.history, chat=chat.chat)


def _chat_example(
    cells: Sequence[Any], answer: Any, columns: Columns, chat_columns: ChatColumns, text_name: str, need_answer: bool
) -> Example:
    """Read a row whose input is a list of messages. Its answer column, if it has one, continues the chat."""
    answer = _serialize(answer)
    messages = as_list(cell_at(cells, columns.text))
    if normalize_name(text_name) == "prompt" and columns.answer is not None:  # only the completion is trained
        messages = [message | {"weight": 0} if isinstance(message, dict) else message for message in messages]
    if is_chat(answer):
        messages += as_list(answer)
    elif reply := as_text(answer):
        messages.append({"role": "assistant", "content": reply})
    elif columns.answer is not None:  # the answer is missing, and no earlier reply may stand in for it
        need_answer = False
    return _with_context(messages, cells, chat_columns, need_answer) if messages else Example("")


def _with_context(messages: list[Any], cells: Sequence[Any], chat_columns: ChatColumns, need_answer: bool) -> Example:
    """Make an example of the messages, with the row's tools, and after its system prompt and history."""
    context = []
    if system := as_text(cell_at(cells, chat_columns.system)):
        context.append({"role": "system", "content": system})
    for exchange in as_list(cell_at(cells, chat_columns.history)):
        if isinstance(exchange, list) and len(exchange) == 2:
            context += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
        elif isinstance(exchange, dict):
            context.append(exchange)
        else:
            raise InvalidChatError("Its history must be a list of [question, answer] pairs. Fix it.")
    tools = cell_at(cells, chat_columns.tools)
    return example_from_messages([*context, *messages], need_answer=need_answer, tools=tools)


def _serialize(answer: Any) -> Any:
    """Convert a list of labels, or a dict, to its JSON text. Any other answer is returned as it is."""
    if (labels := list_items(answer)) is not None:
        return json.dumps([_clean(label) for label in labels], ensure_ascii=False) if labels else ""
    if isinstance(answer, dict):
        return json.dumps(answer, ensure_ascii=False, default=str)
    return answer


def _clean(cell: Any) -> str:
    text = as_text(cell)
    return "" if text in _FORMULA_ERRORS else text


def _clean_input(cell: Any) -> str:
    text = as_input(cell)
    return "" if text in _FORMULA_ERRORS else text
