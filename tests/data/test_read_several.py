"""Rows with several labels, or none."""

import json

import datasets
import numpy
import pandas
import pytest

from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, TaskSpec, label_set, labels_in, merge_specs
from everlearn.errors import InputError

LISTS = [["pin", "card"], ["card", "pin"], ["card"], [], ["café's", "pin"], ["pin"]]
TEXTS = [f"input {n}" for n in range(len(LISTS))]
EXPECTED = [Example(text, label_set(labels)) for text, labels in zip(TEXTS, LISTS, strict=True)]


def read(cells, column="label", known=(), multilabel=False, **options):
    rows = [{"text": f"input {n}", column: cell} for n, cell in enumerate(cells)]
    return read_examples(rows, ReadOptions(**options), known=known, multilabel=multilabel)


def answers(data):
    return [example.answer for example in data.examples]


def test_a_label_set_has_one_spelling():
    assert label_set(["é", "b", "é"]) == '["b", "é"]'
    assert (labels_in(label_set(['a "b", c'])), labels_in("[]")) == (['a "b", c'], [])


def test_a_task_stays_one_of_several_labels():
    single, multilabel = TaskSpec(name="a"), TaskSpec(name="a", multilabel=True)
    assert merge_specs(multilabel, single).multilabel and merge_specs(single, multilabel).multilabel
    assert not merge_specs(single, single).multilabel


def test_lists_read_alike_in_every_format(tmp_path):
    frame = pandas.DataFrame({"text": TEXTS, "labels": LISTS})
    frame.to_csv(tmp_path / "python.csv")
    frame.to_excel(tmp_path / "python.xlsx")
    frame.assign(labels=frame.labels.map(json.dumps)).to_csv(tmp_path / "json.csv")
    frame.assign(labels=frame.labels.map(numpy.array)).to_csv(tmp_path / "numpy.csv")
    for separator in ("|", ", ", ";"):
        frame.assign(labels=frame.labels.map(separator.join)).to_csv(tmp_path / f"{ord(separator[0])}.csv")
    frame.to_json(tmp_path / "a.json")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    classes = datasets.List(datasets.ClassLabel(names=["pin", "café's", "card"]))
    features = datasets.Features({"text": datasets.Value("string"), "labels": classes})
    numbered = datasets.Dataset.from_dict({"text": TEXTS, "labels": LISTS}, features)
    numbered.to_parquet(tmp_path / "classes.parquet")
    in_memory = [pandas.read_parquet(tmp_path / "a.parquet"), numbered, frame.rename(columns={"labels": "tags"})]
    for source in [*tmp_path.iterdir(), *in_memory]:
        data = read_examples(source)
        assert (data.examples, data.multilabel, data.skipped) == (EXPECTED, True, 0), source
        assert data.labels == {"café's": 1, "card": 3, "pin": 4}
    assert read_examples(EXPECTED, multilabel=True).examples == EXPECTED


@pytest.mark.parametrize("cells", [[["a"], ["b", "b"], []], ["['a']", '["b"]', "[]"], ["a", "b", None]])
def test_one_label_a_row_is_plain_unless_several_are_asked_for(cells):
    plain, forced = read(cells), read(cells, multilabel=True)
    assert (answers(plain), plain.multilabel, plain.skipped) == (["a", "b"], False, 1)
    assert (answers(forced), forced.multilabel, forced.skipped) == (['["a"]', '["b"]', "[]"], True, 0)
    assert plain.labels == forced.labels == {"a": 1, "b": 1}


def test_a_test_file_may_have_no_label_at_all():
    data = read([[], ""], multilabel=True)
    assert (answers(data), data.labels) == (["[]", "[]"], {})


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["a#b", "b#a", "a"], "#"), (["card|lost", "card|new", "card"], "|"), (["a|b", "a;b", "b;c", "a", "b"], ";")],
)
def test_a_separator_in_doubt_is_named_and_not_used(cells, separator):
    data = read(cells)
    assert (answers(data), data.multilabel) == (cells, False)
    assert any(f'label_separator="{separator}"' in note for note in data.notes)
    assert read(cells, label_separator=separator).multilabel
    with pytest.raises(InputError) as refusal:
        read(cells, multilabel=True)
    assert refusal.value.argument == "label_separator"


