"""The gate rejects real damage, whether sudden or slow, and passes noise."""

import random

import pytest
import tiny

from everlearn import ForgettingError
from everlearn.learner.gate import JudgedRow, JudgedTask, Limit, find_regressions
from everlearn.metrics.labels import is_skewed, macro_f1, micro_f1
from everlearn.metrics.paired import RowResult, compare

DEFAULT = Limit(10, allows_chance=True)


def task(name, *moments, labels=None, question=0, **more):
    """Each of the `moments` (accepted, before and after, or the last two) has a 1 for each row that is right."""
    labels = labels or ("ab" * len(moments[0]))[: len(moments[0])]
    results = [
        [
            RowResult(100.0 * int(right), label, label if int(right) else {"a": "b", "b": "a"}[label])
            for right, label in zip(moment, labels, strict=True)
        ]
        for moment in (moments[0], *moments[-2:])
    ]
    rows = [JudgedRow((name, index), *row) for index, row in enumerate(zip(*results, strict=True))]
    return JudgedTask(name=name, metric="accuracy", rows=rows, question=question, labels=("a", "b"), **more)


@pytest.mark.parametrize(("rows", "accuracy", "redrawn"), [(15, 0.85, 0.5), (30, 0.5, 0.6)])
def test_months_that_only_shuffle_the_errors_pass(rows, accuracy, redrawn):
    chance = random.Random(0)

    def month(name):
        before = [int(chance.random() < accuracy) for _ in range(rows)]
        return task(name, before, [int(chance.random() < accuracy) if chance.random() < redrawn else x for x in before])

    stages = [[month(f"month {number}") for number in range(1 + trial % 10)] for trial in range(200)]
    assert sum(bool(find_regressions(tasks, DEFAULT).regressions) for tasks in stages) <= 4
    assert sum(bool(find_regressions(tasks, Limit(10)).regressions) for tasks in stages) > 60


def test_a_small_task_that_had_no_errors_shows_damage_in_three_rows():
    assert (
        "small 50.0 points" in find_regressions([task("small", "111111", "000111")], DEFAULT).regressions[0].description
    )
    losses, doubts = find_regressions([task("small", "111111", "011111")], DEFAULT)
    assert not losses and "small 16.7 points" in doubts[0].description


def test_a_task_that_is_lost_is_not_hidden_by_its_pool():
    others = [task(f"month {number}", "1" * 27 + "000", "1" * 27 + "000") for number in range(30)]
    [loss] = find_regressions([*others, task("small", "111110", "000000")], DEFAULT).regressions
    assert (loss.tasks, round(loss.before, 1), loss.after, loss.count) == (("small",), 83.3, 0, 6)


def test_only_tasks_that_ask_one_question_are_pooled():
    def months(questions):
        return [task(f"m{n}", "1" * 12 + "000", "1" * 10 + "00000", question=q) for n, q in enumerate(questions)]

    [loss] = find_regressions(months([0] * 8), DEFAULT).regressions
    assert loss.description.startswith("m0 to m7 together 13.3 points") and (len(loss.tasks), loss.count) == (8, 120)
    assert not find_regressions(months(range(8)), DEFAULT).regressions


def test_a_loss_counts_from_the_accepted_level_and_from_the_stage_before():
    def right(count):
        return "1" * count + "0" * (100 - count)

    [slow] = find_regressions([task("t", right(99), right(92), right(87))], DEFAULT).regressions
    assert (slow.before, slow.after, slow.cumulative) == (99, 87, True) and "12.0 points since" in slow.description
    [sudden] = find_regressions([task("t", right(70), right(95), right(75))], DEFAULT).regressions
    assert (sudden.before, sudden.after, sudden.cumulative) == (95, 75, False)
    assert not find_regressions(
        [task("t", right(99), right(80), right(80))], DEFAULT
    ).regressions  # not this stage's doing


def test_skewed_labels_are_judged_by_macro_f1():
    labels = "a" * 184 + "b" * 16
    [loss] = find_regressions([task("t", "1" * 198 + "00", "1" * 186 + "0" * 14, labels=labels)], DEFAULT).regressions
    assert loss.metric == "macro_f1" and "12 of 'b' now 'a'" in loss.description
    assert is_skewed(labels) and not is_skewed("aaaab") and not is_skewed("a" * 600 + "b" * 400)


def test_a_contested_label_counts_only_if_the_test_rows_agree():
    contested = {"kept_margins": {"a": 0.2, "b": 0.9}}
    [loss] = find_regressions([task("t", "1111", "0111", **contested)], DEFAULT).regressions
    assert (loss.measure, loss.after, loss.description) == ("labels", 50, "t 1 of its 2 labels ('a')")
    assert not find_regressions([task("t", "1111", "1011", **contested)], DEFAULT).regressions
    assert find_regressions([task("t", "1111", "1111", kept_margins={"a": 0.0})], DEFAULT).regressions
    assert not find_regressions([task("t", "1" * 100, "0" + "1" * 99, **contested)], DEFAULT).regressions


