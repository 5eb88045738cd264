"""Finds the runs in the paths that a user gives."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from everlearn.data.phrases import counted
from everlearn.errors import InputError
from everlearn.report import results
from everlearn.report.runs import CELL, Run, read_run
from everlearn.store.folder import Folder

log = logging.getLogger(__name__)

COMPARISON = "compare.json"  # marks a folder that `compare` wrote
FINAL_RUNS = "runs"  # its subfolder for the runs that are not tuning trials
_MAX_DEPTH = 3


def find_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Return every run under `paths`. A run that appears both as a folder and in a results file is returned once."""
    runs: list[Run] = []
    for path in map(Path, paths):
        if not path.exists():
            message = f"{path} does not exist. Give a learner's folder, a comparison's folder, or a results file."
            raise InputError(message, path=str(path))
        new_runs = results.load(path) if path.is_file() else list(_runs_in_folder(path, _MAX_DEPTH))
        if not new_runs:
            raise InputError(
                f"{path} holds no learner that has learned a task, and no finished run of a comparison.",
                path=str(path),
            )
        for run in new_runs:
            if run not in runs:
                runs.append(run)
    if not runs:
        raise InputError("There is nothing to report on. Give at least one path.", argument="paths")
    return runs


def _runs_in_folder(path: Path, depth: int) -> Iterator[Run]:
    if Folder(path).exists():
        if run := read_run(Folder(path)):
            yield run
    elif (path / COMPARISON).is_file():
        started = sorted(config_file.parent for config_file in path.glob(f"{FINAL_RUNS}/*/*/learner.json"))
        finished = [cell for cell in started if (cell / CELL).is_file()]
        if unfinished := len(started) - len(finished):
            log.warning("The report leaves out %s in %s.", counted(unfinished, "unfinished run"), path)
        for cell in finished:
            yield from _runs_in_folder(cell, 0)
    elif depth:
        for child in sorted(path.glob("[!.]*/")):
            yield from _runs_in_folder(child, depth - 1)
