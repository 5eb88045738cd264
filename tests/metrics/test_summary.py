import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn.metrics.summary import summarise


def lower_triangle(rows):
    return [row + [None] * (len(rows) - len(row)) for row in rows]


# T5-large on order 1, from the logs in cmnfriend/O-LoRA.
@pytest.mark.parametrize(
    ("rows", "figures"),
    [
        ([[98.71], [98.55, 57.76], [97.41, 57.41, 71.91], [97.74, 56.07, 71.04, 88.62]], [78.37, 79.25, 0.88, -1.18]),
        ([[98.71], [82.47, 57.01], [80.78, 44.95, 72.38], [79.50, 40.82, 64.14, 90.01]], [68.62, 79.53, 10.91, -14.55]),
        ([[97.01], [89.11, 55.25], [74.76, 53.45, 72.28], [79.53, 52.67, 48.84, 90.03]], [67.77, 78.64, 10.88, -14.50]),
        ([[98.71], [87.08, 58.47], [], [59.05, 39.71, 62.54, 90.20]], [62.88, None, None, None]),
    ],
    ids=["o-lora", "inc-lora", "seq-ft", "seq-lora with a stage not logged"],
)
def test_published_matrices(rows, figures):
    summary = summarise(lower_triangle(rows), range(4), [None] * 4)
    assert list(summary.values()) == pytest.approx([*figures, None], abs=0.0051)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(2, 6), st.data())
def test_figures_follow_their_definitions(n, data):
    row = st.lists(st.floats(0, 100), min_size=n, max_size=n)
    base, *r = data.draw(st.lists(row, min_size=n + 1, max_size=n + 1))
    fp, ap = sum(r[-1]) / n, sum(r[j][j] for j in range(n)) / n
    fwt = sum(r[j - 1][j] - base[j] for j in range(1, n)) / (n - 1)
    expected = {"fp": fp, "ap": ap, "forget": ap - fp, "bwt": (fp - ap) * n / (n - 1), "fwt": fwt}
    assert summarise(r, range(n), base) == pytest.approx(expected, abs=1e-9)


def test_one_task_has_no_transfer():
    assert summarise([[70]], [0], [10]) == {"fp": 70, "ap": 70, "forget": 0, "bwt": None, "fwt": None}


def test_joint_training_has_only_a_final_score():
    summary = summarise([[70, 90]], [0, 0], [10, 10])
    assert summary == {"fp": 80, "ap": None, "forget": None, "bwt": None, "fwt": None}


def test_a_task_learned_again_counts_from_its_last_stage():
    summary = summarise([[50, None], [40, 80], [90, 60]], [2, 1], [None, None])
    assert summary == {"fp": 75, "ap": 85, "forget": 10, "bwt": -20, "fwt": None}


def test_an_empty_learner_has_no_figures():
    assert set(summarise([], [], []).values()) == {None}
