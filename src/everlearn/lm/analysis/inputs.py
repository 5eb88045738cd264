"""Inputs for the analyses that run the model. A learner stores no text by default, so they must come from elsewhere."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from everlearn.caller import argument
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, sample
from everlearn.errors import InputError
from everlearn.lm.analysis.divergence import FOLDS
from everlearn.store.records import LearnerConfig
from everlearn.streams import BUILT_IN_STREAMS, Stream, TaskEntry, load_stream, load_tasks
from everlearn.streams.catalog import BENCHMARKS

log = logging.getLogger(__name__)

MAX_ROWS = 500
InputSets = dict[str, Sequence[Example]]
"""Sets of examples, by the name of their task or file."""


def inputs_from_files(paths: Sequence[str | Path]) -> InputSets:
    """Read each file as one set of inputs, named after the file."""
    input_sets: InputSets = {}
    for path in paths:
        if (name := Path(path).stem) in input_sets:
            raise InputError(f"Two input files are named {name!r}. Rename one.", argument="inputs", path=str(path))
        dataset = read_examples(path, need_answers=False)
        dataset.warn()
        input_sets[name] = sample([example for example in dataset.examples if example.prompt], MAX_ROWS)
        if len(input_sets[name]) < FOLDS:
            message = f"{path} has {len(input_sets[name])} inputs, and at least {FOLDS} are needed. Add more."
            raise InputError(message, argument="inputs", path=str(path))
    return input_sets


def inputs_from_tests(config: LearnerConfig, tests: Mapping[str, Sequence[Example]], data: Path | None) -> InputSets:
    """Return the test rows of each task for which enough are still available."""
    run_tests = _load_run_tests(config, data)
    input_sets: InputSets = {}
    for name in tests:
        rows = run_tests.get(name) or tests[name]
        if len(rows) >= FOLDS:
            input_sets[name] = sample(rows, MAX_ROWS)
    if input_sets and (missing := [name for name in tests if name not in input_sets]):
        log.warning(
            "Skipped these tasks, which have fewer than %d test rows: %s. %s",
            FOLDS,
            ", ".join(missing),
            how_to_give_inputs(config),
        )
    return input_sets


def how_to_give_inputs(config: LearnerConfig) -> str:
    """Return a sentence that tells the user how to supply inputs for this learner."""
    inputs = argument("inputs")
    if config.run and any(entry.benchmark for entry in _run_entries(config)):
        return f"Give the benchmarks' folder with {argument('data')}, or a file for each task with {inputs}."
    return f"Give a file for each task with {inputs}, or learn with {argument('keep_test', True)}."


def _load_run_tests(config: LearnerConfig, data: Path | None) -> InputSets:
    """Reload the test rows of a learner that `run` made, without downloading anything.

    Task names are left out of the prompts, because they alone would tell the tasks apart.
    """
    entries = _run_entries(config)
    if data is not None and not any(entry.benchmark for entry in entries):
        raise InputError(
            f"{argument('data')} is for a run on benchmarks, and this learner is not one. Use {argument('inputs')}.",
            argument="data",
        )
    readable = tuple(entry for entry in entries if data is not None or not entry.benchmark)
    if not (config.run and readable):
        return {}
    stream = Stream(config.run["stream"], "", readable)
    tasks = load_tasks(stream, data=data, task_names=False, test_size=MAX_ROWS, dev=config.run["dev"])
    return {task.name: task.test for task in tasks}


def _run_entries(config: LearnerConfig) -> list[TaskEntry]:
    """Return the tasks of the run's stream. A custom stream's file is not stored, so only its benchmarks are known."""
    if config.run is None:
        return []
    if config.run["stream"] in BUILT_IN_STREAMS:
        entries = load_stream(config.run["stream"]).entries
        if [entry.name for entry in entries] == config.run["tasks"]:
            return list(entries)
    return [TaskEntry(name=name, benchmark=BENCHMARKS[name]) for name in config.run["tasks"] if name in BENCHMARKS]
