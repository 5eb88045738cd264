"""Under analytic, any history of changes gives the learner that the remaining rows would give from nothing."""

import json
import random

import pytest
import tiny
import torch

from everlearn import ForgettingError, InputError, Learner
from everlearn.data.keys import short_hash

ASKED = [row["text"] for task in tiny.TASKS for row in tiny.rows(task, 4, "asked")] + ["QZX 0192 ~~", "wolf lime"]


def distinct(task, count=60):
    return list({row["text"]: row for row in tiny.rows(task, count)}.values())


def answers(learner):
    return [
        {one["label"]: one["confidence"] for one in answer["labels"]}
        | {key: answer[key] for key in ("abstained", "familiarity")}
        for answer in learner.predict(ASKED, top=99)
    ]


def assert_as_from_nothing(learner, rows, path):
    (fresh := tiny.classifier(path)).learn(rows, "all", answers="labels")
    for ours, theirs in zip(answers(learner), answers(fresh), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    ours, theirs = (tiny.stored_sums(each) for each in (learner, fresh))
    assert ours.pop("labels") == theirs.pop("labels")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def stored(path):
    return b"".join(file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file())


RELABELLINGS = {
    "swap": {"sweet": "sour", "sour": "sweet"},
    "cycle": {"sweet": "sour", "sour": "wild", "wild": "sweet"},
    "merge": {"sweet": "sour"},
    "rename": {"sweet": "sugary"},
    "shift": {"sweet": "sour", "sour": "acid"},
}


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_any_changes_in_any_order(tiny_model, tmp_path, seed, multilabel):
    chance, learner = random.Random(seed), tiny.classifier(tmp_path / "desk")
    unused, held = [row for task in tiny.TASKS for row in distinct(task)], {}  # held: by text, its task and its label
    chance.shuffle(unused)

    def as_rows(texts):
        return [{"text": text, "label": [held[text][1], text[0]] if multilabel else held[text][1]} for text in texts]

    def learn(task, labels):
        held.update({text: (task, label) for text, label in labels.items()})
        rows, head = as_rows(labels), held[next(iter(held))][0]
        # Corrected rows are never held out, so a task that is corrected often runs out of test rows.
        test = [rows[0] | {"text": unused.pop()["text"]}] if change in ("exchange", "relabel") else None
        learner.learn(rows, task, test=test, max_forget=100, answers="labels", head=head)

    changes = ["add", "add", "correct", "exchange", "relabel", "rows", "rows", "task", "again"]
    for change in ["add", "add", *chance.sample(changes, len(changes))]:
        tasks = sorted({task for task, _ in held.values()})
        own = [text for text in held if held[text][0] == tasks[-1]] if tasks else []
        if change == "add":
            learn(chance.choice("xyz"), {row["text"]: row["label"] for row in (unused.pop() for _ in range(30))})
        elif change == "again":
            learn(tasks[-1], {text: held[text][1] for text in own[:12]})
        elif change == "correct":
            learn(tasks[-1], dict.fromkeys(chance.sample(own, 4), chance.choice(["sweet", "new"])))
        elif change == "exchange":  # every label keeps its count
            texts = chance.sample(own, 8)
            learn(tasks[-1], {text: held[other][1] for text, other in zip(texts, texts[1:] + texts[:1], strict=True)})
        elif change == "relabel":  # any mapping of the labels to themselves and a new one
            labels = sorted({held[text][1] for text in own})
            mapping = {label: chance.choice([*labels, "renamed"]) for label in labels}
            learn(tasks[-1], {text: mapping[held[text][1]] for text in own})
        elif change == "rows":
            learner.forget(rows=as_rows(gone := chance.sample(sorted(held), 6)))
            held = {text: value for text, value in held.items() if text not in gone}
        elif tasks[1:]:
            learner.forget(gone := chance.choice(tasks))
            held = {text: value for text, value in held.items() if value[0] != gone}
    assert_as_from_nothing(Learner.open(tmp_path / "desk", **tiny.CPU), as_rows(held), tmp_path / "fresh")
    assert answers(learner) == answers(Learner.open(tmp_path / "desk", **tiny.CPU))


@pytest.mark.parametrize("erased", ["nothing", "rows", "task"])
@pytest.mark.parametrize("kind", RELABELLINGS)
def test_any_relabelling_then_erasure(tiny_model, tmp_path, kind, erased):
    every = distinct("fruit") + distinct("beasts")
    by_label = [[row for row in every if row["label"] == label] for label in ("sweet", "sour", "wild")]
    first = [row for rows in by_label for row in rows[:12]]  # equal counts, so that a swap changes none of them
    other = [row for rows in by_label for row in rows[12:20]]
    corrected = [row | {"label": RELABELLINGS[kind].get(row["label"], row["label"])} for row in first]
    learner = tiny.classifier(tmp_path / "desk")
    for rows, name in [(first, "x"), (corrected, "x"), (other, "y")]:
        learner.learn(rows, name, max_forget=100, head="x")
    if erased == "rows":
        learner.forget(rows=corrected[::3])
        del corrected[::3]
    elif erased == "task":
        learner.forget("x")
        corrected = []
    assert_as_from_nothing(learner, corrected + other, tmp_path / "fresh")


@pytest.fixture
def desk(tiny_model, tmp_path):
    learner = tiny.classifier(tmp_path / "desk")
    for task in tiny.TASKS:
        learner.learn(distinct(task), task)
    return learner


def test_an_erasure_reaches_the_earlier_and_the_undone_stages(desk, tmp_path):
    erased, rest = [row["text"].upper() for row in distinct("fruit")[:20]], distinct("fruit")[20:]
    ids = [short_hash(text.lower()).encode() for text in erased]
    assert all(id in stored(tmp_path / "desk") for id in ids)
    desk.rollback("beasts")
    status = desk.forget(rows=erased)
    assert not any(id in stored(tmp_path / "desk") for id in ids)
    assert status["undone"] == [{"number": 3, "tasks": ["tools"]}]
    assert status["stages"][0]["train_rows"] == len(rest) and None not in status["matrix"][1]
    desk.rollback("fruit")
    assert_as_from_nothing(desk, rest, tmp_path / "fresh")
    desk.rollback("tools")
    assert_as_from_nothing(desk, rest + distinct("beasts") + distinct("tools"), tmp_path / "all")


def test_erased_rows_are_learned_again_only_on_request(desk):
    before = answers(desk)
    desk.forget("fruit", rows=distinct("fruit")[:9])
    assert (erased := answers(desk)) != before
    assert len(desk.learn(distinct("fruit"), "fruit")["stages"]) == 3 and answers(desk) == erased
    for _ in range(2):
        assert len(desk.learn(distinct("fruit"), "fruit", relearn=True)["stages"]) == 4
    assert answers(desk) == [pytest.approx(one, abs=1e-3) for one in before]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"rows": [*distinct("fruit")[:2], {"text": "never seen", "label": "sour"}]}, "never learned.*row 3"),
        ({"rows": [distinct("fruit")[0] | {"label": "sour"}]}, "other labels.*row 1"),
        ({"task": "beasts", "rows": distinct("fruit")[:1]}, "never learned by beasts"),
        ({"label": "suor"}, "Did you mean 'sour'"),
        ({"task": "fruits"}, "Did you mean 'fruit'"),
        ({}, "Say what to forget"),
        ({"label": "sour", "rows": ["a"]}, "Say what to forget"),
    ],
)
def test_what_was_never_learned_is_refused(desk, tmp_path, asked, words):
    before = stored(tmp_path / "desk")
    with pytest.raises(InputError, match=words):
        desk.forget(**asked)
    assert stored(tmp_path / "desk") == before


