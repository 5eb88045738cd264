"""Answering tables, and writing them back with the answers."""

import csv
import json
from pathlib import Path

import pytest
import tiny

from everlearn import InputError, Learner
from everlearn.learner import prediction

pd = pytest.importorskip("pandas")
ROWS = [
    ["007", "taste this mango honey", "=1+1", "-5"],
    ["008", "", 'é, "quoted"\nline', "1e3"],
    ["009", "look there tiger wolf", "http://example.invalid", ""],
]


@pytest.fixture
def desk(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Path("tickets.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "text", "note", "task"], *ROWS])
    learner = tiny.classifier("desk")
    learner.learn(tiny.rows("fruit", 60) + tiny.rows("beasts", 60), "month")
    return learner


def test_a_frame_or_series_is_answered_and_a_missing_value_is_an_abstention(desk, tiny_model):
    frame = pd.DataFrame({"id": [3, 2, 1, 0], "text": [ROWS[0][1], None, pd.NA, float("nan")]}, index=[9, 7, 8, 1])
    for inputs in (frame, frame["text"], frame["text"].astype("string"), frame["text"].tolist()):
        answers = desk.predict(inputs, abstain=0)
        assert [(a["prediction"], a["abstained"]) for a in answers] == [("sweet", False), *[("", True)] * 3]
    writer = Learner.create("writer", tiny_model("t5"), "seq-lora", epochs=1, **tiny.CPU)
    writer.learn(tiny.rows("fruit"), "fruit", answers="text")
    assert [answer["abstained"] for answer in writer.predict(frame)] == [False, True, True, True]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_every_row_and_column_comes_back_as_text(suffix, desk, cli, monkeypatch):
    monkeypatch.setattr(prediction, "_CHUNK_ROWS", 2)
    status, out, _ = cli(
        "predict", "desk", "--input", "tickets.csv", "--output", path := f"answers.{suffix}", "--abstain", 0
    )
    as_text = {"dtype": str, "keep_default_na": False}
    frame = {
        "csv": lambda: pd.read_csv(path, **as_text),
        "tsv": lambda: pd.read_csv(path, sep="\t", **as_text),
        "jsonl": lambda: pd.DataFrame(map(json.loads, Path(path).read_text().splitlines())),
        "parquet": lambda: pd.read_parquet(path),
        "xlsx": lambda: pd.read_excel(path, **as_text),
    }[suffix]()
    assert (status, out) == (0, "")
    assert list(frame) == ["id", "text", "note", "task", "prediction", "confidence", "abstained", "task.1"]
    formula = "'=1+1" if suffix in ("csv", "tsv") else "=1+1"
    assert frame.iloc[:, :4].values.tolist() == [[*ROWS[0][:2], formula, "-5"], *ROWS[1:]]
    assert frame["prediction"].tolist() == ["sweet", "", "wild"]
    assert [str(cell).lower() for cell in frame["abstained"]] == ["false", "true", "false"]


def test_each_head_gets_a_column_and_json_keeps_its_types(desk):
    desk.learn(
        [row | {"label": row["text"][:4]} for row in tiny.rows("fruit", 60) + tiny.rows("beasts", 60)],
        "verb",
        head="verb",
    )
    desk.predict(pd.DataFrame({"text": [ROWS[0][1]], "tags": [[1, 2]]}), output="answers.jsonl")
    row = json.loads(Path("answers.jsonl").read_text())
    assert (row["tags"], row["prediction_month"], row["prediction_verb"]) == ([1, 2], "sweet", "tast")


@pytest.mark.parametrize("output", ["tickets.csv", "desk/answers.csv", "answers.pdf", "tickets.csv/answers.csv"])
def test_a_bad_destination_is_refused_before_any_answer(output, desk, monkeypatch):
    monkeypatch.setattr(prediction, "_answers", None)
    with pytest.raises(InputError):
        desk.predict(input="tickets.csv", output=output)


def test_a_warning_names_its_rows(desk, cli):
    Path("long.csv").write_text(f"text\nmango\n{'mango lime ' * 600}\n")
    tiny.classifier("short", windows=1).learn(tiny.rows("fruit"), "fruit")
    assert "are truncated (line 3)" in cli("predict", "short", "--input", "long.csv")[2]


def test_a_frame_with_no_rows_has_no_answers(desk):
    assert desk.predict(pd.DataFrame({"id": [], "text": []}), output="none.csv") == []
    assert Path("none.csv").read_text().splitlines() == ["id,text,prediction,confidence,abstained,task"]
