"""`everlearn check` shows how a data file is read, and can preview a row as a language model will be trained on it."""

import argparse
import json
import logging
from collections import Counter
from typing import Any

from everlearn.cli import flags
from everlearn.cli.keys import FileSummary
from everlearn.config import Settings, build
from everlearn.console import printable, table
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset, read_examples
from everlearn.data.task import Example, digest
from everlearn.data.user_task import default_metric
from everlearn.errors import InputError

log = logging.getLogger(__name__)

_MAX_ROWS, _MAX_EARLIER_TURNS, _MAX_LABELS, _MAX_CHARACTERS = 3, 4, 20, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a data file, a saved data set, or hf:NAME[:CONFIG]")
    parser.add_argument("--model", help="show a row as this language model will see it, with the trained tokens marked")
    parser.add_argument(
        "--row",
        type=int,
        default=1,
        metavar="N",
        help="with --model, the row to show, counting only usable rows (default: 1)",
    )
    parser.add_argument("--max-length", type=int, metavar="N", help="with --model, truncate the row as `learn` would")
    flags.add_json(parser)
    flags.add_fields(parser, ReadOptions, "reading files")


def main(args: argparse.Namespace) -> None:
    dataset = read_examples(args.file, build(ReadOptions, flags.values(args, ReadOptions)))
    passes = _preview(dataset, args) if args.model else []
    if args.json:
        for note in dataset.notes:
            log.warning(note)
        summary = FileSummary(
            rows=len(dataset.examples),
            replies=dataset.replies,
            skipped=dataset.skipped,
            labels=dataset.labels,
            sha256=digest(dataset.examples),
        )
        if passes:
            summary["seen"] = passes
        print(json.dumps(summary))
        return
    sections = [_summary_table(dataset)]
    if dataset.labels:
        sections.append(_labels_table(dataset.labels))
    if passes:
        sections.append(_preview_text(passes))
    else:
        sections += map(_example_table, dataset.examples[:_MAX_ROWS])
    if dataset.notes:
        sections.append("\n".join(f"note: {printable(note)}" for note in dataset.notes))
    print("\n\n".join(sections))


def _preview(dataset: Dataset, args: argparse.Namespace) -> list[list[dict[str, Any]]]:
    """Return each forward pass that `--model` would make over `--row`, as spans that have `text` and `trained`."""
    if not 1 <= args.row <= len(dataset.examples):
        raise InputError(f"--row takes 1 to {len(dataset.examples)}, not {args.row}.", argument="row")
    max_length = build(Settings, {"max_length": args.max_length}).max_length if args.max_length else None
    if _is_sentence_encoder(args.model):
        raise InputError(
            f"--model previews a language model's training rows, but {args.model} is a sentence encoder. "
            "A classifier needs no preview, so leave out --model.",
            argument="model",
        )
    from everlearn.lm.preview import preview

    return preview(dataset, args.row - 1, args.model, max_length)


def _is_sentence_encoder(model: str) -> bool:
    from everlearn.learner.backends import is_sentence_encoder
    from everlearn.models.files import model_name

    try:
        return is_sentence_encoder(model_name(model))
    except InputError:  # it may advise --method, which `check` lacks; loading the model will report the problem
        return False


def _preview_text(passes: list[list[dict[str, Any]]]) -> str:
    texts = []
    for spans in passes:
        marked = "".join(f"⟦{span['text']}⟧" if span["trained"] else span["text"] for span in spans)
        texts.append("\n".join(map(printable, marked.split("\n"))))
    return "As the model sees it, with what is trained in ⟦ ⟧:\n\n" + "\n\n---\n\n".join(texts)


def _summary_table(dataset: Dataset) -> str:
    facts = dataset.details | {"rows": f"{len(dataset.examples):,}"}
    if dataset.replies != len(dataset.examples):
        facts["replies"] = f"{dataset.replies:,}"
    label_kind = "any number of labels a row" if dataset.multilabel else "labels"
    facts |= {
        "skipped": f"{dataset.skipped:,}",
        "answers": f"{label_kind} ({len(dataset.labels):,})" if dataset.labels else "free text",
        "metric": default_metric(dataset.examples, dataset.labels, dataset.multilabel),
        "longest input": f"{max(len(example.prompt) for example in dataset.examples):,} characters",
        "sha256": digest(dataset.examples),
    }
    return table(list(facts.items()))


def _labels_table(counts: dict[str, int]) -> str:
    rows = [(_truncate(label), f"{count:,}") for label, count in Counter(counts).most_common(_MAX_LABELS)]
    text = table([("label", "rows"), *rows], numbers=True)
    if n_hidden := len(counts) - len(rows):
        text += f"\nand {n_hidden:,} more; see --json"
    return text


def _example_table(example: Example) -> str:
    turns = [
        *example.history[-_MAX_EARLIER_TURNS:],
        ("input", example.prompt),
        *example.chat.steps,
        ("answer", example.answer),
        *example.chat.later,
    ]
    return table([(role, _truncate(text)) for role, text in turns])


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."
