"""`everlearn predict` prints one line for each input."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from everlearn import distributed
from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import build
from everlearn.console import printable
from everlearn.data.inputs import DataFile
from everlearn.data.options import ReadOptions
from everlearn.data.readers.decoding import decode
from everlearn.data.reading import read_examples
from everlearn.errors import InputError
from everlearn.results import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument(
        "text", nargs="?", metavar="TEXT", help="the input to answer (default: each line of standard input)"
    )
    parser.add_argument("--input", metavar="FILE", help="a data file, or a .txt file with one input per line")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="write the rows with their answers to a .csv, .tsv, .jsonl, .parquet or .xlsx file",
    )
    parser.add_argument("--task", help="the task that the inputs belong to")
    parser.add_argument("--top", type=int, metavar="K", help="analytic: show the K most likely labels")
    flags.add_abstain(parser)
    flags.add_threshold(parser)
    flags.add_json(parser)
    free = parser.add_argument_group("free text")
    free.add_argument(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="the longest answer, in tokens (default: based on the training answers)",
    )
    free.add_argument("--schema", metavar="FILE", help="constrain each answer to this JSON schema")
    free.add_argument("--base", action="store_true", help="answer with the base model, without what was learned")
    flags.add_input_reading(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    inputs = _read_inputs(args)
    from everlearn.learner.backends import open_backend
    from everlearn.learner.prediction import PredictOptions, predict

    def print_answer(answer: Prediction) -> None:
        if args.json or not args.output:
            show(answer, args.json, _prediction_line(answer))

    # `Learner.predict` would keep every answer in memory.
    options = PredictOptions(**flags.values(args, PredictOptions))
    reading = build(ReadOptions, flags.values(args, ReadOptions))
    predict(open_backend(args.folder, flags.hardware(args)), inputs, reading, options, print_answer)


def _prediction_line(answer: Prediction) -> str:
    """Format an answer as one line. Tabs separate its heads, its most likely labels, or its tasks."""
    if "heads" in answer:
        return "\t".join(f"{printable(name)}: {_prediction_line(head)}" for name, head in answer["heads"].items())
    top_labels = [f"{printable(label['label'])} {label['confidence']:.2f}" for label in answer.get("labels", ())]
    if answer["abstained"]:
        return "\t".join(["?", *top_labels])
    if top_labels:
        return "\t".join(top_labels)
    if by_task := answer.get("answers"):
        return "\t".join(printable(f"{task}: {text}") for task, text in by_task.items())
    prediction = answer["prediction"]
    return printable(", ".join(prediction) if isinstance(prediction, list) else prediction)


def _read_inputs(args: argparse.Namespace) -> Sequence[str] | DataFile:
    """Return the inputs from TEXT, from `--input`, or else from standard input, which "-" also names."""
    if args.text is not None and args.input is not None:
        raise InputError("Give a text or --input, not both.", argument="input")
    if args.text not in (None, "-"):
        return [args.text]
    if args.input not in (None, "-"):
        if not Path(args.input).exists() and not args.input.startswith("hf:"):
            read_examples(args.input, need_answers=False)  # raises for a missing file, before torch is imported
        return DataFile(args.input)
    if distributed.size() > 1:
        raise InputError("Under torchrun, the processes cannot share standard input. Give a text, or --input FILE.")
    if sys.stdin.isatty():
        raise InputError("There is nothing to answer. Give a text, --input FILE, or lines on standard input.")
    if not (piped := sys.stdin.buffer.read()):
        return []
    text, _ = decode(piped, args.encoding, [])
    return text.removesuffix("\n").split("\n")
