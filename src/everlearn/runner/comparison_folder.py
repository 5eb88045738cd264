"""The output folder of `compare`: the record of its grid, and each cell's lock, result and last failure."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from everlearn.errors import InputError
from everlearn.report.runs import CELL
from everlearn.report.sources import COMPARISON, FINAL_RUNS
from everlearn.runner.grid import Grid, Order
from everlearn.store import files

_TRIALS = "tuning"
_LOCKS = ".locks"
_FORMAT = 1
# These keys change no score, so they may differ between commands that share a folder.
_UNRECORDED_KEYS = ("data", "suite_data", "score_when")


class ComparisonFolder:
    """Coordinates any number of processes that work in one folder. A cell is identified by its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.base_scores = path / "base-scores"
        self._earlier_failures = {file: _read_json_if_exists(file) for file in path.glob("failures/[!.]*.json")}

    def cell_path(self, label: str, order: Order, trial: int | None = None) -> Path:
        """Return the folder of a variant's final run, or of its tuning trial with this number."""
        name = f"{files.slug(order.name)}-seed-{order.seed}"
        if trial is None:
            return self.path / FINAL_RUNS / files.slug(label) / name
        return self.path / _TRIALS / files.slug(label) / f"{name}-trial-{trial}"

    def register(self, grid: Grid) -> dict[str, tuple[str, int]]:
        """Add the grid to the folder's record, and return the (stream name, seed) to tune each benchmark on.

        A grid that conflicts with the runs in the folder is rejected. If nothing has run, the record is replaced.
        """
        self._check_path()
        (self.path / _LOCKS).mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / _LOCKS / "record"):
            record = _grid_record(grid)
            if (self.path / COMPARISON).is_file() and self._has_learners("*"):
                record = self._merge_records(files.read_json(self.path / COMPARISON), record)
            files.write_json(self.path / COMPARISON, record)
        return {benchmark: (name, seed) for benchmark, (name, seed) in record["tuned_on"].items()}

    def _check_path(self) -> None:
        files.check_can_be_folder(self.path)
        # List the files before looking for the record. A concurrent process writes the record before any other
        # file, so in this order its files are never mistaken for foreign ones.
        existing = list(self.path.glob("[!.]*"))
        if existing and not (self.path / COMPARISON).is_file():
            message = f"{self.path} holds other files and no {COMPARISON}. Choose a new or empty folder."
            raise InputError(message, path=str(self.path))

    def _has_learners(self, label_pattern: str) -> bool:
        return any(any(self.path.glob(f"{kind}/{label_pattern}/*/learner.json")) for kind in (FINAL_RUNS, _TRIALS))

    def _merge_records(self, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """Add the new record's streams and variants to the old record. Whatever both have must be equal."""
        if not isinstance(old, dict) or old.keys() != new.keys() or old["format"] != _FORMAT:
            path = self.path / COMPARISON
            raise InputError(f"{path} is damaged, or from a newer everlearn. Choose another --out.", path=str(path))
        self._check_same(old["shared"], new["shared"], "", "Choose another --out.")
        in_both = [name for name in old["streams"] if name in new["streams"]]
        old_streams = {name: old["streams"][name] for name in in_both}
        new_streams = {name: new["streams"][name] for name in in_both}
        self._check_same(old_streams, new_streams, "the stream ", "Give it another `name`.")
        for label, variant in new["variants"].items():
            name = files.slug(label)
            if label in old["variants"] and self._has_learners(name):
                advice = f"Use another label or --out, or delete {FINAL_RUNS}/{name} and {_TRIALS}/{name} there."
                self._check_same(old["variants"][label], variant, f"{label}'s ", advice)
        return old | {
            "streams": old["streams"] | new["streams"],
            "variants": old["variants"] | new["variants"],
            "tuned_on": new["tuned_on"] | old["tuned_on"],  # a benchmark stays tuned on the order that came first
        }

    def _check_same(self, old: dict[str, Any], new: dict[str, Any], key_prefix: str, advice: str) -> None:
        for key in old | new:
            if old.get(key) != new.get(key):
                raise InputError(
                    f"{self.path} holds a different comparison: {key_prefix}{key} is "
                    f"{json.dumps(old.get(key))} there and {json.dumps(new.get(key))} here. {advice}",
                    path=str(self.path),
                )

    @contextmanager
    def claim(self, cell: Path) -> Iterator[bool]:
        """Try to lock the cell, and yield whether that worked. A killed process releases its locks."""
        lock = FileLock(self.path / _LOCKS / self._cell_name(cell))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    def result(self, cell: Path) -> dict[str, Any] | None:
        """Return the cell's result, or None if it has not finished."""
        return _read_json_if_exists(cell / CELL)

    def finish(self, cell: Path, result: dict[str, Any]) -> None:
        files.write_json(cell / CELL, result)
        self._failure_path(cell).unlink(missing_ok=True)

    def fail(self, cell: Path, message: str, traceback: str) -> None:
        # "attempt" makes this record differ from an earlier failure with the same message. See `failure`.
        record = {"error": message, "traceback": traceback.splitlines(), "attempt": uuid4().hex}
        files.write_json(self._failure_path(cell), record)

    def failure(self, cell: Path) -> str | None:
        """Return the error message if the cell has failed, in any process, since this process started.

        Older failures are ignored, so that a new command retries them.
        """
        path = self._failure_path(cell)
        record = _read_json_if_exists(path)
        return record["error"] if record and record != self._earlier_failures.get(path) else None

    def _failure_path(self, cell: Path) -> Path:
        return self.path / "failures" / f"{self._cell_name(cell)}.json"

    def _cell_name(self, cell: Path) -> str:
        return "+".join(cell.relative_to(self.path).parts[1:])


def _read_json_if_exists(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(f"{path} is not valid JSON. Delete it and run the same command.", path=str(path)) from None


def _grid_record(grid: Grid) -> dict[str, Any]:
    """Return the content of compare.json for this grid."""
    shared = {key: value for key, value in grid.shared.items() if key not in _UNRECORDED_KEYS}
    tuned_on: dict[str, Order] = {}
    if grid.trials:
        for order in grid.orders:
            tuned_on.setdefault(order.benchmark, grid.tune_on or order)
    record = {
        "format": _FORMAT,
        "shared": shared | {"trials": grid.trials, "tune_on": grid.tune_on.name if grid.tune_on else None},
        "streams": {order.name: order.tasks for order in grid.orders},
        "variants": {
            variant.label: asdict(variant) | {"anchor": files.sha256_of(variant.anchor) if variant.anchor else None}
            for variant in grid.variants
        },
        "tuned_on": {benchmark: (order.name, order.seed) for benchmark, order in tuned_on.items()},
    }
    return json.loads(json.dumps(record))  # tuples become lists, to compare equal with a stored record
