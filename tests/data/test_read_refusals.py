"""What cannot be read gets one message that names the cause."""

import csv
import gzip
import io
import json
import pickle
import tarfile
import zipfile
from contextlib import suppress

import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn.data.limits import MAX_BYTES, MAX_DEPTH, MAX_FIELD
from everlearn.data.options import ReadOptions
from everlearn.data.readers import arrow, delimited, file_bytes, parquet, records, workbook_limits
from everlearn.data.reading import read_examples, read_records
from everlearn.errors import InputError, UnknownNameError

HEAD = "text,label\na,x\n"
LINE = '{"text": "a", "label": "x"}\n'
REFUSED = {
    "empty.csv": ("", "no rows"),
    "blank.json": (" \n", "no rows"),
    "header.csv": ("text,label\n\n", "only a header"),
    "no-header.csv": ("my parcel,shipping\nmy bill,billing\n", "no_header=True"),
    "two-inputs.csv": ("text,body,label\na,b,x\n", "'text' .* or 'body'"),
    "two-answers.csv": ("text,label,Label\na,x,y\n", r"'label' \(column 2\) or 'Label' \(column 3\)"),
    "no-answers.csv": ("text,label\na,\n", "No row has both"),
    "wide.csv": (HEAD + "b, c,x\n", "more cells .* line 3"),
    "wide-into-padding.csv": ("text,label,\na,x,\nb, c,x\n", "more cells .* line 3"),
    "open-quote.csv": (HEAD + '"b,x\nc,x\n', "quote on line 3 is not closed"),
    "open-quote-then-quoted.csv": (HEAD + '"b,x\n"c, d",x\n', "quote on line 3 is not closed"),
    "long.csv": (HEAD + "b" * (MAX_FIELD + 1) + ",x\n", "Line 3 .* limit of 1,000,000"),
    "nul.csv": (HEAD + "b\0,x\n", "Line 3 holds a NUL"),
    "capitals.csv": ("text,label\nINFORMAÇÕES,DEVOLUÇÃO\n".encode("cp1252"), "Line 2 is not UTF-8"),
    "mac.csv": ((HEAD + "très déçu,x\n").encode("mac_roman"), "Line 3 is not UTF-8"),
    "mixed.csv": ((HEAD + "é,x\n").encode() + "é,x\n".encode("cp1252"), "Line 4 .* mixes two"),
    "cut.csv": (HEAD.encode("utf-16")[:-1], "Line 2 is not valid utf-16"),
    "packed.csv": (gzip.compress(gzip.compress(HEAD.encode())), "compressed twice"),
    "cut.csv.gz": (gzip.compress(HEAD.encode())[:-9], "compressed file is damaged"),
    "files.tar.gz": (gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "tar archive"),
    "pickled.csv": (pickle.dumps([]), "pickle"),
    "cut.parquet": (b"PAR1 and no more", "damaged"),
    "cut.xlsx": (b"PK\x03\x04 and no more", "damaged"),
    "cut.jsonl": (LINE + LINE[:-3], "line 2.*unterminated string"),
    "unclosed.jsonl": (LINE + LINE[:-2] + "\n" + LINE, "starts on line 2"),
    "comma.json": (f"[{LINE},]", "comma comes before"),
    "comment.jsonl": ("// March\n" + LINE, "no comments"),
    "python.jsonl": (LINE.replace('"', "'"), "double quotes"),
    "twice.jsonl": (LINE + '{"text": "a", "text": "b"}', "line 2.*'text' twice"),
    "number.jsonl": (LINE + "7\n", "Line 2 is not a record"),
    "digits.jsonl": (LINE + '{"label": ' + "9" * 5000 + "}", "too many digits"),
    "list.jsonl": (LINE + '{"text": "a", "label": [["x", "y"]]}', "Line 2: It holds a list"),
    "text-list.jsonl": (LINE + '{"text": ["a", "b"], "label": "x"}', "Line 2: It holds a list"),
    "surrogate.jsonl": (LINE + LINE.replace('"a"', r'"\ud83d"'), "Line 2: .*lone surrogate"),
    "long.jsonl": (LINE + json.dumps({"text": "b" * (MAX_FIELD + 1)}), "line 2.*limit of 1,000,000"),
    "deep.json": ("[" * (MAX_DEPTH + 2) + "]" * (MAX_DEPTH + 2), "nested more than 50"),
    "deeper.json": ("[" * 1_000_000, "nested more than 50"),
    "uneven.json": ('{"text": ["a", "b"], "label": ["x"]}', "differ in length"),
    "sets.json": (f'{{"march": [{LINE}], "april": [{LINE}]}}', "several sets of records"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_message_names_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError) as refusal:
        read_examples(tmp_path / name)
    refusal.match(f"{name}: .*{cause}")
    assert refusal.value.path == str(tmp_path / name)
    assert "--" not in str(refusal.value).removeprefix(str(tmp_path))  # a Python caller has no flags


@pytest.mark.parametrize(
    ("name", "argument", "line"),
    [
        ("no-header.csv", "text_column", None),
        ("two-inputs.csv", "text_column", None),
        ("two-answers.csv", "answer_column", None),
        ("sets.json", "split", None),
        ("capitals.csv", "encoding", 2),
        ("mac.csv", "encoding", 3),
        ("wide.csv", None, 3),
        ("open-quote.csv", None, 3),
        ("cut.jsonl", None, 2),
        ("twice.jsonl", None, 2),
        ("number.jsonl", None, 2),
        ("list.jsonl", None, 2),
    ],
)
def test_the_error_carries_its_way_out_and_its_line(tmp_path, name, argument, line):
    content, _ = REFUSED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError) as refusal:
        read_examples(tmp_path / name)
    assert (refusal.value.argument, refusal.value.line) == (argument, line)


