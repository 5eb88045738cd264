"""A language model's history: what each stage stores about its rows, and finding the text of old test rows again."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors.torch import load
from torch import Tensor

from everlearn.backend.history import LearnedTask, ScoredRow, scored_rows
from everlearn.components.routing import Features
from everlearn.data.options import ReadOptions
from everlearn.data.task import Example, Task, TaskSpec, digest
from everlearn.data.user_task import read_dataset
from everlearn.errors import InputError
from everlearn.store.folder import Folder
from everlearn.store.migrate.rows import recover_split, with_trimmed_copies
from everlearn.store.records import INPUTS_FILE, KEYS_FILE, PROBES_FILE, TESTS_FILE, Stage, TaskRecord, task_specs

log = logging.getLogger(__name__)

TAUGHT_SAMPLE = 50
"""How many training rows of a free-text task are scored, beside its test rows."""
_EXAMPLES = TypeAdapter(dict[str, list[Example]])


@dataclass(frozen=True)
class TestResults:
    """What a routed stage keeps of its test rows in place of their text. It is stored as probes.safetensors."""

    __test__ = False  # pytest would take it for a test class

    features: Features
    """What the router reads of each row."""
    scores: list[float]
    """Each row's score under the stage's own adapter, which never changes."""
    answers: list[str] | None
    """Each row's answer under that adapter. Only labels are stored."""

    def to_tensors(self, labels: Sequence[str] | None) -> dict[str, Tensor]:
        tensors = self.features._asdict() | {"told": torch.tensor(self.scores, dtype=torch.double)}
        if labels:
            tensors["answers"] = torch.tensor([labels.index(answer) for answer in self.answers or ()], dtype=torch.long)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], labels: Sequence[str] | None) -> "TestResults":
        answers = [labels[index] for index in tensors["answers"].tolist()] if labels and "answers" in tensors else None
        return cls(Features(tensors["means"], tensors["lengths"]), tensors["told"].tolist(), answers)


@dataclass(frozen=True)
class InputStatistics:
    """What a routed stage keeps of its training inputs, so that later routers can be solved without them."""

    scatter: Tensor
    vectors: Tensor | None = None
    """For free text, the rows' sentence vectors, as (rows, dimensions)."""
    scores: Tensor | None = None
    """The scores of the first few of those rows, under the stage's own adapter."""

    def to_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass(frozen=True, kw_only=True)
class LanguageModelTask(LearnedTask):
    """A task in one stage."""

    test_results: TestResults | None = None
    inputs: InputStatistics | None = None
    """Only a routed stage has this and `test_results`."""
    taught: Sequence[Example] = ()
    """The training rows that are to be scored, while their text is still in memory."""

    def keys_to_json(self) -> dict[str, Any]:
        """Return the task's part of rows.json. A test row also has a hash of its exact text, to be found again by."""
        record = {
            "trained": dict(sorted(self.trained.items())),
            "tested": [[row.key, row.label, _exact_hash(row.example)] for row in self.tested if row.example],
        }
        return record | ({"former_keys": sorted(self.former_keys)} if self.former_keys else {})


