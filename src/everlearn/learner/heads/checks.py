"""What a head cannot learn, and what a stage should be warned of."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from torch.nn.functional import normalize

from everlearn.classifier.errors import free_text_error
from everlearn.classifier.head import Head
from everlearn.classifier.model import Analytic
from everlearn.classifier.predictor import Classifier
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.language import non_english_share
from everlearn.data.task import Task
from everlearn.errors import InputError
from everlearn.learner.heads.solving import Solved
from everlearn.learner.history import LearnedTask, live_rows
from everlearn.models.sentence import ENGLISH_ENCODERS, MULTILINGUAL

log = logging.getLogger(__name__)

_ALIKE = 0.08  # of `Sums.distances`. Two halves of a CLINC150 label are within 0.03, and its nearest labels at 0.11
_SURE = 0.9  # confidence
_FEWEST, _MOST_NAMED = 5, 5  # rows of a label for its distances to mean anything, and pairs
_UNREADABLE, _FOREIGN = 0.1, 0.3  # shares of a task's rows past which it is refused


def labelled(task: Task) -> Task:
    """A benchmark's recurring answers become labels, and its rows lose the prompt that a language model needs."""
    if task.spec.labels is None and not (task.published and task.classes):
        raise free_text_error(task.name)
    if not task.published:
        return task
    train, test = ([replace(row, prefix="", suffix="") for row in rows] for rows in (task.train, task.test))
    spec = replace(task.spec, labels=tuple(sorted(task.classes)), prefix="", suffix="")
    return replace(task, spec=spec, train=train, test=test, published=False)


def check_labelled(task: Task, classifier: Classifier) -> None:
    encoder, texts = classifier.method.encoder, [row.prompt for row in (*task.train, *task.test)]
    way_out = f"Make a learner with an encoder of their language, such as --model {MULTILINGUAL}."
    if unreadable := sum(map(classifier.cannot_read, texts)):
        problem = f"{encoder.name} cannot read {unreadable} of the {len(texts)} inputs of {task.name}."
        if unreadable > _UNREADABLE * len(texts):
            raise InputError(f"{problem} {way_out}")
        log.warning("%s", problem)
    if encoder.name in ENGLISH_ENCODERS and (share := non_english_share(texts)) > _UNREADABLE:
        problem = f"{encoder.name} reads only English, and {share:.0%} of the inputs of {task.name} seem not to be."
        if share > _FOREIGN:
            raise InputError(f"{problem} {way_out}")
        log.warning("%s", problem)
    classifier.warn_of_long(texts)
    if task.spec.instruction:
        log.warning("analytic has no use for an instruction.")


def warn_of_contradiction(method: Analytic, added: RidgeStatistics, before: Head) -> None:
    """Warn where the new rows of an old label are typical of another. A few test rows may not show that for months."""
    if before.multilabel:
        return
    means = normalize(added.vectors).float()
    choices = before.choose(before(means, method.lift(means)).probabilities)
    pairs = [
        f"{label!r} like {given[0]!r}"
        for label, count, (given, confidence) in zip(added.labels, added.counts.tolist(), choices, strict=True)
        if label in before.labels and count >= _FEWEST and given != [label] and confidence >= _SURE
    ]
    if pairs:
        log.warning(
            "The new rows of a label look like the old rows of another: %s. If they are mislabelled, roll back.",
            ", ".join(pairs[:_MOST_NAMED]),
        )


def warn_of_overlap(new: LearnedTask, change: RidgeStatistics, before: Solved, stages: Sequence[LearnedTask]) -> None:
    """Of what the head's earlier `stages` hold that the new one goes against, or doubles."""
    if new.spec.multilabel and before.head and not before.head.multilabel:
        log.warning(
            "%s has several labels a row, so from now on every prediction of its head is a list.", new.spec.name
        )
    for name, rows in live_rows(stages).items():
        differing = sum(id in rows and rows[id].labels != row.labels for id, row in new.rows.learned.items())
        if differing and name != new.spec.name:
            log.warning(
                "%s learned %d of these rows with other labels, and both count. To correct them, roll back and learn "
                "them with --name %s.",
                *(name, differing, name),
            )
    ours, theirs = (
        sums.without({label for label, count in zip(sums.labels, sums.counts.tolist(), strict=True) if count < _FEWEST})
        for sums in (change.without(set(before.sums.labels)), before.sums)
    )
    if not (ours.labels and theirs.labels):
        return
    nearest = ours.distances(theirs).min(dim=1)
    pairs = [
        f"{label!r} like {theirs.labels[index]!r}"
        for label, distance, index in zip(ours.labels, nearest.values.tolist(), nearest.indices.tolist(), strict=True)
        if distance < _ALIKE
    ]
    if pairs:
        log.warning(
            "The rows of a new label look like those of an old one: %s%s. If they are one label, roll back and "
            "use the old name. If the new one takes its place, use `forget --label` on the old.",
            *(", ".join(pairs[:_MOST_NAMED]), f", and {len(pairs) - _MOST_NAMED} more" * (len(pairs) > _MOST_NAMED)),
        )
