"""Read each benchmark's original files into examples that use the published prompts."""

import csv
import json
import logging
import re
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.metrics.maths import MARKER, last_boxed
from everlearn.streams.catalog import FACT_MONTHS, FACTS_PER_MONTH, Benchmark
from everlearn.streams.generated import generate

log = logging.getLogger(__name__)

_ANSWER_CUE = "\nAnswer:"
_NLUPP_FOLDS = {"train": range(16), "test": range(16, 20)}
_FACTS_FILE = "zsre.jsonl"
_CLINC_DOMAIN = "auto_and_commute"


def required_files(benchmark: Benchmark, root: Path, splits: Sequence[str]) -> list[Path]:
    """Return the paths that must exist under the data folder `root` for these splits to be read."""
    folder = root / benchmark.folder
    if benchmark.layout in ("nlupp", "clinc", "generated"):
        return [path for split in splits for path in _assistant_skill_files(benchmark, folder, split)]
    if benchmark.layout == "facts":
        return [folder / _FACTS_FILE]
    labels = [folder / "labels.json"] if benchmark.layout == "classification" else []
    return [_split_path(benchmark, folder, split) for split in splits] + labels


def read_split(benchmark: Benchmark, root: Path, split: str, *, task_names: bool) -> list[Example]:
    """Read the "train" or "test" split. With `task_names`, a classification prompt starts by naming its data set."""
    if benchmark.layout == "generated":
        return generate(benchmark.folder, split)
    path = _split_path(benchmark, root / benchmark.folder, split)
    if benchmark.layout in ("nlupp", "clinc"):
        path, paths = path.parent, required_files(benchmark, root, [split])  # errors name the folder
        try:
            examples = _read_nlupp(paths) if benchmark.layout == "nlupp" else _read_clinc(paths, split)
        except (AttributeError, KeyError, TypeError, ValueError):
            message = f"The files in {path} are not in the benchmark's format. Replace them with the original files."
            raise InputError(message, path=str(path)) from None
    elif benchmark.layout == "classification":
        examples = _read_classification(benchmark, path, task_names)
    elif benchmark.layout == "trace":
        examples = [_trace_example(benchmark, *row) for row in _read_pairs(path, "prompt", "answer")]
    elif benchmark.layout == "gsm8k":
        examples = [
            _maths_example(question, re.sub("<<.*?>>", "", solution))  # drop the calculator annotations
            for question, solution in _read_pairs(path, "question", "answer")
        ]
    else:
        examples = _read_math(path)
    if not examples:
        raise _bad_file_error(path, "holds no usable rows")
    return examples


def read_facts(benchmark: Benchmark, root: Path, *, dev: bool) -> tuple[list[Example], list[Example]]:
    """Return a month's questions as taught, and the same ones reworded. Development months follow the others."""
    path = root / benchmark.folder / _FACTS_FILE
    start = (benchmark.month + (FACT_MONTHS if dev else 0)) * FACTS_PER_MONTH
    taught, reworded = (
        [Example(*pair) for pair in _read_pairs(path, key, "answer")[start : start + FACTS_PER_MONTH]]
        for key in ("question", "reworded")
    )
    if len(taught) < FACTS_PER_MONTH:
        raise _bad_file_error(path, f"has fewer than {start + FACTS_PER_MONTH} rows")
    return taught, reworded


def prompt_template(benchmark: Benchmark, examples: Sequence[Example]) -> tuple[str, str]:
    """Return the prefix and suffix that the examples share, to put around a new input at prediction time."""
    if benchmark.layout != "trace":
        return examples[0].prefix, examples[0].suffix
    # A TRACE suffix may hold the row's own choices or stance target, which a learner must not store.
    # So only its last line is used, which is a cue such as "Answer:".
    examples = [example for example in examples if example.suffix]
    last_lines = [re.search(r"\n*[^\n]*\Z", example.suffix) for example in examples]
    reversed_suffix = commonprefix([match[0][::-1] for match in last_lines if match])
    return commonprefix([example.prefix for example in examples]), reversed_suffix[::-1]


def _split_path(benchmark: Benchmark, folder: Path, split: str) -> Path:
    if benchmark.layout == "math" and (folder / split).is_dir():
        return folder / split
    return folder / f"{split}.{'jsonl' if benchmark.layout in ('gsm8k', 'math') else 'json'}"


def _assistant_skill_files(benchmark: Benchmark, folder: Path, split: str) -> list[Path]:
    """Return a split's files for a task of the "assistant" stream.

    The folder may hold either the authors' original files or a copy that is already split, as CSV or JSONL.
    """
    if benchmark.layout == "generated":
        return []
    if benchmark.layout == "clinc":
        names = [f"{split}.csv"] if (folder / "train.csv").exists() else ["data_full.json", "domains.json"]
    elif (folder / "train.jsonl").exists():
        names = ["train.jsonl"] if split == "train" else ["dev.jsonl", "test.jsonl"]
    else:
        names = [f"fold{number}.json" for number in _NLUPP_FOLDS[split]]
    return [folder / name for name in names]


