"""Read and validate the rows of all of a stream's tasks, before any training starts."""

from dataclasses import replace
from pathlib import Path

from everlearn.data.splits import development_split, development_task, split_task, warn_of_overlap
from everlearn.data.task import Task, TaskSpec, hold_out, sample
from everlearn.data.user_task import read_task
from everlearn.errors import InputError
from everlearn.metrics.answers import check_metric
from everlearn.streams.catalog import Benchmark
from everlearn.streams.download import ensure_files
from everlearn.streams.layouts import prompt_template, read_facts, read_split
from everlearn.streams.stream_file import Stream, TaskEntry


def load_tasks(
    stream: Stream,
    *,
    data: Path | None = None,
    task_names: bool = True,
    train_size: int | None = None,
    test_size: int | None = None,
    dev: bool = False,
) -> list[Task]:
    """Return the stream's tasks with their rows, which do not depend on the seed or the method.

    Benchmarks are read from the folder `data`, or downloaded if it is None. With `dev`, a task's test rows are a
    development split of its training rows.
    """
    tasks: dict[str, Task] = {}
    for entry in stream.entries:  # the user's files first, so that a mistake in them is found before any download
        if entry.benchmark:
            check_metric(entry.metric or entry.benchmark.metric)
        else:
            rows = read_task(
                entry.name,
                entry.train,
                None if dev else entry.test,
                reading=entry.reading,
                instruction=entry.instruction,
                metric=entry.metric,
                earlier={name: task.spec for name, task in tasks.items()},
            )
            if dev:
                train = rows.examples if entry.test else split_task(rows).train
                tasks[entry.name] = development_task(rows.spec, train, train_size, test_size)
            else:
                tasks[entry.name] = split_task(rows, None, train_size, test_size)
    benchmarks = {entry.name: entry.benchmark for entry in stream.entries if entry.benchmark}
    if benchmarks:
        root = ensure_files(list(benchmarks.values()), ["train"] if dev else ["train", "test"], data)
        for name, benchmark in benchmarks.items():
            tasks[name] = _benchmark_task(name, benchmark, root, task_names, train_size, test_size, dev)
    return [_apply_overrides(tasks[entry.name], entry) for entry in stream.entries]


def _benchmark_task(
    name: str,
    benchmark: Benchmark,
    root: Path,
    task_names: bool,
    train_size: int | None,
    test_size: int | None,
    dev: bool,
) -> Task:
    settings: dict[str, object] = {"epochs": benchmark.epochs, "max_length": benchmark.max_length}
    spec = TaskSpec(name=name, metric=benchmark.metric, max_new_tokens=benchmark.max_new_tokens)
    if benchmark.layout == "facts":
        taught, reworded = (sample(rows, train_size) for rows in read_facts(benchmark, root, dev=dev))
        return Task(spec=spec, train=taught, test=sample(reworded, test_size), settings=settings, teaches_facts=True)
    rows = read_split(benchmark, root, "train", task_names=task_names)
    prefix, suffix = prompt_template(benchmark, rows)
    if benchmark.half is not None:
        rows = hold_out(rows, len(rows) // 2)[benchmark.half]
        if not rows:
            raise InputError(f"{root / benchmark.folder} has too few training rows to halve.")
    if dev:
        train, test = development_split(name, rows, train_size, test_size)
    else:
        train = sample(rows, train_size)
        test = sample(read_split(benchmark, root, "test", task_names=task_names), test_size)
    warn_of_overlap(name, train, test)
    spec = replace(spec, prefix=prefix, suffix=suffix)
    return Task(spec=spec, train=train, test=test, settings=settings, published=benchmark.published)


def _apply_overrides(task: Task, entry: TaskEntry) -> Task:
    """Replace the task's metric and settings with any that the stream's file gives."""
    overrides = entry.overrides
    max_new_tokens = overrides.max_new_tokens or task.spec.max_new_tokens
    spec = replace(task.spec, metric=entry.metric or task.spec.metric, max_new_tokens=max_new_tokens)
    settings = {"epochs": overrides.epochs, "max_length": overrides.max_length}
    return replace(task, spec=spec, settings=task.settings | {key: value for key, value in settings.items() if value})
