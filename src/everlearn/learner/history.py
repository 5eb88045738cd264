"""What the stages remember of their rows, and which of those rows can still be found."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.torch import load
from torch import Tensor

from everlearn.components.routing import Features
from everlearn.data.keys import key_of, reply_keys
from everlearn.data.options import ReadOptions
from everlearn.data.splits import KnownRows, held_out_count
from everlearn.data.task import TEXT_RULE, Example, Task, TaskSpec, digest, hold_out, label_set, sample
from everlearn.data.user_task import TaskRows, read_dataset
from everlearn.errors import InputError
from everlearn.learner.heads.ledger import LearnedRow, Ledger
from everlearn.store.folder import Folder
from everlearn.store.migrate.rows import translate_keys
from everlearn.store.migrate.text import text_rules
from everlearn.store.records import INPUTS, KEYS, PROBES, REPLAY, TESTS, Stage, TaskRecord, TestSource, task_specs

log = logging.getLogger(__name__)

_EXAMPLES = TypeAdapter(dict[str, list[Example]])


@dataclass(frozen=True)
class ScoredRow:
    """A test row. Its key and label are None for a benchmark, and where format 1 did not record them."""

    stage: int
    index: int
    key: str | None = None
    label: str | None = None
    """Empty for free text."""
    example: Example | None = None
    """None once its text is gone."""


@dataclass(frozen=True)
class Probes:
    """What a routed stage keeps of its test rows, in place of their text."""

    features: Features
    scores: list[float]
    answers: list[str] | None
    """Under the stage's own adapter, which never changes. Only labels are kept as answers."""


@dataclass(frozen=True)
class Inputs:
    """What a routed stage keeps in private of the rows that it was taught, to solve later routers from."""

    scatter: Tensor
    vectors: Tensor | None = None  # (rows, dimensions), for free text
    scores: Tensor | None = None
    """Of the first of those rows, under the stage's own adapter."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass(frozen=True, kw_only=True)
class LearnedTask:
    """One task in one stage."""

    stage: int
    record: TaskRecord
    trained: Mapping[str, str]
    """Each training row's label, by its key."""
    tested: Sequence[ScoredRow]
    replaces: Mapping[int, Sequence[str]] = field(default_factory=dict)
    probes: Probes | None = None
    inputs: Inputs | None = None
    ledger: Ledger | None = None
    former_keys: Collection[tuple[str, str]] = ()
    """As `Task.former_keys`."""

    @property
    def rows(self) -> Ledger:
        """Of a stage that has a head."""
        assert self.ledger is not None
        return self.ledger

    @property
    def all_learned(self) -> Mapping[str, str]:
        """As `trained`, with the held-out rows that were learned after they had been scored."""
        if self.ledger is None:
            return self.labels if self.record.test_learned else self.trained
        return {row.key: _answer(self.spec, row.labels) for row in self.ledger.learned.values()}

    @property
    def spec(self) -> TaskSpec:
        return self.record.spec

    @property
    def answers(self) -> Collection[str]:
        """That its rows have: labels, sets of them, or the empty one of free text."""
        return set(self.labels.values()) if self.spec.multilabel else self.spec.labels or [""]

    @property
    def labels(self) -> dict[str, str]:
        """Of all its rows, by key."""
        return self.with_former_keys({row.key: row.label or "" for row in self.tested if row.key} | dict(self.trained))

    def with_former_keys(self, labels: Mapping[str, str]) -> dict[str, str]:
        """Some of its rows' `labels`, also under the keys that older stages know those rows by."""
        return {former: labels[key] for key, former in self.former_keys if key in labels} | dict(labels)


def live_rows(history: Sequence[LearnedTask]) -> dict[str, dict[str, LearnedRow]]:
    """By task and id, each row that is in a head's sums, with its newest labels."""
    rows: dict[str, dict[str, LearnedRow]] = defaultdict(dict)
    for taught in history:
        for id in taught.rows.retired:
            rows[taught.spec.name].pop(id, None)
        rows[taught.spec.name].update(taught.rows.learned)
    return rows


def taught_now(number: int, record: TaskRecord, task: Task) -> LearnedTask:
    spec = replace(record.spec, text_rule=TEXT_RULE)
    record = replace(record, spec=spec)
    if task.published:
        rows = [ScoredRow(number, index, example=row) for index, row in enumerate(task.test)]
        return LearnedTask(stage=number, record=record, trained={}, tested=rows)
    trained = {key: spec.label_of(row) for row in task.train for key in reply_keys(row, spec)}
    rows = [
        ScoredRow(number, index, key_of(row, spec.numbers), spec.label_of(row), row)
        for index, row in enumerate(task.test)
    ]
    return LearnedTask(stage=number, record=record, trained=trained, tested=rows, former_keys=task.former_keys)


