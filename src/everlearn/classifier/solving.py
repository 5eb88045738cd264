"""Solving a head from its stages' sums: with faded old rows, split labels and calibration."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from everlearn.classifier.calibration import is_calibration_row
from everlearn.classifier.head import CalibrationRow, Head
from everlearn.classifier.history import ClassifierTask
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.split_labels import candidates, is_split, shared_out
from everlearn.classifier.weighting import HeadRows, SumsAfter
from everlearn.data.keys import key_fraction


def solve_head(
    model: ClassifierModel,
    history: Sequence[ClassifierTask],
    sums_after: SumsAfter,
    *,
    ridge: float | None = None,
    left_out: Collection[str] = (),
) -> Head | None:
    """Solve the head of these stages, or return None if no label is left.

    A given `ridge` skips the search for one, and the calibration. Rows whose key is in `left_out` are not fitted.
    """
    rows, multilabel = HeadRows(history), any(task.spec.multilabel for task in history)
    weights = rows.fading_weights()
    statistics = rows.sums(model, sums_after, weights, left_out)
    unfaded = shared_out(sums_after(history[-1].stage)) if min(weights) < 1 else None
    calibration_rows = () if ridge else _calibration_rows(rows, weights)
    split_labels = list(filter(is_split, statistics.labels))
    # The candidates of a split label share their centroid, so balancing would give them other labels' inputs.
    head = model.solve(statistics, multilabel, calibration_rows, ridge, unfaded, balance=not split_labels)
    for label in split_labels:
        # A split label's rows say where its candidates are, but would blur the boundary between them.
        has_label = [any(label in row.labels for row in task.ledger.learned.values()) for task in history]
        others = rows.usable_weights([0.0 if has else weight for has, weight in zip(has_label, weights, strict=True)])
        sharper = model.solve(rows.sums(model, sums_after, others, left_out), multilabel, balance=False)
        if head and sharper:
            head = head.with_boundaries_of(sharper, candidates(label))
    return head


def _calibration_rows(rows: HeadRows, weights: Sequence[float]) -> list[CalibrationRow]:
    copies = defaultdict(list)
    for entry in rows.entries:
        if entry.row_id in rows.vectors and is_calibration_row(key_fraction(entry.row_id), len(rows.entries)):
            copies[entry.row_id].append((entry.row.labels, weights[entry.stage_index]))
    return [CalibrationRow(rows.vectors[row_id], *zip(*copies[row_id], strict=True)) for row_id in sorted(copies)]
