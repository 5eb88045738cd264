"""Rewriting every stage that an erasure changes, as if what it removes had never been learned."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.classifier.model import Analytic
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.learner.commit import head_files
from everlearn.learner.heads.erasures import Erasure
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.heads.solving import calibrated, of_head, read_sums
from everlearn.learner.history import LearnedTask, live_rows, scored_rows
from everlearn.learner.undo import with_erased_calls, without_stages
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Stage


def erase(
    folder: Folder, config: LearnerConfig, method: Analytic, erasure: Erasure, history: Sequence[LearnedTask]
) -> None:
    vectors = dict(zip(erasure.texts, method.vectors([*erasure.texts.values()]), strict=True))
    after = [erasure.applied(one) for one in history]
    emptied = [one.stage for one, now in zip(history, after, strict=True) if now is None]

    after = _without_stale_replacements(after)
    stages = folder.readable([one.stage for one in history])
    changed = [stage for stage, before, now in zip(stages, history, after, strict=True) if now is not before]

    def write() -> None:
        with folder.rewriting(with_erased_calls(folder, without_stages(config, emptied), changed)) as draft:
            _rewrite(method, erasure, vectors, history, after, folder, draft)
            _carry_over([one for one in after if one], draft)

    distributed.once(write)


def _without_stale_replacements(after: Sequence[LearnedTask | None]) -> list[LearnedTask | None]:
    """A stage names the labels of earlier stages that it replaced. One that no row has any longer would be a trace."""
    answers = {taught.stage: taught.answers for taught in after if taught}

    def cleaned(taught: LearnedTask) -> LearnedTask:
        kept = {
            number: remaining
            for number, labels in taught.replaces.items()
            if (remaining := [label for label in labels if label in answers.get(number, ())])
        }
        return taught if kept == _listed(taught.replaces) else replace(taught, replaces=kept)

    return [taught and cleaned(taught) for taught in after]


def _rewrite(
    method: Analytic,
    erasure: Erasure,
    vectors: Mapping[str, Tensor],
    history: Sequence[LearnedTask],
    after: Sequence[LearnedTask | None],
    folder: Folder,
    draft: Folder,
) -> None:
    """Write to the `draft` each stage that changes, with its scores. One stage's sums are in memory at a time."""
    stages = folder.readable([one.stage for one in history])
    for head in dict.fromkeys(one.rows.head for one, now in zip(history, after, strict=True) if now is not one):
        places = [place for place, stage in enumerate(stages) if stage.head == head]
        first = next(index for index, place in enumerate(places) if after[place] is not history[place])
        sums_at = partial(_sums_at, method, folder, [stages[place] for place in places])
        gone = RidgeStatistics.empty(method.lift)
        for index, place in list(enumerate(places))[first:]:
            if erasure.whole and after[place] is None:
                gone += sums_at(index) - sums_at(index - 1)
            past = [one for one in after[: place + 1] if one]
            if erasure.texts:
                gone = _sums_of(method, vectors, of_head(history[: place + 1], head), of_head(past, head))
            if (now := after[place]) is None:
                continue
            solved = calibrated(method, (sums_at(index) - gone).without({erasure.label or ""}), of_head(past, head))
            identity = stages[place].identity if now is history[place] else ""  # see `erased_calls`
            stage = replace(stages[place], tasks=[now.record], identity=identity, replaces=_listed(now.replaces))
            draft.write_stage(stage, head_files(now, solved.state(), solved.sums))
            scorer = HeadScorer(past, method, {head: solved}.__getitem__)
            for name, spec in {one.spec.name: one.spec for one in of_head(past, head)}.items():
                draft.remove_score(stage.number, name)
                if score := scorer.score(spec, scored_rows(past, name)):
                    draft.write_score(stage.number, score)


def _listed(replaces: Mapping[int, Sequence[str]]) -> dict[int, list[str]]:
    return {number: list(labels) for number, labels in replaces.items()}


def _sums_at(method: Analytic, folder: Folder, stages: Sequence[Stage], index: int) -> RidgeStatistics:
    return read_sums(folder, stages[index]) if index >= 0 else RidgeStatistics.empty(method.lift)


def _sums_of(
    method: Analytic, vectors: Mapping[str, Tensor], before: Sequence[LearnedTask], after: Sequence[LearnedTask]
) -> RidgeStatistics:
    """What the rows with these vectors add to a head's sums in the stages `before`, and not in those `after`."""
    staying = live_rows(after)
    rows = [
        (id, some[id])
        for name, some in live_rows(before).items()
        for id in vectors
        if id in some and id not in staying[name]
    ]
    if not rows:
        return RidgeStatistics.empty(method.lift)
    return method.sums(torch.stack([vectors[id] for id, _ in rows]), [row.labels for _, row in rows])


def _carry_over(history: Sequence[LearnedTask], draft: Folder) -> None:
    """A stage leaves the other heads' scores as they were, and has none for a task that it comes before."""
    for place, one in enumerate(history):
        own = {earlier.spec.name for earlier in of_head(history[: place + 1], one.rows.head)}
        for name in draft.scores(one.stage).keys() - own:
            draft.remove_score(one.stage, name)
        for name, score in draft.scores(history[place - 1].stage).items() if place else ():
            if name not in own:
                draft.write_score(one.stage, score)
