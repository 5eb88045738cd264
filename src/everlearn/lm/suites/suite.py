"""Load a suite of lm-evaluation-harness tasks, draw a fixed sample of its rows, and score models on that sample."""

import functools
import hashlib
import io
import json
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from everlearn.caller import argument
from everlearn.errors import InputError, UnknownNameError, require
from everlearn.lm.predictor import Predictor
from everlearn.lm.suites.standard import STANDARD_SUITES, Splits, read_local_files

log = logging.getLogger(__name__)

_FEWSHOT_SEED = 1234  # the harness's default
_FRACTION_METRICS = {"acc", "exact", "em", "f1", "mcc", "contains"}  # words in the names of 0-to-1 metrics


def parse_suite_names(suites: str | Sequence[str]) -> tuple[str, ...]:
    """Return the distinct names in a list or a comma-separated string."""
    parts = suites.split(",") if isinstance(suites, str) else map(str, suites)
    names = [part.strip() for part in parts if part.strip()]
    if not names:
        raise InputError(f"Name at least one suite, such as {', '.join(STANDARD_SUITES)}.", argument="suites")
    return tuple(dict.fromkeys(names))


def check_suites(names: Sequence[str], data: Path | None, size: int | None) -> None:
    """Check that the suites and their files exist, without reading any rows."""
    if size is not None and size < 1:
        raise InputError(f"{argument('size', flag='--suite-size')} must be at least 1, not {size}.", argument="size")
    if data is not None and not data.is_dir():
        message = f"{data} is not a folder. Give the one that holds the suites' files."
        raise InputError(message, argument="data", path=str(data))
    for name in names:
        _import_harness_tasks()
        if name not in STANDARD_SUITES:
            _manager_for(name, data)  # raises if the name is unknown
        elif data is not None and not has_local_files(data, name):
            suite = STANDARD_SUITES[name]
            expected = " or ".join(f"{subfolder}/{suite.test_glob}" for subfolder in suite.subfolders)
            raise InputError(
                f"{data} does not hold {name}: it has no {expected}. "
                "Put the files there, or give no folder to use the Hugging Face hub.",
                argument="data",
                path=str(data),
            )


def has_local_files(data: Path | None, name: str) -> bool:
    """Return whether `name` is a standard suite whose files are in the folder `data`."""
    return data is not None and name in STANDARD_SUITES and bool(STANDARD_SUITES[name].test_files(data))


def suite_folder(name: str, suite_data: Path | None, data: Path | None) -> Path | None:
    """Return the folder of a suite's files: `suite_data`, or else `data` if the suite is there. None means the hub."""
    return suite_data or (data if has_local_files(data, name) else None)


class Suite:
    """A fixed sample of `size` rows, spread evenly over a suite's tasks. A larger sample contains every smaller one.

    `name` is a standard suite, a harness task or group, or the path of a task's YAML file.
    """

    def __init__(self, name: str, data: Path | None = None, size: int | None = None) -> None:
        check_suites([name], data, size)
        self.name = Path(name).stem if _is_yaml_path(name) else name
        self.metric = STANDARD_SUITES[name].metric if name in STANDARD_SUITES else None
        log.info("Reading %s%s", self.name, f" from {data or 'the hub'}" if name in STANDARD_SUITES else "")
        tasks = _load_tasks(name, data)
        self.samples = _sample_rows({key: len(task.eval_docs) for key, task in sorted(tasks.items())}, size)
        self.tasks = {key: tasks[key] for key in self.samples}
        self.sha256 = self._digest()
        """A hash of the rows, few-shot examples and prompts. Two scores are comparable only if their hashes match."""

    def score(self, predictor: Predictor, model_label: str) -> dict[str, Any]:
        """Score a model on the sample. In a distributed run, every process must call this.

        `model_label`, such as "stage 2", is shown in the progress bar.
        """
        from lm_eval.evaluator import evaluate

        from everlearn.lm.suites.harness_model import HarnessModel

        model = HarnessModel(predictor, f"{self.name}, {model_label}")
        for task in self.tasks.values():
            _prepare_requests(task)
        # The harness would draw a progress bar for each of MMLU's 57 subjects.
        with _quiet_harness(), redirect_stderr(io.StringIO()):
            results = evaluate(
                lm=model, task_dict={"tasks": self.tasks}, samples=self.samples, bootstrap_iters=0, log_samples=False
            )["results"]
        if model.truncated_prompts:
            log.warning(
                "%s: %d prompts were too long, and were truncated at the start.", self.name, model.truncated_prompts
            )
        # Scores have keys of the form "METRIC,FILTER". A suite that is not standard uses its first task's first one.
        first_task_results = results[next(iter(self.tasks))]
        metric_key = self.metric or next(key for key in first_task_results if "," in key and "_stderr," not in key)
        metric = metric_key.split(",")[0]
        scores = {key: float(results[key][metric_key]) for key in self.tasks if metric_key in results[key]}
        row_counts = [len(self.samples[key]) for key in scores]
        score = fmean(scores.values(), row_counts)
        if _FRACTION_METRICS & set(metric.split("_")) and max(scores.values()) <= 1:
            score *= 100
        return {"score": score, "metric": metric, "rows": sum(row_counts), "sha256": self.sha256}

    def _digest(self) -> str:
        hasher = hashlib.sha256(json.dumps([self.name, version("lm-eval")]).encode())
        for key, task in self.tasks.items():
            config = task.config
            fewshot_rows = list(task.fewshot_docs() or ()) if config.num_fewshot else []
            prompt = [config.description, config.doc_to_text, config.doc_to_target, config.doc_to_choice]
            protocol = [config.num_fewshot, config.generation_kwargs, config.filter_list, config.metric_list]
            content = [key, prompt, protocol, fewshot_rows, list(task.eval_docs), self.samples[key]]
            hasher.update(json.dumps(content, default=lambda value: type(value).__name__).encode())
        return hasher.hexdigest()


