"""The monthly job under default settings: a task learned again, honest scores, and commands that are run twice."""

import json
import shutil

import pytest
import tiny

from everlearn import ForgettingError, InputError, Learner
from everlearn.training import loop

OLD = tiny.rows("fruit", 60, seed=1) + tiny.rows("beasts", 60, seed=1)


@pytest.fixture(scope="module")
def first_month(tiny_model, tmp_path_factory):
    place = tmp_path_factory.mktemp("month")
    (place / "rows.json").write_text(json.dumps(first_rows()))
    learner = Learner.create(
        place / "desk", tiny_model("llama"), options={"targets": "all"}, lr=0.01, epochs=5, **tiny.CPU
    )
    learner.learn(place / "rows.json", "intents")
    return place


@pytest.fixture
def desk(first_month, tmp_path):
    """A learner of one task of four labels, whose file is gone."""
    return Learner.open(shutil.copytree(first_month / "desk", tmp_path / "desk"), **tiny.CPU)


def first_rows():
    return tiny.rows("fruit", 60) + tiny.rows("beasts", 60)


def only(label, rows, to=None):
    return [row | {"label": to or label} for row in rows if row["label"] == label]


def no_training(monkeypatch):
    monkeypatch.setattr(loop, "compute_gradient", None)


@pytest.mark.parametrize(
    "new",
    [only("sharp", tiny.rows("tools", 60)), only("sour", tiny.rows("fruit", 30, 5)), tiny.rows("fruit", 4, 5)],
    ids=["a new label", "more of an old label", "a few of two"],
)
def test_learning_a_task_again_keeps_its_old_labels_and_its_score_covers_them(desk, new):
    before, rows = desk.evaluate(OLD)["score"], desk.status()["scores"]["intents"]["rows"]
    score = desk.learn(new, "intents")["scores"]["intents"]
    assert desk.evaluate(OLD)["score"] >= before - 3 > 90
    assert desk.evaluate(new, task="intents")["score"] == desk.evaluate(new)["score"] == 100
    assert score["rows"] >= rows and score["labels_without_test_rows"] == [] and score["score"] > 90


def test_a_label_that_is_corrected_in_all_its_rows_is_never_given_again(desk):
    status = desk.learn(only("sour", first_rows(), to="tart"), "intents")
    renamed = [row | {"label": row["label"].replace("sour", "tart")} for row in OLD]
    assert desk.evaluate(renamed)["score"] > 97 and status["scores"]["intents"]["score"] > 90
    assert "sour" not in {one["prediction"] for one in desk.predict([row["text"] for row in OLD])}


def test_rows_that_had_the_wrong_label_are_corrected(desk):
    knives = only("sharp", tiny.rows("tools", 20))
    desk.learn([row | {"label": "sweet"} for row in knives] + only("sweet", tiny.rows("fruit", 60, 6)), "intents")
    assert desk.evaluate(knives)["score"] == 0
    desk.learn(knives, "intents")
    assert desk.evaluate(knives)["score"] == 100 and desk.evaluate(OLD)["score"] > 97


def test_rows_that_relabel_a_whole_task_are_no_correction(desk):
    with pytest.raises(ForgettingError, match="would cost intents"):
        desk.learn([row | {"label": ["low", "high"][n % 3 % 2]} for n, row in enumerate(first_rows())], "intents")


def test_a_label_keeps_last_months_spelling(desk):
    rows = [row | {"label": row["label"].title()} for row in tiny.rows("fruit", 20, 7)]
    desk.learn(rows + tiny.rows("fruit", 4, 8), "intents")
    assert desk._backend.trained_predictor().specs["intents"].labels == ("sour", "sweet", "tame", "wild")
    assert desk.evaluate(rows)["score"] == desk.evaluate(tiny.rows("fruit", 20, 7))["score"] > 90


@pytest.mark.parametrize("method", ["routed", "seq-lora"])
def test_a_grown_file_is_judged_by_the_gate_and_scored_on_no_trained_row(tiny_model, tmp_path, method):
    learner, path = (
        Learner.create(tmp_path / "desk", tiny_model("llama"), method, epochs=1, **tiny.CPU),
        tmp_path / "f.json",
    )
    rows = tiny.rows("fruit", 90)
    path.write_text(json.dumps(rows[:40]))
    learner.learn(path, "fruit", test=tiny.rows("fruit", 6, 1))  # so every row is trained on, whatever its hash
    path.write_text(json.dumps(rows[::-1]))
    status = learner.learn(path, "fruit", max_forget=99, keep_test=True)
    held = json.loads(next(tmp_path.glob("desk/private/stages/002/*-tests.json")).read_text())["fruit"]
    assert held and not {row["text"] for row in held} & {row["text"] for row in rows[:40]}
    assert status["matrix"][1][0] is not None and status["scores"]["fruit"]["rows"] == 6 + len(held)


def test_a_method_that_cannot_tell_shows_no_score_of_the_new_label_alone(tiny_model, tmp_path, caplog):
    Learner.create(tmp_path, tiny_model("llama"), "seq-lora", epochs=1, **tiny.CPU).learn(tiny.rows("fruit"), "fruit")
    status = Learner.open(tmp_path, **tiny.CPU).learn(only("sharp", tiny.rows("tools")), "fruit")
    assert status["matrix"][1] == [None] and status["forget"] is None and "may be lost: 'sour', 'sweet'" in caplog.text


