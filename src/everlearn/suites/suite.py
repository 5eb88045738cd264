"""General ability: a fixed sample of lm-evaluation-harness's tasks, on which any model can be scored."""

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

from everlearn.errors import InputError, UnknownNameError, require
from everlearn.lm.predictor import Predictor
from everlearn.suites.standard import STANDARD, Splits, read_standard

log = logging.getLogger(__name__)

_SHOTS_SEED = 1234  # the harness's own
_FRACTIONS = {"acc", "exact", "em", "f1", "mcc", "contains"}  # words in the names of metrics from 0 to 1


def parse_suite_names(given: str | Sequence[str]) -> tuple[str, ...]:
    parts = given.split(",") if isinstance(given, str) else map(str, given)
    if not (names := tuple(dict.fromkeys(filter(None, map(str.strip, parts))))):
        raise InputError(f"Name at least one suite, such as {', '.join(STANDARD)}.")
    return names


def check_suites(names: Sequence[str], data: Path | None, size: int | None) -> None:
    """Check the names and places, without reading a row."""
    if size is not None and size < 1:
        raise InputError(f"A suite's size must be at least 1, not {size}.")
    if data is not None and not data.is_dir():
        raise InputError(f"{data} is not a folder. Give the one that holds the suites' files.")
    for name in names:
        _harness()
        if name not in STANDARD:
            _manager_of(name, data)
        elif data is not None and not has_local_files(data, name):
            places = " or ".join(f"{place}/{STANDARD[name].pattern}" for place in STANDARD[name].places)
            raise InputError(
                f"{data} does not hold {name}: it has no {places}. "
                "Put the files there, or give no folder to use the Hugging Face hub."
            )


def has_local_files(data: Path | None, name: str) -> bool:
    return data is not None and name in STANDARD and bool(STANDARD[name].files(data))


class Suite:
    """`size` rows in all, taken from its tasks in turn. A smaller sample lies within a larger one."""

    def __init__(self, name: str, data: Path | None = None, size: int | None = None) -> None:
        check_suites([name], data, size)
        self.name = Path(name).stem if _is_file(name) else name
        self.metric = STANDARD[name].metric if name in STANDARD else None
        log.info("Reading %s%s", self.name, f" from {data or 'the hub'}" if name in STANDARD else "")
        tasks = _load(name, data)
        self.samples = _sample({key: len(task.eval_docs) for key, task in sorted(tasks.items())}, size)
        self.tasks = {key: tasks[key] for key in self.samples}
        self.sha256 = self._digest()
        """Of the rows, the worked examples and the prompts. Two scores are comparable only if it is equal."""

    def score(self, predictor: Predictor, whose: str) -> dict[str, Any]:
        """All processes call this together."""
        from lm_eval.evaluator import evaluate

        from everlearn.suites.harness_model import HarnessModel

        model = HarnessModel(predictor, f"{self.name}, {whose}")
        for task in self.tasks.values():
            _keep_prompts(task)
        with _quiet(), redirect_stderr(io.StringIO()):  # it draws a bar for each of MMLU's 57 subjects
            chosen = {"task_dict": {"tasks": self.tasks}, "samples": self.samples}
            results = evaluate(lm=model, **chosen, bootstrap_iters=0, log_samples=False)["results"]
        if model.shortened:
            log.warning("%s: %d prompts were too long, and lost their start.", self.name, model.shortened)
        first = results[next(iter(self.tasks))]
        metric = self.metric or next(key for key in first if "," in key and "_stderr," not in key)
        values = {key: float(results[key][metric]) for key in self.tasks if metric in results[key]}
        rows, name = [len(self.samples[key]) for key in values], metric.split(",")[0]
        scale = 100 if _FRACTIONS & set(name.split("_")) and max(values.values()) <= 1 else 1
        score = scale * fmean(values.values(), rows)
        return {"score": score, "metric": name, "rows": sum(rows), "sha256": self.sha256}

    def _digest(self) -> str:
        hasher = hashlib.sha256(json.dumps([self.name, version("lm-eval")]).encode())
        for key, task in self.tasks.items():
            config = task.config
            shots = list(task.fewshot_docs() or ()) if config.num_fewshot else []
            prompt = [config.description, config.doc_to_text, config.doc_to_target, config.doc_to_choice]
            asked = [config.num_fewshot, config.generation_kwargs, config.filter_list, config.metric_list]
            content = [key, prompt, asked, shots, list(task.eval_docs), self.samples[key]]
            hasher.update(json.dumps(content, default=lambda value: type(value).__name__).encode())
        return hasher.hexdigest()


