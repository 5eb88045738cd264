"""Finding runs in the paths that a user gives."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from everlearn.errors import InputError
from everlearn.report import results
from everlearn.report.runs import CELL, Run, read_run
from everlearn.store.folder import Folder

log = logging.getLogger(__name__)

COMPARISON = "compare.json"
FINAL_RUNS = "runs"
_DEPTH = 3


def find_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Every run under `paths`, once each, even if it is given both as a folder and in a results file."""
    runs: list[Run] = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a learner's folder, a comparison's, or a results file.")
        found = results.load(path) if path.is_file() else list(_in_folder(path, _DEPTH))
        if not found:
            raise InputError(
                f"{path} holds no learner that has learned a task, and no finished cell of a comparison. "
                "Check the path, or run `everlearn learn`, `run` or `compare` first."
            )
        runs += [run for index, run in enumerate(found) if run not in runs and run not in found[:index]]
    if not runs:
        raise InputError("There is nothing to report on. Give at least one path.")
    return runs


def _in_folder(path: Path, depth: int) -> Iterator[Run]:
    if Folder(path).exists():
        if run := read_run(Folder(path)):
            yield run
    elif (path / COMPARISON).is_file():
        started = sorted(header.parent for header in path.glob(f"{FINAL_RUNS}/*/*/learner.json"))
        finished = [cell for cell in started if (cell / CELL).is_file()]
        if unfinished := len(started) - len(finished):
            log.warning("Left out of the report: %d unfinished of the runs in %s.", unfinished, path)
        for cell in finished:
            yield from _in_folder(cell, 0)
    elif depth:
        for child in sorted(path.glob("[!.]*/")):
            yield from _in_folder(child, depth - 1)
