"""A file past a limit is refused before much of it is unpacked, and a file within the limits never is."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import numpy
import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from everlearn.data.options import ReadOptions
from everlearn.data.readers import arrow, file_bytes, json_limits, rasa, size_check, workbook_limits
from everlearn.data.readers import parquet as parquet_reader
from everlearn.data.reading import read_examples, read_records
from everlearn.errors import InputError

HEADER = b"text,label\n"
# A file's start, the piece that fills 300 MB after it, and the message.
HUGE = {
    "objects.json": (b"[", b"{},", "2,000,000 rows"),
    "numbers.json": (b"[", b"0,", "2,000,000 rows"),
    "wrapped.json": (b'{"data":[', b'"a",', "2,000,000 rows"),
    "utf16.json": ("[".encode("utf-16"), "{},".encode("utf-16-le"), "2,000,000 rows"),
    "deep.json": (b"", b"[", "nested more than 50"),
    "nested.json": (b"[[[", b"{},", "10,000,000 lists and objects"),
    "long.json": (b'["', b'a\\"', "field is longer"),
    "objects.jsonl": (b"", b"{}\n", "2,000,000 rows"),
    "numbers.jsonl": (b"", b"0 ", "2,000,000 rows"),
    "rows.csv": (HEADER, b"a,x\r\n", "2,000,000 rows"),
    "quoted.csv": (HEADER, b'"a",x\n', "2,000,000 rows"),
    "columns.csv": (b"", b"a,", "100,000 columns"),
    "long.csv": (HEADER, b"a", "field is longer"),
    "open-quote.csv": (HEADER + b'"', b"a\n", "Row 2 has a field longer"),
    "fasttext.txt": (b"", b'__label__x "\n', "2,000,000 rows"),
    "examples.yml": (b"nlu:\n- intent: a\n  examples: |\n", b"    - a\n", "2,000,000 rows"),
    "values.yml": (b"nlu: [", b"a,", "50,000,000 bytes of YAML"),
}


def peak_megabytes_to_refuse(path, cause, read=read_examples):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read(path)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def write_huge(path, name, module=gzip):
    """As many small streams end to end, so that no trailer tells the whole size."""
    start, piece, cause = HUGE[name]
    path.write_bytes(module.compress(start) + module.compress(piece * (250_000 // len(piece))) * 1200)
    return cause


@pytest.mark.parametrize("name", HUGE)
def test_a_small_file_that_unpacks_past_a_limit_takes_little_memory(tmp_path, name):
    cause = write_huge(path := tmp_path / f"{name}.gz", name)
    assert peak_megabytes_to_refuse(path, cause) < 100


@pytest.mark.parametrize(("module", "read"), [(bz2, read_examples), (lzma, read_examples), (gzip, read_records)])
def test_every_way_to_unpack_and_read_is_checked(tmp_path, module, read):
    cause = write_huge(path := tmp_path / "a.json", "objects.json", module)
    assert peak_megabytes_to_refuse(path, cause, read) < 100


@pytest.mark.parametrize("module", [gzip, lzma])
def test_the_size_that_a_packed_file_states_is_exact(tmp_path, monkeypatch, module):
    content = HEADER + b"a,x\n" * 5000
    (tmp_path / "a.csv").write_bytes(module.compress(content))
    monkeypatch.setattr(file_bytes, "MAX_BYTES", len(content))
    assert len(read_examples(tmp_path / "a.csv").examples) == 5000
    monkeypatch.setattr(file_bytes, "MAX_BYTES", len(content) - 1)
    monkeypatch.delattr(module, "open")
    with pytest.raises(InputError, match="bytes once unpacked"):
        read_examples(tmp_path / "a.csv")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    texts=st.lists(st.text('"\\[]{},\n é', max_size=8), min_size=12, max_size=12),
    chunk=st.integers(1, 9),
    layout=st.sampled_from(["lines", "list", "wrapped"]),
)
def test_json_rows_are_counted_exactly_wherever_a_chunk_ends(texts, chunk, layout):
    def count(rows):
        forms = {"list": json.dumps(rows, indent=1), "wrapped": json.dumps({"train": rows, "test": rows})}
        data, counter = forms.get(layout, "\n".join(map(json.dumps, rows))).encode(), json_limits.JsonCounter()
        for start in range(0, len(data), chunk):
            counter.feed(data[start : start + chunk])

    rows = [{"text": text, "labels": [text, 1]} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "MAX_ROWS", 11)
        count(rows[:11])
        with pytest.raises(InputError, match="more than 11 rows"):
            count(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "shift_jis"])
def test_line_breaks_and_brackets_in_a_text_are_not_rows(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(file_bytes, "_CHUNK", 64)
    for module in (size_check, json_limits):
        monkeypatch.setattr(module, "MAX_ROWS", 20)
    text = 'a "b"\nc\n\n' + "[{ボ" * 60 + "表"  # in Shift JIS, these letters end with the bytes of { and \
    cell = text.replace('"', '""')
    files = {"a.csv": "text,label\n" + f'"{cell}",x\n' * 20}
    files["a.jsonl"] = (json.dumps({"text": text, "label": "x"}, ensure_ascii=False) + "\n") * 20
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
        data = read_examples(tmp_path / name, ReadOptions(encoding=encoding if encoding == "shift_jis" else None))
        assert [row.text for row in data.examples] == [text] * 20


def test_a_large_file_with_a_lost_quote_gets_its_line_number(tmp_path, monkeypatch):
    monkeypatch.setattr(file_bytes, "_CHUNK", 64)
    monkeypatch.setattr(json_limits, "MAX_ROWS", 100)
    line = '{"text": "[[[", "label": "x"}\n'
    (tmp_path / "a.jsonl").write_text(line + line.replace('"x"', '"x') + line * 90)
    with pytest.raises(InputError, match="not valid JSON at line 2"):
        read_examples(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "a," * 100_001), ("a.json", json.dumps([dict.fromkeys(map(str, range(100_001)))]))],
    ids=["csv", "json"],
)
def test_too_many_columns_in_a_small_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="more than 100,000 columns"):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nlu: " + "[" * 60 + "]" * 60, "nested more than 50"),
        ("nlu:\n" + "- " * 100_000, "nested more than 50"),
        ("nlu: [" + "a," * 20_000 + "]", "10,000 YAML values"),
        ("nlu:\n- &a\n  intent: a\n  examples: |\n" + "    - a\n" * 1000 + "- *a\n" * 2000, "2,000,000 rows"),
    ],
    ids=["flow", "block", "values", "aliases"],
)
def test_yaml_is_measured_before_its_rows_are_built(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(rasa, "MAX_YAML_VALUES", 10_000)
    (tmp_path / "a.yml").write_text(text)
    assert peak_megabytes_to_refuse(tmp_path / "a.yml", cause) < 10


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (b"<row/>" * 2_000_100, "2,000,000 rows"),
        (b'<row><c r="A3000000"><v>1</v></c></row>', "2,000,000 rows"),
        (b"<row>" + b"<c><v>1</v></c>" * 100_001 + b"</row>", "100,000 columns"),
        (b"<row>" + b"<c><v>1</v></c>" * 702 + b'</row><row r="900000"><c><v>1</v></c></row>', "ZZ and row 900,000"),
        (b"<row><c><v>" + b"a" * 12_000_000, "field is longer"),
    ],
    ids=["rows", "far row", "columns", "far cell with no address", "long text"],
)
def test_a_workbook_is_measured_before_it_is_opened(cells, cause):
    openpyxl.Workbook().save(data := io.BytesIO())
    with zipfile.ZipFile(data, "a") as archive:
        archive.writestr("xl/worksheets/sheet2.xml", cells)
    with pytest.raises(InputError, match=cause):
        workbook_limits.check_size(data.getvalue())


def test_parquet_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_reader, "MAX_CELLS", 10_000)
    monkeypatch.delattr(parquet_reader, "table_from_batches")
    repeats = pyarrow.DictionaryArray.from_arrays(numpy.zeros(1000, "int32"), ["a" * 900_000])
    in_structs = pyarrow.StructArray.from_arrays([repeats], ["content"])
    for column, cause in (
        (repeats, "bytes once unpacked"),
        (pyarrow.ListArray.from_arrays([0, 1000], in_structs), "bytes once unpacked"),
        (pyarrow.array([[0] * 10_001]), "10,000 cells"),
    ):
        parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
        with pytest.raises(InputError, match=cause):
            read_examples(tmp_path / "a.parquet")


def test_parquet_that_needs_measuring_is_then_read(tmp_path, monkeypatch):
    for module in (parquet_reader, arrow):
        monkeypatch.setattr(module, "MAX_BYTES", 100_000)
    chats = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}] for n in range(500)]
    columns = {"messages": chats, "source": pyarrow.array(["a", None] * 250).dictionary_encode()}
    columns["meta"] = pyarrow.array([[("key", "value")]] * 500, pyarrow.map_(pyarrow.string(), pyarrow.string()))
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=200)
    assert [row.answer for row in read_examples(tmp_path / "a.parquet").examples] == [f"a{n}" for n in range(500)]
