"""Learning a stage: encode its new rows, add them to a head's statistics, and solve the head again."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from everlearn.backend.values import FittedStage, StagePlan
from everlearn.caller import argument
from everlearn.classifier.calibration import CALIBRATION_ROWS, is_calibration_row
from everlearn.classifier.checks import warn_of_conflicts, warn_of_weak_head
from everlearn.classifier.choice import choose_head
from everlearn.classifier.history import ClassifierTask, current_rows, in_head
from everlearn.classifier.ledger import LearnedRow, Ledger, TestRow, distinct_rows
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.scoring import ClassifierScorer
from everlearn.classifier.state import solve_state, stage_contents
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.keys import id_and_text, key_fraction, key_of
from everlearn.data.task import Example, Task
from everlearn.models.devices import device_name
from everlearn.store.migrate.rows import outdated_entries
from everlearn.store.records import Cost

log = logging.getLogger(__name__)

# More vectors are stored than calibration uses now, because forgetting rows makes it use others.
_STORED_CALIBRATION_ROWS = 1.25 * CALIBRATION_ROWS


@dataclass(frozen=True, kw_only=True)
class ClassifierPlan(StagePlan):
    task: Task


def fit_stage(plan: ClassifierPlan, scorer: ClassifierScorer) -> FittedStage:
    """Add the planned task to the heads that `scorer` holds. Held-out rows are learned too."""
    model, history, started = scorer.model, scorer.history, time.perf_counter()
    [planned] = plan.tasks
    examples = [*plan.task.train, *(plan.task.test if plan.task.held_out else ())]
    rows, texts = distinct_rows(examples, planned.spec)
    own_stages = [old for old in history if old.spec.name == planned.spec.name]
    ledger, update = _encode(model, plan.task, examples, rows, texts, own_stages)
    head = choose_head(planned.spec, rows, update, plan.options.head, history, scorer.state_of) or plan.number
    earlier = in_head(history, head)
    task = ClassifierTask.from_ledger(plan.number, planned.record, head, ledger, planned.replaces)
    before = scorer.state_of(head) if earlier else None
    state = solve_state(model, before.statistics + update if before else update, [*earlier, task])
    if before:
        warn_of_conflicts(model, task, update, before, state, earlier)
    warn_of_weak_head(task, state)
    cost = Cost(
        seconds=round(time.perf_counter() - started, 3),
        trainable_parameters=state.statistics.feature_sums.numel(),
        model_parameters=model.encoder.parameter_count,
        device=device_name(model.encoder.device),
        precision=model.encoder.precision,
    )
    contents = stage_contents(task, state)
    return FittedStage(
        stage=plan.stage_record([task], contents, cost=cost, losses=[], details={}, head=head),
        contents=contents,
        scorer=scorer.with_stage(task, state),
        advice_if_rejected=f"If these rows answer another question, learn them as a new task with a head of its own: "
        f"give {argument('head')} the same value as {argument('name')}.",
    )


def _encode(
    model: ClassifierModel,
    task: Task,
    examples: Sequence[Example],
    rows: dict[str, LearnedRow],
    texts: dict[str, str],
    own_stages: Sequence[ClassifierTask],
) -> tuple[Ledger, RidgeStatistics]:
    """Return the stage's ledger, and the change to the head's statistics. Rows that it already has add nothing."""
    spec, known = task.spec, current_rows(own_stages)[task.name]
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
    log.info("Learning %s: %d new of %d distinct rows.", task.name, len(changed), len(rows))
    update, vectors = model.encode_update({row_id: texts[row_id] for row_id in changed}, changed, known_labels, keep)
    if outdated:
        update -= model.encode_update(outdated, known_labels)[0]
    unencoded, texts = sorted(keep.difference(vectors)), texts | test_texts
    vectors |= zip(unencoded, model.encode([texts[row_id] for row_id in unencoded]), strict=True)
    return Ledger(rows, tested, vectors, sorted(outdated), task.former_keys), update