def test_the_comparison_gives_the_usual_metrics_and_the_paired_standard_error():
    chance = random.Random(0)
    labels, *sides = (chance.choices("abc", [6, 3, 1], k=60) for _ in range(3))
    before, after = ([RowResult(100.0 * (x == y), x, y) for x, y in zip(labels, side, strict=True)] for side in sides)
    assert compare("macro_f1", before, after, range(60)).after == pytest.approx(
        macro_f1(labels, sides[1], [row.score for row in after])
    )
    differences = [old.score - new.score for old, new in zip(before, after, strict=True)]
    mean = sum(differences) / 60
    expected = (sum((difference - mean) ** 2 for difference in differences) / 59 / 60) ** 0.5
    assert compare("accuracy", before, after, range(60)).standard_error == pytest.approx(expected)
    assert compare("accuracy", before * 3, after * 3, [*range(60)] * 3).standard_error == pytest.approx(expected)
    sets = [RowResult(200 / 3, '["a", "b"]', '["a"]'), RowResult(0, '["a"]', '["c"]'), RowResult(100, "[]", "[]")]
    assert compare("micro_f1", sets, sets, range(3)).after == pytest.approx(micro_f1(["ab", "a", ""], ["a", "c", ""]))


TOPICS = [chr(letter) * 3 for letter in range(ord("a"), ord("u"))]


def tickets(topics, count, seed, label=None):
    """Each topic has a word of its own, which the tiny encoder can tell apart."""
    chance = random.Random(seed)
    return [
        {"text": f"{topic * 4} {''.join(chance.choices('uvwxyz', k=6))}", "label": label or topic}
        for topic in topics
        for _ in range(count)
    ]


@pytest.mark.parametrize("grown_file", [False, True], ids=["new tasks", "one grown file"])
def test_slow_damage_adds_up_until_the_user_accepts_it(tiny_model, tmp_path, grown_file):
    learner, rows, test = tiny.classifier(tmp_path), tickets(TOPICS, 6, 0), tickets(TOPICS, 10, 1)
    learner.learn(rows, "first", test=test, answers="labels")

    def take(month, **limit):  # each month costs the first task 5 points
        new = tickets([TOPICS[month]], 30, 10 + month, f"new {month}")
        if not grown_file:
            return learner.learn(new, f"month {month}", head="first", **limit)
        status = learner.learn(rows + new, "first", test=test, **limit)
        rows.extend(new)
        return status

    assert [take(month)["matrix"][-1][0] for month in range(2)] == [95, 90]
    with pytest.raises(ForgettingError, match=r"first 15.0 points since its last accepted score \(100.0 to 85.0"):
        take(2)
    with pytest.raises(ForgettingError, match="first 15.0 points"):
        take(2, max_forget=14)
    take(2, max_forget=15)
    assert [take(month)["matrix"][-1][0] for month in (3, 4)] == pytest.approx([80, 75], abs=1)
    with pytest.raises(ForgettingError, match=r"\(85.0 to 7\d"):
        take(5)
    with pytest.raises(ForgettingError, match=r"\(100.0 to 7\d"):  # the same limit again is not a higher one
        take(5, max_forget=15)


@pytest.mark.parametrize(
    ("topics", "mapping"),
    [(TOPICS[:3], {"aaa": "bbb", "bbb": "aaa"}), (TOPICS[:1], {"aaa": "new"})],
    ids=["swapped", "taken by a new label"],
)
def test_a_month_that_takes_a_label_of_a_small_task_is_rejected(tiny_model, tmp_path, topics, mapping):
    (learner := tiny.classifier(tmp_path)).learn(tickets(TOPICS[:3], 12, 0), "first")
    month = [row | {"label": mapping.get(row["label"], row["label"])} for row in tickets(topics, 24, 1)]
    with pytest.raises(ForgettingError, match="would cost first"):
        learner.learn(month, "second", head="first")


@pytest.mark.parametrize("labels", [["bbb", "aaa", "ccc"], ["bbb", "ccc", "aaa"], ["x", "y", "z"], ["x", "x", "y"]])
def test_correcting_every_label_is_no_loss(tiny_model, tmp_path, labels):
    (learner := tiny.classifier(tmp_path)).learn(rows := tickets(TOPICS[:3], 20, 0), "first")
    corrected = [row | {"label": labels[TOPICS.index(row["label"])]} for row in rows]
    learner.learn(corrected, "first")
    learner.learn(tickets(TOPICS[3:5], 20, 0), "second", head="first")
    assert learner.evaluate(corrected)["score"] == 100


def test_status_leads_with_macro_f1_only_where_labels_are_skewed(tiny_model, tmp_path, cli):
    for name, rare in [("even", 100), ("skewed", 10)]:
        status = tiny.classifier(tmp_path / name).learn(tickets(["aaa"], 120, 0) + tickets(["bbb"], rare, 0), "t")
        first_table = cli("status", tmp_path / name)[1].splitlines()[2].split()
        assert status["scores"]["t"]["skewed"] == (first_table[:3] == ["task", "macro", "F1"]) == (name == "skewed")
        assert cli("report", tmp_path / name, "--out", page := tmp_path / f"{name}.html")[0] == 0
        assert ("Macro F1 is 100.0 on" in page.read_text(encoding="utf-8")) == (name == "skewed")
