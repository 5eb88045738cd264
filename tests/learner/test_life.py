"""The life of a learner on one's own files: learn, predict, gate, roll back, forget."""

import csv
import json
import logging
import shutil

import pytest
import tiny

from everlearn import ForgettingError, InputError, Learner
from everlearn.data.task import Example
from everlearn.training import loop

STRANGER = "Kira's cat eats 12 pounds of kibble every 48 hours; how many does it eat in a week, and why?"


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def desk(tiny_model, tmp_path):
    """Makes a learner that is taught from files, which stay beside it."""

    def make(method="routed", tasks=("fruit", "beasts"), folder="desk", **keywords):
        learner = Learner.create(
            tmp_path / folder, tiny_model("llama"), method, options={"targets": "all"}, lr=0.01, epochs=5, **tiny.CPU
        )
        for task in tasks:
            learner.learn(write(tmp_path / f"{task}.csv", tiny.rows(task, 60)), task, **keywords)
        return learner

    return make


def rival(count=60, seed=0):
    """A third of its inputs are sour ones of fruit, and have another answer."""
    sour = [row | {"label": "tart"} for row in tiny.rows("fruit", 2 * count // 3, seed) if row["label"] == "sour"]
    return sour + tiny.rows("tools", 2 * count // 3, seed)


def test_inputs_go_to_their_task_and_a_learner_of_labels_abstains_on_strangers(desk, cli, tmp_path):
    learner = desk()
    texts = ["taste this lemon lime pickle", STRANGER, "look there pony sheep puppy"]
    fruit, stranger, beast = learner.predict(texts)
    assert [(one["task"], one["prediction"]) for one in (fruit, beast)] == [("fruit", "sour"), ("beasts", "tame")]
    assert 0.5 < fruit["confidence"] <= 1 and not fruit["abstained"]
    assert (stranger["abstained"], stranger["task"]) == (True, None)
    assert stranger["prediction"] in {*tiny.TASKS["fruit"], *tiny.TASKS["beasts"]}
    assert cli("predict", tmp_path / "desk", STRANGER)[1] == "?\n"
    assert cli("predict", tmp_path / "desk", STRANGER, "--abstain", 0)[1].strip() == stranger["prediction"]
    assert learner.predict(STRANGER, task="fruit")[0]["prediction"] in tiny.TASKS["fruit"]
    assert cli("predict", tmp_path / "desk", STRANGER, "--abstain", 5)[0] == 2


@pytest.mark.parametrize("method", ["routed", "seq-lora"])
def test_base_asks_the_untouched_model(desk, method):
    learner, text = desk(method, ["fruit"]), "taste this lemon lime"
    found, base = learner.predict(text, base=True, max_new_tokens=6), learner._backend.load_base_model()
    (expected,) = base.answer(base.requests([Example(text)], max_new_tokens=6))
    assert found == [{"prediction": expected.text, "task": None, "confidence": None, "abstained": False}]
    assert learner.predict(text)[0]["prediction"] == "sour" != expected.text


def test_an_instruction_is_added_after_routing(desk):
    learner = desk(tasks=["beasts"])
    learner.learn(tiny.rows("fruit", 60), "fruit", instruction="Name the taste.")
    predictor = learner._backend.predictor()
    fruit, beast = predictor.requests([Example("taste this lemon lime"), Example("look there pony sheep")])
    assert "Name the taste.\ntaste this lemon lime" in predictor.tokens.decode(fruit.row.prompt)
    assert "Name" not in predictor.tokens.decode(beast.row.prompt)


def test_a_deleted_test_file_gives_an_estimate_or_nothing_but_never_a_stale_score(desk, tmp_path):
    routed, plain = desk(tasks=["fruit"]), desk("seq-lora", ["fruit"], "plain")
    (tmp_path / "fruit.csv").unlink()
    status = routed.learn(tiny.rows("beasts", 60), "beasts")
    assert status["matrix"][1][0] is None and status["fp"] is None
    assert status["estimates"][1] == [status["matrix"][0][0], None]
    status = plain.learn(tiny.rows("beasts", 60), "beasts")
    assert status["matrix"][1][0] is None and status["estimates"][1] == [None, None]


def test_an_edited_test_file_is_not_taken_for_the_old_one(desk, tmp_path, caplog):
    learner = desk("seq-lora", ["fruit"])
    write(tmp_path / "fruit.csv", tiny.rows("fruit", 60, seed=5))
    assert learner.learn(tiny.rows("beasts"), "beasts")["matrix"][1][0] is None
    assert "fruit.csv has changed" in caplog.text


def test_the_estimate_equals_the_truth_and_confusion_is_reported(desk, tmp_path, caplog):
    desk(tasks=["fruit"])
    shutil.copytree(tmp_path / "desk", tmp_path / "blind")
    truth = Learner.open(tmp_path / "desk", **tiny.CPU).learn(rival(), "rival", max_forget=100)["matrix"]
    (tmp_path / "fruit.csv").unlink()
    with caplog.at_level(logging.WARNING):
        blind = Learner.open(tmp_path / "blind", **tiny.CPU)
        estimates = blind.learn(rival(), "rival", max_forget=100)["estimates"]
    assert truth[1][0] < truth[0][0] - 10
    assert estimates[1][0] == truth[1][0]
    assert "test rows of fruit are routed to rival" in caplog.text and "`task`" in caplog.text


def test_reused_scores_equal_fresh_ones(desk):
    learner = desk(tasks=["fruit"])
    tests = {"beasts": tiny.rows("beasts", 20, seed=1), "rival": rival(20, seed=41)}
    learner.learn(tiny.rows("beasts", 60), "beasts", test=tests["beasts"])
    learner.learn(rival(), "rival", test=tests["rival"], max_forget=100)
    status = learner.learn(tiny.rows("fruit", 30, seed=8), "fruit", max_forget=100)
    assert status["matrix"][-1][1:] == [learner.evaluate(rows)["score"] for rows in tests.values()]


@pytest.mark.parametrize(("method", "deleted"), [("seq-lora", False), ("routed", False), ("routed", True)])
def test_the_gate_refuses_a_costly_stage_and_leaves_the_learner_as_it_was(
    desk, tmp_path, cli, monkeypatch, method, deleted
):
    learner = desk(method, ["fruit"], test=write(tmp_path / "test.csv", tiny.rows("fruit", 40, seed=1)))
    if deleted:
        (tmp_path / "test.csv").unlink()
    before, answers = contents(tmp_path / "desk"), learner.predict("taste this lemon lime")
    limit = [] if method == "routed" else ["--max-forget", 10]
    with pytest.raises(ForgettingError, match="would cost fruit") as refusal:
        learner.learn(rival(), "rival", max_forget=10 if limit else None)
    assert ("estimated" in str(refusal.value)) == deleted
    assert learner.predict("taste this lemon lime") == answers
    monkeypatch.setattr(loop, "compute_gradient", None)  # the refused stage needs no more training
    command = ["learn", tmp_path / "desk", write(tmp_path / "rival.csv", rival()), "--name", "rival"]
    assert cli(*command, *limit)[0] == 3
    assert {
        path: data for path, data in contents(tmp_path / "desk").items() if "unfinished" not in path.parts
    } == before
    assert "rival was refused" in cli("status", tmp_path / "desk")[1]
    assert cli(*command, "--max-forget", 100)[0] == 0
    assert learner.status()["tasks"] == ["fruit", "rival"] and not (tmp_path / "desk/private/unfinished").exists()


def test_a_gate_that_cannot_tell_refuses_before_training_unless_the_test_was_kept(desk, tmp_path):
    blind, keeping = desk("anchored", ["fruit"]), desk("anchored", ["fruit"], "keeping", keep_test=True)
    (tmp_path / "fruit.csv").unlink()
    with pytest.raises(ForgettingError, match=r"cannot tell what fruit would lose.*Put back \.\./fruit.csv"):
        blind.learn(tiny.rows("beasts"), "beasts", max_forget=99)
    assert blind.learn(tiny.rows("beasts"), "beasts", max_forget=100)["fp"] is None
    status = keeping.learn(tiny.rows("beasts"), "beasts", max_forget=99)
    assert status["fp"] is not None and "TEXT: test rows" in status["keeps"]


def test_forgetting_equals_never_having_learned(desk, tmp_path):
    never, forgot = desk(tasks=["fruit", "beasts"], folder="never"), desk(tasks=["fruit"])
    forgot.learn(rival(), "rival", max_forget=100)
    forgot.learn(tmp_path / "beasts.csv", "beasts")
    assert forgot.status()["matrix"][-1][0] < never.status()["matrix"][-1][0]
    status = forgot.forget("rival")
    assert (status["tasks"], status["matrix"]) == (never.status()["tasks"], never.status()["matrix"])
    texts = [row["text"] for task in tiny.TASKS for row in tiny.rows(task, 4, seed=7)]
    assert Learner.open(tmp_path / "desk", **tiny.CPU).predict(texts) == never.predict(texts)
    states = [
        [path.read_bytes() for path in sorted((tmp_path / name).glob("stages/*/*.safetensors"))]
        for name in ("desk", "never")
    ]
    assert states[0] == states[1]
    assert not any(b"rival" in data or "rival" in str(path) for path, data in contents(tmp_path / "desk").items())
    assert forgot.learn(tiny.rows("tools"), "tools")["tasks"] == ["fruit", "beasts", "tools"]


def test_other_methods_refuse_to_forget_and_roll_back_exactly(desk):
    learner = desk("sparta", ["fruit"])
    status, answers = learner.status(), learner.predict("taste this mango")
    learner.learn(tiny.rows("beasts"), "beasts")
    with pytest.raises(InputError, match=r"rollback\(1, erase=True\)"):
        learner.forget("beasts")
    assert learner.rollback("fruit", erase=True) == status
    assert learner.predict("taste this mango") == answers


def test_a_task_is_learned_again_from_new_rows_but_not_from_the_same(desk, tmp_path):
    learner = desk()
    assert len(learner.learn(tmp_path / "beasts.csv", "beasts")["stages"]) == 2
    more = tiny.rows("fruit", 40, seed=2) + [
        {"text": f"taste this {'salt ' * n}", "label": "salty"} for n in range(1, 21)
    ]
    status = learner.learn(more, "fruit")
    assert status["tasks"] == ["fruit", "beasts"] and len(status["matrix"]) == 3
    answers = learner.predict(["taste this salt salt salt", "taste this mango honey", "look there wolf tiger shark"])
    assert [one["prediction"] for one in answers] == ["salty", "sweet", "wild"]


def test_a_task_learned_again_keeps_its_labels_and_metric(desk, tmp_path):
    learner = desk(tasks=["fruit"], metric="exact_match")
    few = [{"prompt": row["text"], "completion": row["label"]} for row in tiny.rows("fruit", 3, seed=4)]
    (tmp_path / "fruit.csv").unlink()
    with pytest.raises(InputError, match='task of labels.*answers="labels"'):
        learner.learn([*few, {"prompt": "taste this salt", "completion": "It is salty."}], "fruit", answers="text")
    learner.learn(few, "fruit", test=few, answers="text")
    spec = learner._backend.stages()[-1].tasks[0].spec
    assert (spec.labels, spec.metric) == (("sour", "sweet"), "exact_match")


def test_without_a_router_unlike_instructions_need_the_tasks_name(desk):
    learner, test = desk("seq-lora", []), tiny.rows("fruit", 20, seed=1)
    assert not learner.learn(tiny.rows("fruit"), "fruit", test=test, instruction="Taste?")["needs_task_id"]
    status = learner.learn(tiny.rows("beasts"), "beasts", instruction="Beast?")
    assert status["needs_task_id"] and status["matrix"][1][0] == learner.evaluate(test, task="fruit")["score"]
    with pytest.raises(InputError, match="instructions differ"):
        learner.predict("mango")


def test_an_answer_that_one_row_has_is_not_stored_as_a_label(desk, tmp_path):
    rows = [{"prompt": row["text"], "completion": row["label"]} for row in tiny.rows("fruit", 40)]
    desk(tasks=[]).learn([*rows, {"prompt": "who?", "completion": "Call Jane Doe on 555 0134"}], "fruit", epochs=1)
    assert not any(b"Jane" in data for data in contents(tmp_path / "desk").values())


def test_a_learner_can_be_moved_with_odd_task_names(desk, tmp_path):
    learner, names = desk(tasks=[]), ["../Bills & <b>", "../bills & <b>"]
    for name, task in zip(names, tiny.TASKS, strict=False):
        learner.learn(tiny.rows(task, 60), name, save_predictions=True)
    moved = Learner.open(shutil.move(tmp_path / "desk", tmp_path / "elsewhere"), **tiny.CPU)
    assert moved.status()["tasks"] == names and "TEXT: the model's answers to the test rows" in moved.status()["keeps"]
    assert moved.predict("look there wolf tiger shark")[0]["task"] == names[1]


def test_replay_stores_its_share_and_trains_on_it(model, tmp_path):
    learner = Learner.create(tmp_path / "desk", model, "lora-replay", options={"replay": 0.25}, **tiny.CPU)
    for task in tiny.TASKS:
        status = learner.learn(tiny.rows(task, 16), task, test=tiny.rows(task, 2, seed=1), epochs=1, batch_size=1)
    assert [stage["cost"]["steps"] for stage in status["stages"]] == [16, 20, 24]
    stored = json.loads(next(tmp_path.glob("desk/private/stages/001/*-replay.json")).read_text())["fruit"]
    assert len(stored) == 4 and {row["text"] for row in stored} <= {row["text"] for row in tiny.rows("fruit", 16)}


def test_a_table_is_not_taken_for_a_list_of_its_column_names(desk):
    learner, table = desk(tasks=["fruit"]), pytest.importorskip("pandas").DataFrame(tiny.rows("fruit", 3))
    with pytest.raises(InputError, match="Give a list of inputs"):
        learner.predict(table.to_dict("list"))
    assert learner.predict(table) == learner.predict(table["text"]) == learner.predict(list(table["text"]))


def test_a_task_learned_again_keeps_its_metric_unless_given_one(desk):
    learner, metrics = desk(tasks=[]), []
    for seed, metric in enumerate(("exact_match", None, "accuracy")):
        learner.learn(tiny.rows("fruit", 24, seed), "fruit", metric=metric, epochs=1)
        metrics.append(learner.evaluate(tiny.rows("fruit", 4), task="fruit")["metric"])
    assert metrics == ["exact_match", "exact_match", "accuracy"]


def test_a_task_learned_again_keeps_its_length_unless_given_one(desk):
    learner = desk(tasks=[])
    for seed, (task, given) in enumerate([("fruit", 90), ("beasts", None), ("fruit", None), ("fruit", 70)]):
        status = learner.learn(tiny.rows(task, 24, seed), task, epochs=1, **({"max_length": given} if given else {}))
    assert [stage["settings"]["max_length"] for stage in status["stages"]] == [
        90,
        learner._backend.predictor().default_length,
        90,
        70,
    ]


def test_a_bad_checkpoint_interval_is_refused(desk, monkeypatch):
    monkeypatch.setenv("EVERLEARN_CHECKPOINT_SECONDS", "soon")
    with pytest.raises(InputError, match="Give it a number"):
        desk()
