"""A document is refused with what to give instead, and data in a document's format is still read."""

import io
import zipfile

import pytest

from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.data.task import Example
from everlearn.errors import InputError

PROSE = "# Norvia handbook\n\nNorvia's CEO is Ingrid Halvorsen.\n\nNorvia is based in Tromso.\n"


def zipped(part):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(part, PROSE)
    return data.getvalue()


DOCUMENTS = {
    "handbook.md": PROSE,
    "handbook.txt": PROSE,
    "HANDBOOK": PROSE,
    "headings.md": "# Description\n\nWe sell sensors, cables and buoys.\n\n## Summary\n\nCall us, any day.\n",
    "quotes.txt": '"We ship on Fridays," she said.\n"And never, ever\non Sundays.\n',
    "faq.txt": "Q: Who runs it?\nA: Ingrid.\n\nQ: Where is it?\nA: In Tromso, Norway.\n",
    "handbook.html": "\ufeff<!DOCTYPE html><p>Norvia is based in Tromso.</p>",
    "fragment.html": "<h1>Norvia</h1>\n<p>Norvia is based in Tromso.</p>\n",
    "handbook.pdf": b"%PDF-1.7\n\0\xff",
    "handbook.rtf": rb"{\rtf1\ansi Norvia}",
    "handbook.doc": b"\xd0\xcf\x11\xe0\0",
    "handbook.docx": zipped("word/document.xml"),
    "handbook.odt": zipped("content.xml"),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents_are_not_learned(tmp_path, name):
    content = DOCUMENTS[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match="Documents are not learned, but question-and-answer rows are"):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("table.md", "# Tickets\n\n| text | label |\n| a | x |\n| b | y |\n"),
        ("fenced.md", "```csv\ntext,label\na,x\nb,y\n```\n"),
        ("fenced.md", '```\n{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}\n```\n'),
        ("table.txt", "Tickets\nof March\n\ntext\tlabel\na\tx\nb\ty\n"),
    ],
)
def test_tables_are_read_under_any_name(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_examples(tmp_path / name).examples == [Example("a", "x"), Example("b", "y")]


def test_a_table_with_no_header_is_not_called_a_document(tmp_path):
    (tmp_path / "a.txt").write_text("It was good.\tyes\nIt was bad, sadly.\tno\n")
    with pytest.raises(InputError, match="no_header=True"):
        read_examples(tmp_path / "a.txt")
    assert len(read_examples(tmp_path / "a.txt", ReadOptions(no_header=True)).examples) == 2


def test_prose_is_still_an_input_a_line(tmp_path):
    (tmp_path / "a.txt").write_text(PROSE)
    assert [row.text for row in read_examples(tmp_path / "a.txt", need_answers=False).examples] == PROSE.splitlines()