def test_a_forgotten_label_is_never_given_and_costs_the_others_nothing(desk, tmp_path):
    before = [[one["label"] for one in answer["labels"]] for answer in desk.predict(ASKED, top=99)]
    assert desk.forget("fruit", label="sour") == desk.forget(label="sour")
    after = [[one["label"] for one in answer["labels"]] for answer in desk.predict(ASKED, top=99)]
    assert after == [[label for label in order if label != "sour"] for order in before]
    assert b'"sour"' not in stored(tmp_path / "desk")
    desk.forget(rows=distinct("fruit")[1::2] + [row for row in distinct("fruit") if row["label"] == "sour"])
    rest = [row for row in distinct("fruit")[::2] if row["label"] != "sour"]
    assert_as_from_nothing(desk, rest + distinct("beasts") + distinct("tools"), tmp_path / "fresh")


def test_forgetting_a_task_gives_the_scores_of_a_learner_that_never_had_it(tiny_model, tmp_path):
    sized = [
        {"text": row["text"], "label": "long" if row["text"].count(" ") > 5 else "short"} for row in distinct("fruit")
    ]
    rival = [row | {"label": "tart"} for row in tiny.rows("fruit", 90, 6) if row["label"] == "sour"]
    months = {"fruit": distinct("fruit"), "rival": rival, "size": sized, "tools": distinct("tools")}
    learners = [tiny.classifier(tmp_path / name) for name in ("with", "without")]
    for name, rows in months.items():
        for learner in learners[: 1 if name == "rival" else 2]:
            learner.learn(rows, name, max_forget=100, head="fruit" if name == "tools" else None)
    assert learners[0].status()["matrix"][2][0] < learners[1].status()["matrix"][1][0]
    ours, theirs = learners[0].forget("rival"), learners[1].status()
    assert [ours[key] for key in ("matrix", "scores", "heads")] == [
        theirs[key] for key in ("matrix", "scores", "heads")
    ]
    assert b"rival" not in stored(tmp_path / "with") and b"tart" not in stored(tmp_path / "with")


