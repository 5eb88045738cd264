"""Benchmark files as their makers laid them out, read into examples with the published prompts."""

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
from everlearn.streams.catalog import Benchmark
from everlearn.streams.generated import generate

log = logging.getLogger(__name__)

_CUE = "\nAnswer:"
_FOLDS = {"train": range(16), "test": range(16, 20)}  # of NLU++
_DOMAIN = "auto_and_commute"  # of CLINC150


def files_of(benchmark: Benchmark, root: Path, splits: Sequence[str]) -> list[Path]:
    """What must exist for these splits to be read."""
    folder = root / benchmark.folder
    if benchmark.layout in ("nlupp", "clinc", "generated"):
        return [path for split in splits for path in _skill_files(benchmark, folder, split)]
    labels = [folder / "labels.json"] if benchmark.layout == "classification" else []
    return [_split_path(benchmark, folder, split) for split in splits] + labels


def read_split(benchmark: Benchmark, root: Path, split: str, *, task_names: bool) -> list[Example]:
    if benchmark.layout == "generated":
        return generate(benchmark.folder, split)
    path = _split_path(benchmark, root / benchmark.folder, split)
    if benchmark.layout in ("nlupp", "clinc"):
        path, paths = path.parent, files_of(benchmark, root, [split])
        try:
            examples = _slots(paths) if benchmark.layout == "nlupp" else _intents(paths, split)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"The files in {path} are not laid out as their makers' are. Replace them.") from None
    elif benchmark.layout == "classification":
        examples = _classification(benchmark, path, task_names)
    elif benchmark.layout == "trace":
        examples = [_trace(benchmark, *row) for row in _rows(path, "prompt", "answer")]
    elif benchmark.layout == "gsm8k":
        examples = [
            _problem(question, re.sub("<<.*?>>", "", solution))  # calculator notes
            for question, solution in _rows(path, "question", "answer")
        ]
    else:
        examples = _math(path)
    if not examples:
        raise InputError(f"{path} holds no usable rows. Replace it with the makers' file.")
    return examples


def frame(benchmark: Benchmark, examples: Sequence[Example]) -> tuple[str, str]:
    """The prefix and the suffix that the examples have in common, to put around a new text."""
    if benchmark.layout != "trace":
        return examples[0].prefix, examples[0].suffix
    # A suffix may hold a row's own choices or target, of which a learner must keep nothing: take the cue.
    examples = [example for example in examples if example.suffix]
    cues = [re.search(r"\n*[^\n]*\Z", example.suffix) for example in examples]
    backwards = commonprefix([cue[0][::-1] for cue in cues if cue])
    return commonprefix([example.prefix for example in examples]), backwards[::-1]


def _split_path(benchmark: Benchmark, folder: Path, split: str) -> Path:
    if benchmark.layout == "math" and (folder / split).is_dir():
        return folder / split
    return folder / f"{split}.{'jsonl' if benchmark.layout in ('gsm8k', 'math') else 'json'}"


def _skill_files(benchmark: Benchmark, folder: Path, split: str) -> list[Path]:
    """The makers' own, unless the folder has a flat file for each split."""
    if benchmark.layout == "generated":
        return []
    if benchmark.layout == "clinc":
        names = [f"{split}.csv"] if (folder / "train.csv").exists() else ["data_full.json", "domains.json"]
    elif (folder / "train.jsonl").exists():
        names = ["train.jsonl"] if split == "train" else ["dev.jsonl", "test.jsonl"]
    else:
        names = [f"fold{number}.json" for number in _FOLDS[split]]
    return [folder / name for name in names]


def _slots(paths: Sequence[Path]) -> list[Example]:
    """Of the messages that have any, in the order of their names."""
    examples = []
    for record in (record for path in paths for record in _json(path) if record.get("slots")):
        slots = {name: slot if isinstance(slot, str) else slot["text"] for name, slot in record["slots"].items()}
        examples.append(Example(record["text"], json.dumps(slots, ensure_ascii=False, sort_keys=True)))
    return examples


def _intents(paths: Sequence[Path], split: str) -> list[Example]:
    if paths[0].suffix == ".json":
        rows, domains = map(_json, paths)
        return [Example(text, label) for text, label in rows[split] if label in domains[_DOMAIN]]
    with paths[0].open(encoding="utf-8-sig", newline="") as file:
        return [Example(row["text"], row["label"]) for row in csv.DictReader(file) if row["domain"] == _DOMAIN]


def _classification(benchmark: Benchmark, path: Path, task_names: bool) -> list[Example]:
    labels_path = path.with_name("labels.json")
    labels = _json(labels_path)
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        raise InputError(f"{labels_path} must be a list of labels. Replace it with the makers' file.")
    _, kind, name = benchmark.folder.split("/")
    prefix = f"Task:{kind}\nDataset:{name}\n" if task_names else ""
    if benchmark.question:
        prefix += f"{benchmark.question} Choose one from the option.\nOption: {', '.join(labels)} \n"
    rows = _rows(path, "sentence", "label")
    examples = [Example(sentence, label, prefix, _CUE) for sentence, label in rows if label in labels]
    _note_left_out(path, len(rows) - len(examples), "whose label is not in labels.json")  # MNLI's "-"
    return examples


def _trace(benchmark: Benchmark, prompt: str, answer: str) -> Example:
    """Split a finished prompt. Where no cue is found, shortening takes the text's start, as TRACE does."""
    if not benchmark.opening or benchmark.opening not in prompt:
        return Example(prompt, answer, keep_end=True)
    instruction, opening, rest = prompt.partition(benchmark.opening)
    text, closing, cue = rest.rpartition(benchmark.closing)
    if not closing:
        return Example(rest, answer, instruction + opening, keep_end=True)
    return Example(text, answer, instruction + opening, closing + cue)


def _math(path: Path) -> list[Example]:
    rows = _rows(path, "problem", "solution")
    # T5 cannot write \boxed{}, so the answer is repeated after a marker that it can write.
    examples = [
        _problem(problem, f"{solution}\n{MARKER} {' '.join(answer.split())}")
        for problem, solution in rows
        if (answer := last_boxed(solution))
    ]
    _note_left_out(path, len(rows) - len(examples), "with no boxed answer")
    return examples


def _problem(question: str, solution: str) -> Example:
    return Example(question, solution, "Question: ", _CUE)


def _note_left_out(path: Path, count: int, reason: str) -> None:
    if count:
        log.warning("%s: left out %d %s %s.", path, count, "row" if count == 1 else "rows", reason)


def _rows(path: Path, text_key: str, answer_key: str) -> list[tuple[str, str]]:
    if path.is_dir():  # MATH's <subject>/<number>.json
        records = [_json(file) for file in sorted(path.glob("*/[0-9]*.json"), key=Path.as_posix)]
    else:
        records = _json(path)
    if not isinstance(records, list):
        raise InputError(f"{path} must be a list of rows. Replace it with the makers' file.")
    for number, record in enumerate(records, 1):
        for key in (text_key, answer_key):
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise InputError(f"Row {number} of {path} has no text under {key!r}. Replace it with the makers' file.")
    return [(record[text_key], record[answer_key]) for record in records]


def _json(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Replace it with the makers' file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