def read_history(
    folder: Folder, stages: Sequence[Stage], in_memory: Mapping[str, Sequence[Example]], candidates: Sequence[Example]
) -> list[LanguageModelTask]:
    """Read what each stage remembers, and look for the text of its test rows.

    That text may be stored in the stage, held `in_memory` under its hash, still in its file, or among the `candidates`.
    """
    if not stages or not folder.can_read_rows():
        return [
            LanguageModelTask(stage=stage.number, record=record, trained={}, tested=())
            for stage in stages
            for record in stage.tasks
        ]
    specs, candidates_by_hash, history = task_specs(stages).values(), _by_exact_hash(candidates), []
    for stage in stages:
        stored_keys = json.loads(folder.read(stage, KEYS_FILE)) if KEYS_FILE in stage.files else {}
        stored_tests = read_examples_file(folder, stage, TESTS_FILE)
        for record in stage.tasks:
            name, source = record.spec.name, record.test_source
            test = stored_tests.get(name) or (() if source else in_memory.get(record.test_sha256, ()))
            file_rows = [] if test else _read_test_source(folder, record, specs)
            if name in stored_keys:
                task = _from_keys(
                    stage, record, stored_keys[name], candidates_by_hash | _by_exact_hash(test or file_rows)
                )
            else:
                task = _without_keys(stage, record, test, [file_rows, candidates])
            if source and file_rows and PROBES_FILE not in stage.files and not any(row.example for row in task.tested):
                log.warning("%s has changed since %s was learned, so it cannot score it.", Path(source.path).name, name)
            if PROBES_FILE in stage.files:
                results = TestResults.from_tensors(load(folder.read(stage, PROBES_FILE)), record.spec.labels)
                task = replace(task, test_results=results)
            if INPUTS_FILE in stage.files:
                task = replace(task, inputs=InputStatistics(**load(folder.read(stage, INPUTS_FILE))))
            history.append(replace(task, replaces=stage.replaces, taught=in_memory.get(record.train_sha256, ())))
    return history


def _from_keys(
    stage: Stage, record: TaskRecord, keys: Mapping[str, Any], examples: Mapping[str, Example]
) -> LanguageModelTask:
    tested = [
        ScoredRow(stage.number, index, key, label, examples.get(exact_hash))
        for index, (key, label, exact_hash) in enumerate(keys["tested"])
    ]
    former_keys = [(key, former) for key, former in keys.get("former_keys", ())]
    return LanguageModelTask(
        stage=stage.number, record=record, trained=keys["trained"], tested=tested, former_keys=former_keys
    )


def _without_keys(
    stage: Stage, record: TaskRecord, test: Sequence[Example], sources: Sequence[Sequence[Example]]
) -> LanguageModelTask:
    """Handle a stage that stored no row hashes, such as a benchmark's. Its rows may still be found in `sources`."""
    train, recovered_test = recover_split(stage, record, sources)
    rows = Task(spec=record.spec, train=train, test=test or recovered_test, published=not train)
    task = LanguageModelTask.from_rows(stage.number, record, rows)
    return replace(task, tested=task.tested or [ScoredRow(stage.number, index) for index in range(record.test_rows)])


def _exact_hash(example: Example) -> str:
    return digest([example])[:16]


def _by_exact_hash(rows: Sequence[Example]) -> dict[str, Example]:
    return {_exact_hash(row): row for row in with_trimmed_copies(rows)}


def _read_test_source(folder: Folder, record: TaskRecord, specs: Collection[TaskSpec]) -> list[Example]:
    """Read the file that the task's test rows came from, if it is still there and readable."""
    if not (source := record.test_source) or not (path := folder.path.resolve() / source.path).exists():
        return []
    reading: dict[str, Any] = source.reading | {"answers": "labels" if record.spec.labels else "text"}
    try:
        return read_dataset(
            path, ReadOptions(**reading), [*(replace(s, joined=(), columns=()) for s in specs), record.spec]
        ).examples
    except InputError:
        return []


def read_examples_file(folder: Folder, stage: Stage, name: str) -> dict[str, list[Example]]:
    """Return, by task, the rows in one of the files of text that a stage holds if the user asked for it."""
    return _EXAMPLES.validate_json(folder.read(stage, name)) if name in stage.files else {}


def examples_file(examples_by_task: Mapping[str, Sequence[Example]]) -> bytes:
    return _EXAMPLES.dump_json(
        {name: list(rows) for name, rows in examples_by_task.items()}, exclude={"__all__": {"__all__": {"place"}}}
    )


def available_tests(history: Sequence[LearnedTask]) -> dict[str, Sequence[Example]]:
    """Return each task's test rows whose text could be found."""
    names = dict.fromkeys(task.spec.name for task in history)
    return {name: [row.example for row in scored_rows(history, name) if row.example] for name in names}
