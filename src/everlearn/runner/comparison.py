"""A comparison's folder, which any number of processes may work in at once."""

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

TRIALS = "tuning"
_LOCKS, _FORMAT = ".locks", 1
_FREE = ("data", "suite_data", "score_when")  # they change no figure, so they may differ from one command to the next


class Comparison:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.base_scores = path / "base-scores"
        self._earlier_failures = {file: _read(file) for file in path.glob("failures/[!.]*.json")}

    def cell(self, kind: str, label: str, order: Order, trial: int | None = None) -> Path:
        name = f"{files.slug(order.name)}-seed-{order.seed}" + (f"-trial-{trial}" if trial else "")
        return self.path / kind / files.slug(label) / name

    def register(self, grid: Grid) -> dict[str, tuple[str, int]]:
        """Add the grid to the folder's record, or refuse it. By benchmark, the stream and seed to tune on."""
        self._check_place()
        (self.path / _LOCKS).mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / _LOCKS / "record"):
            record = _record(grid)
            if (self.path / COMPARISON).is_file() and self._has_learners("*"):
                record = self._merged(files.read_json(self.path / COMPARISON), record)
            files.write_json(self.path / COMPARISON, record)
        return {benchmark: (name, seed) for benchmark, (name, seed) in record["tuned_on"].items()}

    def _check_place(self) -> None:
        files.check_can_be_folder(self.path)
        # Listed before the record is looked for, since a process beside this one writes the record first.
        others = list(self.path.glob("[!.]*"))
        if others and not (self.path / COMPARISON).is_file():
            raise InputError(f"{self.path} holds other files and no {COMPARISON}. Choose a new or empty folder.")

    def _has_learners(self, label: str) -> bool:
        return any(any(self.path.glob(f"{kind}/{label}/*/learner.json")) for kind in (FINAL_RUNS, TRIALS))

    def _merged(self, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(old, dict) or old.keys() != new.keys() or old["format"] != _FORMAT:
            raise InputError(f"{self.path / COMPARISON} is damaged, or from a newer everlearn. Choose another --out.")
        self._check_same(old["shared"], new["shared"], "", "Choose another --out.")
        streams = old["streams"] | new["streams"]
        self._check_same(streams | old["streams"], streams, "the stream ", "Give it another `name`.")
        for label, variant in new["variants"].items():
            name = files.slug(label)
            if label in old["variants"] and self._has_learners(name):
                way_out = f"Use another label or --out, or delete {FINAL_RUNS}/{name} and {TRIALS}/{name} there."
                self._check_same(old["variants"][label], variant, f"{label}'s ", way_out)
        added = {key: old[key] | new[key] for key in ("streams", "variants")}
        return old | added | {"tuned_on": new["tuned_on"] | old["tuned_on"]}

    def _check_same(self, old: dict[str, Any], new: dict[str, Any], whose: str, way_out: str) -> None:
        for key in old | new:
            if old.get(key) != new.get(key):
                raise InputError(
                    f"{self.path} holds a different comparison: {whose}{key} is "
                    f"{json.dumps(old.get(key))} there and {json.dumps(new.get(key))} here. {way_out}"
                )

    @contextmanager
    def claim(self, cell: Path) -> Iterator[bool]:
        """Whether this process got the cell. A claim dies with its process, so a killed one blocks nobody."""
        lock = FileLock(self.path / _LOCKS / self._name(cell))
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
        """None until the cell is finished."""
        return _read(cell / CELL)

    def finish(self, cell: Path, result: dict[str, Any]) -> None:
        files.write_json(cell / CELL, result)
        self.failure_path(cell).unlink(missing_ok=True)

    def fail(self, cell: Path, message: str, traceback: str) -> None:
        record = {"error": message, "traceback": traceback.splitlines(), "attempt": uuid4().hex}
        files.write_json(self.failure_path(cell), record)

    def failure(self, cell: Path) -> str | None:
        """Why the cell failed, in any process, since this one started. An earlier failure is tried again."""
        path = self.failure_path(cell)
        record = _read(path)
        return record["error"] if record and record != self._earlier_failures.get(path) else None

    def failure_path(self, cell: Path) -> Path:
        return self.path / "failures" / f"{self._name(cell)}.json"

    def _name(self, cell: Path) -> str:
        return "+".join(cell.relative_to(self.path).parts[1:])


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(f"{path} is not valid JSON. Delete it and run the same command.") from None


def _record(grid: Grid) -> dict[str, Any]:
    shared = {key: value for key, value in grid.shared.items() if key not in _FREE}
    tuned_on = {order.benchmark: grid.tune_on or order for order in reversed(grid.orders) if grid.trials}
    record = {
        "format": _FORMAT,
        "shared": shared | {"trials": grid.trials, "tune_on": grid.tune_on and grid.tune_on.name},
        "streams": {order.name: order.tasks for order in grid.orders},
        "variants": {
            variant.label: asdict(variant) | {"anchor": variant.anchor and files.sha256_of(variant.anchor)}
            for variant in grid.variants
        },
        "tuned_on": {benchmark: (order.name, order.seed) for benchmark, order in tuned_on.items()},
    }
    return json.loads(json.dumps(record))
