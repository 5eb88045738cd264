"""Label Studio's tasks: fields under `data`, and what people chose under `annotations`."""

from collections.abc import Mapping
from typing import Any

from everlearn.data.column_names import TEXT_NAMES, normalize_name
from everlearn.data.examples.labels import folded
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import numbered, quoted
from everlearn.data.readers.records import from_items
from everlearn.data.table import Table
from everlearn.errors import InputError


def holds_tasks(table: Table) -> bool:
    if not {"data", "annotations"} <= set(table.columns) or any(
        normalize_name(name) in TEXT_NAMES for name in table.columns
    ):
        return False
    return all(isinstance(_task(table, cells).get("data"), Mapping) for _, cells in table.rows)


def from_tasks(tasks: Table, reading: ReadOptions) -> Table:
    """A column for each field and each question. A model's predictions are no answers."""
    verdicts = {}
    for number, cells in tasks.rows:
        try:
            verdicts[number] = _verdicts(_task(tasks, cells).get("annotations") or [])
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{tasks.unit.capitalize()} {number} has annotations unlike Label Studio's. Export it again as JSON."
            ) from None
    questions = list(dict.fromkeys(name for some in verdicts.values() for verdict in some for name in verdict))
    if len(questions) > 1 and reading.answer_column is None:
        raise InputError(f"It answers the questions {quoted(questions)}. Choose one with --answer-column.")
    name = reading.answer_column or "label"
    only = questions[0] if len(questions) == 1 and name == "label" else None
    question = next((one for one in questions if one == _key(name)), only)
    chosen = {number: {verdict.get(question or "", ()) for verdict in some} for number, some in verdicts.items()}
    records = []
    for number, cells in tasks.rows:
        fields = dict(_task(tasks, cells)["data"])
        if question:  # a label that was imported with the text gives way to the annotation
            fields = {key: cell for key, cell in fields.items() if normalize_name(key) != normalize_name(name)}
            fields[name] = next(iter(chosen[number])) if len(chosen[number]) == 1 else None
        records.append((number, fields))
    table = from_items(records, reading, tasks.unit)
    table.how, table.notes = tasks.how | {"format": "Label Studio"}, tasks.notes
    if question:
        table.unanswered = {number for number, answers in chosen.items() if len(answers) != 1}
        if disputed := [number for number, answers in chosen.items() if len(answers) > 1]:
            table.notes.append(
                f"The annotations disagree on {numbered(tasks.unit, disputed)}. Mark one as ground truth to use it."
            )
    return table


def _task(table: Table, cells: Any) -> dict[str, Any]:
    return dict(zip(table.columns, cells, strict=False))


def _verdicts(annotations: Any) -> list[dict[str, tuple[str, ...]]]:
    """For each annotation that counts, its labels by question."""
    done = [one for one in annotations if not one.get("was_cancelled")]
    return [
        {_key(result["from_name"]): labels for result in one["result"] if (labels := _labels(result.get("value", {})))}
        for one in [one for one in done if one.get("ground_truth")] or done
    ]


def _key(question: Any) -> str:
    return normalize_name(folded(str(question)))


def _labels(value: Mapping[str, Any]) -> tuple[str, ...]:
    if "start" in value:  # about a span, not the whole text
        return ()
    picks = [*value.get("choices", ()), *value.get("taxonomy", ())]
    return tuple(sorted("/".join(pick) if isinstance(pick, list) else str(pick) for pick in picks))
