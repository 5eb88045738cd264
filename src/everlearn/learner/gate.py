"""The third step of a stage: one that lowers an earlier task's score too far is not committed."""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from everlearn import distributed
from everlearn.data.phrases import quoted
from everlearn.data.task import TaskSpec, known_labels
from everlearn.errors import ForgettingError, InputError
from everlearn.learner.accepted import accepted_results, results_of, row_ids
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.history import LearnedTask, ScoredRow, scored_rows
from everlearn.learner.losses import CONTESTED, JudgedRow, JudgedTask, judge_losses
from everlearn.learner.losses import Limit as Limit
from everlearn.learner.scores import Scorer
from everlearn.metrics.paired import RowResult
from everlearn.store.folder import Folder
from everlearn.store.records import Score, Stage
from everlearn.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_DEFAULT_POINTS = 10


@dataclass(frozen=True)
class Baseline:
    """An old task's score just before the stage, and the rows that it is judged on afterwards."""

    spec: TaskSpec
    rows: Sequence[ScoredRow]
    score: Score
    accepted: Sequence[RowResult]
    """Each row's result at the last level that the user accepted."""
    taught: Mapping[tuple[int, int], float]
    """The scores of its taught rows, if it is free text on routed."""


def limit_of(given: float | None, gated: bool) -> Limit | None:
    """None is no gate. It is on by default where it can judge without the old rows."""
    if given is not None and not (math.isfinite(given) and given >= 0):
        raise InputError(f"--max-forget takes points from 0 to 100, not {given}.")
    if given is None:
        return Limit(_DEFAULT_POINTS, allows_chance=True) if gated else None
    return None if given >= 100 else Limit(given)


def baselines(
    scorer: Scorer | HeadScorer,
    specs: Mapping[str, TaskSpec],
    folder: Folder,
    stages: Sequence[Stage],
    new: Sequence[LearnedTask],
    limit: Limit,
) -> list[Baseline]:
    """Before training. Where a task's loss could not be told afterwards, it refuses now."""
    recorded = folder.scores(stages[-1].number)
    accepted = accepted_results(stages, scorer.history, folder.scores, limit.points)
    old_tasks = []
    for name, spec in specs.items():
        if not (rows := _uncorrected(scorer.history, name, new)):
            continue
        if (score := scorer.score(spec, rows, recorded.get(name))) is None:
            sources = [task.record.test_source for task in scorer.history if task.spec.name == name]
            paths = " and ".join(dict.fromkeys(source.path for source in sources if source))
            put_back = f"Put back {paths} (from the learner's folder). " * bool(paths)
            raise ForgettingError(
                f"The gate cannot tell what {name} would lose: its test rows are gone, and its weights would "
                f"change. Nothing was learned. {put_back}To learn unchecked, give --max-forget 100. "
                "For later tasks, --keep-test stores their test rows."
            )
        usable = scorer.usable(rows)
        levels = [*map(accepted.get(name, {}).get, row_ids(usable), results_of(score))]
        taught = scorer.taught_scores(name) if isinstance(scorer, Scorer) else {}
        old_tasks.append(Baseline(spec, usable, score, levels, taught))
    return old_tasks


def _uncorrected(history: Sequence[LearnedTask], name: str, new: Sequence[LearnedTask]) -> list[ScoredRow]:
    """The task's test rows, less those whose label the new rows correct. To stop giving such a label is no loss."""
    rows = scored_rows(history, name)
    again = next((task for task in new if task.spec.name == name), None)
    if again is None or _asks_another_question([task for task in history if task.spec.name == name], again):
        return rows
    labels, taught = again.labels, set(again.answers)
    return [
        row
        for row in rows
        if labels.get(row.key or "", row.label) == row.label
        if row.label in taught or row.label not in again.replaces.get(row.stage, ())
    ]


def _asks_another_question(earlier: Sequence[LearnedTask], again: LearnedTask) -> bool:
    """Whether most of a task's rows come back with labels that it never had, and that do not just rename the old."""
    old_labels = {key: label for task in earlier for key, label in task.labels.items()}
    known = set(known_labels(task.spec for task in earlier))
    moved = [
        (old_labels[key], label)
        for key, label in again.labels.items()
        if key in old_labels and label != old_labels[key] and known.isdisjoint(again.spec.labels_in(label))
    ]
    # One label on all the rows of several is a column that was filled down by mistake.
    if len(set(again.labels.values())) == 1 and old_labels.keys() <= again.labels.keys():
        return len(set(old_labels.values())) > 1
    renames = len(set(moved)) == len(dict(moved))
    return 2 * len(moved) > len(old_labels) and not renames


