"""A learner of labels, as an engineer uses it."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from everlearn import ForgettingError, InputError, Learner, ScoreError

STRANGER = "QZX 0192 ~~ {[#]} WVJ 7788 %% KQY"


@pytest.fixture(autouse=True)
def here(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def desk():
    learner = tiny.classifier("desk")
    for task in ("fruit", "beasts"):
        learner.learn(tiny.rows(task, 80), task)
    return learner


def saved(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return name


def urgent(rows, word="now"):
    """Another question about the same texts."""
    return [
        row | {"text": row["text"] + f" {word}" * (i % 4 < 2), "urgency": "high" if i % 4 < 2 else "low"}
        for i, row in enumerate(rows)
    ]


def mixed(count, seed=0):
    pairs = zip(tiny.rows("fruit", count, seed), tiny.rows("beasts", count + 1, seed)[1:], strict=True)
    rows = [{"text": f"{a['text']} {b['text']}", "labels": [a["label"], b["label"]]} for a, b in pairs]
    alone = [
        {"text": row["text"], "labels": [row["label"]]}
        for task in ("fruit", "beasts")
        for row in tiny.rows(task, count, seed)
    ]
    return rows + alone + [{"text": row["text"], "labels": []} for row in tiny.rows("tools", count, seed)]


def test_the_front_door_needs_no_model_and_no_method(cli):
    for task in ("fruit", "beasts"):
        small = ["--set", "features=128"] * (task == "fruit")
        code, out, _ = cli("learn", "desk", saved("rows.jsonl", tiny.rows(task, 80)), "--name", task, "--json", *small)
    status = json.loads(out)
    assert (code, status["method"], status["matrix"]) == (0, "analytic", [[100, None], [100, 100]])
    assert "Nothing to do" in cli("learn", "desk", "rows.jsonl", "--name", "beasts")[2]
    assert [cli("predict", "desk", text)[1] for text in (tiny.rows("fruit")[0]["text"], STRANGER, " ")] == [
        "sweet\n",
        "?\n",
        "?\n",
    ]
    answer = json.loads(cli("predict", "desk", STRANGER, "--top", 9, "--abstain", 0, "--json")[1])
    assert not answer["abstained"] and answer["labels"][0] == {
        "label": answer["prediction"],
        "confidence": answer["confidence"],
    }
    assert len(answer["labels"]) == 4 and sum(one["confidence"] for one in answer["labels"]) == pytest.approx(1)
    assert cli("forget", "desk", "beasts", "--rows", saved("gone.jsonl", tiny.rows("beasts", 2)))[0] == 0
    assert cli("rollback", "desk", "--to", "fruit")[0] == 0
    assert cli("predict", "desk", "look there wolf", "--abstain", 0)[1] in ("sweet\n", "sour\n")


def test_free_text_is_refused_before_any_model_is_loaded(cli, monkeypatch):
    monkeypatch.setenv("EVERLEARN_ENCODER", "no/such-model")
    rows = [{"question": row["text"], "answer": f"You said {row['text']}."} for row in tiny.rows("fruit")]
    code, _, error = cli("learn", "desk", saved("rows.jsonl", rows), "--name", "chat")
    assert code == 2 and "free text" in error and "--model" in error and not Path("desk").exists()


def test_a_wrapping_changes_nothing(desk):
    text = "taste this lime lemon"
    chat = [{"role": "system", "content": "look there wolf"}, {"role": "user", "content": text}]
    first, *others = desk.predict([text, text.upper(), f"Hi team,\n{text}\n\nThanks,\nSam", chat])
    assert others == [pytest.approx(first, abs=1e-5)] * 3


def test_a_request_is_read_wherever_it_is_in_a_mail(desk):
    text = "taste this lime lemon"
    mails = [
        f"Please see my question below.\nThanks,\nJo\n\n{text}",
        f"Passing this on.\n\n-----Original Message-----\nFrom: Flat 2\n\n{text}",
        f"{text}\n\nOn Monday, the help desk wrote:\n> look there wolf tiger shark",
        f"<html><style>p {{ margin: 0 }}</style><p>{text}</p><p>&nbsp;</p></html>",
        f"Dzień dobry,\n{text}\nPozdrawiam,\nAnna",
    ]
    first, *others = desk.predict([text, *mails])
    assert others == [pytest.approx(first, abs=1e-5)] * len(mails) and not first["abstained"]


def test_a_harmless_line_hides_no_other(desk):
    texts = ["taste this mango honey", "look there wolf tiger shark wolf eagle"]
    signed, together = desk.predict(["\nThanks,\n".join(texts), " ".join(texts)], abstain=0)
    assert signed == pytest.approx(together, abs=1e-5) and signed["prediction"] == "wild"


def test_rows_that_differ_after_a_dash_or_in_an_emoji_stay_different():
    endings = {"— lime": "sour", "— mango": "sweet", "😡": "upset", "😍": "pleased"}
    openings = list(dict.fromkeys(row["text"] for row in tiny.rows("tools", 12)))
    rows = [{"text": f"{text} {ending}", "label": label} for text in openings for ending, label in endings.items()]
    (learner := tiny.classifier("desk", features=512)).learn(rows, "endings")
    result = learner.evaluate(rows, abstain=0)
    assert learner.status()["stages"][0]["train_rows"] == result["trained_rows"] == len(rows)
    assert result["score"] == 100 and result["fresh_score"] is None


def test_a_follow_up_is_learned_and_read_with_the_turns_before_it():
    def chat(row):
        turns = [("user", row["text"]), ("assistant", "Shall I?"), ("user", "yes please")]
        return [{"role": role, "content": content} for role, content in turns]

    rows = [
        {"messages": [*chat(row), {"role": "assistant", "content": row["label"]}]} for row in tiny.rows("fruit", 40)
    ]
    (learner := tiny.classifier("desk")).learn(rows, "fruit", answers="labels")
    fresh = tiny.rows("fruit", 10, seed=1)
    assert tiny.accuracy(learner.predict([*map(chat, fresh)]), fresh) == 100
    count = learner.status()["stages"][0]["train_rows"]
    assert learner.forget(rows=rows[:1])["stages"][0]["train_rows"] == count - 1 > 35


def test_a_row_trained_with_another_label_is_not_fresh(desk):
    relabelled = [row | {"label": "sour"} for row in tiny.rows("fruit", 80)[:6]]
    assert desk.evaluate(relabelled)["trained_rows"] == 6


@pytest.mark.parametrize("name", ["errors.csv", "errors.jsonl"])
def test_an_edited_file_of_errors_is_never_replaced(desk, name):
    wrong, path = [row | {"label": "wild"} for row in tiny.rows("fruit", 4, 1)], Path(name)
    for rows in (wrong, wrong, wrong[:2]):
        desk.evaluate(rows, errors=name)
        assert path.read_bytes().count(b"wild") == len(rows)
    path.write_bytes(edited := path.read_bytes().replace(b"wild", b"tame", 1))
    with pytest.raises(InputError, match="has been edited.*Choose a new file"):
        desk.evaluate(wrong, errors=name)
    assert path.read_bytes() == edited


def test_the_gate_and_the_warning_catch_a_label_that_doubles_an_old_one(desk, caplog):
    double, before = [row | {"label": "tart"} for row in tiny.rows("fruit", 600, 1)[1::2]], desk.status()
    with pytest.raises(ForgettingError, match=r"would cost fruit.*\d+ of 'sour' now 'tart'.*`head`"):
        desk.learn(double, "more")
    assert "'tart' like 'sour'" in caplog.text and desk.status() == before
    caplog.clear()
    assert desk.learn(tiny.rows("tools", 80), "tools")["heads"] == [["fruit", "beasts", "tools"]]
    assert "look like" not in caplog.text


@pytest.mark.parametrize("seed", [0, 1], ids=["the same rows", "other rows"])
def test_another_question_gets_its_own_head_on_one_pass(seed, cli, monkeypatch):
    learner = tiny.classifier("desk", features=256)
    learner.learn(urgent(tiny.rows("fruit", 200)), "topic")
    learner.learn(urgent(tiny.rows("fruit", 200, seed)), "urgency", answer_column="urgency")
    learner.learn(urgent(tiny.rows("beasts", 200)), "topic 2")
    status = learner.learn(urgent(tiny.rows("beasts", 200)), "urgency 2", answer_column="urgency")
    assert status["heads"] == [["topic", "topic 2"], ["urgency", "urgency 2"]]
    network, passes = learner._backend.model.encoder.network, []
    network.register_forward_hook(lambda *_: passes.append(1))
    [answer] = learner.predict("look there wolf shark tiger now")
    assert (answer["answers"], answer["task"], len(passes)) == ({"topic": "wild", "urgency": "high"}, "topic 2", 1)
    assert learner.predict("look there wolf shark tiger", task="urgency")[0]["prediction"] == "low"
    assert learner.evaluate(urgent(tiny.rows("beasts", 20, 7)), answer_column="urgency")["score"] >= 90
    assert (
        cli("predict", "desk", "look there wolf shark tiger now", "--abstain", 0)[1] == "topic: wild\turgency: high\n"
    )


def test_columns_tell_questions_with_like_labels_apart():
    def tickets(seed, count=40):
        rows = urgent(tiny.rows("fruit", count, seed))
        return [row | {"sweet": str(row["label"] == "sweet"), "urgent": str(row["urgency"] == "high")} for row in rows]

    learner = tiny.classifier("desk")
    for seed, (name, column) in enumerate(
        [("a", "label"), ("b", "urgent"), ("c", "sweet"), ("d", "sweet"), ("e", "urgent")]
    ):
        learner.learn(tickets(seed, 12 if seed else 40), name, answer_column=column, max_forget=100)
    new_level = [row | {"urgent": "very"} for row in tickets(9, 6)]
    assert learner.learn(new_level, "f", answer_column="urgent", max_forget=100)["heads"] == [
        ["a"],
        ["b", "e", "f"],
        ["c", "d"],
    ]
    with pytest.raises(InputError, match="same question as .*b or c.*`head`"):
        learner.learn([{"text": row["text"], "answer": row["sweet"]} for row in tickets(10)], "g")


def test_new_labels_on_the_same_kind_of_inputs_are_another_question():
    (learner := tiny.classifier("desk")).learn(tiny.rows("fruit", 200), "topic")
    other_rows = [{"text": row["text"], "label": f"very {row['label']}"} for row in tiny.rows("fruit", 200, 1)]
    assert learner.learn(other_rows, "strength")["heads"] == [["topic"], ["strength"]]
    with pytest.raises(InputError, match="topic or strength") as raised:
        learner.learn(tiny.rows("tools", 40), "tools")
    assert raised.value.argument == "head"


def test_new_labels_that_overlap_the_old_ones_still_join_their_head(shared_data, small_encoder):
    rows = json.loads((shared_data / "CL_Benchmark/TC/yahoo/train.json").read_text())[:400]
    first_topics = sorted({row["label"] for row in rows})[:5]
    learner = Learner.create("desk", small_encoder, options={"features": 128}, **tiny.CPU)
    for is_first, name in ((True, "first"), (False, "second")):
        month = [row for row in rows if (row["label"] in first_topics) == is_first]
        status = learner.learn(
            [{"text": r["sentence"][:200], "label": r["label"]} for r in month], name, max_forget=100
        )
    assert status["heads"] == [["first", "second"]]


def test_a_column_with_another_specific_name_is_not_taken_for_the_same_question():
    def flags(task, column):
        return [
            {"text": row["text"], column: "yes" if index % 2 else "no"} for index, row in enumerate(tiny.rows(task))
        ]

    (learner := tiny.classifier("desk")).learn(flags("fruit", "spam"), "spam", answer_column="spam")
    with pytest.raises(InputError, match="same question as spam"):
        learner.learn(flags("beasts", "urgent"), "urgent", answer_column="urgent")
    assert learner.learn(flags("tools", "label"), "more spam")["heads"] == [["spam", "more spam"]]


def test_a_small_task_cannot_lose_a_label_unnoticed():
    (learner := tiny.classifier("desk")).learn(tiny.rows("fruit", 10), "fruit")
    with pytest.raises(ForgettingError, match="would cost fruit"):
        learner.learn([row | {"label": "sweet"} for row in tiny.rows("fruit", 80, 1)[1::2]], "more")


def test_what_goes_against_earlier_rows_is_named(desk, caplog):
    desk.learn([row | {"label": "new"} for row in tiny.rows("fruit", 80)[:4]], "fixes")
    assert "fruit learned 4 of these rows with other labels" in caplog.text and len(desk.status()["heads"]) == 1
    with pytest.raises(InputError, match="beasts has no label 'sour'"):
        desk.forget("beasts", label="sour")
    desk.forget(label="sour")
    desk.learn(tiny.rows("fruit", 82), "fruit")
    assert "bring back labels that were forgotten or changed: 'sour'" in caplog.text


def test_joined_columns_are_remembered(cli):
    rows = [
        {"subject": row["text"], "body": f"see above {i}", "label": row["label"]}
        for i, row in enumerate(tiny.rows("fruit", 60))
    ]
    (learner := tiny.classifier("desk")).learn(rows, "fruit", text_column=["subject", "body"])
    assert learner.evaluate(rows)["score"] == 100
    assert cli("predict", "desk", "--input", saved("rows.jsonl", rows[:2]), "--abstain", 0)[1] == "sweet\nsour\n"
    unlabelled = {"subject": "never", "body": "learned", "label": ""}
    assert learner.forget(rows=[*rows[:5], unlabelled])["stages"][0]["train_rows"] == 55


def test_a_named_input_column_is_remembered_even_beside_a_column_with_a_usual_name(cli):
    rows = [{"Observation": row["text"], "Problem": row["label"]} for row in tiny.rows("fruit", 60)]
    (learner := tiny.classifier("desk")).learn(rows, "fruit", text_column="Observation", answer_column="Problem")
    swapped = [rows[0] | {"Problem": rows[1]["Observation"]}, rows[1] | {"Problem": rows[0]["Observation"]}]
    assert cli("predict", "desk", "--input", saved("rows.jsonl", swapped), "--abstain", 0)[1] == "sweet\nsour\n"
    n_left = len({row["Observation"] for row in rows}) - 1
    assert learner.forget(rows=[{"Observation": rows[0]["Observation"]}])["stages"][0]["train_rows"] == n_left


def test_a_named_answer_column_is_remembered():
    def rows(task):
        return [{"text": row["text"], "Team": row["label"]} for row in tiny.rows(task, 60)]

    (learner := tiny.classifier("desk")).learn(rows("fruit"), "fruit", answer_column="Team")
    learner.learn(rows("beasts"), "beasts")
    results = learner.predict([row["text"] for row in rows("beasts")[:3]])
    assert [result["prediction"] for result in results] == ["wild", "tame", "wild"]


@pytest.mark.parametrize("name", ["fruit", "next month"])
def test_a_column_with_a_usual_name_is_not_silently_read_in_place_of_the_learned_one(name):
    rows = [{"text": row["text"], "label": "open", "team": row["label"]} for row in tiny.rows("fruit", 60)]
    (learner := tiny.classifier("desk")).learn(rows[:30], "fruit", answer_column="team")
    for call in (lambda: learner.learn(rows[30:], name), lambda: learner.evaluate(rows[30:])):
        with pytest.raises(InputError, match=r"could be 'label' \(column 2\) or 'team'"):
            call()


def test_another_tasks_input_column_does_not_change_how_a_repeated_call_is_read():
    rows = [row | {"title": f"number {index}"} for index, row in enumerate(tiny.rows("fruit"))]
    (learner := tiny.classifier("desk")).learn(rows, "fruit")
    learner.learn(
        [{"title": row["text"], "label": row["label"]} for row in tiny.rows("beasts")], "beasts", text_column="title"
    )
    assert len(learner.learn(rows, "fruit")["stages"]) == 2


def test_evaluate_says_what_to_do_when_it_abstains_on_many_rows(cli):
    tiny.classifier("desk").learn(tiny.rows("fruit", 200), "fruit")
    unfamiliar = saved("rows.jsonl", [row | {"label": "sweet"} for row in tiny.rows("tools")])
    assert "--abstain 0" in cli("evaluate", "desk", unfamiliar)[1]
    assert "--abstain 0" not in cli("evaluate", "desk", unfamiliar, "--abstain", 0)[1]


def test_head_overrides_the_choice(desk):
    assert desk.learn(tiny.rows("tools"), "tools", head="tools")["heads"] == [["fruit", "beasts"], ["tools"]]
    with pytest.raises(InputError, match="already belongs to a head"):
        desk.learn(tiny.rows("tools", 30), "tools", head="fruit")
    with pytest.raises(InputError, match="Did you mean 'fruit'"):
        desk.learn(tiny.rows("tools", 30), "more", head="friut")


def test_several_labels_a_row_or_none(tiny_model):
    learner = tiny.classifier("desk", features=256)
    assert learner.learn(mixed(60), "tags")["scores"]["tags"]["metric"] == "f1"
    found = learner.predict(
        ["taste this lime lemon pickle look there wolf tiger shark", "hand over knife razor needle"]
    )
    assert [one["prediction"] for one in found] == [["sour", "wild"], []]
    result = learner.evaluate(mixed(10, 1), by_label=True)
    assert result["score"] > 95 and result["rows"] == 40 and result["labels"]["sour"]["rows"] == 10
    assert learner.learn(tiny.rows("fruit", 20, 2), "later")["heads"] == [["tags", "later"]]
    assert learner.learn(tiny.rows("tools", 20, 2), "new", max_forget=100)["heads"] == [["tags", "later", "new"]]
    with pytest.raises(InputError, match="only the method analytic"):
        Learner.create("routed", tiny_model("t5"), **tiny.CPU).learn(mixed(9), "tags")


def test_a_method_that_gives_one_answer_takes_a_cell_whole(tiny_model):
    rows = [{"text": row["text"], "label": "|".join(row["labels"])} for row in mixed(8) if row["labels"]]
    (learner := Learner.create("desk", tiny_model("t5"), "seq-lora", epochs=1, **tiny.CPU)).learn(rows, "tags")
    assert (
        "sweet|tame" in learner._backend.predictor().specs["tags"].labels
        and learner.evaluate(rows)["metric"] == "accuracy"
    )


def test_a_thousand_labels_of_three_rows():
    words = [word for task in tiny.TASKS.values() for some in task.values() for word in some.split()]
    names = [f"{a} {b} {c}" for i, a in enumerate(words) for j, b in enumerate(words[:i]) for c in words[:j]][:1000]
    rows = [
        {"text": f"{name} {end}", "label": name.replace(" ", "_")}
        for name in names
        for end in ("this", "there", "over")
    ]
    (learner := tiny.classifier("desk", features=1024, gamma=3)).learn(rows, "many")
    assert learner.evaluate([{"text": name, "label": name.replace(" ", "_")} for name in names[::10]])["score"] > 90


def test_evaluate_shows_what_to_fix(desk, cli):
    wrong, outside = {"text": "=taste this mango honey melon", "label": "sour"}, {"text": STRANGER, "label": "oos"}
    file = saved("test.jsonl", [*tiny.rows("fruit", 9, 1), wrong, outside])
    flags = ["--by-label", "--errors", "errors.csv", "--out-of-scope", "oos"]
    code, out, error = cli("evaluate", "desk", file, *flags, "--min-score", 91, "--json")
    result = json.loads(out)
    assert (code, result["score"], result["rows"]) == (3, 90, 10) and "below --min-score 91" in error
    assert result["labels"]["sour"] == pytest.approx({"precision": 100, "recall": 80, "f1": 800 / 9, "rows": 5})
    assert result["out_of_scope"] == {"rows": 1, "caught": 100, "auroc": 100}
    [row] = csv.DictReader(Path("errors.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["text"], row["label"], row["prediction"]) == ("'" + wrong["text"], "sour", "sweet")
    assert cli("evaluate", "desk", file, *flags, "--min-score", 90)[0] == 0
    assert "abstained on 100.0% of 1 row." in cli("evaluate", "desk", saved("out.jsonl", [outside]), *flags[3:])[1]
    with pytest.raises(ScoreError) as raised:
        desk.evaluate(file, min_score=90)
    assert raised.value.result["rows"] == 11
    for taken in (file, "out.jsonl", "desk/errors.csv"):
        with pytest.raises(InputError, match="in use"):
            desk.evaluate(file, errors=taken)


def test_the_page_shows_what_to_fix_and_keeps_labels_as_text(cli):
    label = "<script>a</script>"
    rows = [row | {"label": label} if i % 5 == 0 else row for i, row in enumerate(tiny.rows("fruit", 200))]
    tiny.classifier("desk").learn(rows, "<b>", answers="labels")
    assert cli("report", "desk", "--out", "page.html")[0] == 0
    page = Path("page.html").read_text(encoding="utf-8")
    parts = ["Scores by month", "weakest labels", "most confused", "Calibration", "share answered", "&lt;script&gt;"]
    assert [part for part in parts if part not in page] == [] and "<script" not in page and "<b>" not in page


def test_what_needs_a_language_model_says_so(desk):
    refused = [desk.model, desk.analyze, lambda: desk.tokenizer, lambda: desk.evaluate_suite("mmlu")]
    for call in [*refused, lambda: desk.predict("a", base=True), lambda: desk.export("out", format="peft")]:
        with pytest.raises(InputError, match="language model|onnx"):
            call()


def test_a_stream_of_labels_runs(cli):
    model = tiny.model_for("analytic", None)
    code, out, _ = cli(
        "run", "demo", "--method", "analytic", "--model", model, "--set", "features=64", "--out", "run", "--json"
    )
    assert code == 0 and None not in json.loads(out)["matrix"][-1]


def test_the_onnx_export_answers_as_predict_does_without_torch(desk):
    desk.learn(mixed(30), "tags", head="tags")
    texts = [*(row["text"] for row in mixed(2, 3)), STRANGER, "Hello,\nLOOK THERE WOLF </s>", "lime wolf " * 700, ""]
    texts += [f"{STRANGER}\nThanks,\nJo\n{texts[0]} 😍", f"<p>{texts[2]}</p>On Monday, Jo wrote:<br>{texts[4]}"]
    check = desk.export("out")["check"]
    assert check["same_answers"] == check["prompts"]
    readme_example = Path("out/README.md").read_text().split("```python\n")[1].split("```")[0]
    code = (
        f"{readme_example}import json, sys; "
        "print(json.dumps(Classifier().predict(json.load(sys.stdin)))); "
        "assert not {'torch', 'everlearn', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-Bc", code], input=json.dumps(texts), cwd="out", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(desk.predict(texts), json.loads(done.stdout), strict=True):
        assert ours["answers"] == theirs["answers"] and ours["abstained"] == theirs["abstained"]
        for name, head in ours["heads"].items():
            assert theirs["heads"][name] | {"prediction": 0} == pytest.approx(head | {"prediction": 0}, abs=1e-4)
    written = b"".join(path.read_bytes() for path in Path("out").iterdir())
    assert sys.prefix.encode() not in written and str(Path.cwd()).encode() not in written
