"""CPU time and peak memory with which `everlearn check` refuses small files that unpack past a limit. Linux only.

Run, with the `dev` extra installed: python benchmarks/limits.py FOLDER [NAME ...]
The files are written to FOLDER, and reused if they are there.
"""

import bz2
import gzip
import io
import lzma
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

MEASURED = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from everlearn.cli import main
status = main(["check", sys.argv[1], "--json"])
print(status, time.process_time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
HEADER, LONG_ROW = b"text,label\n", b"word " * 200 + b",x\n"
# A file's start, the piece that is repeated, and the megabytes of repeats.
TEXTS = {
    "objects.json.gz": (b"[", b"{},", 300),
    "objects.json.bz2": (b"[", b"{},", 30),
    "objects.json.xz": (b"[", b"{},", 300),
    "numbers.json.gz": (b"[", b"0,", 300),
    "texts.json.gz": (b"[", b'"a",', 300),
    "wrapped.json.gz": (b'{"data":[', b"[],", 300),
    "deep.json.gz": (b"", b"[", 300),
    "nested-objects.json.gz": (b"[[[", b"{},", 300),
    "nested-numbers.json.gz": (b"[[[", b"0,", 300),
    "keys.json.gz": (b"{", b'"a":0,', 300),
    "long-text.json.gz": (b'["', b"a", 490),
    "utf16.json.gz": ("[".encode("utf-16"), "{},".encode("utf-16-le"), 300),
    "spaces.json.bz2": (b"[", b" ", 600),
    "records.jsonl.gz": (b"", b'{"text": "a", "label": "x"}\n', 490),
    "numbers.jsonl.gz": (b"", b"0\n", 300),
    "rows.csv.gz": (HEADER, b"a,x\n", 490),
    "quoted.csv.gz": (HEADER, b'"a\nb",x\n', 490),
    "columns.csv.gz": (b"", b"a,", 90),
    "cells.csv.gz": (b"", b"a," * 999 + b"a\n", 490),
    "long-text.csv.gz": (HEADER + b'"', b"a\n", 490),
    "bytes.csv.gz": (HEADER, LONG_ROW, 600),
    "bytes.csv.xz": (HEADER, LONG_ROW, 600),
    "bytes.csv.bz2": (HEADER, LONG_ROW, 600),
    "fasttext.txt.gz": (b"", b"__label__x a\n", 490),
    "examples.yml.gz": (b"nlu:\n- intent: a\n  examples: |\n", b"    - a\n", 490),
    "values.yml.gz": (b"nlu: [", b"a,", 3),
    "deep.yml.gz": (b"nlu: ", b"[", 3),
    "aliases.yml.gz": (b"nlu:\n- &a\n  intent: a\n  examples: |\n" + b"    - a\n" * 1000, b"- *a\n", 1),
}
SHEETS = {
    "rows.xlsx": (b"", b"<row><c><v>1</v></c></row>", 400),
    "columns.xlsx": (b"<row>", b"<c><v>1</v></c>", 400),
    "far-cell.xlsx": (b'<row><c r="XFD1000000"><v>1</v></c></row><row>', b'<c r="A1"><v>1</v></c>', 400),
    "long-text.xlsx": (b'<row><c t="str"><v>', b"a", 400),
    "bytes.xlsx": (b"", b" ", 600),
}


def repeated(start: bytes, piece: bytes, megabytes: int) -> Iterator[bytes]:
    yield start
    yield from [piece * (1_000_000 // len(piece))] * megabytes


def write_text(path: Path, pieces: Iterable[bytes]) -> None:
    if path.suffix == ".bz2":  # as streams end to end, because it packs repeats very slowly
        pieces = list(pieces)
        packed = {piece: bz2.compress(piece) for piece in set(pieces)}
        path.write_bytes(b"".join(packed[piece] for piece in pieces))
        return
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else lzma.open(path, "wb", preset=0) as file:
        file.writelines(pieces)


def write_sheet(path: Path, pieces: Iterable[bytes]) -> None:
    import openpyxl

    openpyxl.Workbook().save(empty := io.BytesIO())
    sheet = "xl/worksheets/sheet1.xml"
    with zipfile.ZipFile(empty) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name in set(old.namelist()) - {sheet}:
            new.writestr(name, old.read(name))
        with new.open(sheet, "w") as file:
            file.write(b"<worksheet><sheetData>")
            file.writelines(pieces)


def write_parquet(path: Path) -> None:
    import numpy
    import pyarrow
    from pyarrow import parquet

    def repeats(length: int, count: int) -> pyarrow.Array:
        return pyarrow.DictionaryArray.from_arrays(numpy.zeros(count, "int32"), ["a" * length])

    columns: dict[str, Callable[[], pyarrow.Array]] = {
        "rows": lambda: repeats(1, 3_000_000),
        "repeats": lambda: repeats(300, 2_000_000),
        "long-repeats": lambda: repeats(900_000, 5000),
        "lists": lambda: pyarrow.ListArray.from_arrays([0, 60_000_000], numpy.zeros(60_000_000, "int8")),
        "listed-repeats": lambda: pyarrow.ListArray.from_arrays([0, 5000], repeats(900_000, 5000)),
    }
    parquet.write_table(pyarrow.table({"text": columns[path.stem]()}), path, store_schema=False)


def write(path: Path) -> None:
    if path.name in TEXTS:
        write_text(path, repeated(*TEXTS[path.name]))
    elif path.name in SHEETS:
        write_sheet(path, repeated(*SHEETS[path.name]))
    else:
        write_parquet(path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    tables = [f"{name}.parquet" for name in ("rows", "repeats", "long-repeats", "lists", "listed-repeats")]
    print("| File | CPU, s | Peak, MB | Message |\n|---|--:|--:|---|")
    for name in sys.argv[2:] or [*TEXTS, *SHEETS, *tables]:
        if not (path := folder / name).exists():
            write(path)
        done = subprocess.run([sys.executable, "-c", MEASURED, path], capture_output=True, text=True, check=True)
        status, seconds, kibibytes = done.stdout.split()[-3:]
        message = done.stderr.partition(f"{name}: ")[2][:60].strip() if status == "2" else "NOT REFUSED"
        print(f"| {name} | {float(seconds):.2f} | {int(kibibytes) * 1024 / 1e6:.0f} | {message} |", flush=True)