def _keep_prompts(task: Any) -> None:
    """Rendering a prompt takes longer than answering it on a GPU, so a later model gets the first one's."""
    if not getattr(task, "instances", None):
        task.set_fewshot_seed(_SHOTS_SEED)
        return
    task.build_all_requests = lambda **_: None
    for request in task.instances:
        request.resps, request.filtered_resps = [], {}


def _sample(counts: dict[str, int], size: int | None) -> dict[str, list[int]]:
    orders = [
        [(key, index) for index in random.Random(key).sample(range(count), count)] for key, count in counts.items()
    ]
    random.Random(0).shuffle(orders)  # so that a sample smaller than the number of tasks is not alphabetical
    chosen: dict[str, list[int]] = {}
    for key, index in sorted([*filter(None, chain.from_iterable(zip_longest(*orders)))][:size]):
        chosen.setdefault(key, []).append(index)
    return chosen


def _load(name: str, data: Path | None) -> dict[str, Any]:
    manager, spec = _standard(name, data) if name in STANDARD else (_manager_of(name, data), name)
    try:
        with _quiet():
            tasks = manager.load([spec])["tasks"]
    except Exception as error:  # the harness passes on whatever a task's own code or the hub raises
        way = "To use local files, give their folder as --suite-data." if name in STANDARD and not data else ""
        reason = str(error).strip().split("\n")[0][:200]
        raise InputError(
            f"The harness could not load {name} ({type(error).__name__}: {reason}). "
            + (way or "Check the task's definition, and that its data can be reached.")
        ) from error
    for task in tasks.values():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(
                f"{name} needs images or sound, or runs code that the model writes. "
                "Choose another, or run the harness itself on an export."
            )
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
    return tasks


def _standard(name: str, data: Path | None) -> tuple[Any, dict[str, Any]]:
    """The harness's own definitions, so that local files and the hub are asked in the same way."""
    suite = STANDARD[name]
    manager = _manager(Path(_harness().__file__).parent / suite.definitions)
    members = [{"task": task, **suite.overrides} for task in manager.all_subtasks if suite.tasks(task)]
    if data is not None:
        local = read_standard(name, data)
        found = [one | {"custom_dataset": _giving(local[one["task"]])} for one in members if one["task"] in local]
        if not found:
            raise InputError(f"{data} has no rows of any task of {name}. Use its makers' files and names.")
        if len(found) < len(members):
            log.warning("%s has only %d of the %d tasks of %s.", data, len(found), len(members), name)
        members = found
    return manager, {"group": f"everlearn_{name}", "task": members}


def _giving(splits: Splits) -> Any:
    from datasets import Dataset

    return lambda **_: {split: Dataset.from_list(docs) for split, docs in splits.items()}


def _manager_of(name: str, data: Path | None) -> Any:
    """The user's own definitions come first. Listing the harness's takes some seconds."""
    if _is_file(name):
        if not Path(name).is_file():
            raise InputError(f"{name} does not exist. Check the path.")
        return _harness().TaskManager(include_defaults=False)
    own = _harness().TaskManager(include_path=data, include_defaults=False)
    if name in own.all_tasks:
        return own
    if name in _manager(None).all_tasks:
        return _manager(None)
    choices = f"Choose {', '.join(STANDARD)}, a task that `lm-eval ls tasks` lists, or a task's YAML file."
    raise UnknownNameError("suite", name, [*STANDARD, *own.all_tasks, *_manager(None).all_tasks], choices)


@functools.cache
def _manager(definitions: Path | None) -> Any:
    with _quiet():
        return _harness().TaskManager(include_path=definitions, include_defaults=definitions is None)


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _harness() -> Any:
    return require("lm_eval.tasks", "suite", "Scoring general ability")


@contextmanager
def _quiet() -> Iterator[None]:
    harness = logging.getLogger("lm_eval")
    before = harness.level
    harness.setLevel(logging.ERROR)
    try:
        yield
    finally:
        harness.setLevel(before)
