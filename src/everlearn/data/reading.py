"""Examples from files as people have them. Every form of the same data reads the same, or says why not."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from everlearn.data.cells import as_text, cell_at, is_empty
from everlearn.data.column_names import normalize_name
from everlearn.data.examples import chat_columns, prodigy
from everlearn.data.examples.answers import find_lists, settle_labels, whole_labels
from everlearn.data.examples.chat import OddChatError, items
from everlearn.data.examples.chat_columns import ChatColumns
from everlearn.data.examples.columns import Columns, choose, holds_chats, is_chat
from everlearn.data.examples.label_lists import listed
from everlearn.data.indents import answer_indent, as_input
from everlearn.data.limits import MAX_ROWS
from everlearn.data.options import DEFAULT_READING, ReadOptions
from everlearn.data.phrases import numbered, quoted
from everlearn.data.readers.decoding import decode, read_bytes
from everlearn.data.readers.delimited import check_widths
from everlearn.data.readers.json_limits import JsonCounter
from everlearn.data.readers.label_studio import from_tasks, holds_tasks
from everlearn.data.readers.records import parse_json
from everlearn.data.readers.sources import read_table
from everlearn.data.table import Table
from everlearn.data.task import Example
from everlearn.errors import InputError

# A workbook holds these as cells with no value, and a CSV file saved from it spells them out.
_FORMULA_ERRORS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_PARTS_OF_INPUTS = ("subject", "title", "headline", "summary", "context", "passage")


@dataclass(frozen=True, kw_only=True)
class Dataset:
    examples: list[Example]
    skipped: int
    """Rows left out for lack of an input or an answer. Blank rows do not count."""
    labels: dict[str, int] | None
    """The rows of each label, sorted by label. None where the answers are free text."""
    multilabel: bool = False
    """Whether each answer is a `label_set`. Rows with no label are then kept, and `labels` counts single labels."""
    notes: list[str]
    """Each guess made and each row left out, for the caller to show. They quote no row."""
    joined: tuple[str, ...] = ()
    answer_and_unused_columns: tuple[str, ...] = ()
    """As in `Table`."""
    how: dict[str, str]
    """The format, encoding, separator, sheet, split and columns, as far as they apply."""

    @property
    def replies(self) -> int:
        """The answers that will be trained on."""
        return len(self.examples) if self.labels is not None else sum(len(one.replies()) for one in self.examples)

    def warn(self, name: str | None = None) -> None:
        """Log each note as a warning, after the `name` of the task if there is one."""
        for note in self.notes:
            logging.getLogger(__name__).warning("%s", f"{name}: {note}" if name else note)


def read_examples(
    source: Any,
    reading: ReadOptions = DEFAULT_READING,
    *,
    need_answers: bool = True,
    known: Collection[str] = (),
    multilabel: bool = False,
    joined: Sequence[Sequence[str]] = (),
) -> Dataset:
    """Read a path, `hf:NAME[:CONFIG]`, a list of dicts or Examples, a DataFrame or a `datasets.Dataset`.

    Without `need_answers` no row is left out, so that predictions line up with the rows.
    `known` are the labels that a learner already has: an answer that looks like one is given its spelling.
    With `multilabel` each answer is a `label_set`, even if no row has two labels.
    `joined` are lists of columns. The first that the file has is its input, unless `reading` names one.
    """
    with _naming(source):
        if isinstance(source, Iterator) and not hasattr(source, "read"):
            source = list(islice(source, MAX_ROWS + 1))
        if isinstance(source, list | tuple) and source and all(isinstance(one, Example) for one in source):
            table = Table(columns=[], rows=[], unit="example", how={"format": "examples"})
            return _dataset(table, dict(enumerate(source, 1)), reading, need_answers, known, multilabel)
        table = read_table(source, reading, need_answers)
        if holds_tasks(table):
            table = from_tasks(table, reading)
        if not table.rows or not table.columns:
            raise InputError(
                "It has no rows of data."
                + " There is only a header. If that is a row, give --no-header." * bool(table.columns)
            )
        names = set(map(normalize_name, table.columns))
        if usual := not reading.text_columns and next((some for some in joined if names.issuperset(some)), None):
            reading = replace(reading, text_column=list(usual))
        if (verdict := prodigy.find_verdicts(table)) is not None and (need_answers or "spans" not in names):
            reading = replace(reading, answer_column=prodigy.label_column(table, reading))
        columns = choose(table, reading, need_answers)
        if "separator" in table.how:
            check_widths(table)
        if verdict is not None and columns.answer is not None and need_answers:
            prodigy.apply_verdicts(table, verdict, columns.text, columns.answer, known)
            columns = replace(columns, verdict=verdict)
        _describe(table, columns, beside := chat_columns.find(table, columns), reading)
        return _dataset(
            table, _examples(table, columns, beside, need_answers), reading, need_answers, known, multilabel
        )


def read_records(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The objects in a JSON list or a JSON Lines file, with their keys and values as written."""
    with _naming(path):
        values, unit = parse_json(decode(read_bytes(Path(path), JsonCounter().feed), None, [])[0]), "Line"
        if len(values) == 1 and isinstance(values[0][1], list):
            values, unit = list(enumerate(values[0][1], 1)), "Record"
        for number, value in values:
            if not isinstance(value, dict):
                raise InputError(f"{unit} {number} is not a JSON object. Mend it.")
        return [value for _, value in values]


@contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        name = source if isinstance(source, str | os.PathLike) else "The data"
        raise InputError(f"{name}: {error}") from error.__cause__


def _describe(table: Table, columns: Columns, beside: ChatColumns, reading: ReadOptions) -> None:
    used = {role: place for role, place in (vars(columns) | vars(beside)).items() if isinstance(place, int)}
    table.how |= {f"{role} column": table.columns[place] for role, place in used.items()}
    table.how["text column"] += "".join(f" + {table.columns[place]}" for place in columns.more_text)
    if not reading.by_number:
        table.joined = tuple(
            normalize_name(table.columns[place]) for place in (columns.text, *columns.more_text) if columns.more_text
        )
        others = [place for place in range(len(table.columns)) if place not in columns.used]
        table.asked = tuple(
            normalize_name(table.columns[place])
            for place in [columns.answer, *others]
            if columns.answer is not None and place is not None
        )
    if columns.more_answers:
        table.notes.append(
            f"Read {len(columns.more_answers) + 1} columns named {quoted([table.how['answer column']])} as each "
            "row's labels. To read just one, give its number with --answer-column."
        )
    if unused := [place for place in range(len(table.columns)) if place not in (*used.values(), *columns.used)]:
        # With columns chosen by number, what was taken for their names may be a row's text.
        names = quoted(str(place + 1) if reading.by_number else table.columns[place] for place in unused)
        table.notes.append(f"Columns not used: {names}.")
        beside_text = [place for place in unused if normalize_name(table.columns[place]) in _PARTS_OF_INPUTS]
        if beside_text and not reading.text_columns and not holds_chats(table, columns.text):
            places = [*beside_text, columns.text]
            flags = " ".join(f"--text-column {quoted([table.columns[place]])}" for place in places)
            table.notes.append(f"If more than one column bears on the answer, give {flags}.")
    for name in ("sheet", "split"):
        if getattr(reading, name) is not None and name not in table.how:
            table.notes.append(f"Read all of it: it has no {name}s for --{name} to choose from.")


def _examples(table: Table, columns: Columns, beside: ChatColumns, need_answers: bool) -> dict[int, Example]:
    """An example for each row, by its number."""
    examples, blank, places, text_name = {}, [], astuple(beside), table.columns[columns.text]
    has_more, has_verdicts = beside != ChatColumns(), need_answers and columns.verdict is not None
    for number, cells in table.rows:
        if need_answers and all(map(is_empty, cells)):
            blank.append(number)
            continue
        try:
            answer = _answer_cell(cells, columns)
            table.has_lists |= bool(listed(answer))
            more = [cell_at(cells, place) for place in places] if has_more else None
            examples[number] = example = _example(cells, answer, columns, text_name, more, need_answers)
            if example.answer and not example.chat.later and (indent := answer_indent(answer, example.prompt)):
                table.indents[number] = indent
            if has_verdicts and _value(cell_at(cells, columns.verdict)).lower() == "false":
                table.unusable[number] = "marked as a bad answer"
        except InputError as error:
            if not (need_answers and isinstance(error, OddChatError)):
                raise InputError(f"{table.unit.capitalize()} {number}: {error}") from None
            examples[number], table.unusable[number] = Example(""), str(error).removesuffix(".")
    if blank:
        table.notes.append(f"Passed over blank {numbered(table.unit, blank)}.")
    return examples


