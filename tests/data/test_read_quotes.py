"""A stray quote never swallows rows, and a quoted text of several lines is still one text."""

import csv

import pytest

from everlearn.data.reading import read_examples
from everlearn.errors import InputError

SWALLOWING = {
    "labels": 'text,label\na,x\n"opens,x\nb,y\nscreen 15",y\nc,y\n',
    "next line": 'text,label\na,x\n"opens,rare\nscreen 15",y\n',
    "label first": 'label,text\nx,a\nx,"opens\ny,b\ny,screen 15"\n',
    "free text": 'prompt,reply\nHi,Hello there\n"Why,It broke\nWhen,On Monday\nIs it 15",Yes it is\n',
    "in the answers": 'prompt,reply\nHi,Hello there\nWhy,"It broke\nWhen,On Monday\nSize,It is 15"\n',
    "closed in another column": 'prompt,reply\nHi,Hello there\n"Why,It broke\nWhen,On Monday\nSize,It is 15"\n',
    "unused column": 'text,label,remark\na,x,p\nb,x,"q\nc,y,r\nd,y,15"\n',
    "spaces": 'prompt, reply\nHi, Hello there\n"Why, It broke\nWhen, On Monday\nIs it 15", Yes\n',
    "blank and short rows": 'text,label\na,x\n"opens\n\nb\nc,x\nscreen 15",y\n',
    "trailing separators": 'prompt,reply,\nHi,Hello,\n"Why,It broke,\nWhen,Monday,\nIs it 15",Yes,\n',
    "a column with gaps": 'text,reply,note\nHi,Hello,\n"Why,Broke,\nWhen,Now,\nIs it 15",Yes,a\nOk,Bye,b\nNo,So,c\n',
    "beside a real one": 'prompt,reply\nHi,Hello\n"Why,It broke\nIs it 15",Yes\n"Dear all\nit broke",Sorry\n',
}
WITHOUT_ANSWERS = {
    "numbered": 'id,text\n1,a\n2,"opens\n3,b\n4,screen 15"\n5,c\n',
    "empty answers": 'text,label\na,\n"opens,\nb,\nc,\nscreen 15",\nd,\n',
    "one column": 'text\na\n"opens\nb\nc\nscreen 15"\nd\n',
}
TEXTS = [
    "Dear all,\nyes, it broke",
    "Hi,\nit broke",
    "Hello, billing\nit broke",
    "It cost 1,200\nand broke",
    "def f():\n\treturn g(a,b)",
    "Hi,\n\nit broke.\nIt was new.\n\nThanks,\nAnna",
    'He said "no",x\nand left',
    "My export:\nid,sum\n1,20\nWhat is wrong?",
    "one\ntwo\nthree",
]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("name", "need_answers"),
    [(name, True) for name in SWALLOWING] + [(name, False) for name in SWALLOWING | WITHOUT_ANSWERS],
)
def test_every_row_is_read_or_the_line_is_named(tmp_path, name, need_answers, separator):
    text = (SWALLOWING | WITHOUT_ANSWERS)[name].replace(",", separator)
    (tmp_path / "a.csv").write_text(text)
    try:
        data = read_examples(tmp_path / "a.csv", need_answers=need_answers)
    except InputError as error:
        assert "quote that opens a cell on line 3 " in str(error)
    else:
        assert separator == "\t" and len(data.examples) + data.skipped == text.count("\n") - 1


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [("text", "label"), ("label", "text"), ("id", "text", "reply"), ("text",)])
@pytest.mark.parametrize("text", TEXTS)
def test_a_text_of_several_lines_is_read_whole(tmp_path, text, header, separator):
    texts = ["first", text, "last"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, extrasaction="ignore", delimiter=separator)
        writer.writeheader()
        writer.writerows({"id": n, "text": row, "label": "billing", "reply": "So"} for n, row in enumerate(texts))
    data = read_examples(tmp_path / "a.csv", need_answers=len(header) > 1)
    assert [example.text for example in data.examples] == texts


def test_a_line_break_at_the_edge_of_a_cell_swallows_no_row(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,reply\nHi,Hello\n"\nWhy","It broke"\nWhen,"Monday\n"\n')
    assert [example.answer for example in read_examples(tmp_path / "a.csv").examples] == ["Hello", "It broke", "Monday"]


def test_among_many_texts_of_several_lines_one_may_look_like_rows(tmp_path):
    rows = "".join(f'"line {n}\nand more",reply {n}\n' for n in range(20))
    (tmp_path / "a.csv").write_text(f'prompt,reply\n{rows}"red,green\nor blue",blue\n')
    assert read_examples(tmp_path / "a.csv").examples[-1].text == "red,green\nor blue"
