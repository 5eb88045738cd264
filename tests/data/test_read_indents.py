"""Code keeps the white space that is part of it, and other text is trimmed."""

import pandas
import pytest

from everlearn.data.inputs import as_examples
from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.data.task import Example

CODE = [
    ("def add(a, b):\n", "    c = a + b\n    return c"),
    ("    def size(self):\n", "        return len(self.items)"),
    ("int twice(int a) {\n", "\treturn 2 * a;\n}"),
    ("function one() {\n", "  return 1;"),
    ("def negate(a):", "\n    return -a"),
    ("import os\n\n", "print(os.sep)"),
    ("List two ports in YAML", "  - 80\n  - 443"),
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv", "parquet"])
def test_code_is_read_as_it_was_written(tmp_path, suffix):
    frame, path = pandas.DataFrame(CODE, columns=["prompt", "completion"]), tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        frame.assign(completion=frame.completion + "\n").to_json(path, orient="records", lines=True)
    elif suffix == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="," if suffix == "csv" else "\t")
    assert read_examples(path).examples == [Example(*row) for row in CODE]
    prompts = [prompt for prompt, _ in CODE]
    assert [row.text for row in read_examples(path, need_answers=False).examples] == prompts
    assert [row.text for row in as_examples(prompts)] == prompts


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("Capital of France?\n\n###\n\n", " Paris is the capital\n"),
        ("Answer this (briefly):\n", "\n\nParis"),
        ("    Dear team,\n    please help.\n", "  Of course"),
        ("  return my parcel\n", "     It is on its way     "),
        ('{\n  "city": "Paris"\n}\n', " France\nEurope"),
    ],
)
def test_other_text_is_trimmed(prompt, completion):
    data = read_examples([{"prompt": prompt, "completion": completion}], ReadOptions(answers="text"))
    assert data.examples == [Example(prompt.strip(), completion.strip())]


def test_one_space_around_code_is_not_part_of_its_indent():
    rows = [{"prompt": f" {CODE[0][0]} ", "completion": f" {CODE[0][1]}\n "}]
    assert read_examples(rows).examples == [Example(*CODE[0])]


def test_labels_are_trimmed():
    rows = [{"text": f"x = {n}", "label": label} for n, label in enumerate(["    safe", "safe", "\tunsafe", "unsafe"])]
    assert [row.answer for row in read_examples(rows).examples] == ["safe", "safe", "unsafe", "unsafe"]


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\nWho?, Ingrid runs it\nWhere?, It is in Tromso\n",
        "question,    answer\nWho?,        Ingrid runs it\nWhere?,      It is in Tromso\n",
        'question,answer\nWho?,        "Ingrid runs it"\nWhere?,      It is in Tromso\n',
    ],
)
def test_spaces_that_lay_out_a_csv_file_are_no_indent(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert [row.answer for row in read_examples(tmp_path / "a.csv").examples] == ["Ingrid runs it", "It is in Tromso"]
