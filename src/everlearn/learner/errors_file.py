"""The file of mistakes that `evaluate` writes on request. Users correct labels in it, so an edited one is kept."""

import csv
import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everlearn.caller import argument
from everlearn.console import csv_cell
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.results import Prediction
from everlearn.store import files

_COLUMNS = ("text", "label", "prediction", "confidence", "abstained")


def check_destination(path: Path, scored: Any, learner: Path) -> None:
    """Raise unless the mistakes can be written to `path` without harming the `scored` file, the learner or an edit."""
    resolved = path.resolve()
    if resolved.suffix.lower() not in (".csv", ".jsonl") or resolved.is_dir():
        raise InputError(
            f"{argument('errors')} takes a file that ends in .csv or .jsonl, not {path}.", argument="errors"
        )
    files.check_can_be_folder(resolved.parent)
    is_scored_file = isinstance(scored, str | Path) and Path(scored).resolve() == resolved
    if is_scored_file or resolved.is_relative_to(learner.resolve()):
        raise InputError(
            f"{argument('errors')} would write into {path}, which is in use. Choose a new file.", argument="errors"
        )
    _check_replaceable(path)


def _check_replaceable(path: Path) -> None:
    """Raise unless the file is missing, empty, or exactly as an earlier `evaluate` wrote it."""
    record = _record_path(path)
    recorded_hashes = record.read_bytes().split() if record.is_file() else []
    if path.exists() and path.stat().st_size and files.sha256_of(path).encode() not in recorded_hashes:
        raise InputError(
            f"{argument('errors')} would replace {path}, which is in use: it has been edited, or `evaluate` has no "
            "record of writing it. Choose a new file, or delete this one.",
            argument="errors",
        )


def write(path: Path, mistakes: Sequence[tuple[Example, str, Prediction]]) -> None:
    """Write each example with the answer that it got. Confident mistakes come first, as likely wrong labels."""
    rows = [
        (example.prompt, example.answer, answer, prediction["confidence"], prediction["abstained"])
        for example, answer, prediction in sorted(mistakes, key=lambda mistake: -(mistake[2]["confidence"] or 0))
    ]
    content = _encode(rows, as_csv=path.suffix.lower() == ".csv")
    _check_replaceable(path)  # again, since the user may have saved it while the rows were scored
    # The record lists the old content too, so that the command can be repeated after a crash between the two writes.
    hashes = [hashlib.sha256(content).hexdigest(), *([files.sha256_of(path)] if path.exists() else [])]
    for target, data in ((_record_path(path), "\n".join(hashes).encode()), (path, content)):
        with files.replacing(target) as draft:
            draft.write_bytes(data)


def _encode(rows: Sequence[tuple[Any, ...]], as_csv: bool) -> bytes:
    if not as_csv:
        return "".join(json.dumps(dict(zip(_COLUMNS, row, strict=True))) + "\n" for row in rows).encode()
    table = io.StringIO(newline="")
    csv.writer(table).writerows([_COLUMNS, *([*map(csv_cell, row[:3]), *row[3:]] for row in rows)])
    return table.getvalue().encode("utf-8-sig")  # Excel reads a CSV file as UTF-8 only after a byte order mark


def _record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")
