"""Which head learns a task. Labels compete within a head, so another question about the same texts needs its own."""

import logging
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from everlearn.components.head import Sums
from everlearn.data.task import known_labels
from everlearn.learner.heads.solving import Solved, kept_vectors, live_rows, of_head
from everlearn.learner.history import LearnedTask

log = logging.getLogger(__name__)

_CONTRADICTED = 0.2  # share of the common rows with other labels. Fewer are corrections, or disagreements
_CONFUSED = 0.6  # shares of each side's rows that are nearest a label of the other. They add up to 1 for like inputs
_SAME_INPUTS = 0.02  # squared distance of two sets' means, over their variance
_FEWEST = 5  # vectors on a side


def choose_head(
    new: LearnedTask, change: Sums, history: Sequence[LearnedTask], solved: Callable[[int], Solved], asked: str | None
) -> int:
    """`asked` is a task whose head is to learn it, or its own name for a new head."""
    name, heads = new.spec.name, {one.spec.name: one.rows.head for one in history}
    if name in heads or asked or not heads:
        return heads.get(name) or heads.get(asked or name, new.stage)
    stages = {head: of_head(history, head) for head in heads.values()}
    labels = {head: set(known_labels(one.spec for one in some)) for head, some in stages.items()}
    common = {head: len(own.intersection(change.labels)) for head, own in labels.items()}
    order = sorted(stages, key=lambda head: (-common[head], -len(labels[head])))
    for head in order:
        some = stages[head]
        other_kind = new.spec.several != any(one.spec.several for one in some)
        if _contradicts(new, some) or (
            not common[head] and (other_kind or _takes_the_same_inputs(new, change, some, solved(head).sums))
        ):
            continue
        if len(stages) > 1:
            log.info("%s joins the head of %s. To choose another, roll back and give --head.", name, some[0].spec.name)
        return head
    first = stages[order[0]][0].spec.name
    log.warning(
        "%s seems to ask another question than %s, so it gets a head of its own, and predict answers for each. "
        "If it is the same question, roll back and learn it with --head %s.",
        *(name, first, first),
    )
    return new.stage


def _contradicts(new: LearnedTask, stages: Sequence[LearnedTask]) -> bool:
    """Whether most of its rows, or of a task's, are the very same, with other labels."""
    ours, tasks = new.rows.learned, list(live_rows(stages).values())
    for theirs in (*tasks, {id: row for rows in tasks for id, row in rows.items()}):
        common = ours.keys() & theirs.keys()
        differing = sum(ours[id].labels != theirs[id].labels for id in common)
        # A few rows with known labels are a correction, however many of them differ.
        enough = len(common) >= min(len(theirs), 4 * _FEWEST) or not set(new.spec.labels or ()) <= _labels(
            theirs.values()
        )
        if enough and 2 * len(common) > min(len(ours), len(theirs)) and differing > _CONTRADICTED * len(common):
            return True
    return False


def _labels(rows: Iterable[tuple[str, Sequence[str]]]) -> set[str]:
    return {label for _, labels in rows for label in labels}


def _takes_the_same_inputs(new: LearnedTask, change: Sums, stages: Sequence[LearnedTask], before: Sums) -> bool:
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


def _spread(sums: Sums, mean: Tensor) -> float:
    """How far, squared, the `mean` of so few labels would be from that of all labels, were they drawn by chance."""
    return float(((sums.vectors - sums.counts[:, None] * mean) / sums.counts.sum()).square().sum())


def _strays(vectors: Tensor, own: Sums, other: Sums) -> float:
    ours, theirs = ((vectors.double() @ normalize(sums.vectors).T).amax(dim=1) for sums in (own, other))
    return float((theirs > ours).double().mean())
