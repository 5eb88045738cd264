"""A label's life: renaming, merging, splitting, fading, thresholds, and finding new ones."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch

from everlearn import InputError, Learner
from everlearn.classifier import model
from everlearn.classifier.ridge import choose_ridge
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.classifier.weighting import HeadRows

TEXTS = [row["text"] for task in tiny.TASKS for row in tiny.rows(task, 6, seed=9)]


@pytest.fixture(autouse=True)
def here(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def month(seed, names=None, count=30, tasks=("fruit", "beasts")):
    rows = [row for task in tasks for row in tiny.rows(task, count, seed)]
    return [row | {"label": (names or {}).get(row["label"], row["label"])} for row in rows]


def taught(folder, *months, **keywords):
    learner = tiny.classifier(folder)
    for number, rows in enumerate(months, 1):
        learner.learn(rows, f"m{number}", max_forget=100, head="m1", **keywords)
    return learner


def probabilities(learner):
    answers = learner.predict(TEXTS, top=9)
    return {(i, top["label"]): top["confidence"] for i, answer in enumerate(answers) for top in answer["labels"]}


def assert_same_model(learner, other):
    assert probabilities(learner) == pytest.approx(probabilities(other), abs=2e-3)


def accuracy(learner, rows):
    return tiny.accuracy(learner.predict([row["text"] for row in rows]), rows)


@pytest.mark.parametrize("new", ["acid", "sweet"], ids=["rename", "merge"])
def test_a_rename_or_merge_equals_learning_the_relabelled_rows(new, cli):
    learner, fresh = (
        taught("desk", month(0), month(1)),
        taught("fresh", month(0, {"sour": new}), month(1, {"sour": new})),
    )
    learner.rollback("m1")
    assert cli("relabel", "desk", "sour", new)[0] == 0
    learner.rollback("m2")  # an undone stage is changed too
    assert_same_model(learner, fresh)
    assert "Nothing to do" in cli("relabel", "desk", "sour", new)[2]
    assert len(learner.learn(month(1), "m2", head="m1")["stages"]) == 2  # a repeated call does not bring it back
    assert not any(b"sour" in path.read_bytes() for path in Path("desk").rglob("*") if path.is_file())
    for one in (learner, fresh):
        one.forget(rows=[row["text"] for row in month(0)[:9]])
    assert_same_model(learner, fresh)


def test_a_multilabel_row_with_both_merged_labels_can_still_be_erased(caplog):
    both = [{"text": "taste this mango lemon tiger", "labels": ["sweet", "sour"]}]
    rows = [{"text": row["text"], "labels": [row["label"]]} for row in month(0)]
    extra = [{"text": "taste this honey wolf", "labels": ["sweet", "wild"]}]
    learner, fresh = taught("desk", rows + both + extra), taught("fresh", rows + extra)
    for one in (learner, fresh):
        one.relabel("sour", "sweet")
    assert "1 row had both labels" in caplog.text
    learner.forget(rows=[both[0]["text"]])
    assert_same_model(learner, fresh)


@pytest.mark.parametrize("split_first", [True, False])
def test_a_split_learns_the_new_boundary_from_the_new_month(split_first):
    food = {"sweet": "food", "sour": "food"}
    learner = taught("desk", month(0, food, count=80))
    steps = [
        lambda: learner.relabel("food", ["sweet", "sour"]),
        lambda: learner.learn(month(1, count=12), "m2", head="m1", max_forget=None if split_first else 100),
    ]
    for step in steps if split_first else steps[::-1]:
        step()
    test = month(5)
    assert accuracy(learner, test) >= accuracy(taught("fresh", month(1, count=12)), test) >= 90
    assert {label for _, label in probabilities(learner)} == {"sweet", "sour", "wild", "tame"}
    learner.forget("m1")
    assert_same_model(learner, Learner.open("fresh"))


def test_the_parts_of_a_split_can_be_changed_again():
    learner, fresh = (taught(name, month(0, {"sweet": "food", "sour": "food"})) for name in ("desk", "fresh"))
    learner.relabel("food", "a", "b", "c")
    learner.relabel("a", "food")
    learner.forget(label="b")
    learner.relabel("c", "food")
    assert_same_model(learner, fresh)


@pytest.mark.parametrize("new", [["acid"], ["wild"], ["acid", "sharp"]], ids=["rename", "merge", "split"])
def test_rows_are_erased_with_the_file_that_they_were_learned_from(new):
    gone = [row for row in month(0) if row["label"] == "sour"][:4]
    kept = [row for row in month(0) if row["text"] not in {other["text"] for other in gone}]
    learner, fresh = taught("desk", month(0)), taught("fresh", kept)
    for one in (learner, fresh):
        one.relabel("sour", new)
    learner.forget(rows=gone)
    assert_same_model(learner, fresh)


def test_the_month_after_a_split_gets_no_false_warning(cli, caplog):
    learner = taught("desk", month(0, {"sweet": "food", "sour": "food"}))
    learner.relabel("food", "sweet", "sour")
    assert "leaves out 'sour', 'sweet'" in cli("status", "desk")[1]
    learner.learn(month(0)[:9] + month(1), "m2")
    assert "other labels" not in caplog.text and "leaves out" not in cli("status", "desk")[1]
    assert "give its new name" in cli("forget", "desk", "--label", "food")[2]


def test_bad_relabelling_changes_nothing(cli, tiny_model):
    before = taught("desk", month(0)).status()
    for arguments, message in {
        ("suor", "sweet"): "sour",
        ("sour", " "): "printable",
        ("sour", "sour", "wild"): "before the split",
    }.items():
        status, _, error = cli("relabel", "desk", *arguments)
        assert status == 2 and message in error
    assert Learner.open("desk").status() == before
    routed = Learner.create("routed", tiny_model("t5"), epochs=1, **tiny.CPU)
    routed.learn(tiny.rows("fruit"), "fruit")
    for call in (
        lambda: routed.relabel("sour", "acid"),
        lambda: routed.discover(TEXTS),
        lambda: routed.predict("a", threshold={"sour": 0.2}),
        lambda: routed.learn(month(0), "more", half_life=1),
    ):
        with pytest.raises(InputError, match="Only the method analytic"):
            call()


def test_moved_rows_are_reported_and_a_half_life_follows_them(caplog):
    learner, moved = taught("desk", month(0), month(1), month(2)), {"sour": "wild"}
    assert "contradict" not in caplog.text
    learner.learn(month(3, moved), "m4", max_forget=100)
    assert "'wild' like 'sour'" in caplog.text and "half_life=0.5" in caplog.text and "max_forget=100" in caplog.text
    assert accuracy(learner, month(7, moved)) < 80
    learner.learn(month(3, moved), "m4", half_life=0.5, max_forget=100)
    assert accuracy(learner, month(7, moved)) >= 95
    learner.learn(month(4, moved, count=4), "m5", max_forget=100)  # the half-life stays
    assert accuracy(learner, month(7, moved)) >= 95
    learner.learn(month(4, moved, count=4), "m5", half_life=float("inf"), max_forget=100)
    assert_same_model(learner, taught("fresh", month(0), month(1), month(2), month(3, moved), month(4, moved, count=4)))
    with pytest.raises(InputError, match="above 0"):
        learner.learn(month(5), "m6", half_life=0)


def test_fading_is_shown_and_a_label_without_new_rows_is_named(cli, caplog):
    learner = taught("desk", month(0), month(1), half_life=0.5)
    assert "no new rows" not in caplog.text and "--half-life 0.5" in cli("status", "desk")[1]
    learner.learn([row for row in month(2) if row["label"] != "tame"], "m3", max_forget=100)
    assert "fade and may lose inputs to other labels: 'tame'." in caplog.text
    status = learner.learn(month(3), "m4", half_life=float("inf"))
    assert [stage["half_life"] for stage in status["stages"]] == [0.5, 0.5, 0.5, None]
    assert "fade" not in cli("status", "desk")[1]


def test_faded_sums_equal_the_weighted_rows_even_after_a_correction():
    months = [list({row["text"]: row for row in month(seed, count=8)}.values()) for seed in range(3)]
    learner = taught("desk", *months, half_life=1)
    fixes = [row | {"label": "tame"} for row in months[0][:3]]
    learner.learn(fixes, "m1", max_forget=100)
    backend = learner._backend
    history, model = backend.history(backend.stages()), backend.model
    rows = HeadRows(history)
    found = rows.sums(model, backend.scorer(backend.stages(), history).state_of(1).sums_after, rows.fading_weights())
    expected = RidgeStatistics.empty(model.features)
    for weight, part in ((0.25, months[0][3:]), (0.5, months[1]), (1, months[2]), (1, fixes)):
        for row in part:
            expected += weight * model.statistics(model.encode([row["text"]]), [(row["label"],)])
    torch.testing.assert_close(found.gram.dense(), expected.gram.dense(), atol=1e-4, rtol=0)
    for name in ("feature_sums", "vector_sums", "counts"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=0)


def test_erasure_is_exact_under_a_half_life():
    months, gone = [month(seed) for seed in range(4)], {row["text"] for row in month(0)[:10]}
    learner = taught("desk", *months, half_life=1)
    learner.forget("m2")
    learner.forget(rows=list(gone))
    kept = [[row for row in rows if row["text"] not in gone] for rows in (months[0], *months[2:])]
    assert_same_model(learner, taught("fresh", *kept, half_life=1))


def test_a_new_name_for_an_old_label_is_noticed(caplog):
    taught("desk", month(0), month(1, {"sour": "acid"}))
    assert "'acid' like 'sour'" in caplog.text and "relabel" in caplog.text


def test_a_threshold_gives_a_label_exactly_when_it_is_reached(cli):
    learner = taught("desk", month(0))
    chances = probabilities(learner)
    for threshold in (1e-4, 0.02, 0.9999):
        answers = learner.predict(TEXTS, threshold={"sour": threshold})
        assert [a["prediction"] == "sour" for a in answers] == [
            chances[i, "sour"] >= threshold for i in range(len(TEXTS))
        ]
        assert [a["confidence"] for a in answers] == [chances[i, a["prediction"]] for i, a in enumerate(answers)]
    Path("test.json").write_text(json.dumps(month(3)))
    out = cli("evaluate", "desk", "test.json", "--by-label", "--json", "--threshold", "sour=0")[1]
    assert json.loads(out)["labels"]["sour"] | {"f1": 0} == {"precision": 25, "recall": 100, "f1": 0, "rows": 15}
    for bad in ("sour", "sour=2", "suor=0.1", "sour=nan"):
        assert cli("predict", "desk", "mango", "--threshold", bad)[0] == 2


def test_discover_groups_a_new_topic_and_stores_nothing(cli):
    taught("desk", month(0, count=120))
    files = {path: path.read_bytes() for path in Path("desk").rglob("*") if path.is_file()}
    texts = ["", *(row["text"] for row in month(4) + tiny.rows("tools", 40))]
    Path("inbox.txt").write_text("\n".join(texts))
    status, out, _ = cli("discover", "desk", "inbox.txt", "--json", "--output", "groups.jsonl", "--report", "page.html")
    groups = json.loads(out)["groups"]
    found = [row for group in groups for row in group["rows"]]
    assert status == 0 and len(found) >= 30 and all(texts[row].startswith("hand over") for row in found)
    written = [json.loads(line) for line in Path("groups.jsonl").read_text().splitlines()]
    assert [index for index, row in enumerate(written) if row["group"] == 1] == groups[0]["rows"]
    assert set(groups[0]["keywords"]) <= {"hand", *" ".join(tiny.TASKS["tools"].values()).split()}
    assert (
        groups[0]["keywords"][0] in Path("page.html").read_text()
        and groups[0]["keywords"][0] in cli("discover", "desk", "inbox.txt")[1]
    )
    assert files == {path: path.read_bytes() for path in files}
    assert Learner.open("desk").discover([row["text"] for row in month(4)]) == {"groups": []}


@pytest.fixture
def demo_rows(cli):
    cli("demo", "--files", ".")
    return lambda name: list(csv.DictReader(Path(f"{name}.csv").read_text().splitlines()))


def test_discover_finds_topics_as_varied_as_the_learned_labels(small_encoder, demo_rows):
    learner, rows = Learner.create("desk", small_encoder), demo_rows("shipping")
    learner.learn("billing.csv", "billing")
    groups = [
        Counter(rows[row]["label"] for row in group["rows"]) for group in learner.discover("shipping.csv")["groups"]
    ]
    pure = {label for group in groups for label, count in group.items() if count >= 0.7 * group.total()}
    assert len(pure) >= 3


def test_a_few_moved_rows_among_many_are_reported(small_encoder, demo_rows, caplog):
    learner = Learner.create("desk", small_encoder)
    learner.learn("billing.csv", "billing")
    rows = demo_rows("billing-test")
    for row in [row for row in rows if row["label"] == "cancel"][:6]:
        row["label"] = "invoice"
    learner.learn(rows, "february", max_forget=100)
    assert "'invoice' like 'cancel'" in caplog.text


@pytest.mark.parametrize("ridge", [None, 1.0])
def test_the_parts_of_a_split_do_not_attract_the_inputs_of_other_labels(small_encoder, demo_rows, ridge):
    parts, names = ["cancel", "invoice", "overcharge", "refund"], ("billing", "shipping", "account")
    rows = [row for name in names for row in demo_rows(name)]
    new_month, others = rows[::3], [row["text"] for row in rows[1::3] if row["label"] not in parts]
    old = [row | {"label": "money"} if row["label"] in parts else row for row in rows[2::3]]
    split, fresh = (Learner.create(name, small_encoder, options={"ridge": ridge}) for name in ("split", "fresh"))
    split.learn(old, "old")
    split.relabel("money", parts)

    def share_given_to_parts(learner):
        learner.learn(new_month, "new", max_forget=100)
        answers = learner.predict(others, top=12)
        return sum(top["confidence"] for answer in answers for top in answer["labels"] if top["label"] in parts)

    assert share_given_to_parts(split) < 2 * share_given_to_parts(fresh)


def test_a_row_with_both_parts_of_a_split_counts_once_when_the_ridge_is_chosen(monkeypatch):
    def rows(seed, food):
        return [
            {"text": row["text"], "labels": food if row["label"] == "sweet" else [row["label"]]} for row in month(seed)
        ]

    counts = []
    monkeypatch.setattr(model, "choose_ridge", lambda sums: counts.append(sums.counts.max()) or choose_ridge(sums))
    learner = taught("desk", rows(0, ["food"]))
    learner.relabel("food", "sweet", "ripe")
    learner.learn(rows(1, ["sweet", "ripe"]), "m2", head="m1", max_forget=100)
    assert max(counts) <= max(Counter(row["label"] for row in month(0) + month(1)).values())


def test_the_status_of_many_months_lists_each_task_once(cli):
    months = [month(seed, {"sweet": "ripe"} if seed else {}, count=12) for seed in range(16)]
    status = taught(
        "desk", *months, month(16, {"sweet": "ripe", "sour": "sharp", "wild": "fierce", "tame": "calm"}, 200)
    ).status()
    lines = cli("status", "desk")[1].splitlines()
    [first] = [line.split("accuracy")[1].split() for line in lines if line.startswith("m1 ")]
    assert first[:3] == [f"{status['matrix'][stage][0]:.1f}" for stage in (0, -2, -1)]
    assert len(set(first[:3])) == 3
    assert [line.split()[1] for line in lines if line[:3].isdigit()] == [f"m{number}" for number in range(8, 18)]
    assert "--json also lists 7 earlier stages." in lines
