"""Files as labelling and training programs write them."""

import bz2
import gzip
import json
import lzma

import pytest

from everlearn.data.options import ReadOptions
from everlearn.data.readers import file_bytes, rasa
from everlearn.data.reading import read_examples
from everlearn.errors import InputError

ROWS = [("pay it, please", "pay"), ("no", "no"), ("pay on Friday", "pay")]
RASA = """version: "3.1"
nlu:
- intent: pay
  examples: |
    - pay [it][{"entity": "a"}, {"entity": "b"}], please
- regex: code
  examples: |
    - [0-9]{4}
- intent: no
  examples:
  - text: no
    metadata: {by: a}
- intent: pay
  examples: |
    - [pay]{"entity": "verb"} on [Friday](day:5)
"""
FASTTEXT = "".join(f"__label__{label} {text}\n" for text, label in ROWS)


def annotation(*labels, question="topic", kind="choices", **more):
    return {"result": [{"from_name": question, "value": {kind: list(labels)}}] if labels else [], **more}


def task(text, *annotations, **fields):
    return {"data": {"text": text, **fields}, "annotations": annotations, "predictions": [annotation("guess")]}


def pairs(data):
    return [(example.text, example.answer) for example in data.examples]


@pytest.fixture
def read(tmp_path):
    def read(name, content, need_answers=True, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, ReadOptions(**options), need_answers=need_answers)

    return read


FORMS = {
    "doccano.jsonl": "\n".join(json.dumps({"text": text, "label": [label], "Comments": []}) for text, label in ROWS),
    "old-doccano.json": json.dumps([{"text": text, "cats": [label]} for text, label in ROWS]),
    "studio.json": json.dumps([task(text, annotation(label), label="imported") for text, label in ROWS]),
    "fasttext.train": FASTTEXT,
    "labels-last.txt": "".join(f"{text}\t__label__{label}\n\n" for text, label in ROWS),
    "commas.csv": "".join(f"__label__{label} , {text}\n" for text, label in ROWS),
    "nlu.yml": RASA,
    "nlu": RASA,
    "nlu.YAML.gz": gzip.compress(f"# March\n{RASA}".encode()),
    "fasttext.bz2": bz2.compress(FASTTEXT.encode("utf-16")),
    "fasttext.xz": lzma.compress(FASTTEXT.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_export_reads_as_the_same_rows(read, name):
    data = read(name, FORMS[name])
    assert (pairs(data), data.skipped, data.labels) == (ROWS, 0, {"no": 1, "pay": 2})
    assert [one.text for one in read(name, FORMS[name], need_answers=False).examples if one.text] == list(dict(ROWS))


def test_limits_count_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(file_bytes, "MAX_BYTES", 1000)
    monkeypatch.setattr(rasa, "MAX_BYTES", 1000)
    aliases = f"nlu:\n- &a {{intent: a, examples: [{'a' * 200}]}}\n" + "- *a\n" * 9
    for name, content in (("a.gz", gzip.compress(FASTTEXT.encode() * 100)), ("a.yml", aliases)):
        with pytest.raises(InputError, match="1,000 bytes once unpacked"):
            read(name, content)


def test_fasttext_with_several_labels_or_as_a_table(read):
    assert pairs(read("a.txt", "__label__b __label__a x\ny\n")) == [("x", '["a", "b"]'), ("y", "[]")]
    assert pairs(read("a.tsv", "x\t__label__a\n", no_header=True)) == [("x", "__label__a")]


def test_label_studio_keeps_no_label_apart_from_no_annotation():
    data = read_examples(
        [
            task("agreed", annotation("b", "a"), annotation("a", "b", question="Topic ")),
            task("nothing applies", annotation()),
            task("not done"),
            task("cancelled", annotation("a", was_cancelled=True)),
            task("disputed", annotation("a"), annotation("b")),
            task("settled", annotation("a"), annotation("b", ground_truth=True)),
            task("a path", annotation(["a", "c"], kind="taxonomy")),
        ]
    )
    expected = {"agreed": '["a", "b"]', "nothing applies": "[]", "settled": '["b"]', "a path": '["a/c"]'}
    assert (dict(pairs(data)), data.skipped) == (expected, 3)
    assert any("disagree on record 5" in note for note in data.notes)


def test_label_studio_questions_are_columns():
    both = {"result": annotation("a")["result"] + annotation("calm", question="mood")["result"]}
    with pytest.raises(InputError, match="'topic', 'mood'.*answer_column"):
        read_examples([task("x", both)])
    assert pairs(read_examples([task("x", both)], ReadOptions(answer_column="mood"))) == [("x", "calm")]
    for name in ("topic", "label"):
        tasks = [task("x", annotation("a"), category="b")]
        assert pairs(read_examples(tasks, ReadOptions(answer_column=name))) == [("x", "a")]


def test_label_studio_flat_exports(read):
    records = [{"text": "x", "topic": {"choices": ["b", "a"]}}, {"text": "y", "topic": "a"}]
    table = 'text,topic\nx,"{""choices"": [""b"", ""a""]}"\ny,a\n'
    assert pairs(read_examples(records)) == pairs(read("a.csv", table)) == [("x", '["a", "b"]'), ("y", '["a"]')]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yml", "nlu:\n- intent: a\n b: [", "not valid YAML at line 3"),
        ("a.yml", "- text: a\n  label: b\n", "no list of Rasa intents"),
        ("a.yml", "nlu:\n- intent: a\n  examples: |\n    no dash\n", "intent 'a' has an example"),
        ("a.json", json.dumps([task("x", "a")]), "Record 1 has annotations that are not"),
        ("spans.jsonl", '{"text": "Oslo", "label": [[0, 4, "CITY"]]}', "holds a list"),
    ],
)
def test_broken_exports(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)