def _example(
    cells: Sequence[Any], answer: Any, columns: Columns, text_name: str, beside: Sequence[Any] | None, need_answer: bool
) -> Example:
    text = cell_at(cells, columns.text)
    if (labels := listed(answer)) is not None:
        answer = json.dumps([_value(label) for label in labels], ensure_ascii=False) if labels else ""
    elif isinstance(answer, dict):
        answer = json.dumps(answer, ensure_ascii=False, default=str)
    if is_chat(text_name, text) and not columns.more_text:
        turns = items(text)
        if normalize_name(text_name) == "prompt" and columns.answer is not None:  # only its completion is trained
            turns = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in turns]
        if is_chat("", answer):
            turns += items(answer)
        elif answer := as_text(answer):
            turns.append({"role": "assistant", "content": answer})
        elif columns.answer is not None:  # no earlier reply stands in for a missing answer
            need_answer = False
        return chat_columns.as_chat(turns, beside or [""] * 3, need_answer) if turns else Example("")
    text, answer = _input(text), _value(answer)
    instruction = "" if columns.instruction is None else _value(cell_at(cells, columns.instruction))
    for place in columns.more_text:
        text = "\n".join(filter(None, (text.rstrip(), _input(cell_at(cells, place)))))
    example = (
        Example(text, answer, prefix=instruction + "\n\n")
        if text and instruction
        else Example(text or instruction, answer)
    )
    return chat_columns.with_turns(example, beside) if beside and example.prompt else example


def _answer_cell(cells: Sequence[Any], columns: Columns) -> Any:
    """Columns that share the answers' name hold a label each, and are read as one list."""
    if not columns.more_answers:
        return cell_at(cells, columns.answer)
    return list(filter(None, (_value(cell_at(cells, place)) for place in (columns.answer, *columns.more_answers))))


def _input(cell: Any) -> str:
    return "" if (text := as_input(cell)) in _FORMULA_ERRORS else text


def _value(cell: Any) -> str:
    return "" if (text := as_text(cell)) in _FORMULA_ERRORS else text


def _dataset(
    table: Table,
    examples: dict[int, Example],
    reading: ReadOptions,
    need_answers: bool,
    known: Collection[str],
    multilabel: bool,
) -> Dataset:
    asked = {number: example for number, example in examples.items() if example.prompt and number not in table.unusable}
    lists = find_lists(table, asked, reading, known, multilabel) if need_answers else None
    multilabel = lists is not None and (multilabel or any(len(set(labels)) > 1 for labels in lists.values()))
    lacking = defaultdict(list)
    for number, example in examples.items():
        if number in table.unusable:
            lacking[table.unusable[number]].append(number)
        elif not example.prompt:
            lacking["no input"].append(number)
        elif need_answers and (
            number in table.unanswered or not (multilabel or (lists[example.answer] if lists else example.answer))
        ):
            lacking["no answer"].append(number)
    skipped, labels = 0, None
    for what, numbers in lacking.items():
        table.notes.append(f"{'Skipped' if need_answers else 'Kept'} {numbered(table.unit, numbers)}: {what}.")
    if need_answers:
        for number in (number for numbers in lacking.values() for number in numbers):
            del examples[number]
            skipped += 1
        if not examples:
            raise InputError(
                " ".join(["No row has both an input and an answer.", *table.notes])
                + " Fill them in, or choose other columns with --text-column and --answer-column."
            )
        labelled = reading.answers == "labels" or not any(
            one.chat.tools or one.chat.later or one.chat.reasoning for one in examples.values()
        )
        if lists := lists or (whole_labels(table, examples, reading, known) if labelled else None):
            labels = settle_labels(table, examples, lists, reading, known, multilabel)
    if labels is None:
        for number in table.indents.keys() & examples.keys():
            examples[number] = replace(examples[number], answer=table.indents[number] + examples[number].answer)
    rows = list(examples.values())
    return Dataset(
        examples=rows,
        skipped=skipped,
        labels=labels,
        multilabel=multilabel,
        notes=table.notes,
        how=table.how,
        joined=table.joined,
        answer_and_unused_columns=table.asked,
    )
