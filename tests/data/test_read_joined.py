"""An input made of several columns."""

import json
from dataclasses import asdict

import pytest

from everlearn.cli import main
from everlearn.config import build
from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, digest
from everlearn.errors import InputError

EXPECTED = [Example("Late\nIt never came", "shipping"), Example("Charged twice", "billing")]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text("Export\nbody,summary,label\nIt never came,Late,shipping\nCharged twice,,billing\n")
    return tmp_path / "a.csv"


def test_the_flag_is_repeated(file, capsys):
    assert main(["check", str(file), "--json", "--text-column", "summary", "--text-column=body"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["sha256"] == digest(EXPECTED)
    assert "not used" not in err


@pytest.mark.parametrize("columns", [["summary", "body"], ("Summary", "1"), [2, 1]])
def test_the_keyword_takes_a_list_that_can_be_stored(file, columns):
    reading = build(ReadOptions, {"text_column": columns})
    stored = ReadOptions(**json.loads(json.dumps(asdict(reading))))
    assert stored == reading
    assert read_examples(file, stored).examples == EXPECTED


def test_one_name_is_one_column(file):
    for reading in (ReadOptions, lambda **stored: build(ReadOptions, stored)):
        assert (
            read_examples(file, reading(text_column="body", answer_column="label")).examples[0].text == "It never came"
        )


def test_columns_that_cannot_be_joined(file):
    for columns, cause in ((["body", "1"], "twice"), (["body", "label"], "same column"), (["body", "x"], "no column")):
        with pytest.raises(InputError, match=cause):
            read_examples(file, ReadOptions(text_column=columns, answer_column="label"))
    chat = {"title": "a", "messages": [{"role": "user", "content": "b"}]}
    with pytest.raises(InputError, match="chats cannot be joined"):
        read_examples([chat], ReadOptions(text_column=["title", "messages"]))
