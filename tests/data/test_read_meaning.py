"""Which columns are read, what they become, and what the notes say."""

import json
from dataclasses import replace

import pandas
import pytest

from everlearn.console import is_printable, printable
from everlearn.data.examples.chat import example_from_messages
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import quoted
from everlearn.data.reading import read_examples
from everlearn.data.task import Chat, Example
from everlearn.errors import InputError

CHAT = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "2+2?"), ("assistant", "4")]
MESSAGES = [{"role": role, "content": content} for role, content in CHAT]
CHAT_EXAMPLE = Example("2+2?", "4", history=tuple(CHAT[:3]))


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", need_answers=True, **options):
        (tmp_path / name).write_text(text)
        return read_examples(tmp_path / name, ReadOptions(**options), need_answers=need_answers)

    return read


def test_chat_forms(tmp_path, read):
    share = {"user": "human", "assistant": "gpt"}
    records = [
        {"messages": MESSAGES},
        {"prompt": "Hi", "messages": MESSAGES, "category": "sums"},
        {"conversations": [{"from": share.get(role, role), "value": text} for role, text in CHAT]},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in CHAT]},
        {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]},
        {"prompt": MESSAGES[:-1], "completion": "4"},
    ]
    for record in records:
        expected = replace(CHAT_EXAMPLE, chat=Chat(untrained=(2,))) if "completion" in record else CHAT_EXAMPLE
        assert read(json.dumps(record), "one.jsonl").examples == [expected], record
        pandas.DataFrame([record]).to_parquet(tmp_path / "a.parquet")
        for source in (tmp_path / "a.parquet", pandas.read_parquet(tmp_path / "a.parquet")):
            assert read_examples(source).examples == [expected], record
    assert read(pandas.DataFrame({"messages": [json.dumps(MESSAGES)]}).to_csv()).examples == [CHAT_EXAMPLE]
    assert read_examples([MESSAGES]).examples == [CHAT_EXAMPLE]


def test_a_chat_without_an_answer():
    assert example_from_messages(MESSAGES[:-1], need_answer=False) == Example("2+2?", history=tuple(CHAT[:3]))
    assert example_from_messages(MESSAGES[:2], need_answer=True).answer == ""
    assert read_examples([{"messages": MESSAGES[:2]}, {"messages": MESSAGES}]).skipped == 1
    labelled = [{"messages": MESSAGES[:-1], "label": label} for label in ("sum", "")]
    assert read_examples(labelled, ReadOptions(answer_column="label")).skipped == 1


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "must be a list"),
        ([], "no user message"),
        (["Hi"], "Message 1 needs a role"),
        ([{"role": "judge", "content": "4"}], "role 'judge'"),
        ([MESSAGES[1], {"role": "assistant", "tool_calls": [{}]}], "Message 2 has a call that lacks a name"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ([{"role": "user", "content": "\ud83d"}], "lone surrogate"),
    ],
)
def test_bad_chats(messages, cause):
    with pytest.raises(InputError, match=cause):
        example_from_messages(messages, need_answer=False)


def test_alpaca():
    records = [
        {"instruction": "Translate.", "input": "Hund", "output": "dog", "text": "all of it, formatted"},
        {"instruction": "Name a pet.", "input": "", "output": "cat"},
    ]
    expected = [Example("Hund", "dog", prefix="Translate.\n\n"), Example("Name a pet.", "cat")]
    assert read_examples(records).examples == expected


def test_columns_by_name_by_number_and_with_no_header(read):
    expected = [Example("a", "x"), Example("b", "y")]
    named = "Export\nid;Team;What Happened\n1;x;a\n2;y;b\n"
    assert read(named, text_column="what_happened", answer_column="team").examples == expected
    numbered = read(named, text_column="3", answer_column="2")
    assert numbered.examples == expected
    assert "Took line 2 as the header. If it is data, give no_header=True." in numbered.notes
    assert read("a;x\nb;y\n", no_header=True).examples == expected
    assert read("x\ta\ny\tb\n", no_header=True, text_column="2", separator="\\t").examples == expected


def test_a_label_with_a_column_s_name_is_no_header(read):
    with pytest.raises(InputError, match="columns are 'hello', 'greeting'.*no_header=True"):
        read("hello,greeting\nwhy,question\nmy question has no answer,other\n")


