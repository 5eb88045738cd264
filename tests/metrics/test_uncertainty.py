import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from everlearn.metrics.uncertainty import score_summary


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1, max_size=40))
def test_macro_f1_and_the_interval_are_those_of_scikit_learn_and_scipy(pairs):
    labels, answers = zip(*pairs, strict=True)
    scores = [100.0 * (label == answer) for label, answer in pairs]
    summary = score_summary("accuracy", scores, labels, answers)
    expected = f1_score(labels, answers, labels=sorted(set(labels)), average="macro", zero_division=0)
    assert summary["macro_f1"] == pytest.approx(100 * expected)
    wilson = binomtest(scores.count(100), len(scores)).proportion_ci(method="wilson")
    assert summary["interval"] == pytest.approx([100 * wilson.low, 100 * wilson.high], abs=0.01)
    assert summary["commonest"] == pytest.approx(100 * max(map(labels.count, "abc")) / len(labels))


def test_near_duplicates_do_not_narrow_the_interval():
    once = [100.0, 100.0, 0.0]
    assert score_summary("accuracy", once * 9, distinct_rows=3)["interval"] == pytest.approx(
        score_summary("accuracy", once)["interval"]
    )
    assert score_summary("text_overlap", [40.0, 60.0] * 50)["interval"] == pytest.approx([48.03, 51.97], abs=0.01)


def test_a_few_perfect_answers_are_no_certainty():
    assert score_summary("text_overlap", [100.0] * 18)["interval"] == pytest.approx([82.4, 100], abs=0.1)