def _read_nlupp(paths: Sequence[Path]) -> list[Example]:
    """Read the messages that have slots. The answer is a JSON object of the slots, sorted by name."""
    records = [record for path in paths for record in _read_json(path) if record.get("slots")]
    examples = []
    for record in records:
        slots = {name: slot if isinstance(slot, str) else slot["text"] for name, slot in record["slots"].items()}
        examples.append(Example(record["text"], json.dumps(slots, ensure_ascii=False, sort_keys=True)))
    return examples


def _read_clinc(paths: Sequence[Path], split: str) -> list[Example]:
    """Read the intents of one CLINC150 domain."""
    if paths[0].suffix == ".json":
        rows, domains = map(_read_json, paths)
        return [Example(text, label) for text, label in rows[split] if label in domains[_CLINC_DOMAIN]]
    with paths[0].open(encoding="utf-8-sig", newline="") as file:
        return [Example(row["text"], row["label"]) for row in csv.DictReader(file) if row["domain"] == _CLINC_DOMAIN]


def _read_classification(benchmark: Benchmark, path: Path, task_names: bool) -> list[Example]:
    labels_path = path.with_name("labels.json")
    labels = _read_json(labels_path)
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        raise _bad_file_error(labels_path, "must be a list of labels")
    _, task_type, dataset = benchmark.folder.split("/")
    prefix = f"Task:{task_type}\nDataset:{dataset}\n" if task_names else ""
    if benchmark.question:
        prefix += f"{benchmark.question} Choose one from the option.\nOption: {', '.join(labels)} \n"
    rows = _read_pairs(path, "sentence", "label")
    examples = [Example(sentence, label, prefix, _ANSWER_CUE) for sentence, label in rows if label in labels]
    _warn_of_dropped_rows(path, len(rows) - len(examples), "whose label is not in labels.json")  # such as MNLI's "-"
    return examples


def _trace_example(benchmark: Benchmark, prompt: str, answer: str) -> Example:
    """Split a whole TRACE prompt into prefix, text and suffix, so that truncation shortens only the text.

    If a marker is missing, truncation removes the start of the text, as TRACE itself does.
    """
    if not benchmark.before_text or benchmark.before_text not in prompt:
        return Example(prompt, answer, keep_end=True)
    instruction, start_marker, rest = prompt.partition(benchmark.before_text)
    text, end_marker, cue = rest.rpartition(benchmark.after_text)
    if not end_marker:
        return Example(rest, answer, instruction + start_marker, keep_end=True)
    return Example(text, answer, instruction + start_marker, end_marker + cue)


def _read_math(path: Path) -> list[Example]:
    rows = _read_pairs(path, "problem", "solution")
    # T5 cannot write \boxed{}, so the answer is repeated after a marker that it can write.
    examples = [
        _maths_example(problem, f"{solution}\n{MARKER} {' '.join(answer.split())}")
        for problem, solution in rows
        if (answer := last_boxed(solution))
    ]
    _warn_of_dropped_rows(path, len(rows) - len(examples), "with no boxed answer")
    return examples


def _maths_example(question: str, solution: str) -> Example:
    return Example(question, solution, "Question: ", _ANSWER_CUE)


def _warn_of_dropped_rows(path: Path, count: int, reason: str) -> None:
    if count:
        log.warning("%s: left out %d %s %s.", path, count, "row" if count == 1 else "rows", reason)


def _read_pairs(path: Path, text_key: str, answer_key: str) -> list[tuple[str, str]]:
    """Read the (text, answer) pair of every record in a JSON file, a JSONL file or a folder of MATH problems."""
    if path.is_dir():  # MATH's <subject>/<number>.json
        records = [_read_json(file) for file in sorted(path.glob("*/[0-9]*.json"), key=Path.as_posix)]
    else:
        records = _read_json(path)
    if not isinstance(records, list):
        raise _bad_file_error(path, "must be a list of rows")
    for number, record in enumerate(records, 1):
        for key in (text_key, answer_key):
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise _bad_file_error(path, f"has no text under {key!r} in row {number}")
    return [(record[text_key], record[answer_key]) for record in records]


def _read_json(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        return json.loads(text)
    except ValueError as error:
        raise _bad_file_error(path, f"is not valid JSON ({error})") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", path=str(path)) from None


def _bad_file_error(path: Path, problem: str) -> InputError:
    return InputError(f"{path} {problem}. Replace it with the benchmark's original file.", path=str(path))
