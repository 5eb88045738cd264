import argparse

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import Hardware
from everlearn.console import printable, table
from everlearn.results import Export
from everlearn.store.folder import Folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--format",
        metavar="peft|merged|gguf|onnx|learner",
        help="adapters, a whole model, one for llama.cpp, a classifier, or a copy without private/ for serving "
        "(default: peft or onnx)",
    )
    parser.add_argument("--task", help="where each task has its own weights: export only this one's")
    parser.add_argument("--rank", type=int, metavar="N", help="compress an adapter to this rank")
    flags.add_json(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    Folder(args.folder).config()
    from everlearn.learner import Learner
    from everlearn.lm.export.card import findings, score_rows

    learner = Learner.open(args.folder, **flags.given(args, Hardware))
    result = learner.export(args.out, format=args.format, task=args.task, rank=args.rank)
    if result["format"] == "learner":
        size = f"{result['bytes'] / 1e6:.1f} MB"
        show(result, args.json, printable(f"Wrote a copy for serving to {args.out} ({size}). It has no private/."))
        return
    if result["format"] == "onnx":
        show(result, args.json, _onnx_text(result, args.out))
        return
    what = {"merged": "a merged model", "gguf": "a GGUF model", "peft": "a PEFT adapter"}[result["format"]]
    if result["adapters"]:
        what += " for each task" + " and the router" * (result["check"]["same_routes"] is not None)
    lines = [printable(f"Wrote {what} to {args.out}."), *findings(result)]
    lines.append("Other tools write freely. To keep them to a task's labels, see the export's README.md.")
    if rows := score_rows(result):
        lines += ["", table(rows, numbers=True)]
    show(result, args.json, "\n".join(lines))


def _onnx_text(result: Export, out: str) -> str:
    check = result["check"]
    return (
        f"Wrote an ONNX classifier of {result['labels']} labels to {printable(out)}. See its README.md.\n"
        f"Reloaded with onnxruntime: on {check['prompts']} texts, {check['same_answers']} answers equal the "
        f"learner's, and confidences differ by at most {check['confidence_difference']:.2g}."
    )
