"""The third step of a stage: one that costs an old task too much is not committed."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from everlearn import distributed
from everlearn.data.table import quoted
from everlearn.data.task import TaskSpec
from everlearn.errors import ForgettingError, InputError
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.history import LearnedTask, ScoredRow, scored_rows
from everlearn.learner.scores import Scorer
from everlearn.store.folder import Folder
from everlearn.store.records import Score
from everlearn.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_FEW_ROWS = 50
_MOST_CORRECTED = 0.6  # share of a task's test rows. Rows that relabel more are another task, not a correction


@dataclass(frozen=True)
class Baseline:
    """An old task's score just before the stage, and the rows that it is judged on afterwards."""

    spec: TaskSpec
    rows: Sequence[ScoredRow]
    score: Score


class Limit(NamedTuple):
    points: float
    rows: int = 0
    """A loss of no more than this many test rows passes, however many points it is."""


def limit_of(given: float | None, gated: bool) -> Limit | None:
    """None is no gate. It is on by default where it can judge without the old rows."""
    if given is not None and not (math.isfinite(given) and given >= 0):
        raise InputError(f"--max-forget takes points from 0 to 100, not {given}.")
    if given is None:
        return Limit(10, rows=1) if gated else None  # in a small test, one row is over 10 points by chance
    return None if given >= 100 else Limit(given)


def baselines(
    scorer: Scorer | HeadScorer,
    specs: Mapping[str, TaskSpec],
    recorded: Mapping[str, Score],
    new: Sequence[LearnedTask],
) -> list[Baseline]:
    """Before training. Where a task's loss could not be told afterwards, it refuses now."""
    found = []
    for name, spec in specs.items():
        if not (rows := _uncorrected(scorer.history, name, new)):
            continue
        if (score := scorer.score(spec, rows, recorded.get(name))) is None:
            sources = [one.record.test_source for one in scorer.history if one.spec.name == name]
            paths = " and ".join(dict.fromkeys(source.path for source in sources if source))
            put_back = f"Put back {paths} (from the learner's folder). " * bool(paths)
            raise ForgettingError(
                f"The gate cannot tell what {name} would lose: its test rows are gone, and its weights would "
                f"change. Nothing was learned. {put_back}To learn unchecked, give --max-forget 100. "
                "For later tasks, --keep-test stores their test rows."
            )
        found.append(Baseline(spec, scorer.usable(rows), score))
    return found


def _uncorrected(history: Sequence[LearnedTask], name: str, new: Sequence[LearnedTask]) -> list[ScoredRow]:
    """To stop giving a label that the user has corrected is no loss."""
    rows = scored_rows(history, name)
    for again in (one for one in new if one.spec.name == name):
        labels, taught = again.labels, set(again.answers)
        standing = [
            row
            for row in rows
            if labels.get(row.key or "", row.label) == row.label
            if row.label in taught or row.label not in again.replaces.get(row.stage, ())
        ]
        return standing if len(standing) >= (1 - _MOST_CORRECTED) * len(rows) else rows
    return rows


def judge(
    scorer: Scorer | HeadScorer, before: Sequence[Baseline], limit: Limit | None, lost_labels: Collection[str]
) -> tuple[list[Score], list[str]]:
    """The old tasks' scores on the newly trained model, and in words each loss that is over the limit.

    `lost_labels` are known without test rows, of which a small task has too few to show it.
    """
    if lost_labels:
        log.warning("The typical input of these labels now gets another: %s.", quoted(sorted(lost_labels), 5))
    if limit is None:
        return [], []
    scores, losses = list[Score](), list[str]()
    for old in before:
        after = scorer.score(old.spec, old.rows, old.score if scorer.router else None)
        assert after is not None
        scores.append(after)
        refused = len(losses)
        if (loss := old.score.score - after.score) > limit.points + 1e-9:
            rows = f"{len(after.row_scores)} test row{'s' * bool(after.row_scores[1:])}"
            change = f"{old.score.score:.1f} to {after.score:.1f} on {rows}"
            kind = ", estimated" if after.estimated else ""
            cost = f"{old.spec.name} {loss:.1f} points ({change}{kind}{_mistakes(old, after)})"
            if loss * len(after.row_scores) > 100 * limit.rows + 1e-6:
                losses.append(cost)
            else:
                log.warning("This costs %s, which is one row and may be chance. Check with `evaluate`.", cost)
        gone = sorted(set(old.spec.labels or ()).intersection(lost_labels if len(old.rows) < _FEW_ROWS else ()))
        if len(losses) == refused and 100 * len(gone) > limit.points * len(old.spec.labels or ()):
            losses.append(f"{old.spec.name} {len(gone)} of its {len(old.spec.labels or ())} labels ({quoted(gone, 3)})")
        if lost := _lost_labels(old, after):
            log.warning("These labels of %s lose half their test rows or more: %s.", old.spec.name, quoted(lost, 5))
    return scores, losses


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


def _mistakes(old: Baseline, after: Score) -> str:
    """The commonest of the rows that were right and no longer are."""
    if not (after.labels and after.answers):
        return ""
    rows = zip(after.labels, after.answers, old.score.row_scores, after.row_scores, strict=True)
    pairs = Counter((label, answer) for label, answer, then, now in rows if now < then and answer not in ("", label))
    named = (f"{count} of {quoted([label])} now {quoted([answer])}" for (label, answer), count in pairs.most_common(3))
    return "; " * bool(pairs) + ", ".join(named)


def _lost_labels(old: Baseline, after: Score) -> list[str]:
    """One label of many can vanish without moving its task's score past the limit."""
    losses = defaultdict(list)
    for row, then, now in zip(old.rows, old.score.row_scores, after.row_scores, strict=True):
        losses[row.label].append(then - now)
    return sorted(label for label, each in losses.items() if label and len(each) >= 3 and fmean(each) >= 50)