def test_a_separator_as_given():
    assert answers(read(["a  b", "c"], label_separator="space")) == ['["a", "b"]', '["c"]']
    assert answers(read(["a|b", "a", "b", "['c']"], label_separator="none")) == ["a|b", "a", "b", "['c']"]
    assert answers(read([["a|b", "c"]], label_separator="|")) == ['["a|b", "c"]']


def test_brackets_around_what_is_no_quoted_list():
    assert answers(read(["[1, 2]", "[2]"])) == ['["1", "2"]', '["2"]']
    assert answers(read(["[0, 10]", "[20, 30)"])) == ["[0, 10]", "[20, 30)"]
    assert answers(read(["[b, a]", "[a]"], label_separator=",")) == ['["a", "b"]', '["a"]']


def test_known_labels_settle_a_separator():
    assert answers(read(["a|b"], known=["a", "b"], multilabel=True)) == ['["a", "b"]']
    for cells in (["a|b", "a", "b"], ["['a', 'b']", "['a']"]):
        assert answers(read(cells, known=cells, answers="labels")) == cells


def test_each_label_of_a_list_is_respelled():
    assert answers(read([["Card", "pin"], [1.0, "CARD"]], known=["card"])) == ['["card", "pin"]', '["1", "card"]']
    with pytest.raises(InputError) as refusal:
        read([["Card", "pin"], ["card"]])
    assert refusal.value.argument == "label_case"


def test_free_text_that_looks_like_lists_stays_as_written():
    cells = ['["b", "a"]', "a, b", "a", "b"]
    assert answers(read(cells, "output")) == answers(read(cells, answers="text")) == cells
    assert answers(read(cells[1:], "output")) == cells[1:]
    sentences = ["['Call Anna Berg.', 'She is ill.']", "['It went to 4 Elm Road.']"]
    assert answers(read(sentences)) == sentences
    assert read(cells[:1], "output", answers="labels").multilabel


@pytest.mark.parametrize(
    ("cells", "options", "cause"),
    [
        ([["Call Anna Berg.", "She is ill."]], {}, 'too long or varied.*answers="labels"'),
        ([["a", "b"]] * 9 + [["a", "anna@example.com"]], {}, "record 10 there is one"),
        ([["a", "b"]], {"answers": "text"}, "one text a row"),
        ([[0, 1, 0], [1, 1, 0]], {}, "a 0 or a 1 for each label"),
        (["['a', 'b']", "['a', 'b'"], {}, "Record 2: Its list of labels cannot be read"),
    ],
)
def test_lists_that_are_no_labels(cells, options, cause):
    with pytest.raises(InputError, match=cause):
        read(cells, **options)


@pytest.mark.parametrize(
    ("column", "name"), [("label", "Lost card {}"), ("team", "team {}"), ("output", "intent_{}"), ("labels", "t{}")]
)
def test_a_thousand_labels_of_three_rows(column, name):
    names = [name.format(n) for n in range(1000)]
    cells = [[one, names[n - 1]] for n, one in enumerate(names)] if column == "labels" else names
    assert len(read(cells * 3, column, answer_column=column).labels) == 1000


def test_many_short_answers_to_questions_stay_free_text():
    assert read([str(n) for n in range(1000)] * 3, "answer").labels is None


def test_a_real_file_of_several_labels(shared_data):
    data = read_examples(shared_data / "support" / "nlupp-banking" / "train.jsonl")
    assert (data.multilabel, data.skipped, len(data.labels)) == (True, 0, 48)
    assert "[]" in answers(data)