def test_scores_come_with_their_rows_and_interval_and_say_when_they_are_trivial(desk, cli, tmp_path):
    noise = [row | {"label": "rare" if n % 10 == 0 else "usual"} for n, row in enumerate(tiny.rows("tools", 100))]
    desk.learn(noise, "noise", epochs=1)
    shown = cli("status", tmp_path / "desk")[1]
    assert "95% interval" in shown and "macro F1" in shown
    assert "score of noise is" in shown and "commonest label" in shown and "score of intents" not in shown
    (tmp_path / "noise.json").write_text(json.dumps(noise))
    shown = cli("evaluate", tmp_path / "desk", tmp_path / "noise.json")[1]
    assert "commonest label (90.0)" in shown and "were trained on, which inflates" in shown
    assert "trained_rows" not in desk.evaluate([{"text": "never seen", "label": "sour"}])


def test_two_questions_about_the_same_texts_are_found_out_before_training_and_each_answered(
    desk, cli, tmp_path, caplog
):
    caplog.set_level("INFO", "everlearn")
    sizes = [row | {"label": "long" if len(row["text"].split()) > 7 else "short"} for row in first_rows()]
    status = desk.learn(sizes, "size")
    assert caplog.text.index("cannot be distinguished from those of intents") < caplog.text.index("Learning size")
    assert status["shared_inputs"] == [["intents", "size"]] and status["estimates"][1][0] == status["matrix"][0][0]
    text = OLD[0]["text"]
    each = {task: desk.predict(text, task=task)[0]["prediction"] for task in ("intents", "size")}
    [found] = desk.predict(text)
    assert (found["answers"], found["prediction"]) == (each, "sweet")
    assert cli("predict", tmp_path / "desk", text)[1] == f"intents: sweet\tsize: {each['size']}\n"
    assert desk.evaluate(sizes)["score"] == desk.evaluate(sizes, task="size")["score"]


def test_the_same_labels_under_another_name_are_neither_a_loss_nor_another_question(desk):
    status = desk.learn(tiny.rows("fruit", 60, 9), "february")
    assert status["shared_inputs"] == [] and status["scores"]["intents"]["score"] > 90


def test_a_script_that_is_run_again_trains_nothing(desk, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "everlearn")
    desk.learn(tiny.rows("tools"), "tools")
    status = desk.learn(tiny.rows("fruit", 20, 5), "intents")
    no_training(monkeypatch)
    for rows, name in [
        (first_rows()[::-1], "intents"),
        (tiny.rows("tools"), "tools"),
        (tiny.rows("fruit", 20, 5), "intents"),
    ]:
        assert Learner.open(tmp_path / "desk", **tiny.CPU).learn(rows, name) == status
    assert caplog.text.count("Nothing to do") == 3
    assert desk.forget("tools") == desk.forget("tools")
    with pytest.raises(InputError, match="Unknown task"):
        desk.forget("never")


def test_a_rollback_can_be_undone_until_the_next_learn(desk, cli, tmp_path, monkeypatch):
    first = desk.status()
    whole, answers = desk.learn(tiny.rows("tools", 60), "tools"), desk.predict("hand over knife razor chisel")
    assert desk.rollback("intents") == first | {"undone": [{"number": 2, "tasks": ["tools"]}]}
    assert desk.predict("hand over knife razor chisel")[0]["task"] != "tools"
    assert json.loads(cli("rollback", tmp_path / "desk", "--to", 2, "--json")[1]) == whole
    desk.rollback(1)
    with pytest.raises(InputError):
        desk.learn([], "nothing")
    assert desk.rollback("tools") == whole and desk.predict("hand over knife razor chisel") == answers
    desk.rollback(1)
    with monkeypatch.context() as patch:
        no_training(patch)
        assert desk.learn(tiny.rows("tools", 60), "tools") == whole
    desk.rollback(1)
    assert [stage["number"] for stage in desk.learn(tiny.rows("tools", 30, 1), "other")["stages"]] == [1, 3]
    assert desk.rollback(1, erase=True) == first
    assert [path.name for path in (tmp_path / "desk/stages").iterdir()] == ["001-intents"]
    assert cli("rollback", tmp_path / "desk", "--to", 2)[0] == 2


def test_sentences_under_a_labels_name_never_reach_the_disk(desk, tmp_path):
    rows = [
        {"text": row["text"], "category": f"Ring Jane about {row['text'][::-1]}."} for row in tiny.rows("tools", 12)
    ]
    desk.learn(rows, "notes", epochs=1)
    desk.export(tmp_path / "out")
    assert not any(b"Jane" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_evaluate_counts_the_rows_that_never_reached_an_adapter(tiny_model, tmp_path, caplog):
    learner = Learner.create(tmp_path, tiny_model("t5"), epochs=1, **tiny.CPU)
    learner.learn(tiny.rows("fruit", 48), "fruit", answers="text")
    rows = tiny.rows("fruit", 48)[:4] + tiny.rows("beasts", 3)
    lost = sum(one["task"] is None for one in learner.predict([row["text"] for row in rows]))
    learner.evaluate(rows, task="fruit")
    assert "base model answered" not in caplog.text
    learner.evaluate(rows)
    assert lost >= 3 and f"{lost} of 7 rows are unlike every task" in caplog.text
