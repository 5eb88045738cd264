"""Prodigy's verdicts, and the repeated columns in which Jira lists labels. The rows are model-written."""

import csv
import io
import json

import openpyxl
import pandas
import pytest

from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.errors import InputError

BINARY = [
    ("The washer will not spin", "washer", "accept"),
    ("The washer leaks", "washer", "accept"),
    ("The dryer gives no heat", "washer", "reject"),
    ("The dryer smells of burning", "dryer", "accept"),
    ("My towels stay damp", "dryer", "accept"),
    ("The coin slot is jammed", "dryer", "reject"),
    ("asdf test test", "washer", "ignore"),
    ("The wash never finishes", "washer", "accept"),
]
CHOICE = [
    ("The washer will not spin", ["washer"], "accept"),
    ("The washer leaks", ["washer"], "accept"),
    ("The dryer gives no heat", ["dryer"], "accept"),
    ("My towels stay damp", ["dryer"], "accept"),
    ("The coin slot is jammed", ["payment"], "accept"),
    ("I was charged twice", ["payment"], "accept"),
    ("asdf test test", [], "ignore"),
    ("Is this thing on", ["dryer", "washer"], "ignore"),
]
JIRA = """Summary,Issue key,Issue Type,Status,Labels,Labels,Description
Washer stuck,LDY-1,Bug,Done,washer,,The washer will not spin at all.
Leak and double charge,LDY-2,Bug,Done,payment,washer,"It leaked, and the card was charged twice."
No heat,LDY-3,Bug,Open,dryer,,The dryer blows only cold air.
"Paid, dryer dead",LDY-4,Task,Open,dryer,payment,I paid and the dryer never started.
Receipt wanted,LDY-5,Task,Done,payment,,Please send a receipt for last week.
Both machines off,LDY-6,Bug,Open,dryer,washer,Neither machine has any power.
"""


def prodigy(rows, column):
    return [
        {"text": text, column: labels, "_input_hash": n, "answer": verdict}
        for n, (text, labels, verdict) in enumerate(rows)
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    ("rows", "column", "skipped", "labels"),
    [
        (BINARY, "label", 3, {"dryer": 2, "washer": 3}),
        (CHOICE, "accept", 2, {"dryer": 2, "payment": 2, "washer": 2}),
    ],
)
def test_only_accepted_rows_are_learned(tmp_path, rows, column, skipped, labels, flag, suffix):
    frame, path = pandas.DataFrame(prodigy(rows, column)), tmp_path / f"a.{suffix}"
    path.write_text(frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records", lines=True))
    data = read_examples(path, ReadOptions(answer_column=column if flag else None))
    assert (data.skipped, data.labels, data.multilabel) == (skipped, labels, False)
    assert [row.text for row in data.examples] == [text for text, _, verdict in rows if verdict == "accept"]
    assert len(read_examples(path, need_answers=False).examples) == len(rows)


def test_notes_give_each_verdict():
    notes = read_examples(prodigy(BINARY, "label")).notes
    assert "Skipped records 3, 6: marked reject in Prodigy." in notes
    assert "Skipped record 7: marked ignore in Prodigy." in notes


def test_several_accepted_labels_belong_to_one_row():
    chosen = read_examples(prodigy([*CHOICE, ("Both are off", ["washer", "dryer"], "accept")], "accept"))
    proposed = read_examples(prodigy([*BINARY, *(("Both are off", x, "accept") for x in ("washer", "dryer"))], "label"))
    for data in (chosen, proposed):
        assert [row.answer for row in data.examples if row.text == "Both are off"] == ['["dryer", "washer"]']


def test_rejected_rows_are_the_other_class_of_a_yes_or_no_question():
    rows = prodigy([row for row in BINARY if row[1] == "washer"], "label")
    assert read_examples(rows).labels == {"not washer": 1, "washer": 3}
    assert read_examples(rows, known=["washer", "not washer"]).labels == {"not washer": 1, "washer": 3}
    assert read_examples(rows, known=["washer", "dryer"]).labels == {"washer": 3}


def test_the_verdict_is_the_label_if_asked_for():
    data = read_examples(prodigy(BINARY, "label"), ReadOptions(answer_column="answer"))
    assert data.labels == {"accept": 5, "reject": 2}


def test_the_same_words_are_plain_labels_in_another_file():
    rows = [{"text": f"request {n}", "answer": word} for n, word in enumerate(["accept", "reject", "ignore"] * 2)]
    assert read_examples(rows).labels == {"accept": 2, "ignore": 2, "reject": 2}


def test_the_options_of_a_lone_annotation_are_not_its_rows(tmp_path):
    [row] = prodigy(CHOICE[:1], "accept")
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"options": [{"id": "washer", "text": "Washer"}]}))
    assert read_examples(tmp_path / "a.jsonl").labels == {"washer": 1}


def test_spans_are_refused():
    with pytest.raises(InputError, match="mark spans"):
        read_examples(prodigy([("Oslo", [{"start": 0, "end": 4}], "accept")], "spans"))


def test_repeated_columns_hold_a_row_s_labels(tmp_path):
    (tmp_path / "a.csv").write_text(JIRA)
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(JIRA)):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for source in (tmp_path / "a.csv", tmp_path / "a.xlsx", pandas.read_csv(tmp_path / "a.csv")):
        data = read_examples(source, ReadOptions(answer_column="labels"))
        assert (len(data.examples), data.labels) == (6, {"dryer": 3, "payment": 3, "washer": 3})
        assert [json.loads(row.answer) for row in data.examples[:2]] == [["washer"], ["payment", "washer"]]
    assert any("text_column=['Summary', 'Description']" in note for note in data.notes)
    first = read_examples(tmp_path / "a.csv", ReadOptions(answer_column="5"))
    assert first.labels == {"dryer": 3, "payment": 2, "washer": 1}


def test_repeated_label_columns_need_no_flag(tmp_path):
    (tmp_path / "a.csv").write_text("text,tag,tag\na,x,y\nb,,y\nc,x\nd,,\n")
    assert [row.answer for row in read_examples(tmp_path / "a.csv").examples] == ['["x", "y"]', '["y"]', '["x"]', "[]"]


def test_a_jira_export_is_learned_and_evaluated(tmp_path, cli, tiny_model):
    (path := tmp_path / "a.csv").write_text(JIRA)
    folder, flag = tmp_path / "desk", ("--answer-column", "Labels")
    assert cli("learn", folder, path, "--name", "jira", "--set", "features=128", *flag)[0] == 0
    status, out, _ = cli("evaluate", folder, path, *flag)
    assert status == 0 and "f1" in out and "on 6 rows" in out
