"""Learning a stage: encode its new rows, add them to a head's statistics, and solve the head again."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from everlearn.backend.values import FittedStage, StagePlan
from everlearn.caller import argument
from everlearn.classifier.calibration import CALIBRATION_ROWS, is_calibration_row
from everlearn.classifier.checks import warn_of_conflicts, warn_of_weak_head
from everlearn.classifier.choice import choose_head
from everlearn.classifier.history import ClassifierTask, current_rows, in_head
from everlearn.classifier.ledger import Ledger, TestRow, distinct_rows
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.scoring import ClassifierScorer
from everlearn.classifier.state import solve_state, stage_contents
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.classifier.stored_sums import PreviousStage
from everlearn.data.keys import id_and_text, key_fraction, key_of
from everlearn.data.phrases import counted
from everlearn.data.task import Example, Task
from everlearn.models.devices import device_name
from everlearn.store.migrate.rows import outdated_entries
from everlearn.store.records import Cost

log = logging.getLogger(__name__)

# More vectors are stored than calibration uses now, because forgetting rows makes it use others.
_STORED_CALIBRATION_ROWS = 1.25 * CALIBRATION_ROWS
_CHECKED_ROWS = 4096  # new rows that are compared with what the head would have answered


@dataclass(frozen=True, kw_only=True)
class ClassifierPlan(StagePlan):
    task: Task


def fit_stage(plan: ClassifierPlan, scorer: ClassifierScorer) -> FittedStage:
    """Add the planned task to the heads that `scorer` holds. Held-out rows are learned too."""
    model, history, started = scorer.model, scorer.history, time.perf_counter()
    [planned] = plan.tasks
    examples = [*plan.task.train, *(plan.task.test if plan.task.held_out else ())]
    own_stages = [old for old in history if old.spec.name == planned.spec.name]
    ledger, update, new_vectors = encode_rows(model, replace(plan.task, spec=planned.spec), examples, own_stages)
    head = choose_head(planned.spec, ledger.learned, update, plan.options.head, history, scorer.state_of) or plan.number
    earlier = in_head(history, head)
    half_life = plan.options.half_life or (earlier[-1].half_life if earlier else None)
    half_life = None if half_life == math.inf else half_life
    task = ClassifierTask.from_ledger(plan.number, planned.record, head, ledger, planned.replaces, half_life)
    if earlier:
        before = scorer.state_of(head)
        state = solve_state(model, before.statistics + update, [*earlier, task], before.sums_after)
        warn_of_conflicts(model, task, update, new_vectors, before, state, earlier)
        previous = PreviousStage(earlier[-1].stage, before.statistics.gram)
    else:
        state, previous = solve_state(model, update, [task]), None
    warn_of_weak_head(task, state)
    cost = Cost(
        seconds=round(time.perf_counter() - started, 3),
        trainable_parameters=state.statistics.feature_sums.numel(),
        model_parameters=model.encoder.parameter_count,
        device=device_name(model.encoder.device),
        precision=model.encoder.precision,
    )
    contents, details = stage_contents(task, state, previous), {"half_life": half_life} if half_life else {}
    return FittedStage(
        stage=plan.stage_record([task], contents, cost=cost, losses=[], details=details, head=head),
        contents=contents,
        scorer=scorer.with_stage(task, state),
        advice_if_rejected=_advice_if_rejected(task),
    )


def _advice_if_rejected(task: ClassifierTask) -> str:
    if task.half_life is not None:
        return "Old test rows keep their old labels, so inputs whose correct label has changed also count as a loss."
    return (
        "If these rows answer another question, learn them as a new task with a head of its own: "
        f"give {argument('head')} the same value as {argument('name')}."
    )


def encode_rows(
    model: ClassifierModel, task: Task, examples: Sequence[Example], own_stages: Sequence[ClassifierTask]
) -> tuple[Ledger, RidgeStatistics, dict[str, Tensor]]:
    """Return the stage's ledger, the change to the head's statistics, and the vectors of a sample of the new rows.

    Rows that the task already has add nothing.
    """
    spec, known = task.spec, current_rows(own_stages)[task.name]
    rows, texts = distinct_rows(examples, spec)
    tested, test_texts = [], {}
    for example in task.test:
        row_id, text = id_and_text(example, spec)
        tested.append(TestRow(key_of(example, spec.numbers), spec.labels_in(example.answer), row_id))
        test_texts[row_id] = text
    outdated = outdated_entries(examples, rows, own_stages)
    n_rows = len(rows.keys() | known.keys()) - len(outdated)
    keep = {row_id for row_id in rows if is_calibration_row(key_fraction(row_id), n_rows, _STORED_CALIBRATION_ROWS)}
    keep.update(test_texts)

    known_labels = {row_id: row.labels for row_id, row in known.items()}
    changed = {row_id: row.labels for row_id, row in rows.items() if known_labels.get(row_id) != row.labels}
    log.info("Learning %s: %d new of %s.", task.name, len(changed), counted(len(rows), "distinct row"))
    keep.update(changed.keys() & known.keys())  # a corrected row moves to this stage, which matters once rows fade
    sampled = sorted(changed.keys() - known.keys())[:_CHECKED_ROWS]
    changed_texts = {row_id: texts[row_id] for row_id in changed}
    update, vectors = model.encode_update(changed_texts, changed, known_labels, keep.union(sampled))
    if outdated:
        update -= model.encode_update(outdated, known_labels)[0]
    unencoded, texts = sorted(keep.difference(vectors)), texts | test_texts
    vectors |= zip(unencoded, model.encode([texts[row_id] for row_id in unencoded]), strict=True)
    ledger = Ledger(rows, tested, {row_id: vectors[row_id] for row_id in keep}, sorted(outdated), task.former_keys)
    return ledger, update, {row_id: vectors[row_id] for row_id in sampled}
