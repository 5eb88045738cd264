"""The second step of a stage, in closed form: the rows are added to a head's sums, and it is solved again."""

import logging
import time
from dataclasses import replace

from everlearn.components.head import CALIBRATION_ROWS, Sums, is_probe
from everlearn.data.keys import fraction, key_of
from everlearn.data.message import plain_text
from everlearn.learner.fit import FitResult, device_name
from everlearn.learner.heads.choice import choose_head
from everlearn.learner.heads.ledger import Ledger, TestRow, distinct_rows, id_of
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.heads.solving import calibrated, live_rows, of_head
from everlearn.learner.history import with_ledger
from everlearn.learner.plan import Plan
from everlearn.store.records import Cost

log = logging.getLogger(__name__)

_SPARE = 1.25  # more vectors are kept than calibrate now, since forgetting rows makes others calibrate
_ALIKE = 0.08  # of `Sums.distances`. Two halves of a CLINC150 label are within 0.03, and its nearest labels at 0.11
_MOST_NAMED = 5


def fit_head(plan: Plan, scorer: HeadScorer) -> tuple[FitResult, HeadScorer]:
    """From the `scorer` of the heads as they are, the one with this stage. Held-out rows are learned too."""
    method, history, solved = scorer.method, scorer.history, scorer.solved
    task, taught, started = plan.parts[0].task, plan.parts[0].taught, time.perf_counter()
    spec = taught.spec
    rows, texts = distinct_rows([*task.train, *(task.test if task.held_out else ())], spec)
    tests = [plain_text(row) for row in task.test]
    tested = [
        TestRow(key_of(row, spec.numbers), spec.labels_in(row.answer), id_of(text))
        for row, text in zip(task.test, tests, strict=True)
    ]
    known = live_rows(history)[spec.name]
    count = len(rows.keys() | known.keys())
    kept = {row.id for row in tested} | {id for id in rows if is_probe(fraction(id), count, _SPARE * CALIBRATION_ROWS)}
    changed = [id for id, row in rows.items() if id not in known or known[id].labels != row.labels]
    log.info("Learning %s: %d rows%s.", spec.name, len(changed), " that it lacks" * (len(changed) < len(rows)))

    old = {place: known[id].labels for place, id in enumerate(changed) if id in known}
    wanted = {place for place, id in enumerate(changed) if id in kept}
    change, found = method.change([texts[id] for id in changed], [rows[id].labels for id in changed], old, wanted)
    vectors = {changed[place]: vector for place, vector in found.items()}
    texts |= {row.id: text for row, text in zip(tested, tests, strict=True)}
    missing = sorted(kept.difference(vectors))
    vectors |= zip(missing, method.vectors([texts[id] for id in missing]), strict=True)

    ledger = Ledger(plan.number, rows, tested, vectors)
    head = choose_head(with_ledger(taught, ledger), change, history, solved, plan.choices.head)
    taught = with_ledger(taught, replace(ledger, head=head))
    sums = change
    if head != plan.number:
        _warn_of_lookalikes(change, before := solved(head).sums)
        sums = before + change
    result = calibrated(method, sums, of_head([*history, taught], head))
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


def _warn_of_lookalikes(change: Sums, before: Sums) -> None:
    old = set(before.labels)
    new = change.without(old)
    if not (new.labels and old):
        return
    nearest = new.distances(before).nan_to_num(nan=1.0, neginf=1.0).min(dim=1)
    pairs = [
        f"{label!r} like {before.labels[index]!r}"
        for label, distance, index in zip(new.labels, nearest.values.tolist(), nearest.indices.tolist(), strict=True)
        if distance < _ALIKE
    ]
    if pairs:
        more = f", and {len(pairs) - _MOST_NAMED} more" * (len(pairs) > _MOST_NAMED)
        log.warning(
            "The rows of a new label look like those of an old one: %s%s. If they are one label, roll back and "
            "use the old name. If the new one takes its place, use `forget --label` on the old.",
            *(", ".join(pairs[:_MOST_NAMED]), more),
        )
