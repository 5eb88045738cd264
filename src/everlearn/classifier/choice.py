"""Choosing the head that learns a task.

The labels of one head compete, so tasks that ask different questions about the same texts need different heads. Where
the labels, the column names and the inputs do not settle it, the user is asked.
"""

import logging
from collections.abc import Callable, Mapping, Sequence

from everlearn.backend.checks import mostly_same_rows
from everlearn.caller import argument
from everlearn.classifier.checks import similar_labels
from everlearn.classifier.history import ClassifierTask, current_rows, in_head, labels_of
from everlearn.classifier.ledger import LearnedRow
from everlearn.classifier.split_labels import shared_out
from everlearn.classifier.state import HeadState
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.column_names import ANSWER_NAMES, PLURAL_NAMES, column_hash
from everlearn.data.task import TaskSpec
from everlearn.errors import InputError

log = logging.getLogger(__name__)

_GENERIC_COLUMNS = frozenset(map(column_hash, (*ANSWER_NAMES, *PLURAL_NAMES, "column_2")))
_MAX_CORRECTED_SHARE = 0.2  # of the rows that two tasks share. If more have other labels, they answer another question
# Of `RidgeStatistics.distances`. Two samples of one data set are within 0.002, and halves of Yahoo's topics at 0.025.
_SAME_INPUTS_DISTANCE = 0.005


def choose_head(
    spec: TaskSpec,
    rows: Mapping[str, LearnedRow],
    statistics: RidgeStatistics,
    requested: str | None,
    history: Sequence[ClassifierTask],
    state_of: Callable[[int], HeadState],
) -> int | None:
    """Return the head that is to learn these rows, or None for a new one. `requested` is the user's `head` argument."""
    head_of = {task.spec.name: task.head for task in history}
    if spec.name in head_of or requested or not history:
        return head_of.get(spec.name) or head_of.get(requested or "")
    heads = {head: in_head(history, head) for head in head_of.values()}
    names = {head: tasks[0].spec.name for head, tasks in heads.items()}
    evidence = {
        head: _evidence(spec, tasks) for head, tasks in heads.items() if not _asks_another_question(spec, rows, tasks)
    }
    best = [head for head in evidence if evidence[head] == max(evidence.values())]
    best = [head for head in best if not _relabels_similar_inputs(statistics, shared_out(state_of(head).statistics))]
    if not best:
        log.warning(
            "%s seems to answer a different question from %s, so it gets its own head, and predict returns one "
            "answer for each head. If it is the same question, roll back and learn it with %s.",
            *(spec.name, " or ".join(names.values()), argument("head", next(iter(names.values())))),
        )
        return None
    if len(best) > 1 or _column_is_renamed(spec, heads[best[0]]):
        raise InputError(
            f"It is not clear whether {spec.name} asks the same question as "
            f"{' or '.join(names[head] for head in best)}. Give {argument('head')} with that task, or "
            f"{argument('head', spec.name)} for a new question.",
            argument="head",
        )
    if not any(evidence[best[0]]):
        log.warning(
            "%s shares no label or column name with %s, so its labels are assumed to be new answers to the same "
            "question. If it answers a different question, roll back and learn it with %s.",
            *(spec.name, names[best[0]], argument("head", spec.name)),
        )
    elif len(heads) > 1:
        log.info(
            "%s joins the head of %s. To choose another, roll back and give %s.",
            spec.name,
            names[best[0]],
            argument("head"),
        )
    return best[0]


def _evidence(spec: TaskSpec, tasks: Sequence[ClassifierTask]) -> tuple[int, bool]:
    """Rank a head by the labels that it shares, and then by its answer column, since any column may be "label"."""
    same_column = any(spec.columns and spec.columns[:1] == task.spec.columns[:1] for task in tasks)
    return len(labels_of(tasks).intersection(spec.labels or ())), same_column


def _asks_another_question(spec: TaskSpec, rows: Mapping[str, LearnedRow], tasks: Sequence[ClassifierTask]) -> bool:
    n_shared_labels, same_column = _evidence(spec, tasks)
    if not same_column and any(_are_columns_of_one_file(spec, task.spec) for task in tasks):
        return True
    if spec.multilabel and not n_shared_labels and not any(task.spec.multilabel for task in tasks):
        return True  # joining would turn all of that head's predictions into lists
    rows_by_task = list(current_rows(tasks).values())
    all_rows = {row_id: row for task_rows in rows_by_task for row_id, row in task_rows.items()}
    return any(_relabels(rows, old_rows) for old_rows in (*rows_by_task, all_rows))


def _are_columns_of_one_file(first: TaskSpec, second: TaskSpec) -> bool:
    """Return whether the answer column of one task was an unused column in the other's file."""
    return any(a.columns and a.columns[0] in b.columns[1:] for a, b in ((first, second), (second, first)))


def _relabels(rows: Mapping[str, LearnedRow], old_rows: Mapping[str, LearnedRow]) -> bool:
    """Return whether the same rows come with other labels. Rows that all get one label are a correction."""
    if not mostly_same_rows(rows, old_rows) or len({row.labels for row in rows.values()}) == 1:
        return False
    shared = rows.keys() & old_rows.keys()
    return sum(rows[row_id].labels != old_rows[row_id].labels for row_id in shared) > _MAX_CORRECTED_SHARE * len(shared)


def _relabels_similar_inputs(new: RidgeStatistics, old: RidgeStatistics) -> bool:
    """Return whether only new labels come, on inputs like the head's. A single new label is just a duplicate."""
    if len(new.labels) < 2 or not old.labels or not set(new.labels).isdisjoint(old.labels):
        return False
    # Any two large sets of labels have nearly the same mean input, so most labels must have a close match too.
    has_same_mean = float(new.pooled().distances(old.pooled())) < _SAME_INPUTS_DISTANCE
    return has_same_mean and 2 * len(similar_labels(new, old)) > len(new.labels)


def _column_is_renamed(spec: TaskSpec, tasks: Sequence[ClassifierTask]) -> bool:
    """Return whether the answer column has a specific name, such as "urgent", and the head's has another one."""
    old_names = {task.spec.columns[0] for task in tasks if task.spec.columns}
    if not spec.columns or spec.columns[0] in old_names | _GENERIC_COLUMNS:
        return False
    return bool(old_names - _GENERIC_COLUMNS)
