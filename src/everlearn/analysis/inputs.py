"""Finding inputs for the analyses that run the model, when a learner keeps no text."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from everlearn.analysis.divergence import FOLDS
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, sample
from everlearn.errors import InputError
from everlearn.store.records import LearnerConfig
from everlearn.streams import BUILT_IN_STREAMS, Stream, TaskEntry, load_stream, load_tasks
from everlearn.streams.catalog import BENCHMARKS

log = logging.getLogger(__name__)

MOST_ROWS = 500
Inputs = dict[str, Sequence[Example]]


def from_files(paths: Sequence[str | Path]) -> Inputs:
    """Each file is one set, named after it."""
    found: Inputs = {}
    for path in paths:
        if (name := Path(path).stem) in found:
            raise InputError(f"Two files of inputs are called {name!r}. Rename one.")
        dataset = read_examples(path, need_answers=False)
        dataset.warn()
        found[name] = sample([example for example in dataset.examples if example.prompt], MOST_ROWS)
        if len(found[name]) < FOLDS:
            raise InputError(f"{path} has {len(found[name])} inputs, and at least {FOLDS} are needed. Add more.")
    return found


def of_tasks(config: LearnerConfig, tests: Mapping[str, Sequence[Example]], data: Path | None) -> Inputs:
    """The test rows of each task that still has them."""
    of_run = _of_run(config, data)
    found: Inputs = {}
    for name in tests:
        rows = of_run.get(name) or tests[name]
        if len(rows) >= FOLDS:
            found[name] = sample(rows, MOST_ROWS)
    if found and (missing := [name for name in tests if name not in found]):
        log.warning("Left out for lack of %d test rows: %s. %s", FOLDS, ", ".join(missing), advice(config))
    return found


def advice(config: LearnerConfig) -> str:
    if config.run and any(entry.benchmark for entry in _entries(config)):
        return "Give the benchmarks' folder with --data DIR, or a file for each task with --inputs."
    return "Give a file for each task with --inputs FILE..., or learn with --keep-test."


def _of_run(config: LearnerConfig, data: Path | None) -> Inputs:
    """Without the task's name in the prompt, which alone would tell the tasks apart. It downloads nothing."""
    entries = _entries(config)
    if data is not None and not any(entry.benchmark for entry in entries):
        raise InputError("--data is for a run on benchmarks, and this learner is not one. Use --inputs FILE...")
    readable = tuple(entry for entry in entries if data is not None or not entry.benchmark)
    if not (config.run and readable):
        return {}
    stream = Stream(config.run["stream"], "", readable)
    tasks = load_tasks(stream, data=data, task_names=False, test_size=MOST_ROWS, dev=config.run["dev"])
    return {task.name: task.test for task in tasks}


def _entries(config: LearnerConfig) -> list[TaskEntry]:
    """A run records its stream's name and not its file, so of a user's stream only benchmarks are known."""
    if config.run is None:
        return []
    if config.run["stream"] in BUILT_IN_STREAMS:
        entries = load_stream(config.run["stream"]).entries
        if [entry.name for entry in entries] == config.run["tasks"]:
            return list(entries)
    return [TaskEntry(name=name, benchmark=BENCHMARKS[name]) for name in config.run["tasks"] if name in BENCHMARKS]
