import argparse
import sys
from typing import Any

from everlearn import distributed
from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import Hardware, build
from everlearn.console import printable
from everlearn.data.options import ReadOptions
from everlearn.data.readers.decoding import decode
from everlearn.data.reading import read_examples
from everlearn.data.task import joined_columns
from everlearn.errors import InputError
from everlearn.results import Prediction
from everlearn.store.folder import Folder
from everlearn.store.records import task_specs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("text", nargs="?", metavar="TEXT", help="default: each line of standard input")
    parser.add_argument("--input", metavar="FILE", help="a data file, or a .txt file with an input a line")
    parser.add_argument("--task", help="tell the learner whose inputs these are")
    parser.add_argument("--top", type=int, metavar="K", help="analytic: give the K likeliest labels")
    flags.add_abstain(parser)
    flags.add_json(parser)
    free = parser.add_argument_group("free text")
    free.add_argument("--max-new-tokens", type=int, metavar="N", help="default: by the training answers")
    free.add_argument("--schema", metavar="FILE", help="hold each answer to this JSON schema")
    free.add_argument("--base", action="store_true", help="ask the untouched base model")
    flags.add_fields(parser, ReadOptions, "reading files", without=("answers", "label_case", "label_separator"))
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    Folder(args.folder).config()
    inputs = _inputs(args)
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.given(args, Hardware))
    asked = {name: getattr(args, name) for name in ("task", "max_new_tokens", "abstain", "base", "top", "schema")}
    for answer in learner.predict(inputs, **asked):
        show(answer, args.json, _text(answer))


def _text(answer: Prediction) -> str:
    if "heads" in answer:
        return "\t".join(f"{printable(name)}: {_text(one)}" for name, one in answer["heads"].items())
    likeliest = [f"{printable(one['label'])} {one['confidence']:.2f}" for one in answer.get("labels", ())]
    each = [printable(f"{task}: {text}") for task, text in answer.get("answers", {}).items()]
    if answer["abstained"]:
        return "\t".join(["?", *likeliest])
    given = answer["prediction"]
    return "\t".join(likeliest or each) or printable(", ".join(given) if isinstance(given, list) else given)


def _inputs(args: argparse.Namespace) -> list[Any]:
    if args.text is not None and args.input is not None:
        raise InputError("Give a text or --input, not both.")
    if args.text not in (None, "-"):
        return [args.text]
    if args.input not in (None, "-"):
        reading = build(ReadOptions, flags.given(args, ReadOptions), "setting")
        joined = joined_columns(task_specs(Folder(args.folder).stages()).values())
        dataset = read_examples(args.input, reading, need_answers=False, joined=joined)
        dataset.warn()
        return dataset.examples
    if distributed.size() > 1:
        raise InputError("Under torchrun, the processes cannot share standard input. Give a text, or --input FILE.")
    if sys.stdin.isatty():
        raise InputError("There is nothing to answer. Give a text, --input FILE, or lines on standard input.")
    piped = sys.stdin.buffer.read()
    return decode(piped, args.encoding, [])[0].removesuffix("\n").split("\n") if piped else []