def judge(
    scorer: Scorer | HeadScorer, before: Sequence[Baseline], limit: Limit | None
) -> tuple[list[Score], list[str]]:
    """The old tasks' scores on the newly trained model, and in words each loss that rejects the stage."""
    margins = scorer.kept_margins if isinstance(scorer, HeadScorer) else {}
    if contested := sorted(label for label, share in margins.items() if share < CONTESTED):
        log.warning(
            "The typical input of these labels is now close to another label, or gets it: %s.", quoted(contested, 5)
        )
    if limit is None:
        return [], []
    scores, tasks, questions = list[Score](), list[JudgedTask](), _questions(scorer.history)
    for old in before:
        after = scorer.score(old.spec, old.rows, old.score if scorer.router else None)
        assert after is not None
        scores.append(after)
        keys = [row.key or (row.stage, row.index) for row in old.rows]
        task = JudgedTask(
            name=old.spec.name,
            metric=after.metric,
            rows=[*map(JudgedRow, keys, old.accepted, results_of(old.score), results_of(after))],
            question=questions[old.spec.name],
            labels=old.spec.labels or (),
            kept_margins=margins if questions[old.spec.name] == questions[scorer.history[-1].spec.name] else {},
            multilabel=after.multilabel,
            estimated=after.estimated,
        )
        tasks.append(task)
    verdict = judge_losses(tasks, limit)
    for doubt in verdict.doubts:
        log.warning("This costs %s, which may be chance. Check with `evaluate` on more rows.", doubt)
    if weakened := _weakened_labels(tasks):
        log.warning("These labels lose half their test rows or more: %s.", quoted(weakened, 5))
    return scores, [*verdict.losses, *filter(None, (_taught_loss(old, scorer, limit) for old in before))]


def _taught_loss(old: Baseline, scorer: Scorer | HeadScorer, limit: Limit) -> str | None:
    """Taught rows are the facts themselves, and not a sample of other inputs, so chance is no excuse."""
    now = scorer.taught_scores(old.spec.name) if isinstance(scorer, Scorer) else {}
    if not (rows := old.taught.keys() & now.keys()):
        return None
    before, after = (fmean(scores[row] for row in rows) for scores in (old.taught, now))
    if before - after <= limit.points + 1e-9:
        return None
    return f"{old.spec.name} {before - after:.1f} points ({before:.1f} to {after:.1f} on {len(rows)} taught rows)"


def _questions(history: Sequence[LearnedTask]) -> dict[str, Hashable]:
    """By task, a value that it shares with the tasks of its head or, with no heads, those linked to it by labels."""
    if any(task.ledger for task in history):
        return {task.spec.name: task.rows.head for task in history}
    groups: list[set[tuple[str, str]]] = []
    for spec in (task.spec for task in history):
        group = {("task", spec.name), *(("label", label) for label in spec.labels or ())}
        linked = [other for other in groups if other & group]
        groups = [*(other for other in groups if other not in linked), group.union(*linked)]
    return {name: index for index, group in enumerate(groups) for kind, name in group if kind == "task"}


def decide(
    folder: Folder,
    tasks: list[str],
    losses: list[str],
    drift: float | None,
    max_drift: float | None,
    trained: Checkpoint | None,
) -> None:
    """Refuse a stage that costs too much. Weights that were `trained` are kept for a call with a higher limit."""
    flags = ["--max-forget"] * bool(losses)
    if drift is not None and max_drift is not None and drift > max_drift:
        losses, flags = [*losses, f"general chat {drift:.1f} points of drift"], [*flags, "--max-drift"]
    if not losses:
        return
    hint = "If these rows answer another question, give --head with a task that asks it, or their own name."
    if trained:
        distributed.once(lambda: folder.unfinished.describe(trained.path.parent, tasks, losses))
        hint = "That needs no more training."
    raise ForgettingError(
        f"Learning {', '.join(tasks)} would cost {' and '.join(losses)}, which is more than "
        f"{' or '.join(flags)} allows. The learner is as it was. To accept the loss, repeat the command with a higher "
        f"{' and '.join(flags)}, such as 100. {hint}"
    )


def _weakened_labels(tasks: Sequence[JudgedTask]) -> list[str]:
    """One label of many can vanish without moving its task's score past the limit."""
    losses = defaultdict(list)
    for task in tasks:
        for row in task.rows:
            losses[task.question, row.after.label].append(row.before.score - row.after.score)
    return sorted({label for (_, label), each in losses.items() if label and len(each) >= 3 and fmean(each) >= 50})
