"""Scores of labels, against scikit-learn's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as theirs

from everlearn.metrics import labels
from everlearn.metrics.uncertainty import describe

SETS = st.lists(st.tuples(*[st.sets(st.sampled_from("abc"))] * 2), min_size=1, max_size=12)
VALUES = st.lists(st.integers(0, 5), min_size=1, max_size=9)


@given(SETS)
@settings(max_examples=30, derandomize=True, deadline=None)
def test_f1_of_all_labels_and_of_each(pairs):
    truth, answers = zip(*pairs, strict=True)
    marks = [[[label in row for label in "abc"] for row in side] for side in (truth, answers)]
    assert labels.micro_f1(truth, answers) == pytest.approx(
        100 * theirs.f1_score(*marks, average="micro", zero_division=1)
    )
    expected = dict(
        zip("abc", zip(*theirs.precision_recall_fscore_support(*marks, zero_division=0), strict=True), strict=True)
    )
    for label, found in labels.by_label(truth, answers).items():
        assert list(found.values()) == pytest.approx([*(100 * one for one in expected[label][:3]), expected[label][3]])


@given(VALUES, VALUES)
@settings(max_examples=30, derandomize=True, deadline=None)
def test_auroc_with_ties(inside, outside):
    expected = theirs.roc_auc_score([1] * len(inside) + [0] * len(outside), inside + outside)
    assert labels.auroc(inside, outside) == pytest.approx(100 * expected)


def test_calibration_error_weighs_each_tenth_by_its_rows():
    found = labels.calibration_error([1.0, 0.95, 0.9, 0.35], [True, True, False, True])
    assert found == pytest.approx(100 * (0.75 * (0.95 - 2 / 3) + 0.25 * 0.65))


def test_the_score_of_sets_is_over_labels_and_not_the_mean_of_rows():
    found = describe("f1", [100, 0], ['["a", "b", "c"]', '["a"]'], ['["a", "b", "c"]', "[]"], multilabel=True)
    assert found["score"] == pytest.approx(100 * 6 / 7) and found["interval"][0] < found["score"] < found["interval"][1]
