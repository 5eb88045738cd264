"""Read and validate a stream's YAML file. The built-in streams are files in the same format."""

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
from everlearn.streams.yaml_file import errors_in_file, read_yaml

_BUILT_IN_FOLDER = Path(__file__).with_name("built_in")
BUILT_IN_STREAMS = (
    *("standard-1", "standard-2", "standard-3", "long-4", "long-5", "long-6"),
    *("trace", "math-1", "math-2", "assistant", "facts", "demo"),
)


@dataclass(frozen=True, kw_only=True)
class TaskOverrides:
    """The settings that a stream's file may change for one task. None keeps the task's default."""

    epochs: int | None = option(None, "passes over the task", low=1)
    max_length: int | None = option(None, "maximum tokens in a prompt", low=8)
    max_new_tokens: int | None = option(None, "maximum tokens in a generated answer", low=1)


@dataclass(frozen=True, kw_only=True)
class TaskEntry:
    """One item under `tasks`. It names either a `benchmark`, or the user's `train` file and how to read it."""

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
    """The tasks to learn, in order. `load_tasks` reads their rows."""

    name: str
    description: str
    entries: tuple[TaskEntry, ...]


_OVERRIDE_KEYS = [declared.name for declared in fields(TaskOverrides)]
_READING_KEYS = [declared.name for declared in fields(ReadOptions)]
_FILE_KEYS = ["train", "test", "instruction", *_READING_KEYS]


def load_stream(name_or_path: str | os.PathLike[str]) -> Stream:
    """Load a built-in stream by name, or a stream from a YAML file. The tasks' rows are not read yet."""
    name = os.fspath(name_or_path)
    path = _BUILT_IN_FOLDER / f"{name}.yaml" if name in BUILT_IN_STREAMS else Path(name)
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            message = f"There is no stream file {path}. `everlearn streams` lists the built-in ones."
            raise InputError(message, path=str(path))
        advice = f"Choose from: {', '.join(BUILT_IN_STREAMS)}. Or give the path of a YAML file."
        raise UnknownNameError("stream", name, BUILT_IN_STREAMS, advice)
    document = read_yaml(path, "stream")
    with errors_in_file(path):
        return _parse_stream(document, path)


def _parse_stream(document: Any, path: Path) -> Stream:
    if isinstance(document, dict):
        _check_keys(document, ["name", "description", "tasks"])
    if not isinstance(document, dict) or not isinstance(document.get("tasks"), list) or not document["tasks"]:
        raise InputError("A stream is a YAML file with a list under `tasks`, such as `- train: billing.csv`.")
    entries: dict[str, TaskEntry] = {}
    for number, values in enumerate(document["tasks"], 1):
        try:
            entry = _parse_entry(values, path.parent)
        except InputError as error:
            raise InputError(f"task {number}: {error}") from None
        if entry.name in entries:
            raise InputError(f"Two tasks are called {entry.name!r}. Give one another `name`.")
        entries[entry.name] = entry
    return Stream(document.get("name", path.stem), document.get("description", ""), tuple(entries.values()))


def _parse_entry(values: Any, folder: Path) -> TaskEntry:
    if not isinstance(values, dict):
        raise InputError(f"Write `- benchmark: NAME` or `- train: FILE`, not {values!r}.")
    _check_keys(values, ["name", "benchmark", "metric", *_OVERRIDE_KEYS, *_FILE_KEYS])
    benchmark, metric = values.get("benchmark"), values.get("metric")
    if benchmark is None and "train" not in values:
        raise InputError("Give either `benchmark: NAME` or `train: FILE`.")
    if benchmark is not None:
        if benchmark not in BENCHMARKS:
            raise UnknownNameError("benchmark", benchmark, BENCHMARKS)
        if file_keys := [key for key in values if key in _FILE_KEYS]:
            raise InputError(f"A benchmark has its own files and prompt. Remove `{file_keys[0]}` or `benchmark`.")
    if metric is not None and metric not in METRICS:
        raise UnknownNameError("metric", metric, METRICS)
    name = values.get("name") or benchmark or Path(values["train"]).stem
    check_name(name)
    files = {key: _resolve_source(values[key], folder) for key in ("train", "test") if key in values}
    return TaskEntry(
        name=name,
        benchmark=BENCHMARKS[benchmark] if benchmark else None,
        train=files.get("train"),
        test=files.get("test"),
        instruction=values.get("instruction"),
        metric=metric,
        reading=build(ReadOptions, {key: values[key] for key in _READING_KEYS if key in values}, "key"),
        overrides=build(TaskOverrides, {key: values[key] for key in _OVERRIDE_KEYS if key in values}, "key"),
    )


def _resolve_source(source: str, folder: Path) -> str:
    """Resolve a relative path against the stream file's folder. Hub names and home paths are left alone."""
    return source if source.startswith(("hf:", "~/")) else str(folder / source)


def _check_keys(values: dict[str, Any], allowed: list[str]) -> None:
    """Check that every key is allowed, and that each except `tasks` has a single value."""
    for key, value in values.items():
        if key not in allowed:
            raise UnknownNameError("key", key, allowed)
        if value == "":
            raise InputError(f"The key {key} has no value. Give it one, or remove it.")
        if key != "tasks" and not isinstance(value, str):
            raise InputError(f"The key {key} takes one value. Put quotes around text that has brackets.")
