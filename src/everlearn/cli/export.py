"""`everlearn export` writes a learner in a format for other tools, and prints how well the export matches it."""

import argparse

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import Hardware
from everlearn.console import printable, table
from everlearn.results import Export

_MODEL_FORMATS = {"merged": "a merged model", "gguf": "a GGUF model", "peft": "a PEFT adapter"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--format",
        metavar="peft|merged|gguf|onnx|learner",
        help="adapters, a whole model, a model for llama.cpp, a classifier, or a copy without private/ for serving "
        "(default: peft or onnx)",
    )
    parser.add_argument("--task", help="export only this task's weights, if each task has its own")
    parser.add_argument("--rank", type=int, metavar="N", help="compress an adapter to this rank")
    flags.add_json(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.values(args, Hardware))
    result = learner.export(args.out, format=args.format, task=args.task, rank=args.rank)
    if result["format"] == "learner":
        text = printable(
            f"Wrote a copy for serving to {args.out} ({result['bytes'] / 1e6:.1f} MB). It has no private/."
        )
    elif result["format"] == "onnx":
        text = _onnx_text(result, args.out)
    else:
        text = _model_text(result, args.out)
    show(result, args.json, text)


def _model_text(result: Export, out: str) -> str:
    from everlearn.lm.export.card import score_table, summary_lines

    written = _MODEL_FORMATS[result["format"]]
    if result["adapters"]:
        written += " for each task"
        if result["check"]["same_routes"] is not None:
            written += " and the router"
    lines = [
        printable(f"Wrote {written} to {out}."),
        *summary_lines(result),
        "Other tools can generate any text. To restrict them to a task's labels, see the export's README.md.",
    ]
    if rows := score_table(result):
        lines += ["", table(rows, numbers=True)]
    return "\n".join(lines)


def _onnx_text(result: Export, out: str) -> str:
    check = result["check"]
    return (
        f"Wrote an ONNX classifier of {result['labels']} labels to {printable(out)}. See its README.md.\n"
        f"Reloaded with onnxruntime: on {check['prompts']} texts, {check['same_answers']} answers equal the "
        f"learner's, and confidences differ by at most {check['confidence_difference']:.2g}."
    )