def _prepare_requests(task: Any) -> None:
    """Seed a task that has not run yet. For one that has, clear its responses and reuse its rendered prompts.

    Rendering a prompt takes longer than answering it on a GPU.
    """
    if not getattr(task, "instances", None):
        task.set_fewshot_seed(_FEWSHOT_SEED)
        return
    task.build_all_requests = lambda **_: None
    for request in task.instances:
        request.resps, request.filtered_resps = [], {}


def _sample_rows(row_counts: dict[str, int], size: int | None) -> dict[str, list[int]]:
    """Draw `size` rows from the tasks in turn, and return each task's sorted row indices."""
    shuffled_tasks = [
        [(task, index) for index in random.Random(task).sample(range(count), count)]
        for task, count in row_counts.items()
    ]
    random.Random(0).shuffle(shuffled_tasks)  # or a sample with fewer rows than tasks would follow the alphabet
    round_robin = [row for row in chain.from_iterable(zip_longest(*shuffled_tasks)) if row is not None]
    indices: dict[str, list[int]] = {}
    for task, index in sorted(round_robin[:size]):
        indices.setdefault(task, []).append(index)
    return indices


def _load_tasks(name: str, data: Path | None) -> dict[str, Any]:
    spec: str | dict[str, Any]
    if name in STANDARD_SUITES:
        manager, spec = _standard_group(name, data)
    else:
        manager, spec = _manager_for(name, data), name
    try:
        with _quiet_harness():
            tasks = manager.load([spec])["tasks"]
    except Exception as error:  # the harness passes on whatever a task's own code or the hub raises
        reason = str(error).strip().split("\n")[0][:200]
        problem = f"The harness could not load {name} ({type(error).__name__}: {reason})."
        if name in STANDARD_SUITES and data is None:
            advice = f"To use local files, give their folder as {argument('data', flag='--suite-data')}."
            raise InputError(f"{problem} {advice}", argument="data") from error
        raise InputError(f"{problem} Check the task's definition, and that its data can be reached.") from error
    for task in tasks.values():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(
                f"{name} needs images or sound, or runs code that the model writes. "
                "Choose another, or run the harness itself on an export.",
                argument="suites",
            )
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
    return tasks


def _standard_group(name: str, data: Path | None) -> tuple[Any, dict[str, Any]]:
    """Return a task manager, and the definition of a harness group that holds the suite's tasks.

    Local files replace only the tasks' data, so they are prompted and scored in the same way as the hub's copy.
    """
    suite = STANDARD_SUITES[name]
    manager = _harness_manager(Path(_import_harness_tasks().__file__).parent / suite.harness_folder)
    task_names = [task for task in manager.all_subtasks if suite.includes(task)]
    if data is None:
        members = [{"task": task, **suite.overrides} for task in task_names]
    else:
        splits_by_task = read_local_files(name, data)
        members = [
            {"task": task, **suite.overrides, "custom_dataset": _dataset_loader(splits_by_task[task])}
            for task in task_names
            if task in splits_by_task
        ]
        if not members:
            message = f"{data} has no rows of any task of {name}. Use the suite's original files and file names."
            raise InputError(message, argument="data", path=str(data))
        if len(members) < len(task_names):
            log.warning("%s has only %d of the %d tasks of %s.", data, len(members), len(task_names), name)
    return manager, {"group": f"everlearn_{name}", "task": members}


def _dataset_loader(splits: Splits) -> Any:
    """Wrap rows in the function that the harness expects as a task's `custom_dataset`."""
    from datasets import Dataset

    return lambda **_: {split: Dataset.from_list(docs) for split, docs in splits.items()}


def _manager_for(name: str, data: Path | None) -> Any:
    """Return a task manager that can load `name`, which is not a standard suite.

    The user's definitions in `data` are searched first, because indexing all of the harness's takes seconds.
    """
    if _is_yaml_path(name):
        if not Path(name).is_file():
            raise InputError(f"{name} does not exist. Check the path.", path=name)
        return _import_harness_tasks().TaskManager(include_defaults=False)
    user_manager = _import_harness_tasks().TaskManager(include_path=data, include_defaults=False)
    if name in user_manager.all_tasks:
        return user_manager
    manager = _harness_manager(None)
    if name in manager.all_tasks:
        return manager
    advice = f"Choose {', '.join(STANDARD_SUITES)}, a task that `lm-eval ls tasks` lists, or a task's YAML file."
    raise UnknownNameError(
        "suite", name, [*STANDARD_SUITES, *user_manager.all_tasks, *manager.all_tasks], advice, argument="suites"
    )


@functools.cache
def _harness_manager(folder: Path | None) -> Any:
    """Return a task manager for one folder of the harness's task definitions, or for all of them."""
    with _quiet_harness():
        return _import_harness_tasks().TaskManager(include_path=folder, include_defaults=folder is None)


def _is_yaml_path(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _import_harness_tasks() -> Any:
    return require("lm_eval.tasks", "suite", "Scoring general ability")


@contextmanager
def _quiet_harness() -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