def with_ledger(taught: LearnedTask, ledger: Ledger) -> LearnedTask:
    """All else about its rows follows from the ledger."""
    spec, keys = taught.spec, {row.key for row in ledger.tested}
    labels = tuple(sorted({label for row in ledger.learned.values() for label in row.labels}))
    record = replace(
        taught.record, spec=replace(spec, labels=labels), train_rows=len(ledger.learned), test_rows=len(ledger.tested)
    )
    trained = {row.key: _answer(spec, row.labels) for row in ledger.learned.values() if row.key not in keys}
    tested = [ScoredRow(taught.stage, i, row.key, _answer(spec, row.labels)) for i, row in enumerate(ledger.tested)]
    return replace(taught, record=record, trained=trained, tested=tested, ledger=ledger, former_keys=ledger.former_keys)


def _answer(spec: TaskSpec, labels: Sequence[str]) -> str:
    return label_set(labels) if spec.multilabel else min(labels, default="")


def keys_record(taught: LearnedTask) -> dict[str, Any]:
    """A task's part of rows.json. A test row also has a hash of its exact text, to be found again by."""
    return {
        "trained": dict(sorted(taught.trained.items())),
        "tested": [[row.key, row.label, _exact(row.example)] for row in taught.tested if row.example],
    } | ({"former_keys": sorted(taught.former_keys)} if taught.former_keys else {})


def _exact(example: Example) -> str:
    return digest([example])[:16]


def _by_hash(rows: Sequence[Example]) -> dict[str, Example]:
    """Formats 1 and 2 hashed code without its indent."""
    trimmed = (replace(row, text=row.text.strip(), answer=row.answer.strip()) for row in rows)
    return {_exact(row): row for row in dict.fromkeys([*trimmed, *rows])}


def read_history(
    folder: Folder,
    stages: Sequence[Stage],
    in_memory: Mapping[str, Sequence[Example]],
    offered: Sequence[Example] = (),
) -> list[LearnedTask]:
    """Test rows are sought in the stage, their file, the rows `offered` now, and `in_memory` by their hash."""
    if stages and not folder.can_read_rows():
        return [_without_rows(stage, record) for stage in stages for record in stage.tasks]
    known = list(task_specs(stages).values())
    offered_by_hash = _by_hash(offered) if stages else {}
    history = []
    for stage in stages:
        keys = json.loads(folder.read(stage, KEYS)) if KEYS in stage.files else {}
        if stage.head:
            ledger = Ledger.of(stage.head, keys[stage.names[0]], load(folder.read(stage, PROBES)))
            bare = LearnedTask(
                stage=stage.number, record=stage.tasks[0], trained={}, tested=(), replaces=stage.replaces
            )
            history.append(with_ledger(bare, ledger))
            continue
        for record in stage.tasks:
            name, source = record.spec.name, record.test_source
            whole = stored_examples(folder, stage, TESTS).get(name) or (
                not source and in_memory.get(record.test_sha256)
            )
            in_file = [] if whole else _reread(folder, record, known)
            if name in keys:
                found = _by_hash(whole or in_file)
                trained = keys[name]["trained"]
                tested: Sequence[ScoredRow] = [
                    ScoredRow(stage.number, index, key, label, found.get(exact) or offered_by_hash.get(exact))
                    for index, (key, label, exact) in enumerate(keys[name]["tested"])
                ]
            else:
                trained, tested = _without_keys(stage, record, whole or (), [in_file, offered])
            if in_file and PROBES not in stage.files and not any(row.example for row in tested):
                log.warning(
                    "%s has changed since %s was learned, so it cannot score it.",
                    source and Path(source.path).name,
                    name,
                )
            parts: dict[str, Any] = {"replaces": stage.replaces, "probes": read_probes(folder, stage)}
            parts["inputs"] = Inputs(**load(folder.read(stage, INPUTS))) if INPUTS in stage.files else None
            parts["former_keys"] = [tuple(pair) for pair in keys.get(name, {}).get("former_keys", ())]
            history.append(LearnedTask(stage=stage.number, record=record, trained=trained, tested=tested, **parts))
    return history


def _without_rows(stage: Stage, record: TaskRecord) -> LearnedTask:
    """What is known of a stage where private/ is absent or locked."""
    ledger = Ledger(stage.head, {}, [], {}) if stage.head else None
    return LearnedTask(stage=stage.number, record=record, trained={}, tested=(), ledger=ledger)


def _reread(folder: Folder, record: TaskRecord, known: Collection[TaskSpec]) -> list[Example]:
    if not (source := record.test_source) or not (path := folder.path.resolve() / source.path).exists():
        return []
    reading: dict[str, Any] = source.reading | {"answers": "labels" if record.spec.labels else "text"}
    known = [*(replace(spec, joined=()) for spec in known), record.spec]
    try:
        return read_dataset(path, ReadOptions(**reading), known).examples
    except InputError:
        return []


