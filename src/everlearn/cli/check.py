"""everlearn check: how a data file is read."""

import argparse
import json
import logging
from typing import Any

from everlearn.cli import flags
from everlearn.config import Settings, build
from everlearn.console import printable, table
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset, read_examples
from everlearn.data.task import digest
from everlearn.data.user_task import default_metric
from everlearn.errors import InputError

_SHOWN_ROWS, _SHOWN_LABELS, _SHOWN_CHARACTERS = 3, 20, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a data file, a saved data set, or hf:NAME[:CONFIG]")
    parser.add_argument("--model", help="show a row as this model will see it, with the trained part marked")
    parser.add_argument("--row", type=int, default=1, metavar="N", help="which of the usable rows (default: 1)")
    parser.add_argument("--max-length", type=int, metavar="N", help="as for learn")
    flags.add_json(parser)
    flags.add_fields(parser, ReadOptions, "reading files")


def main(args: argparse.Namespace) -> None:
    data = read_examples(args.file, build(ReadOptions, flags.given(args, ReadOptions)))
    seen = _as_seen(data, args) if args.model else None
    if args.json:
        for note in data.notes:
            logging.getLogger(__name__).warning(note)
        summary = {"rows": len(data.examples), "replies": data.replies, "skipped": data.skipped, "labels": data.labels}
        print(json.dumps(summary | {"sha256": digest(data.examples)} | ({"seen": seen} if seen else {})))
    else:
        print(
            "\n\n".join(
                filter(None, (_facts(data), _labels(data), _marked(seen) if seen else _first_rows(data), _notes(data)))
            )
        )


def _as_seen(data: Dataset, args: argparse.Namespace) -> list[list[dict[str, Any]]]:
    if not 1 <= args.row <= len(data.examples):
        raise InputError(f"--row takes 1 to {len(data.examples)}, not {args.row}.")
    from everlearn.lm.preview import preview

    return preview(
        data,
        args.row - 1,
        args.model,
        args.max_length and build(Settings, {"max_length": args.max_length}, "setting").max_length,
    )


def _marked(passes: list[list[dict[str, Any]]]) -> str:
    texts = ("".join(f"⟦{part['text']}⟧" if part["trained"] else part["text"] for part in parts) for parts in passes)
    shown = ("\n".join(map(printable, text.split("\n"))) for text in texts)
    return "As the model sees it, with what is trained in ⟦ ⟧:\n\n" + "\n\n---\n\n".join(shown)


def _facts(data: Dataset) -> str:
    kind = "any number of labels a row" if data.multilabel else "labels"
    facts = data.details | {
        "rows": f"{len(data.examples):,}",
        **({"replies": f"{data.replies:,}"} if data.replies != len(data.examples) else {}),
        "skipped": f"{data.skipped:,}",
        "answers": f"{kind} ({len(data.labels):,})" if data.labels else "free text",
        "metric": default_metric(data.examples, data.labels, data.multilabel),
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
        turns = [
            *example.history[-4:],
            ("input", example.prompt),
            *example.chat.steps,
            ("answer", example.answer),
            *example.chat.later,
        ]
        shown.append(table([(role, _short(text)) for role, text in turns]))
    return "\n\n".join(shown)


def _notes(data: Dataset) -> str:
    return "\n".join(f"note: {printable(note)}" for note in data.notes)


def _short(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