def test_notes_give_each_row_left_out_and_none_of_its_text(read):
    data = read('SECRET title\nid,text,label\n1,"SECRET\nSECRET",x\n2,SECRET,\n3,SECRET\n,,\n4,,x\n5,SECRET,x\n')
    assert (len(data.examples), data.skipped) == (2, 3)
    assert {
        "Skipped line 1, above the header.",
        "Skipped lines 5-6: no answer.",
        "Skipped blank line 7.",
        "Skipped line 8: no input.",
        "Columns not used: 'id'.",
    } < set(data.notes)
    assert "SECRET" not in str(data.notes)


def test_a_first_row_whose_label_recurs_is_data(read):
    data = read("1,a,x\n2,b,y\n3,c,x\n", text_column="2", answer_column="3")
    assert data.examples == [Example("a", "x"), Example("b", "y"), Example("c", "x")]
    assert len(read("n,t,l\n1,a,x\nn,t,l\n2,b,x\n", text_column="2", answer_column="3").examples) == 2


def test_joiners_survive_and_direction_overrides_are_not_printed(read):
    persian, family = "می\u200cخواهم", "👨\u200d👩\u200d👧"
    assert read(f"text,label\n{persian},{family}\n").examples == [Example(persian, family)]
    for text in (persian, family):
        assert is_printable(text) and printable(text) == text and quoted([text]) == f"'{text}'"
    for char in "\u202e\u2066\x1b\n\x9b\u200b":
        assert not is_printable(f"a{char}") and printable(char).isascii() and printable(char).isprintable()


def test_labels_that_look_alike(read):
    text = "text,label\na,Billing\nb,billing\nc,billing\nd,billing.\ne,other\n"
    with pytest.raises(InputError, match="differ only in case.*'billing', 'Billing'.*label_case"):
        read(text)
    merged = read(text, label_case="merge")
    assert merged.labels == {"billing": 4, "other": 1}
    assert merged.examples[0] == Example("a", "billing")
    assert read(text, label_case="keep").labels == {"Billing": 1, "billing": 2, "billing.": 1, "other": 1}


def test_only_labels_of_one_kind_are_respelled(read):
    assert list(read("text,label\na,1.0\nb,1.1\nc,1.10\n").labels) == ["1.0", "1.1", "1.10"]
    assert list(read("text,label\na,01\nb,1E+00\n").labels) == ["01", "1"]
    assert list(read("text,label\na,True\nb,Unsure\n").labels) == ["True", "Unsure"]
    assert list(read("text,label\na,TRUE\nb,FALSE\n", label_case="keep").labels) == ["FALSE", "TRUE"]


@pytest.mark.parametrize(
    ("column", "answers", "option", "closed"),
    [
        ("label", ["a", "b", "c"], "auto", True),
        ("label", [str(n) for n in range(300)], "auto", False),
        ("label", ["a", "b"] * 9, "text", False),
        ("completion", ["yes", "no"] * 9, "auto", True),
        ("completion", ["a long canned reply " * 5, "no"] * 9, "auto", False),
        ("answer", ["1", "2"] * 20 + [str(n) for n in range(3, 13)], "auto", False),
        ("answer", ["a", "b", "c"], "labels", True),
    ],
)
def test_whether_answers_are_labels(column, answers, option, closed):
    data = read_examples([{"text": "t", column: answer} for answer in answers], ReadOptions(answers=option))
    assert (data.labels is not None) == closed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "text, and more\r\n\r\nb; c\r\n"),
        ("a.csv", 'text\n"text, and more"\n\nb; c\n'),
        ("a.csv", 'id,text,label,category\n1,"text, and more",X\n2,,x\n\n3,b; c,\n'),
        ("a.jsonl", '{"text": "text, and more"}\n{}\n{"text": "b; c", "label": "x"}\n'),
        ("a.json", '["text, and more", null, "b; c"]'),
    ],
)
def test_inputs_stay_aligned_with_their_rows(read, name, text):
    data = read(text, name, need_answers=False)
    assert ([example.text for example in data.examples], data.skipped) == (["text, and more", "", "b; c"], 0)


def test_a_pile_of_accents_is_not_sorted():
    pile = "a" + "\u0301\u0316" * 1000
    assert read_examples([{"text": pile, "label": "e\u0301"}]).examples == [Example(pile, "\xe9")]


def test_examples_pass_through_unchanged():
    examples = [Example(" a ", "x", prefix="p", suffix="s"), CHAT_EXAMPLE]
    assert read_examples(examples).examples == examples
    assert read_examples(iter(examples)).examples == examples
