"""`everlearn learn` adds a task to a learner, and creates the learner if its folder does not exist."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.classifier.errors import free_text_error
from everlearn.cli import flags
from everlearn.cli.status_text import show_status
from everlearn.config import Settings, build
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset, read_examples
from everlearn.errors import InputError
from everlearn.store.folder import Folder

if TYPE_CHECKING:
    from everlearn.learner import Learner

_LEARN_KEYWORDS = (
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
    "half_life",
    "keep_weights",
    "relearn",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", metavar="FILE", help="the task's rows; see `everlearn check`")
    parser.add_argument(
        "--name", required=True, metavar="TASK", help="a name for a new task, or an existing task to add rows to"
    )
    flags.add_model(
        parser, "a language model's name or folder, for free text (default: a sentence encoder, for labels)"
    )
    parser.add_argument("--test", metavar="FILE", help="rows to score on (default: some are held out of FILE)")
    flags.add_json(parser)
    task = parser.add_argument_group("the task")
    task.add_argument("--instruction", metavar="TEXT", help="text to put before each of this task's inputs")
    task.add_argument(
        "--metric", help="default: accuracy for labels, f1 for multilabel rows, text_overlap for free text"
    )
    task.add_argument(
        "--head",
        metavar="TASK",
        help="analytic: share this task's head; name the task being learned to start a new head",
    )
    task.add_argument(
        "--half-life",
        type=float,
        metavar="STAGES",
        help="analytic: from now on, halve old rows' weight after this many stages; inf stops that (default: inf)",
    )
    task.add_argument("--adopt", metavar="ADAPTER", help="use this PEFT LoRA for the first task instead of training")
    task.add_argument("--relearn", action="store_true", help="repeat a `learn` whose rows were erased or changed since")
    checks = parser.add_argument_group("checking old tasks, and what is kept")
    checks.add_argument(
        "--max-forget",
        type=float,
        metavar="POINTS",
        help="reject an update that lowers an earlier task's score by more; 100 accepts anything "
        "(default on analytic, routed and generative-replay: 10, unless chance explains the loss)",
    )
    checks.add_argument(
        "--max-drift",
        type=float,
        metavar="POINTS",
        help="reject an update that takes a chat model's drift from its base model above this",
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
    settings, reading = flags.values(args, Settings), flags.values(args, ReadOptions)
    # Check the settings and paths first, so that a typo is reported before a model is downloaded.
    build(Settings, settings)
    for source in (args.file, args.test):
        if source and not Path(source).exists() and not source.startswith("hf:"):
            read_examples(source)  # raises the reader's error for a missing file
    data = args.file
    if Folder(args.folder).exists():
        learner = _open_learner(args)
    elif args.model is not None:
        learner = _create_learner(args)
    else:  # the default model depends on the language of the inputs
        data = _read_labels(args.file, args.name, build(ReadOptions, reading))
        learner = _create_learner(args, [example.prompt for example in data.examples])
    keywords = {name: getattr(args, name) for name in _LEARN_KEYWORDS} | settings | reading
    show_status(learner.learn(data, args.name, **keywords), args.json)


def _read_labels(file: str, task: str, reading: ReadOptions) -> Dataset:
    """Read a file whose answers must be labels, since free text needs `--model`."""
    dataset = read_examples(file, reading)
    if dataset.labels is None:
        dataset.warn()
        raise free_text_error(task)
    return dataset


def _create_learner(args: argparse.Namespace, first_inputs: Sequence[str] = ()) -> "Learner":
    """Return a new learner. Unlike `Learner.create`, this writes nothing, so a failed first task leaves no folder."""
    from everlearn.backend.values import LearnerSpec
    from everlearn.learner import Learner
    from everlearn.learner.backends import create_backend

    hardware, options = flags.hardware(args), flags.method_options(args)
    spec = LearnerSpec(
        args.model, args.method, options, recipe=args.recipe, four_bit=args.four_bit, first_inputs=first_inputs
    )
    return Learner(create_backend(args.folder, spec, hardware))


def _open_learner(args: argparse.Namespace) -> "Learner":
    """Open the learner. Flags that are fixed when a learner is created may be repeated, but not changed."""
    from everlearn.learner import Learner
    from everlearn.learner.backends import first_difference, method_info, open_backend
    from everlearn.models.files import model_name

    hardware, options = flags.hardware(args), flags.method_options(args)
    backend = open_backend(args.folder, hardware)
    config = backend.config
    if args.method:
        method_info(args.method, {}, args.recipe)  # so that a misspelled name is reported as unknown, not as a change
    model = model_name(args.model) if args.model else None
    fixed_flags = {"model": model, "method": args.method, "recipe": args.recipe, "four_bit": args.four_bit}
    requested = {name: value for name, value in fixed_flags.items() if value}
    requested |= asdict(method_info(config.method, config.options | options).options)
    if difference := first_difference(config, requested):
        name, stored_value, requested_value = difference
        raise InputError(
            f"{args.folder} was made with {name} {stored_value}, which cannot change to {requested_value}. "
            "Leave the flag out, or use a new folder.",
            argument=name if name in fixed_flags else "options",
        )
    return Learner(backend)
