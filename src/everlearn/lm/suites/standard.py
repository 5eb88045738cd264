"""The four standard suites: which harness tasks make up each, and how to read its authors' original files."""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everlearn.errors import InputError

Docs = list[dict[str, Any]]  # the harness calls a row a "doc"
Splits = dict[str, Docs]


@dataclass(frozen=True, kw_only=True)
class StandardSuite:
    """A suite that can be read from local files as well as from the Hugging Face hub."""

    harness_folder: str
    """The folder in the harness that holds the YAML definitions of the suite's tasks."""
    includes: Callable[[str], bool]
    """Whether a task that is defined in that folder belongs to the suite."""
    subfolders: tuple[str, ...]
    """Where to look for the files in the user's data folder. The first subfolder that has any is used."""
    test_glob: str
    """Matches the test files in a subfolder. There is one per task."""
    read: Callable[[Path], tuple[str, Splits]]
    """Reads a test file into the harness's name for its task, and rows with the same columns as the hub's copy."""
    metric: str
    """The key of the score in the harness's results: "METRIC,FILTER"."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Changes to the harness's definition of each task."""

    def test_files(self, data: Path) -> list[Path]:
        for subfolder in self.subfolders:
            if paths := sorted((data / subfolder).glob(self.test_glob)):
                return paths
        return []


def _read_mmlu(test_file: Path) -> tuple[str, Splits]:
    def read_csv(path: Path) -> Docs:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [
                {"question": question, "choices": [a, b, c, d], "answer": list("ABCD").index(letter)}
                for question, a, b, c, d, letter in filter(None, csv.reader(file))
            ]

    subject = test_file.stem.removesuffix("_test")
    return f"mmlu_{subject}", {
        "test": read_csv(test_file),
        "dev": read_csv(test_file.parents[1] / f"dev/{subject}_dev.csv"),
    }


def _read_bbh(test_file: Path) -> tuple[str, Splits]:
    rows = json.loads(test_file.read_bytes())["examples"]
    return f"bbh_fewshot_{test_file.stem}", {"test": [_select_columns(row, "input", "target") for row in rows]}


def _read_gsm8k(test_file: Path) -> tuple[str, Splits]:
    return "gsm8k", {
        split: [_select_columns(row, "question", "answer") for row in _read_jsonl(test_file.with_stem(split))]
        for split in ("train", "test")
    }


def _read_agieval(test_file: Path) -> tuple[str, Splits]:
    """Put each row in AGIEval's own zero-shot prompt."""
    task = f"agieval_{test_file.stem.replace('-', '_')}"
    if task not in _AGIEVAL_TASKS:  # the Chinese and fill-in-the-blank files are not part of the suite
        return task, {"test": []}
    docs = []
    for row in _read_jsonl(test_file):
        options, letters = row["options"], list("ABCDEFG"[: len(row["options"])])
        query = (
            f"{row['passage'] or ''}Q: {row['question']} Answer Choices: {' '.join(options)}\n"
            f"A: Among A through {letters[-1]}, the answer is"
        )
        docs.append({"query": query, "choices": options, "gold": [*map(letters.index, row["label"])]})
    return task, {"test": docs}


def _read_jsonl(path: Path) -> Docs:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _select_columns(row: dict[str, Any], *columns: str) -> dict[str, str]:
    return {column: str(row[column]) for column in columns}


_AGIEVAL_TASKS = {
    *("agieval_aqua_rat", "agieval_gaokao_english", "agieval_logiqa_en"),
    *("agieval_lsat_ar", "agieval_lsat_lr", "agieval_lsat_rc"),
    *("agieval_sat_en", "agieval_sat_en_without_passage", "agieval_sat_math"),
}
STANDARD_SUITES = {
    "mmlu": StandardSuite(
        harness_folder="mmlu/default",
        includes=lambda name: True,
        subfolders=("unseen/mmlu", "mmlu"),
        test_glob="test/*_test.csv",
        read=_read_mmlu,
        metric="acc,none",
        overrides={"num_fewshot": 5},
    ),
    "bbh": StandardSuite(
        harness_folder="bbh/fewshot",
        includes=lambda name: True,
        subfolders=("unseen/bbh", "bbh"),
        test_glob="*.json",
        read=_read_bbh,
        metric="exact_match,stripped",
        overrides={
            # The harness's definition marks " True" wrong for its leading space, and stops at any capital Q.
            "filter_list": [
                {"name": "stripped", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
            ],
            "generation_kwargs": {"until": ["\n\n", "Q:"], "do_sample": False, "max_gen_toks": 128},
        },
    ),
    "gsm8k": StandardSuite(
        harness_folder="gsm8k",
        includes=lambda name: name == "gsm8k",
        subfolders=("math/gsm8k", "gsm8k"),
        test_glob="test.jsonl",
        read=_read_gsm8k,
        metric="exact_match,flexible-extract",
    ),
    "agieval": StandardSuite(
        harness_folder="agieval",
        includes=lambda name: name in _AGIEVAL_TASKS,
        subfolders=("unseen/agieval", "agieval"),
        test_glob="*.jsonl",
        read=_read_agieval,
        metric="acc,none",
    ),
}


def read_local_files(name: str, data: Path) -> dict[str, Splits]:
    """Read a standard suite from the folder `data`. Return each non-empty task's rows, by the harness's task name."""
    suite, splits_by_task = STANDARD_SUITES[name], {}
    for path in suite.test_files(data):
        try:
            task, splits = suite.read(path)
        except (OSError, ValueError, LookupError, TypeError, csv.Error) as error:
            raise InputError(
                f"{path} could not be read as part of {name} ({type(error).__name__}: {error}). "
                "Use the suite's original files, unchanged.",
                path=str(path),
            ) from None
        if all(splits.values()):
            splits_by_task[task] = splits
    return splits_by_task
