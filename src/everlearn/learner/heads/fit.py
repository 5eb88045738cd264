"""The second step of a stage, in closed form: the rows are added to a head's sums, and it is solved again."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from everlearn.classifier.calibration import CALIBRATION_ROWS, is_probe
from everlearn.data.keys import id_and_text, key_fraction, key_of
from everlearn.data.phrases import quoted
from everlearn.data.task import Example
from everlearn.learner.fit import FitResult, device_name
from everlearn.learner.heads.checks import warn_of_contradiction, warn_of_overlap
from everlearn.learner.heads.choice import choose_head, likeliest_head
from everlearn.learner.heads.ledger import Ledger, TestRow, distinct_rows
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.heads.solving import calibrated, of_head
from everlearn.learner.history import LearnedTask, live_rows, with_ledger
from everlearn.learner.plan import Plan
from everlearn.store.migrate.text import OLD_RULES, text_rules
from everlearn.store.records import Cost

log = logging.getLogger(__name__)

_SPARE = 1.25  # more vectors are kept than calibrate now, since forgetting rows makes others calibrate


def fit_head(plan: Plan, scorer: HeadScorer) -> tuple[FitResult, HeadScorer]:
    """From the `scorer` of the heads as they are, the one with this stage. Held-out rows are learned too."""
    method, history, solved = scorer.method, scorer.history, scorer.solved
    task, taught, started = plan.parts[0].task, plan.parts[0].taught, time.perf_counter()
    spec = taught.spec
    examples = [*task.train, *(task.test if task.held_out else ())]
    rows, texts = distinct_rows(examples, spec)
    tests = [id_and_text(row, spec) for row in task.test]
    tested = [
        TestRow(key_of(row, spec.numbers), spec.labels_in(row.answer), id)
        for row, (id, _) in zip(task.test, tests, strict=True)
    ]
    heads = {one.spec.name: one.rows.head for one in history}
    told = bool(spec.name in heads or plan.choices.head or not heads)
    head = heads.get(spec.name) or heads.get(plan.choices.head or "") if told else likeliest_head(spec, rows, history)
    known = live_rows(history)[spec.name]
    retired = _older_entries(examples, rows, [stage for stage in history if stage.spec.name == spec.name])
    count = len(rows.keys() | known.keys()) - len(retired)
    kept = {row.id for row in tested} | {
        id for id in rows if is_probe(key_fraction(id), count, _SPARE * CALIBRATION_ROWS)
    }
    changed = [id for id, row in rows.items() if id not in known or known[id].labels != row.labels]
    log.info("Learning %s: %d new of %d distinct rows.", spec.name, len(changed), len(rows))

    old = {place: known[id].labels for place, id in enumerate(changed) if id in known}
    wanted = {place for place, id in enumerate(changed) if id in kept}
    change, found = method.change([texts[id] for id in changed], [rows[id].labels for id in changed], old, wanted)
    vectors = {changed[place]: vector for place, vector in found.items()}
    if retired:
        change -= method.change(list(retired.values()), [known[id].labels for id in retired], {}, ())[0]
    texts |= dict(tests)
    missing = sorted(kept.difference(vectors))
    vectors |= zip(missing, method.vectors([texts[id] for id in missing]), strict=True)

    ledger = Ledger(plan.number, rows, tested, vectors, sorted(retired), task.former_keys)
    head = head or plan.number if told else choose_head(with_ledger(taught, ledger), head, change, history, solved)
    taught = with_ledger(taught, replace(ledger, head=head))
    before = None if head == plan.number else solved(head)
    sums = before.sums + change if before else change
    result = calibrated(method, sums, of_head([*history, taught], head))
    if before:
        warn_of_overlap(taught, change, before, of_head(history, head))
        if gone := sorted(set(before.sums.labels).difference(result.sums.labels)):
            log.warning("No row has these labels any longer, so they will not be given: %s.", quoted(gone, 5))
        if before.head and not (old or retired):
            warn_of_contradiction(method, change, before.head)
    if len(result.sums.labels) == 1 and not spec.multilabel:
        log.warning(
            "There is only one label so far, so every answer is %s, with a confidence of 1.", *result.sums.labels
        )
    if result.head and len(result.head.familiarities) < 3:
        log.warning("There are too few rows to calibrate on, so confidences are rough and nothing is out of scope.")
    cost = Cost(
        seconds=round(time.perf_counter() - started, 3),
        trainable_parameters=sums.targets.numel(),
        model_parameters=method.encoder.parameter_count,
        device=device_name(method.encoder),
        precision=method.encoder.precision,
    )
    return FitResult([taught], cost, [], None, result.state(), sums), scorer.after(taught, result)


def _older_entries(examples: Sequence[Example], ids: Collection[str], stages: Sequence[LearnedTask]) -> dict[str, str]:
    """By id, the shortened texts under which a task's format 2 `stages` learned these rows. None may count twice."""
    older = {id for stage in stages if text_rules(stage.spec).is_old for id in stage.rows.learned}
    for stage in stages:
        if not text_rules(stage.spec).is_old:
            older.difference_update(stage.rows.retired, stage.rows.learned)
    older.difference_update(ids)
    entries = (OLD_RULES.id_and_text(example, stages[0].spec) for example in examples if older)
    return {id: text for id, text in entries if id in older}