def test_an_unknown_split_keeps_its_facts():
    with pytest.raises(UnknownNameError, match="^The data: ") as refusal:
        read_examples({"train": [{"text": "a", "label": "x"}]}, ReadOptions(split="trian"))
    assert (refusal.value.suggestion, refusal.value.path) == ("train", None)


def test_a_chat_with_only_a_comma_for_arguments_is_skipped():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": ","}]}
    replies = [call, {"role": "assistant", "content": "Hello."}]
    assert read_examples([[{"role": "user", "content": "Hi"}, reply] for reply in replies]).skipped == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"encoding": "klingon"}, "Unknown encoding"),
        ({"encoding": "hex"}, "Unknown encoding"),
        ({"separator": ""}, "one character"),
        ({"text_column": "txet"}, "no column 'txet'.*'text', 'label'"),
        ({"answer_column": "3"}, "no column '3'"),
        ({"text_column": "1", "answer_column": "text"}, "same column"),
    ],
)
def test_bad_options(tmp_path, options, cause):
    (tmp_path / "a.csv").write_text(HEAD)
    with pytest.raises(InputError, match=cause):
        read_examples(tmp_path / "a.csv", ReadOptions(**options))


def test_what_is_no_data(tmp_path):
    for source, cause in ((tmp_path / "gone", "no such file"), (tmp_path, "folder"), (7, "int"), ([], "no rows")):
        with pytest.raises(InputError, match=cause):
            read_examples(source)
    (tmp_path / "a.json").write_text("[{}, 7]")
    with pytest.raises(InputError, match="Record 2 is not a JSON object"):
        read_records(tmp_path / "a.json")


def test_a_named_encoding_is_the_way_out(tmp_path):
    (tmp_path / "a.csv").write_bytes(REFUSED["mac.csv"][0])
    assert read_examples(tmp_path / "a.csv", ReadOptions(encoding="mac_roman")).examples[1].text == "très déçu"


def test_a_field_at_the_limit_is_whole_and_the_csv_module_is_left_as_it_was(tmp_path):
    (tmp_path / "a.csv").write_text(HEAD + "b" * MAX_FIELD + ",x\n")
    before = csv.field_size_limit()
    assert len(read_examples(tmp_path / "a.csv").examples[1].text) == MAX_FIELD
    assert csv.field_size_limit() == before


