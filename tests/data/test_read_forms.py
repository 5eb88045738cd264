"""Every form of the same data reads the same."""

import csv
import io
import json

import datasets
import openpyxl
import pandas
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples, read_records
from everlearn.data.task import Example
from everlearn.errors import InputError

ROWS = [
    ("I was charged twice, why?", "billing"),
    ('The "express" parcel; it is late', "None"),
    ("Café crème\nsecond line", "NA"),
    ("refund 12.50 € please", "1"),
    ("thanks", "billing"),
]
EXPECTED = [Example(*row) for row in ROWS]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("text", "label"), separator=",", **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def json_lines(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


CSV = delimited()
FORMS = {
    "clean.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "cr-cr-lf.csv": CSV.replace("\n", "\r\r\n"),
    "no-last-newline.csv": CSV.rstrip(),
    "ctrl-z.csv": CSV + "\x1a",
    "fenced.csv": f"```csv\n{CSV}```\n",
    **{f"separator-{ord(one)}.csv": delimited(separator=one) for one in ";\t|:^~ \x1f"},
    "hint.csv": "sep=@\n" + delimited(separator="@"),
    "title.csv": "Ticket category export, March\n\n" + delimited(separator=";"),
    "padded-title.csv": "Tickets,\n,\n" + CSV,
    "header-case.csv": delimited(header=(" Text ", "LABEL ")),
    "swapped.csv": delimited([row[::-1] for row in ROWS], ("Category", "Ticket Text")),
    "index.csv": pandas.DataFrame(RECORDS).to_csv(),
    "trailing-separator.csv": delimited([(*row, "") for row in ROWS], ("text", "label", "")),
    "spaces.csv": delimited([(f" {text}\xa0", f"\u200b{label} ") for text, label in ROWS]),
    "no-break-spaces.csv": CSV.replace(" ", "\xa0"),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "blank-rows.csv": "\n" + delimited([ROWS[0], (), ("", " "), *ROWS[1:], ("", "")]),
    "joined.csv": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    **{f"{name}.csv": CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    **{f"unmarked-{name}.csv": CSV.encode(name) for name in ("utf-16-le", "utf-16-be")},
    "excel-unicode.txt": delimited(separator="\t").replace("\n", "\r\n").encode("utf-16"),
    "list.json": json.dumps(RECORDS, indent=2),
    "utf-16.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 2, "description": "March", "data": RECORDS}),
    "splits.json": json.dumps({"test": RECORDS[:1], "train": RECORDS}),
    "lists.json": json.dumps({"text": [row[0] for row in ROWS], "label": [row[1] for row in ROWS]}),
    **{
        f"pandas-{orient}.json": pandas.DataFrame(RECORDS).to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "grid.json": json.dumps([("text", "label"), *ROWS]),
    "lines.jsonl": json_lines().replace("\n", "\r\n\r\n"),
    "lines.json": json_lines(),
    "list.jsonl": json.dumps(RECORDS),
    "no-suffix": json_lines(),
    "mixed-keys.jsonl": json_lines(RECORDS[:2] + [{"Label": b, " TEXT": a} for a, b in ROWS[2:]]),
}


@pytest.mark.parametrize("name", FORMS)
def test_text_forms_read_as_the_clean_file(tmp_path, name):
    form = FORMS[name]
    (tmp_path / name).write_bytes(form if isinstance(form, bytes) else form.encode())
    data = read_examples(tmp_path / name)
    assert (data.examples, data.skipped) == (EXPECTED, 0)
    assert list(data.labels.items()) == [("1", 1), ("NA", 1), ("None", 1), ("billing", 2)]


@pytest.mark.parametrize(
    ("written", "read"), [([1, 2], ["1", "2"]), ([1.0, 2.0], ["1", "2"]), ([True, False], ["true", "false"])]
)
def test_typed_labels_read_alike_in_every_format(tmp_path, written, read):
    frame = pandas.DataFrame({"text": ["a\r\nb", "c"], "label": written})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.json")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1, index=False)
    numpy_cells = [{"text": frame.text[n], "label": frame.label[n]} for n in range(2)]
    in_memory = [frame, frame.astype("category"), numpy_cells, datasets.Dataset.from_pandas(frame)]
    for source in [*tmp_path.iterdir(), *in_memory]:
        assert read_examples(source).examples == [Example("a\nb", read[0]), Example("c", read[1])], source


def test_missing_values_are_skipped_in_every_format(tmp_path):
    frame = pandas.DataFrame({"text": ["a", "b", None], "label": pandas.array([1, None, 2], dtype="Int64")})
    frame.to_parquet(tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", one=[("text", "label"), ("a", 1), ("b", "#N/A"), (None, 2)])
    (tmp_path / "a.csv").write_text("text,label\na,1.0\nb,#N/A\n,2.0\n")
    (tmp_path / "a.jsonl").write_text('{"text":"a","label":1}\n{"text":"b","label":NaN}\n{"label":2}')
    for source in [*tmp_path.iterdir(), frame]:
        data = read_examples(source)
        assert (data.examples, data.skipped) == ([Example("a", "1")], 2), source


def test_class_labels_are_read_by_name(tmp_path):
    kinds = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    whole = datasets.Dataset.from_dict({"text": ["x", "a", "b", "c"], "label": [0, 1, 0, -1]}, kinds)
    dataset = whole.select([1, 2, 3])
    dataset.to_parquet(tmp_path / "a.parquet")
    splits = datasets.DatasetDict(test=whole, train=dataset)
    splits.save_to_disk(tmp_path / "saved")
    for source in (dataset, dataset.with_format("numpy"), splits, *tmp_path.iterdir()):
        data = read_examples(source)
        assert (data.examples, data.skipped) == ([Example("a", "yes"), Example("b", "no")], 1), source
    assert len(read_examples(tmp_path / "saved", ReadOptions(split="test")).examples) == 3
    with pytest.raises(InputError, match="Did you mean 'test'"):
        read_examples(splits, ReadOptions(split="tset"))


def test_hf_address_with_a_configuration(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "repository").mkdir()
    (folder / "a.jsonl").write_text(json_lines(RECORDS[:1]))
    (folder / "b.jsonl").write_text(json_lines())
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert read_examples(f"hf:{folder}:b").examples == EXPECTED
    with pytest.raises(InputError, match="could not be loaded.*'a', 'b'"):
        read_examples(f"hf:{folder}:c")


def test_sheets(tmp_path):
    rows = [("Tickets",), (), ("text", "label"), *ROWS, ("lacks a label",)]
    data = read_examples(workbook(tmp_path / "a.xlsx", About=[("Exported in March",)], Empty=[], Data=rows))
    assert (data.examples, data.details["sheet"]) == (EXPECTED, "Data")
    assert "Skipped row 9: no answer." in data.notes
    both = workbook(tmp_path / "b.xlsx", March=rows[:4], April=rows)
    with pytest.raises(InputError, match="'March', 'April'. Choose one with `sheet`"):
        read_examples(both)
    for sheet in ("april", "2"):
        assert read_examples(both, ReadOptions(sheet=sheet)).examples == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        ("cp1250", [("Paczka nie dotarła", "wysyłka"), ("Proszę o fakturę", "płatność"), ("Oddaję buty", "zwrot")]),
        ("cp1250", [("A csomag nem érkezett meg, késő és hűtő", "szállítás")]),
        ("cp1251", [("Где моя посылка?", "доставка")]),
        ("cp1254", [("Siparişim gelmedi, ödeme başarısız", "kargo")]),
        ("cp1250", [("Kde je můj balíček?", "doprava"), ("Děkuji za odpověď", "přihlášení")]),
        ("cp1252", [("Très déçu, où est le reçu ?", "problème"), ("J'ai été débité deux fois", "facture")]),
        ("cp1252", [("Die Größe paßt nicht", "Rückgabe"), ("Nur 5 m³h", "Zähler")]),
        ("cp1252", [("Não recebi o cartão", "cobrança")]),
        ("cp1252", [("hola¿dónde está?", "envío"), ("mañana", "otro")]),
        ("cp1252", [("It cost £20", "billing")]),
    ],
)
def test_short_files_in_windows_encodings(tmp_path, encoding, rows):
    (tmp_path / "a.csv").write_bytes(delimited(rows).encode(encoding))
    data = read_examples(tmp_path / "a.csv")
    assert (data.examples, data.details["encoding"]) == ([Example(*row) for row in rows], encoding)


def test_tsv_written_without_quoting(tmp_path):
    for texts in (['"Great" film', "bad"], ['"opens', "between", 'closes"']):
        (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
        assert [example.text for example in read_examples(tmp_path / "a.tsv").examples] == texts


def test_read_records_changes_nothing(tmp_path):
    records = [{"Text": " a\r\n", "n": 1.0, "deep": {"x": [None]}}, {"other": True}]
    for text in (json.dumps(records), json_lines(records)):
        (tmp_path / "a.json").write_text(text, encoding="utf-8-sig")
        assert read_records(tmp_path / "a.json") == records


cells = st.text("ab é€,;|\t\n\"'\\{[", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=6),
    separator=st.sampled_from(",;|\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, separator, encoding, line_end):
    # In TSV, a quoted cell with tabs and line breaks can also be read as rows that have no quoting.
    written = "".join(map("".join, rows))
    assume(not (separator == "\t" and "\t" in written and "\n" in written))
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(delimited(rows, separator=separator).replace("\n", line_end).encode(encoding))
    try:
        assert read_examples(path, ReadOptions(answers="text")).examples == [Example(*row) for row in rows]
    except InputError as error:  # such a cell is also what two stray quotes make of whole rows
        assert "opens a cell on line" in str(error)
        assert any(separator in cell and "\n" in cell for row in rows for cell in row)


@pytest.mark.parametrize("rule", ["|---|---|", "| :--- | ---: |"])
def test_the_line_under_a_markdown_header_is_no_row(tmp_path, rule):
    (path := tmp_path / "table.md").write_text(f"| text | label |\n{rule}\n| a b | x |\n| c d | y |\n| e f | x |\n")
    assert [(row.text, row.answer) for row in read_examples(path).examples] == [
        ("a b", "x"),
        ("c d", "y"),
        ("e f", "x"),
    ]
