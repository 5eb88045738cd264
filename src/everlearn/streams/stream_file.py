"""A stream's YAML file, read and checked. The built-in streams are files of the same kind."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from everlearn.config import build, option
from everlearn.data.options import ReadOptions
from everlearn.data.user_task import check_name
from everlearn.errors import InputError, UnknownNameError
from everlearn.metrics.answers import METRICS
from everlearn.streams.catalog import BENCHMARKS, Benchmark
from everlearn.streams.yaml_file import read_yaml

_FOLDER = Path(__file__).with_name("built_in")
BUILT_IN_STREAMS = (
    *("standard-1", "standard-2", "standard-3", "long-4", "long-5", "long-6"),
    *("trace", "math-1", "math-2", "assistant", "demo"),
)


@dataclass(frozen=True, kw_only=True)
class TaskOverrides:
    epochs: int | None = option(None, "passes over the task", low=1)
    max_length: int | None = option(None, "tokens of a prompt", low=8)
    max_new_tokens: int | None = option(None, "tokens of a generated answer", low=1)


@dataclass(frozen=True, kw_only=True)
class TaskEntry:
    """One task of a stream: either a benchmark, or the user's files."""

    name: str
    benchmark: Benchmark | None = None
    train: str | None = None
    test: str | None = None
    instruction: str | None = None
    metric: str | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    overrides: TaskOverrides = TaskOverrides()


@dataclass(frozen=True)
class Stream:
    name: str
    description: str
    entries: tuple[TaskEntry, ...]


_LIMIT_KEYS = [limit.name for limit in fields(TaskOverrides)]
_READING_KEYS = [choice.name for choice in fields(ReadOptions)]
_FILE_KEYS = ["train", "test", "instruction", *_READING_KEYS]


def load_stream(name_or_path: str | os.PathLike[str]) -> Stream:
    """A built-in stream by its name, or the one in a YAML file. No data is read yet."""
    given = os.fspath(name_or_path)
    path = _FOLDER / f"{given}.yaml" if given in BUILT_IN_STREAMS else Path(given)
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"There is no stream file {path}. `everlearn streams` lists the built-in ones.")
        raise InputError(f"{UnknownNameError('stream', given, BUILT_IN_STREAMS)} Or give the path of a YAML file.")
    document = read_yaml(path, "stream")
    try:
        return _stream(document, path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _stream(document: Any, path: Path) -> Stream:
    if isinstance(document, dict):
        _check_keys(document, ["name", "description", "tasks"])
    if not isinstance(document, dict) or not isinstance(document.get("tasks"), list) or not document["tasks"]:
        raise InputError("A stream is a YAML file with a list under `tasks`, such as `- train: billing.csv`.")
    entries: dict[str, TaskEntry] = {}
    for number, values in enumerate(document["tasks"], 1):
        try:
            entry = _entry(values, path.parent)
        except InputError as error:
            raise InputError(f"task {number}: {error}") from None
        if entry.name in entries:
            raise InputError(f"Two tasks are called {entry.name!r}. Give one another `name`.")
        entries[entry.name] = entry
    return Stream(document.get("name", path.stem), document.get("description", ""), tuple(entries.values()))


def _entry(values: Any, folder: Path) -> TaskEntry:
    if not isinstance(values, dict):
        raise InputError(f"Write `- benchmark: NAME` or `- train: FILE`, not {values!r}.")
    _check_keys(values, ["name", "benchmark", "metric", *_LIMIT_KEYS, *_FILE_KEYS])
    benchmark, metric = values.get("benchmark"), values.get("metric")
    if benchmark is None and "train" not in values:
        raise InputError("Give either `benchmark: NAME` or `train: FILE`.")
    if benchmark is not None and benchmark not in BENCHMARKS:
        raise UnknownNameError("benchmark", benchmark, BENCHMARKS)
    if benchmark is not None and (extra := [key for key in values if key in _FILE_KEYS]):
        raise InputError(f"A benchmark brings its own files and prompt. Remove `{extra[0]}` or `benchmark`.")
    if metric is not None and metric not in METRICS:
        raise UnknownNameError("metric", metric, METRICS)
    name = values.get("name") or benchmark or Path(values["train"]).stem
    check_name(name)
    files = {key: _source(values[key], folder) for key in ("train", "test") if key in values}
    return TaskEntry(
        name=name,
        benchmark=BENCHMARKS[benchmark] if benchmark else None,
        train=files.get("train"),
        test=files.get("test"),
        instruction=values.get("instruction"),
        metric=metric,
        reading=build(ReadOptions, {key: values[key] for key in _READING_KEYS if key in values}, "key"),
        overrides=build(TaskOverrides, {key: values[key] for key in _LIMIT_KEYS if key in values}, "key"),
    )


def _source(given: str, folder: Path) -> str:
    return given if given.startswith(("hf:", "~/")) else str(folder / given)


def _check_keys(values: dict[str, Any], known: list[str]) -> None:
    for key, value in values.items():
        if key not in known:
            raise UnknownNameError("key", key, known)
        if value == "":
            raise InputError(f"The key {key} has no value. Give it one, or remove it.")
        if key != "tasks" and not isinstance(value, str):
            raise InputError(f"The key {key} takes one value. Put quotes around text that has brackets.")