def test_a_file_past_the_size_limit(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="more than 500,000,000 bytes"):
        read_examples(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("module", "limit", "write"),
    [
        (file_bytes, "MAX_BYTES", "to_csv"),
        (delimited, "MAX_ROWS", "to_csv"),
        (delimited, "MAX_CELLS", "to_csv"),
        (records, "MAX_ROWS", "to_json"),
        (parquet, "MAX_ROWS", "to_parquet"),
        (arrow, "MAX_ROWS", "to_parquet"),
    ],
)
def test_limits_on_size(tmp_path, monkeypatch, module, limit, write):
    getattr(pandas.DataFrame({"text": ["a"] * 20, "label": "x"}), write)(tmp_path / "a")
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(InputError, match="more than 10 "):
        read_examples(tmp_path / "a")


def with_parts(path, parts):
    """A workbook with some of its parts replaced."""
    openpyxl.Workbook().save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | parts).items():
            new.writestr(name, content)
    return path


def test_small_files_that_unpack_past_the_limit(tmp_path, monkeypatch):
    for module in (workbook_limits, parquet, arrow):
        monkeypatch.setattr(module, "MAX_BYTES", 100_000)
    with_parts(tmp_path / "packed.xlsx", {"xl/sharedStrings.xml": " " * 200_000})
    cells = "".join(f'<row><c r="A{n}" t="s"><v>0</v></c></row>' for n in range(1, 201))
    shared = {"xl/sharedStrings.xml": f"<sst><si><t>{'a' * 1000}</t></si></sst>"}
    with_parts(tmp_path / "shared.xlsx", shared | {"xl/worksheets/sheet1.xml": cells})
    repeated = pandas.DataFrame({"text": ["a" * 1000] * 200, "label": "x"})
    repeated.to_parquet(tmp_path / "repeated.parquet")
    repeated.astype("category").to_parquet(tmp_path / "category.parquet")
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 20_000
        with pytest.raises(InputError, match="once unpacked"):
            read_examples(path)


def test_a_workbook_that_understates_its_size(tmp_path):
    path = with_parts(tmp_path / "a.xlsx", {"xl/sharedStrings.xml": " " * 200_000})
    path.write_bytes(path.read_bytes().replace((200_000).to_bytes(4, "little"), (10).to_bytes(4, "little")))
    with pytest.raises(InputError, match="damaged.*CRC"):
        read_examples(path)


def test_one_far_cell_is_refused_but_far_formatting_is_not(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(("text", "label"))
    book.active.append(("a", "x"))
    book.active["XFD5000"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    assert len(read_examples(tmp_path / "a.xlsx").examples) == 1
    book.active["XFD5000"] = "stray"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="column XFD and row 5,000"):
        read_examples(tmp_path / "a.xlsx")


keys = st.sampled_from(["text", "label", "messages", "role", "content", "data", "columns", "instruction", ""])
values = st.recursive(
    st.none() | st.booleans() | st.floats() | keys | st.sampled_from(["user", "[{", "[{}]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
pieces = st.sampled_from([*b'text label , ; " sep= a \xe9 \xff\xfe \0'.split(), b"\n", b"\r", b"\t", b" "])


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    content=values.map(lambda value: json.dumps(value).encode()) | st.lists(pieces).map(b"".join),
    no_header=st.booleans(),
    need_answers=st.booleans(),
)
def test_any_content_is_read_or_refused_without_a_crash(tmp_path_factory, content, no_header, need_answers):
    for name in ("any.json", "any.csv"):
        (path := tmp_path_factory.getbasetemp() / name).write_bytes(content)
        with suppress(InputError):
            data = read_examples(path, ReadOptions(no_header=no_header), need_answers=need_answers)
            assert data.examples
            assert not need_answers or all(example.prompt and example.answer for example in data.examples)
