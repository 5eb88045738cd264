import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.classifier.errors import free_text_error
from everlearn.cli import flags
from everlearn.cli.show import show_status
from everlearn.config import Settings, build
from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.errors import InputError
from everlearn.store.folder import Folder

if TYPE_CHECKING:
    from everlearn.learner import Learner

_PASSED_ON = (
    "test",
    "instruction",
    "metric",
    "max_forget",
    "max_drift",
    "keep_test",
    "save_predictions",
    "adopt",
    "anchor",
    "track",
    "head",
    "keep_weights",
    "relearn",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", metavar="FILE", help="the task's rows; see `everlearn check`")
    parser.add_argument("--name", required=True, metavar="TASK", help="a new name, or an old one to add rows to")
    flags.add_model(
        parser, "a language model's name or folder, for free text (default: a sentence encoder, for labels)"
    )
    parser.add_argument("--test", metavar="FILE", help="rows to score on (default: some are held out of FILE)")
    flags.add_json(parser)
    task = parser.add_argument_group("the task")
    task.add_argument("--instruction", metavar="TEXT", help="put before each of this task's inputs")
    task.add_argument("--metric", help="default: accuracy for labels, f1 for several a row, text_overlap for free text")
    task.add_argument(
        "--head", metavar="TASK", help="analytic: the task that asks the same question, or this one for a new question"
    )
    task.add_argument("--adopt", metavar="ADAPTER", help="take this PEFT LoRA as the first task, untrained")
    task.add_argument("--relearn", action="store_true", help="repeat a `learn` whose rows were erased or changed since")
    checks = parser.add_argument_group("checking old tasks, and what is kept")
    checks.add_argument(
        "--max-forget",
        type=float,
        metavar="POINTS",
        help="reject an update that lowers an earlier task's score by more; 100 accepts anything "
        "(default on analytic and routed: 10, unless chance explains the loss)",
    )
    checks.add_argument(
        "--max-drift", type=float, metavar="POINTS", help="refuse to let a chat model drift further from its base"
    )
    checks.add_argument(
        "--keep-weights",
        type=int,
        metavar="N",
        help="full fine-tuning: delete the models of all but the newest N stages",
    )
    checks.add_argument("--keep-test", action="store_true", help="store the test rows' text in the learner")
    checks.add_argument("--save-predictions", action="store_true", help="store the answers to the test rows")
    flags.add_fields(parser, ReadOptions, "reading files")
    flags.add_training(parser)


def main(args: argparse.Namespace) -> None:
    build(Settings, flags.given(args, Settings), "setting")
    for source in (args.file, args.test):  # a mistyped path should not cost a model's download
        if source and not Path(source).exists() and not source.startswith("hf:"):
            read_examples(source)
    keywords = {name: getattr(args, name) for name in _PASSED_ON}
    keywords |= flags.given(args, Settings) | flags.given(args, ReadOptions)
    data, texts = args.file, []
    if args.model is None and not Folder(args.folder).exists():  # the default model is a sentence encoder
        data = read_examples(args.file, build(ReadOptions, flags.given(args, ReadOptions), "setting"))
        if data.labels is None:
            data.warn()
            raise free_text_error(args.name)
        texts = [row.prompt for row in data.examples]
    show_status(_learner(args, texts).learn(data, args.name, **keywords), args.json)


def _learner(args: argparse.Namespace, texts: list[str]) -> "Learner":
    """The `texts` of a new learner's first task choose its encoder."""
    from everlearn.backend.values import LearnerSpec
    from everlearn.learner import Learner
    from everlearn.learner.backends import create_backend, first_difference, method_info, open_backend
    from everlearn.models.loading import model_name

    hardware, options = flags.hardware(args), flags.method_options(args)
    if not Folder(args.folder).exists():
        spec = LearnerSpec(args.model, args.method, options, {}, args.recipe, args.four_bit, first_inputs=texts)
        return Learner(create_backend(args.folder, spec, hardware))
    backend = open_backend(args.folder, hardware)
    config = backend.config
    if args.method:
        method_info(args.method, {}, args.recipe)
    asked = {"model": args.model and model_name(args.model), "method": args.method, "recipe": args.recipe}
    asked = {name: value for name, value in (asked | {"four_bit": args.four_bit}).items() if value}
    asked |= asdict(method_info(config.method, config.options | options).options)
    if change := first_difference(config, asked):
        name, made, wanted = change
        raise InputError(
            f"{args.folder} was made with {name} {made}, which cannot change to {wanted}. "
            "Leave the flag out, or use a new folder."
        )
    return Learner(backend)
