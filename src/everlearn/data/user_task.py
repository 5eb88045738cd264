"""Step 3 of reading: from a user's examples to a task, with a `TaskSpec` that describes them."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from everlearn.caller import argument
from everlearn.console import is_printable
from everlearn.data.column_names import column_hash
from everlearn.data.keys import choose_numbers
from everlearn.data.message import last_message, split_sentences
from everlearn.data.options import DEFAULT_READING, ReadOptions
from everlearn.data.reading import Dataset, read_examples
from everlearn.data.task import Example, TaskSpec, joined_columns, known_labels, label_set
from everlearn.data.wrapping import without_quotation
from everlearn.errors import InputError
from everlearn.metrics.answers import check_metric, detect_structured_metric

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskRows:
    """A task as it was read, before `splits.split_task` holds out any row."""

    spec: TaskSpec
    examples: Sequence[Example]
    test: Sequence[Example]
    """The test rows that the user supplied, if any."""


def read_task(
    name: str,
    train: Any,
    test: Any = None,
    *,
    reading: ReadOptions = DEFAULT_READING,
    instruction: str | None = None,
    metric: str | None = None,
    earlier: Mapping[str, TaskSpec] | None = None,
    allow_multilabel: bool = False,
    inherit_history: bool = False,
    record_unused_columns: bool = False,
) -> TaskRows:
    """Read a task's rows from any sources that `read_examples` accepts, and describe them.

    `earlier` holds the tasks learned so far, whose labels keep their spelling. A task that is learned again keeps its
    kind of answer, its metric and its instruction. With `inherit_history`, it also keeps using a chat's earlier
    turns if it did before, as it must where new rows are added to the features of old ones. Without
    `record_unused_columns`, `TaskSpec.columns` has only the answer column.
    """
    check_name(name)
    if metric is not None:
        check_metric(metric)
    specs = list((earlier or {}).values())
    previous = (earlier or {}).get(name)
    if previous:  # a repeated call is recognised by its rows, so another task's choice of column must not change them
        others = (replace(spec, joined=spec.joined if len(spec.joined) > 1 else (), columns=()) for spec in specs)
        specs = [*others, previous]
    if previous and previous.labels is None:
        reading = replace(reading, answers="text")

    was_multilabel = allow_multilabel and previous is not None and previous.multilabel
    dataset = read_dataset(train, reading, specs, allow_multilabel=allow_multilabel, multilabel=was_multilabel)
    dataset.warn(name)
    examples, labels, multilabel = dataset.examples, _labels(dataset, previous), dataset.multilabel
    if len(examples) < 2 and not previous:
        raise InputError(f"The task {name!r} has too few rows to learn from: {len(examples)}. Add more rows.")

    columns = tuple(map(column_hash, dataset.answer_and_unused_columns))
    test_examples = []
    if test is not None:
        specs = [replace(spec, columns=()) for spec in specs]
        specs.append(TaskSpec(name=name, labels=labels, joined=dataset.joined, columns=columns))
        test_set = read_dataset(test, reading, specs, allow_multilabel=allow_multilabel, multilabel=multilabel)
        test_set.warn(f"{name} (test)")
        test_examples = test_set.examples
        if test_set.multilabel and not multilabel:
            examples, multilabel = [replace(row, answer=label_set([row.answer])) for row in examples], True

    if metric is None and previous and previous.multilabel == multilabel:
        metric = previous.metric
    spec = TaskSpec(
        name=name,
        metric=metric or default_metric(examples, labels, multilabel),
        labels=labels if labels or multilabel else None,
        multilabel=multilabel,
        instruction=instruction or (previous.instruction if previous else None),
        joined=dataset.joined,
        columns=columns if record_unused_columns else columns[:1],
        numbers=previous.numbers if previous else choose_numbers(examples, bool(labels)),
    )
    spec = with_input_traits(spec, examples)
    if previous and previous.thinks:
        spec = replace(spec, thinks=True)
    if previous and previous.history and inherit_history:
        spec = replace(spec, history=True)
    return TaskRows(spec, examples, test_examples)


def read_dataset(
    source: Any,
    reading: ReadOptions,
    specs: Collection[TaskSpec],
    *,
    allow_multilabel: bool = False,
    multilabel: bool = False,
) -> Dataset:
    """Read rows with answers for a learner that already has the tasks `specs`. A `Dataset` is returned as it is.

    Without `allow_multilabel`, rows with several labels are rejected, and no separator between labels is guessed.
    With `multilabel`, each answer is read as a set of labels, even if no row has two.
    """
    if isinstance(source, Dataset):
        return source
    if not allow_multilabel and reading.label_separator is None:
        reading = replace(reading, label_separator="none")
    dataset = read_examples(
        source,
        reading,
        known=known_labels(specs),
        multilabel=multilabel,
        joined=joined_columns(specs),
        learned_columns={spec.columns[0] for spec in specs if spec.columns},
    )
    if dataset.multilabel and not allow_multilabel:
        raise InputError(
            "These rows have several labels, which only the method analytic can give. "
            f"Learn them in a new folder, with no {argument('model')} and no {argument('method')}."
        )
    return dataset


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip() or not is_printable(name):
        raise InputError(
            f"A task's name must be printable text on one line, such as billing, not {name!r}.", argument="name"
        )


def default_metric(examples: Sequence[Example], labels: Collection[str] | None, multilabel: bool = False) -> str:
    if multilabel:
        return "f1"
    if labels:
        return "accuracy"
    return detect_structured_metric([row.answer for row in examples]) or "text_overlap"


def _labels(dataset: Dataset, previous: TaskSpec | None) -> tuple[str, ...]:
    """Return the sorted labels of the rows, or nothing for free text. A task that had labels must still have them."""
    if dataset.labels or dataset.multilabel or not (previous and previous.labels):
        return tuple(dataset.labels or ())
    answers = {row.answer for row in dataset.examples}
    if not answers.issubset(previous.labels):
        raise InputError(
            f"{previous.name} is a task of labels, and the new answers were read as free text. "
            f"If they are labels, give {argument('answers', 'labels')}; if not, use another {argument('name')}.",
            argument="answers",
        )
    return tuple(sorted(answers))


def with_input_traits(spec: TaskSpec, examples: Sequence[Example]) -> TaskSpec:
    """Record what the inputs look like, which decides how an input is cleaned up at prediction time."""
    messages = [last_message(row) for row in examples]
    n_upper_case = sum(row.text.isupper() for row in examples)
    n_multi_sentence = sum(len(split_sentences(message)) > 1 for message in messages)
    n_quoting = sum(without_quotation(message.text) != message.text for message in messages)
    return replace(
        spec,
        history=len({row.history for row in examples}) > 1,
        capitals=0.1 <= n_upper_case / len(examples) <= 0.9,
        one_sentence=n_multi_sentence <= 0.02 * len(examples),
        quotations=n_quoting > 0.1 * len(examples),
        thinks=any(row.chat.reasoning for row in examples),
    )
