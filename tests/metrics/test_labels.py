"""Scores of labels, against scikit-learn's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from everlearn.metrics import labels
from everlearn.metrics.uncertainty import score_summary

SETS = st.lists(st.tuples(*[st.sets(st.sampled_from("abc"))] * 2), min_size=1, max_size=12)


@given(SETS)
@settings(max_examples=30, derandomize=True, deadline=None)
def test_f1_of_all_labels_and_of_each(pairs):
    truth, answers = zip(*pairs, strict=True)
    marks = [[[label in row for label in "abc"] for row in side] for side in (truth, answers)]
    assert labels.micro_f1(truth, answers) == pytest.approx(
        100 * sklearn_metrics.f1_score(*marks, average="micro", zero_division=1)
    )
    expected = dict(
        zip(
            "abc",
            zip(*sklearn_metrics.precision_recall_fscore_support(*marks, zero_division=0), strict=True),
            strict=True,
        )
    )
    for label, result in labels.per_label_scores(truth, answers).items():
        assert list(result.values()) == pytest.approx(
            [*(100 * value for value in expected[label][:3]), expected[label][3]]
        )


def test_auroc_is_the_share_of_pairs_in_order_and_a_tie_counts_half():
    assert labels.auroc([3, 2, 1], [1, 0]) == pytest.approx(100 * 5.5 / 6)


def test_calibration_error_weighs_each_tenth_by_its_rows():
    result = labels.calibration_error([1.0, 0.95, 0.9, 0.35], [True, True, False, True])
    assert result == pytest.approx(100 * (0.75 * (0.95 - 2 / 3) + 0.25 * 0.65))


def test_the_score_of_sets_is_over_labels_and_not_the_mean_of_rows():
    result = score_summary("f1", [100, 0], ['["a", "b", "c"]', '["a"]'], ['["a", "b", "c"]', "[]"], multilabel=True)
    assert (
        result["score"] == pytest.approx(100 * 6 / 7)
        and result["interval"][0] < result["score"] < result["interval"][1]
    )