def _without_keys(
    stage: Stage, record: TaskRecord, test: Sequence[Example], files: Sequence[Sequence[Example]]
) -> tuple[Mapping[str, str], Sequence[ScoredRow]]:
    """A benchmark's stage, or one of format 1, whose rows are known again in a file that begins with them."""
    train: Sequence[Example] = ()
    for rows in (
        some[:count]
        for some in files
        for count in {len(some), record.train_rows + record.test_rows, record.train_rows, record.test_rows}
    ):
        for rest, held in [(rows, rows), hold_out(rows, held_out_count(len(rows)))] if rows else ():
            if not train and digest(part := sample(rest, stage.settings["train_size"])) == record.train_sha256:
                train = part
            if not test and digest(part := sample(held, stage.settings["test_size"])) == record.test_sha256:
                test = part
    found = taught_now(stage.number, record, Task(spec=record.spec, train=train, test=test, published=not train))
    return found.trained, found.tested or [ScoredRow(stage.number, index) for index in range(record.test_rows)]


def stored_examples(folder: Folder, stage: Stage, name: str) -> dict[str, list[Example]]:
    """By task, the rows in one of the files of text that a stage holds on request."""
    return _EXAMPLES.validate_json(folder.read(stage, name)) if name in stage.files else {}


def replayed(folder: Folder, stages: Sequence[Stage]) -> list[tuple[Stage, list[Example]]]:
    return [(stage, rows) for stage in stages for rows in stored_examples(folder, stage, REPLAY).values()]


def read_probes(folder: Folder, stage: Stage) -> Probes | None:
    if PROBES not in stage.files:
        return None
    tensors, labels = load(folder.read(stage, PROBES)), stage.tasks[0].spec.labels
    answers = [labels[index] for index in tensors["answers"].tolist()] if labels and "answers" in tensors else None
    return Probes(Features(tensors["means"], tensors["lengths"]), tensors["told"].tolist(), answers)


def source_of(folder: Folder, data: Any, reading: ReadOptions, held_out: bool) -> TestSource | None:
    """None unless the test rows come from a file, which may still be there at the next stage."""
    if not isinstance(data, str | os.PathLike) or not Path(data).exists():
        return None
    try:
        path = Path(os.path.relpath(Path(data).resolve(), folder.path.resolve())).as_posix()
    except ValueError:  # on another drive, and a learner holds no absolute path
        return None
    return TestSource(path=path, reading=asdict(reading), held_out=held_out)


def scored_rows(history: Sequence[LearnedTask], name: str) -> list[ScoredRow]:
    """A task's test: that of each of its stages, less the rows that a later stage took up or trained on."""
    rows = []
    for place, taught in enumerate(history):
        if taught.spec.name != name:
            continue
        again = [later for later in history[place + 1 :] if later.spec.name == name]
        taken = set().union(*(later.labels for later in again))
        replaced = {label for later in again for label in later.replaces.get(taught.stage, ())}
        gone = replaced.difference(*(later.answers for later in again))
        others = [later.with_former_keys(later.trained) for later in history[place + 1 :] if later.spec.labels]
        rows += [
            row
            for row in taught.tested
            if row.key not in taken and row.label not in gone
            if not any(row.key and trained.get(row.key) == row.label for trained in others)
            if row.key or not replaced.issuperset(taught.spec.labels or [""])
        ]
    return rows


def seen_by(history: Sequence[LearnedTask], rows: TaskRows) -> tuple[KnownRows, list[tuple[str, str]]]:
    """From the task's own stages, and those of any task that was taught the same answers under another name."""
    spec = rows.spec
    labels = set(spec.labels or [""])
    related = [one for one in history if one.spec.name == spec.name or labels.intersection(one.spec.labels or [""])]
    sides = {row.key: True for one in related for row in one.tested if row.key}
    sides |= {key: False for one in related for key in one.trained}
    tested = {row.label for row in scored_rows(history, spec.name)}
    if None in tested:  # format 1 held some of every label out
        tested.update(*(one.spec.labels or [""] for one in history if one.spec.name == spec.name))
    newest = {key: label for one in history if one.spec.name == spec.name for key, label in one.labels.items()}
    older_stages = [taught for taught in related if text_rules(taught.spec).is_old]
    older = {key: False for taught in older_stages for key in taught.labels}
    older |= {key: True for taught in older_stages for key in taught.all_learned}
    return translate_keys(KnownRows(sides, newest, {label for label in tested if label is not None}), rows, older)


def replaced_labels(history: Sequence[LearnedTask], new: LearnedTask) -> dict[int, list[str]]:
    """By earlier stage of the task, the labels nearly all of whose rows are among the new ones.

    Each row of free text may be a fact of its own, so such a stage is replaced only when all its rows come again.
    """
    found, again = {}, new.labels
    for taught in (one for one in history if one.spec.name == new.spec.name):
        learned, share = (taught.trained, 0.9) if taught.spec.labels else (taught.all_learned, 1.0)
        rows = Counter(learned.values())
        repeated = Counter(label for key, label in learned.items() if key in again)
        if labels := sorted(label for label in rows if repeated[label] >= share * rows[label]):
            found[taught.stage] = labels
    return found


def found_tests(history: Sequence[LearnedTask]) -> dict[str, Sequence[Example]]:
    """By task, the test rows whose text is still at hand."""
    names = dict.fromkeys(taught.spec.name for taught in history)
    return {name: [row.example for row in scored_rows(history, name) if row.example] for name in names}
