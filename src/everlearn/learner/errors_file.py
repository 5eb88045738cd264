"""The file that `evaluate --errors` writes. Users correct labels in it, so an edited one is never replaced."""

import csv
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from everlearn.console import csv_cell
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.store import files

_COLUMNS = ("text", "label", "prediction", "confidence", "abstained")


def check_replaceable(path: Path) -> None:
    """Refuse a file unless it is empty, or exactly as an earlier `evaluate` wrote it."""
    if path.exists() and path.stat().st_size and files.sha256_of(path).encode() not in _recorded_hashes(path):
        raise InputError(
            f"--errors would replace {path}, which is in use: it has been edited, or `evaluate` has no record of "
            "writing it. Choose a new file, or delete this one."
        )


def write(path: Path, wrong: Sequence[tuple[Example, str, Mapping[str, Any]]]) -> None:
    """The most confident mistakes come first, since those rows are the likeliest to be wrongly labelled."""
    ordered = sorted(wrong, key=lambda mistake: -(mistake[2]["confidence"] or 0))
    rows = [(row.prompt, row.answer, answer, given["confidence"], given["abstained"]) for row, answer, given in ordered]
    content = _encoded(rows, as_csv=path.suffix.lower() == ".csv")
    check_replaceable(path)  # again, since the user may have saved it while the rows were scored
    # The record lists the old content too, so that the command can be repeated after a crash between the two writes.
    hashes = [hashlib.sha256(content).hexdigest(), *([files.sha256_of(path)] if path.exists() else [])]
    for target, data in ((_record_of(path), "\n".join(hashes).encode()), (path, content)):
        with files.replacing(target) as draft:
            draft.write_bytes(data)


def _encoded(rows: Sequence[tuple[Any, ...]], as_csv: bool) -> bytes:
    if not as_csv:
        return "".join(json.dumps(dict(zip(_COLUMNS, row, strict=True))) + "\n" for row in rows).encode()
    table = io.StringIO(newline="")
    csv.writer(table).writerows([_COLUMNS, *([*map(csv_cell, row[:3]), *row[3:]] for row in rows)])
    return table.getvalue().encode("utf-8-sig")  # Excel reads a CSV file as UTF-8 only after a byte order mark


def _record_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _recorded_hashes(path: Path) -> list[bytes]:
    return _record_of(path).read_bytes().split() if _record_of(path).is_file() else []
