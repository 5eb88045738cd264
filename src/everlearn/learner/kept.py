"""What a stage keeps beside its weights: test rows or where they are, a replay buffer, router probes."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from everlearn.data.own import reread_test
from everlearn.data.reading import Reading
from everlearn.data.task import Example, digest
from everlearn.errors import InputError
from everlearn.evaluation.scoring import Probes
from everlearn.learner.workbench import Workbench
from everlearn.routing import Features
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import Stage, TaskRecord, TestSource
from everlearn.training.checkpoint import save_tensors

log = logging.getLogger(__name__)

REPLAY, TESTS, PROBES = "replay.json", "tests.json", "probes.safetensors"
DESCRIPTIONS = {
    REPLAY: "TEXT: a share of each task's training rows, for replay",
    TESTS: "TEXT: test rows",
    PROBES: "a router feature for each test row",
}
Writer = Callable[[Path], None]


def examples_writer(by_task: dict[str, Sequence[Example]]) -> Writer:
    return lambda path: files.write_json(path, {name: [*map(asdict, rows)] for name, rows in by_task.items()})


def read_examples(folder: Folder, stage: Stage, name: str) -> dict[str, list[Example]]:
    if name not in stage.files:
        return {}
    by_task = json.loads(folder.stage_file(stage, name).read_bytes())
    return {
        task: [Example(**row | {"history": tuple(map(tuple, row["history"]))}) for row in rows]
        for task, rows in by_task.items()
    }


def probes_writer(probes: Probes) -> Writer:
    tensors = probes.features._asdict() | {"told": torch.tensor(probes.told, dtype=torch.double)}
    return lambda path: save_tensors(tensors, path)


def read_probes(folder: Folder, stage: Stage) -> Probes | None:
    if PROBES not in stage.files:
        return None
    tensors = load_file(folder.stage_file(stage, PROBES))
    return Probes(Features(tensors["means"], tensors["lengths"]), tensors["told"].tolist())


def test_source(folder: Folder, train: Any, test: Any, reading: Reading, size: int | None) -> TestSource | None:
    """None unless the test rows come from a file, which may still be there at the next stage."""
    source = train if test is None else test
    if not isinstance(source, str | os.PathLike) or not Path(source).exists():
        return None
    try:
        path = Path(os.path.relpath(Path(source).resolve(), folder.path.resolve())).as_posix()
    except ValueError:  # on another drive, and a learner holds no absolute path
        return None
    return TestSource(path=path, reading=asdict(reading), held_out=test is None, size=size)


def find_test(bench: Workbench, stage: Stage, record: TaskRecord) -> Sequence[Example] | None:
    """The very rows that the task was first scored on, or None."""
    name, source = record.spec.name, record.test_source
    if kept := read_examples(bench.folder, stage, TESTS):
        return kept[name]
    if source is None:
        return bench.tests.get(record.test_sha256)
    path = bench.folder.path.resolve() / source.path
    if not path.exists():
        return None
    try:
        rows = reread_test(path, Reading(**source.reading), held_out=source.held_out, test_size=source.size)
    except InputError:
        rows = []
    if digest(rows) != record.test_sha256:
        log.warning("%s has changed since %s was learned, so it is not used to score it.", path.name, name)
        return None
    return rows
