"""The four standard suites: the harness's tasks for each, and its makers' files read as their rows."""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everlearn.errors import InputError

Docs = list[dict[str, Any]]
Splits = dict[str, Docs]


@dataclass(frozen=True, kw_only=True)
class Standard:
    definitions: str
    """The folder of its tasks' YAML files, within the harness."""
    tasks: Callable[[str], bool]
    """Which of the tasks defined there belong to it."""
    places: tuple[str, ...]
    """Where its files may lie, within the user's folder."""
    pattern: str
    """Of its test files: one for each task."""
    read: Callable[[Path], tuple[str, Splits]]
    """A test file's task and rows, with the columns of the hub's copy."""
    metric: str
    overrides: dict[str, Any] = field(default_factory=dict)

    def files(self, data: Path) -> list[Path]:
        found = (sorted((data / place).glob(self.pattern)) for place in self.places)
        return next(filter(None, found), [])


def _mmlu(test: Path) -> tuple[str, Splits]:
    def docs(path: Path) -> Docs:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [
                {"question": question, "choices": [a, b, c, d], "answer": list("ABCD").index(letter)}
                for question, a, b, c, d, letter in filter(None, csv.reader(file))
            ]

    subject = test.stem.removesuffix("_test")
    return f"mmlu_{subject}", {"test": docs(test), "dev": docs(test.parents[1] / f"dev/{subject}_dev.csv")}


def _bbh(test: Path) -> tuple[str, Splits]:
    rows = json.loads(test.read_bytes())["examples"]
    return f"bbh_fewshot_{test.stem}", {"test": [_pick(row, "input", "target") for row in rows]}


def _gsm8k(test: Path) -> tuple[str, Splits]:
    return "gsm8k", {
        split: [_pick(row, "question", "answer") for row in _lines(test.with_stem(split))]
        for split in ("train", "test")
    }


def _agieval(test: Path) -> tuple[str, Splits]:
    """In AGIEval's own zero-shot prompt. Its Chinese and fill-in files are not part of the suite."""
    task, docs = f"agieval_{test.stem.replace('-', '_')}", []
    for row in _lines(test) if task in _AGIEVAL else ():
        options, letters = row["options"], list("ABCDEFG"[: len(row["options"])])
        query = (
            f"{row['passage'] or ''}Q: {row['question']} Answer Choices: {' '.join(options)}\n"
            f"A: Among A through {letters[-1]}, the answer is"
        )
        docs.append({"query": query, "choices": options, "gold": [*map(letters.index, row["label"])]})
    return task, {"test": docs}


def _lines(path: Path) -> Docs:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _pick(row: dict[str, Any], *columns: str) -> dict[str, str]:
    return {column: str(row[column]) for column in columns}


_AGIEVAL = {
    *("agieval_aqua_rat", "agieval_gaokao_english", "agieval_logiqa_en"),
    *("agieval_lsat_ar", "agieval_lsat_lr", "agieval_lsat_rc"),
    *("agieval_sat_en", "agieval_sat_en_without_passage", "agieval_sat_math"),
}
STANDARD = {
    "mmlu": Standard(
        definitions="mmlu/default",
        tasks=lambda name: True,
        places=("unseen/mmlu", "mmlu"),
        pattern="test/*_test.csv",
        read=_mmlu,
        metric="acc,none",
        overrides={"num_fewshot": 5},
    ),
    "bbh": Standard(
        definitions="bbh/fewshot",
        tasks=lambda name: True,
        places=("unseen/bbh", "bbh"),
        pattern="*.json",
        read=_bbh,
        metric="exact_match,stripped",
        overrides={
            # As shipped, the task marks " True" wrong for its space, and stops at any capital Q.
            "filter_list": [
                {"name": "stripped", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
            ],
            "generation_kwargs": {"until": ["\n\n", "Q:"], "do_sample": False, "max_gen_toks": 128},
        },
    ),
    "gsm8k": Standard(
        definitions="gsm8k",
        tasks=lambda name: name == "gsm8k",
        places=("math/gsm8k", "gsm8k"),
        pattern="test.jsonl",
        read=_gsm8k,
        metric="exact_match,flexible-extract",
    ),
    "agieval": Standard(
        definitions="agieval",
        tasks=lambda name: name in _AGIEVAL,
        places=("unseen/agieval", "agieval"),
        pattern="*.jsonl",
        read=_agieval,
        metric="acc,none",
    ),
}


def read_standard(name: str, data: Path) -> dict[str, Splits]:
    """By the harness's name for each task, its rows."""
    suite, found = STANDARD[name], {}
    for path in suite.files(data):
        try:
            task, splits = suite.read(path)
        except (OSError, ValueError, LookupError, TypeError, csv.Error) as error:
            raise InputError(
                f"{path} could not be read as part of {name} ({type(error).__name__}: {error}). "
                "Use its makers' files, unchanged."
            ) from None
        if all(splits.values()):
            found[task] = splits
    return found
