"""Reads Label Studio's JSON export. Each record has its fields under `data` and its choices under `annotations`."""

from collections.abc import Mapping
from typing import Any

from everlearn.caller import argument
from everlearn.data.cells import cell_at, normalized
from everlearn.data.column_names import TEXT_NAMES, normalize_name
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered, quoted
from everlearn.data.readers.records import table_from_records
from everlearn.data.table import Table
from everlearn.errors import InputError

_Annotation = dict[str, tuple[str, ...]]
"""The labels that one annotator chose, by question. A question is what Label Studio calls `from_name`."""


def is_label_studio(table: Table) -> bool:
    if "data" not in table.columns or "annotations" not in table.columns:
        return False
    if any(normalize_name(name) in TEXT_NAMES for name in table.columns):
        return False
    data_column = table.columns.index("data")
    return all(isinstance(cell_at(cells, data_column), Mapping) for _, cells in table.rows)


def read_label_studio(export: Table, reading: ReadOptions) -> Table:
    """Flatten the export to a column for each field, and one for the chosen labels. Model predictions are ignored."""
    annotations = _annotations_by_row(export)
    answer_column = reading.answer_column or "label"
    question = _choose_question(annotations, reading)
    data_column = export.columns.index("data")
    records, unannotated, disputed = [], set(), []
    for number, cells in export.rows:
        record = dict(cells[data_column])
        if question:
            # The annotation replaces any label that was imported with the text.
            record = {key: cell for key, cell in record.items() if normalize_name(key) != normalize_name(answer_column)}
            opinions = {annotation.get(question, ()) for annotation in annotations[number]}
            if len(opinions) != 1:
                unannotated.add(number)
            if len(opinions) > 1:
                disputed.append(number)
            record[answer_column] = None if number in unannotated else opinions.pop()
        records.append((number, record))

    table = table_from_records(records, reading, export.unit)
    table.details = export.details | {"format": "Label Studio"}
    table.notes, table.unannotated = export.notes, unannotated
    if disputed:
        table.notes.append(
            f"The annotations disagree on {numbered(export.unit, disputed)}. Mark one as ground truth to use it."
        )
    return table


def _annotations_by_row(export: Table) -> dict[int, list[_Annotation]]:
    """Return each row's annotations, without cancelled ones. Those marked as ground truth overrule the rest."""
    column = export.columns.index("annotations")
    by_row = {}
    for number, cells in export.rows:
        try:
            completed = [entry for entry in cell_at(cells, column) or [] if not entry.get("was_cancelled")]
            ground_truth = [entry for entry in completed if entry.get("ground_truth")]
            by_row[number] = [_parse_annotation(entry["result"]) for entry in ground_truth or completed]
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{export.unit.capitalize()} {number} has annotations that are not in Label Studio's format. Export "
                "it again as JSON."
            ) from None
    return by_row


def _parse_annotation(results: list[Any]) -> _Annotation:
    annotation = {}
    for result in results:
        value = result.get("value", {})
        if "start" in value:  # it is about a span, and not the whole text
            continue
        choices = [*value.get("choices", ()), *value.get("taxonomy", ())]
        if labels := sorted("/".join(choice) if isinstance(choice, list) else str(choice) for choice in choices):
            annotation[_normalize_question(result["from_name"])] = tuple(labels)
    return annotation


def _choose_question(annotations: Mapping[int, list[_Annotation]], reading: ReadOptions) -> str | None:
    """Return the question to take answers from, or None if the answers are an ordinary field under `data`."""
    questions = list(dict.fromkeys(name for row in annotations.values() for annotation in row for name in annotation))
    if len(questions) > 1 and reading.answer_column is None:
        raise InputError(
            f"It answers the questions {quoted(questions)}. Choose one with {argument('answer_column')}.",
            argument="answer_column",
        )
    requested = reading.answer_column or "label"
    if _normalize_question(requested) in questions:
        return _normalize_question(requested)
    return questions[0] if len(questions) == 1 and requested == "label" else None


def _normalize_question(name: Any) -> str:
    return normalize_name(normalized("NFKC", str(name)))
