"""The results file: runs in JSON, small enough to commit, from which any report can be made again."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from everlearn.caller import either
from everlearn.errors import InputError
from everlearn.report.runs import Run

_KEY, _FORMAT = "everlearn_results", 1
_PERFECT_SCORE = 10_000  # in hundredths of a point
_RUN_ADAPTER = TypeAdapter(Run)


def dump(runs: Sequence[Run]) -> str:
    """Serialise the runs with one on each line, so that a diff shows which run changed."""
    lines = []
    for run in runs:
        record = asdict(run)
        for task in record["tasks"]:
            if task["row_scores"]:
                task["row_scores"] = pack_row_scores(task["row_scores"])
        lines.append(json.dumps(record, separators=(",", ":"), allow_nan=False))
    return f'{{"{_KEY}": {_FORMAT}, "runs": [\n' + ",\n".join(lines) + "\n]}\n"


def is_results_file(path: Path) -> bool:
    with path.open("rb") as file:
        return _KEY.encode() in file.read(64)


def load(path: Path) -> list[Run]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content[_KEY])
    except (ValueError, KeyError, TypeError):
        writer = either(shell="`everlearn report --out FILE.json`", python='`write_report(..., "FILE.json")`')
        raise InputError(
            f"{path} is not a results file. Give a learner's folder, a comparison's folder, "
            f"or a file written by {writer}.",
            path=str(path),
        ) from None
    if version > _FORMAT:
        message = f"{path} has format {version}, and this everlearn reads up to {_FORMAT}. Upgrade it."
        raise InputError(message, path=str(path))
    try:
        return [_parse_run(record) for record in content["runs"]]
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        detail = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else error
        raise InputError(
            f"{path} is damaged: a field is missing or wrong ({detail}). Write it again from the runs.", path=str(path)
        ) from None


def pack_row_scores(rows: Sequence[int]) -> str:
    """Compress row scores to base64 text: one bit per row if all are 0 or perfect, and otherwise two bytes."""
    values = np.array(rows, dtype="<u2")
    binary = np.isin(values, (0, _PERFECT_SCORE)).all()
    raw = (np.packbits(values > 0) if binary else values).tobytes()
    return ("bits:" if binary else "u16:") + base64.b64encode(zlib.compress(raw, 9)).decode()


def unpack_row_scores(text: str, count: int) -> list[int]:
    kind, encoded = text.split(":")
    size = {"bits": (count + 7) // 8, "u16": 2 * count}[kind]
    # The length limit stops a damaged file from filling the memory.
    raw = zlib.decompressobj().decompress(base64.b64decode(encoded), max(size, 0) + 1)
    if len(raw) != size:
        raise ValueError("row_scores")
    if kind == "u16":
        return np.frombuffer(raw, dtype="<u2").tolist()
    return (np.unpackbits(np.frombuffer(raw, dtype=np.uint8), count=count).astype(int) * _PERFECT_SCORE).tolist()


def _parse_run(record: dict[str, Any]) -> Run:
    for task in record["tasks"]:
        if task["row_scores"]:
            task["row_scores"] = unpack_row_scores(task["row_scores"], task["test_rows"])
    run = _RUN_ADAPTER.validate_json(json.dumps(record), strict=True)  # strict mode builds dataclasses only from JSON
    learned = {name for stage in run.stages for name in stage.tasks}
    score_counts = {len(row) for stage in run.stages for row in (stage.scores, stage.estimated)}
    if not learned or sorted(learned) != sorted(run.names) or score_counts != {len(run.tasks)}:
        raise ValueError("the stages do not match the tasks")
    return run
