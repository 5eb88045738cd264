"""Which head learns a task. Labels compete within a head, so another question about the same texts needs its own."""

import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.column_names import ANSWER_NAMES, PLURAL_NAMES
from everlearn.data.task import TaskSpec, known_labels
from everlearn.data.user_task import column_hash
from everlearn.errors import InputError
from everlearn.learner.heads.ledger import LearnedRow
from everlearn.learner.heads.solving import Solved, kept_vectors, of_head
from everlearn.learner.history import LearnedTask, live_rows

log = logging.getLogger(__name__)

_CONTRADICTED = 0.2  # share of the common rows with other labels. Fewer are corrections, or disagreements
_CONFUSED = 0.6  # shares of each side's rows that are nearest a label of the other. They add up to 1 for like inputs
_SAME_INPUTS = 0.02  # squared distance of two sets' means, over their variance
_FEW_LABELS = 3
_USUAL = frozenset(map(column_hash, (*ANSWER_NAMES, *PLURAL_NAMES, "column_2")))
_FEWEST = 5  # vectors on a side


def likeliest_head(spec: TaskSpec, rows: Mapping[str, LearnedRow], history: Sequence[LearnedTask]) -> int | None:
    """By its labels, its columns and its rows' hashes, so before any is encoded. None is a new head."""
    stages = {one.rows.head: of_head(history, one.rows.head) for one in history}
    labels = {head: set(known_labels(one.spec for one in some)) for head, some in stages.items()}

    def evidence(head: int) -> tuple[bool, int]:
        same_column = any(spec.columns and spec.columns[:1] == one.spec.columns[:1] for one in stages[head])
        return same_column, len(labels[head].intersection(spec.labels or ()))

    def other_question(head: int) -> bool:
        same_column, common = evidence(head)
        specs = [one.spec for one in stages[head]]
        needs_lists = spec.multilabel and not common and not any(one.multilabel for one in specs)
        other_column = not same_column and any(_other_column(spec, one, len(labels[head])) for one in specs)
        return needs_lists or other_column or _contradicts(rows, stages[head])

    # Shared labels come first, since every file's column may be called "label".
    ranked = sorted(
        (head for head in stages if not other_question(head)),
        key=lambda head: (*evidence(head)[::-1], len(labels[head])),
        reverse=True,
    )
    if ranked[1:] and evidence(first := ranked[0]) == evidence(second := ranked[1]):
        far_more = (
            not evidence(first)[1] and len(spec.labels or ()) > 1 and len(labels[first]) > 2 * len(labels[second])
        )
        if not far_more:
            names = [stages[head][0].spec.name for head in sorted(ranked)]
            raise InputError(
                f"Nothing tells whether {spec.name} asks the same question as {' or '.join(names)}. "
                f"Give --head with that task, or --head {spec.name} for a new question."
            )
    return ranked[0] if ranked else None


def choose_head(
    new: LearnedTask,
    likeliest: int | None,
    change: RidgeStatistics,
    history: Sequence[LearnedTask],
    solved: Callable[[int], Solved],
) -> int:
    """The `likeliest`, unless that shares no label and takes the very same inputs."""
    name, stages = new.spec.name, of_head(history, likeliest or history[0].rows.head)
    first, shares = stages[0].spec.name, not set(change.labels).isdisjoint(known_labels(one.spec for one in stages))
    if likeliest and (shares or not _takes_the_same_inputs(new, change, stages, solved(likeliest).sums)):
        if len(stages) < len(history):
            log.info("%s joins the head of %s. To choose another, roll back and give --head.", name, first)
        return likeliest
    log.warning(
        "%s seems to ask another question than %s, so it gets a head of its own, and predict answers for each. "
        "If it is the same question, roll back and learn it with --head %s.",
        *(name, first, first),
    )
    return new.stage


def _other_column(ours: TaskSpec, theirs: TaskSpec, labels: int) -> bool:
    """One's file had both columns. Or the head has so few `labels`, such as yes and no, that only a name tells."""
    if not (ours.columns and theirs.columns):
        return False
    both = ours.columns[0] in theirs.columns[1:] or theirs.columns[0] in ours.columns[1:]
    return both or (labels <= _FEW_LABELS and _USUAL.isdisjoint([ours.columns[0], theirs.columns[0]]))


def _contradicts(ours: Mapping[str, LearnedRow], stages: Sequence[LearnedTask]) -> bool:
    """Whether most of its rows, or of a task's, are the very same, with other labels. A few are a correction."""
    tasks = list(live_rows(stages).values())
    for theirs in (*tasks, {id: row for rows in tasks for id, row in rows.items()}):
        common = ours.keys() & theirs.keys()
        differing = sum(ours[id].labels != theirs[id].labels for id in common)
        enough = len(common) >= min(0.8 * len(theirs), 4 * _FEWEST) and len({row.labels for row in ours.values()}) > 1
        if enough and 2 * len(common) > min(len(ours), len(theirs)) and differing > _CONTRADICTED * len(common):
            return True
    return False


def _takes_the_same_inputs(
    new: LearnedTask, change: RidgeStatistics, stages: Sequence[LearnedTask], before: RidgeStatistics
) -> bool:
    """As the whole head does, or one of its stages. Many labels a side make any two means close, so more is asked."""
    for some in (stages, *([one] for one in stages)):
        old = before.without(set(before.labels).difference(known_labels(one.spec for one in some)))
        ours, theirs = list(new.rows.vectors.values()), list(kept_vectors(some).values())
        if len(change.labels) < 2 or not old.labels or min(len(ours), len(theirs)) < _FEWEST:
            continue
        means = [sums.vectors.sum(dim=0) / sums.counts.sum() for sums in (change, old)]
        variance = max(1e-9, float(1 - (means[0] @ means[0] + means[1] @ means[1]) / 2))
        chance = float(1 / change.counts.sum() + 1 / old.counts.sum())
        distance = float((means[0] - means[1]).square().sum()) / variance
        if distance < _SAME_INPUTS + 2 * chance and (
            3 * max(distance, chance) < (_spread(change, means[0]) + _spread(old, means[1])) / variance
            or _strays(torch.stack(ours), change, before) + _strays(torch.stack(theirs), before, change) >= _CONFUSED
        ):
            return True
    return False


def _spread(sums: RidgeStatistics, mean: Tensor) -> float:
    """How far, squared, the `mean` of so few labels would be from that of all labels, were they drawn by chance."""
    return float(((sums.vectors - sums.counts[:, None] * mean) / sums.counts.sum()).square().sum())


def _strays(vectors: Tensor, own: RidgeStatistics, other: RidgeStatistics) -> float:
    ours, theirs = ((vectors.double() @ normalize(sums.vectors).T).amax(dim=1) for sums in (own, other))
    return float((theirs > ours).double().mean())
