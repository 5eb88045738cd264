"""everlearn check: how a data file is read."""

import argparse
import json
import logging

from everlearn.cli import flags
from everlearn.config import build
from everlearn.console import printable, table
from everlearn.data.reading import Dataset, ReadOptions, read_examples
from everlearn.data.task import digest

_SHOWN_ROWS, _SHOWN_LABELS, _SHOWN_CHARACTERS = 3, 20, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a data file, a saved data set, or hf:NAME[:CONFIG]")
    flags.add_json(parser)
    flags.add_fields(parser, ReadOptions, "reading files")


def main(args: argparse.Namespace) -> None:
    data = read_examples(args.file, build(ReadOptions, flags.given(args, ReadOptions)))
    if args.json:
        for note in data.notes:
            logging.getLogger(__name__).warning(note)
        summary = {"rows": len(data.examples), "skipped": data.skipped, "labels": data.labels}
        print(json.dumps(summary | {"sha256": digest(data.examples)}))
    else:
        print("\n\n".join(filter(None, (_facts(data), _labels(data), _first_rows(data), _notes(data)))))


def _facts(data: Dataset) -> str:
    kind = "any number of labels a row" if data.several else "labels"
    facts = data.how | {
        "rows": f"{len(data.examples):,}",
        "skipped": f"{data.skipped:,}",
        "answers": f"{kind} ({len(data.labels):,})" if data.labels else "free text",
        "longest input": f"{max(len(example.prompt) for example in data.examples):,} characters",
        "sha256": digest(data.examples),
    }
    return table(list(facts.items()))


def _labels(data: Dataset) -> str:
    if not data.labels:
        return ""
    commonest = sorted(data.labels.items(), key=lambda pair: -pair[1])
    rows = [(_short(label), f"{count:,}") for label, count in commonest[:_SHOWN_LABELS]]
    more = len(commonest) - len(rows)
    return table([("label", "rows"), *rows], numbers=True) + f"\nand {more:,} more; see --json" * bool(more)


def _first_rows(data: Dataset) -> str:
    shown = []
    for example in data.examples[:_SHOWN_ROWS]:
        turns = [*example.history[-4:], ("input", example.prompt), ("answer", example.answer)]
        shown.append(table([(role, _short(text)) for role, text in turns]))
    return "\n\n".join(shown)


def _notes(data: Dataset) -> str:
    return "\n".join(f"note: {printable(note)}" for note in data.notes)


def _short(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
