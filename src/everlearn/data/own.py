"""A task made of a user's own rows."""

import logging
from typing import Any

from everlearn.data.reading import Dataset, Reading, read_examples
from everlearn.data.splits import development_split, held_out_count, set_aside, warn_of_overlap
from everlearn.data.task import Example, Task, TaskSpec, hold_out, sample
from everlearn.errors import InputError
from everlearn.metrics.answers import check_metric

log = logging.getLogger(__name__)

_AUTOMATIC = Reading()


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"A task's name must be printable text on one line, such as billing, not {name!r}.")


def default_metric(labels: object) -> str:
    return "accuracy" if labels else "text_overlap"


def own_task(
    name: str,
    train: Any,
    test: Any = None,
    *,
    reading: Reading = _AUTOMATIC,
    instruction: str | None = None,
    metric: str | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
    dev: bool = False,
) -> Task:
    """Read and check a task. `train` and `test` are any source that `read_examples` takes.

    Without `test`, some training rows are held out in its place. With `dev`, the task is scored on a further
    split of the training rows, and the test rows play no part.
    """
    check_name(name)
    if metric is not None:
        check_metric(metric)
    dataset = _read(name, train, reading)
    labels = tuple(dataset.labels) if dataset.labels else None
    rows = list(dataset.examples)
    if len(rows) < 2:
        raise InputError(f"The task {name!r} has too few rows to learn from: {len(rows)}. Add more rows.")
    if test is None:
        rows, scored = set_aside(name, rows)
        log.info("%s: no test rows given, so %d of %d are held out.", name, len(scored), len(dataset.examples))
    elif not dev:
        scored = list(_read(f"{name} (test)", test, reading).examples)
    if dev:
        rows, scored = development_split(name, rows, train_size, test_size)
    else:
        rows, scored = sample(rows, train_size), sample(scored, test_size)
    warn_of_overlap(name, rows, scored)
    if labels:
        _warn_of_unseen_labels(name, rows, scored)
    metric = metric or default_metric(labels)
    spec = TaskSpec(name=name, metric=metric, labels=labels, instruction=instruction)
    return Task(spec=spec, train=rows, test=scored)


def reread_test(source: Any, reading: Reading, *, held_out: bool, test_size: int | None) -> list[Example]:
    """The test rows that `own_task` gave. `source` is its test, or its train if they were `held_out`."""
    rows = read_examples(source, reading).examples
    return sample(hold_out(rows, held_out_count(len(rows)))[1] if held_out else rows, test_size)


def _read(name: str, source: Any, reading: Reading) -> Dataset:
    dataset = read_examples(source, reading)
    for note in dataset.notes:
        log.warning("%s: %s", name, note)
    return dataset


def _warn_of_unseen_labels(name: str, train: list[Example], test: list[Example]) -> None:
    unseen = sorted({row.answer for row in test} - {row.answer for row in train})
    if unseen:
        shown = ", ".join(map(repr, unseen[:5])) + (f" and {len(unseen) - 5} more" if unseen[5:] else "")
        log.warning("%s: no training row has these labels of the test rows: %s.", name, shown)
