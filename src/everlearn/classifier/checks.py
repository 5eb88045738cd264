"""Checks on a classifier's new rows: what it cannot learn, and what the user should be warned of."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from everlearn.backend.checks import check_readable
from everlearn.caller import argument
from everlearn.classifier.drift import (
    Disagreements,
    warn_of_contradictions,
    warn_of_duplicate_labels,
    warn_of_fading_labels,
)
from everlearn.classifier.errors import free_text_error
from everlearn.classifier.history import ClassifierTask, current_rows
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.split_labels import all_candidates, shared_out
from everlearn.classifier.state import HeadState
from everlearn.classifier.statistics import Labels, RidgeStatistics
from everlearn.data.language import non_english_share
from everlearn.data.phrases import quoted
from everlearn.data.task import Task
from everlearn.errors import InputError
from everlearn.models.sentence import ENGLISH_ENCODERS, MULTILINGUAL

log = logging.getLogger(__name__)

# Of `RidgeStatistics.distances`. Two halves of a CLINC150 label are within 0.03, and its nearest labels are at 0.11.
_DUPLICATE_DISTANCE = 0.08
_MIN_ROWS = 5  # of a label, for its mean to say anything
_NON_ENGLISH_WARNING, _NON_ENGLISH_ERROR = 0.1, 0.3  # shares of a task's inputs


def as_labelled(task: Task) -> Task:
    """Raise for free text. A benchmark's recurring answers become labels, and its rows lose their prompt."""
    if task.spec.labels is None and not (task.published and task.classes):
        raise free_text_error(task.name)
    if not task.published:
        return task
    train, test = ([replace(row, prefix="", suffix="") for row in rows] for rows in (task.train, task.test))
    spec = replace(task.spec, labels=tuple(sorted(task.classes)), prefix="", suffix="")
    return replace(task, spec=spec, train=train, test=test, published=False)


def check_inputs(task: Task, model: ClassifierModel) -> None:
    """Raise if the encoder cannot read many of the inputs, and warn if it cannot read some."""
    encoder, texts = model.encoder.name, [row.prompt for row in (*task.train, *task.test)]
    advice = f"Make a learner with an encoder of their language, such as {argument('model', MULTILINGUAL)}."
    check_readable([*task.train, *task.test], model.cannot_read, reader=encoder, task=task.name, advice=advice)
    if encoder in ENGLISH_ENCODERS and (share := non_english_share(texts)) > _NON_ENGLISH_WARNING:
        problem = (
            f"{encoder} reads only English, and {share:.0%} of the inputs of {task.name} do not look like English."
        )
        if share > _NON_ENGLISH_ERROR:
            raise InputError(f"{problem} {advice}", argument="model")
        log.warning("%s", problem)
    model.warn_of_truncation([*task.train, *task.test], texts)
    if task.spec.instruction:
        log.warning("The method analytic ignores the instruction.")


def warn_of_conflicts(
    model: ClassifierModel,
    task: ClassifierTask,
    update: RidgeStatistics,
    new_vectors: Mapping[str, Tensor],
    before: HeadState,
    after: HeadState,
    earlier: Sequence[ClassifierTask],
) -> None:
    """Warn about labels that conflict with or duplicate those of the head's `earlier` stages.

    `new_vectors` are those of a sample of the rows that the task did not have before, by id.
    """
    name, learned = task.spec.name, task.ledger.learned
    if task.spec.multilabel and before.head and not before.head.multilabel:
        log.warning("%s has several labels a row, so from now on its head predicts a list of labels.", name)
    for other, rows in current_rows(earlier).items():
        count = sum(not _may_be(rows.get(row_id, row).labels, row.labels) for row_id, row in learned.items())
        if count and other != name and task.half_life is None:  # under a half-life, the newer label wins
            log.warning(
                "%s learned %d of these rows with other labels, and both the old and the new labels now count. To "
                "correct them, roll back and learn them with %s.",
                *(other, count, argument("name", other)),
            )
    old = shared_out(before.statistics)
    duplicates = similar_labels(update.without(set(old.labels)), old)
    ids = [row_id for row_id in new_vectors if len(learned[row_id].labels) == 1]
    if ids and before.head and not before.head.multilabel:
        vectors, labels = torch.stack([new_vectors[row_id] for row_id in ids]), [learned[i].labels[0] for i in ids]
        disagreements = Disagreements(model, before.head, vectors, labels)
        duplicates |= disagreements.renamed_labels()
        warn_of_contradictions(disagreements.contradictions(), is_fading=task.half_life is not None)
    warn_of_duplicate_labels(duplicates)
    if task.half_life is not None and new_vectors:
        warn_of_fading_labels(sorted(set(old.labels).difference(task.spec.labels or ())))
    if emptied := sorted(set(old.labels).difference(shared_out(after.statistics).labels)):
        log.warning("No row has these labels any longer, so they will no longer be predicted: %s.", quoted(emptied, 5))


def _may_be(old: Labels, new: Labels) -> bool:
    """Return whether a row's old labels are the new ones, or a split label that they are a part of."""
    return old == new or (len(old) == len(new) and all_candidates(old).issuperset(new))


def similar_labels(new: RidgeStatistics, old: RidgeStatistics) -> dict[str, str]:
    """Map each new label whose inputs cannot be told from those of an old label to that label."""
    new, old = _without_rare_labels(new), _without_rare_labels(old)
    if not (new.labels and old.labels):
        return {}
    distances, nearest = new.distances(old).min(dim=1)
    return {
        label: old.labels[index]
        for label, distance, index in zip(new.labels, distances.tolist(), nearest.tolist(), strict=True)
        if distance < _DUPLICATE_DISTANCE
    }


def _without_rare_labels(statistics: RidgeStatistics) -> RidgeStatistics:
    counts = zip(statistics.labels, statistics.counts.tolist(), strict=True)
    return statistics.without({label for label, count in counts if count < _MIN_ROWS})


def warn_of_weak_head(task: ClassifierTask, state: HeadState) -> None:
    """Warn if the head has too few labels or rows for its confidences to mean much."""
    if len(labels := shared_out(state.statistics).labels) == 1 and not task.spec.multilabel:
        log.warning("There is only one label so far, so every answer is %s, with a confidence of 1.", labels[0])
    if state.head and len(state.head.familiarities) < 3:
        log.warning(
            "There are too few rows to calibrate on, so confidences are rough and no input is treated as out of scope."
        )