def test_a_score_is_that_of_a_head_which_never_saw_the_test_rows(tiny_model, tmp_path):
    chance = random.Random(0)
    noise = [
        {"text": " ".join(chance.choices("abcdefghijklmnop", k=9)), "label": chance.choice("pq")} for _ in range(120)
    ]
    learner, blind = (
        tiny.classifier(tmp_path / "desk", features=1024, gamma=3),
        tiny.classifier(tmp_path / "blind", features=1024, gamma=3),
    )
    score = learner.learn(noise, "noise")["matrix"][0][0]
    held = {
        id
        for *_, id in json.loads(next(tmp_path.glob("desk/private/stages/*/*-rows.json")).read_text())["noise"][
            "tested"
        ]
    }
    train, test = ([row for row in noise if (short_hash(row["text"]) in held) == side] for side in (False, True))
    blind.learn(train, "noise")
    result = learner.evaluate(test)
    assert score == pytest.approx(blind.evaluate(test)["score"]) and score < 80 < result["score"]
    assert (result["trained_rows"], result["fresh_score"]) == (len(test), None)


def test_a_mistaken_correction_is_undone_by_relearning_the_first_file(desk, caplog):
    before, swap = answers(desk), {"sweet": "sour", "sour": "sweet"}
    desk.learn([row | {"label": swap[row["label"]]} for row in distinct("fruit")], "fruit")
    assert len(desk.learn(distinct("fruit"), "fruit")["stages"]) == 4 and "relearn=True" in caplog.text
    for _ in range(2):
        assert len(desk.learn(distinct("fruit"), "fruit", relearn=True)["stages"]) == 5
    assert answers(desk) == [pytest.approx(answer, abs=1e-3) for answer in before]


def test_one_label_filled_down_a_whole_file_is_no_correction(desk, caplog):
    with pytest.raises(ForgettingError, match="fruit"):
        desk.learn([row | {"label": "sweet"} for row in distinct("fruit")], "fruit")
    assert "will no longer be predicted: 'sour'" in caplog.text


def test_new_rows_that_contradict_an_old_label_are_named(desk, caplog):
    month = tiny.rows("fruit", 14, seed=9)
    desk.learn(month, "harmless")
    assert "look like the old rows" not in caplog.text
    wrong = [row | {"label": "wild"} for row in tiny.rows("fruit", 14, seed=8) if row["label"] == "sour"]
    desk.learn(wrong, "wrong", max_forget=100)
    assert "'wild' like 'sour'" in caplog.text
