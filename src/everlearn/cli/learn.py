import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.cli import flags
from everlearn.cli.show import show_status
from everlearn.config import Settings, build
from everlearn.data.reading import ReadOptions, read_examples
from everlearn.errors import InputError
from everlearn.store.folder import Folder

if TYPE_CHECKING:
    from everlearn.learner import Learner

_PASSED_ON = (
    "test",
    "instruction",
    "metric",
    "max_forget",
    "keep_test",
    "save_predictions",
    "adopt",
    "anchor",
    "track",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", metavar="FILE", help="the task's rows; see `everlearn check`")
    parser.add_argument("--name", required=True, metavar="TASK", help="a new name, or an old one to add rows to")
    parser.add_argument("--test", metavar="FILE", help="rows to score on (default: some are held out of FILE)")
    parser.add_argument("--instruction", metavar="TEXT", help="put before each of this task's inputs")
    parser.add_argument("--metric", help="default: accuracy for labels, text_overlap for free text")
    parser.add_argument(
        "--max-forget",
        type=float,
        metavar="POINTS",
        help="refuse to cost an old task more (default: 10 on routed; 100 accepts anything)",
    )
    parser.add_argument("--keep-test", action="store_true", help="store the test rows' text in the learner")
    parser.add_argument("--save-predictions", action="store_true", help="store the answers to the test rows")
    parser.add_argument("--adopt", metavar="ADAPTER", help="take this PEFT LoRA as the first task, untrained")
    flags.add_json(parser)
    flags.add_training(parser)
    flags.add_fields(parser, ReadOptions, "reading files")


def main(args: argparse.Namespace) -> None:
    build(Settings, flags.given(args, Settings), "setting")
    if not Folder(args.folder).exists() and args.model is None:
        raise InputError(
            f"{args.folder} is not a learner yet. To make one, give --model, such as google/flan-t5-small."
        )
    for source in (args.file, args.test):  # a mistyped path should not cost a model's download
        if source and not Path(source).exists() and not source.startswith("hf:"):
            read_examples(source)
    keywords = {name: getattr(args, name) for name in _PASSED_ON}
    keywords |= flags.given(args, Settings) | flags.given(args, ReadOptions)
    show_status(_learner(args).learn(args.file, args.name, **keywords), args.json)


def _learner(args: argparse.Namespace) -> "Learner":
    from everlearn.learner.learner import DEFAULT_METHOD, Learner
    from everlearn.learner.loading import resolve
    from everlearn.models.loading import model_name

    hardware, options = flags.hardware(args), flags.method_options(args)
    if not Folder(args.folder).exists():
        made = {"model": args.model, "recipe": args.recipe, "four_bit": args.four_bit}
        method = args.method or DEFAULT_METHOD
        return Learner.unwritten(args.folder, hardware, method=method, options=options, settings={}, **made)
    learner = Learner.open(args.folder, **asdict(hardware))
    config = learner.config
    if args.method:
        resolve(args.method, {}, args.recipe)
    asked = {"model": args.model and model_name(args.model), "method": args.method, "recipe": args.recipe}
    asked = {name: value for name, value in (asked | {"four_bit": args.four_bit}).items() if value}
    asked |= asdict(resolve(config.method, config.options | options, None)[1])
    if change := learner.first_change(asked):
        name, made, wanted = change
        raise InputError(
            f"{args.folder} was made with {name} {made}, which cannot change to {wanted}. "
            "Leave the flag out, or use a new folder."
        )
    return learner
