"""`everlearn run` learns a whole stream of tasks, and prints the score matrix."""

import argparse
from pathlib import Path
from typing import Any

from everlearn.cli import flags
from everlearn.cli.status_text import show_status
from everlearn.config import RECIPES, Settings
from everlearn.errors import InputError


def add_stream_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the stream and for general ability, which `run` and `compare` share."""
    stream = parser.add_argument_group("the stream")
    stream.add_argument("--data", type=Path, metavar="DIR", help="the benchmarks' files (default: download them)")
    stream.add_argument(
        "--task-names",
        action=argparse.BooleanOptionalAction,
        help="start each benchmark prompt with its task's name, as the papers do (default: on)",
    )
    stream.add_argument("--dev", action="store_true", help="score on rows held out of the training set, for tuning")
    stream.add_argument("--forward-transfer", action="store_true", help="also score each task before learning it")
    stream.add_argument(
        "--score-when",
        choices=("stage", "end"),
        help="score earlier tasks after each stage (default), or only at the end",
    )
    general = parser.add_argument_group("general ability")
    general.add_argument("--suite", metavar="NAME,...", help="also score general ability, as `evaluate` does")
    general.add_argument(
        "--suite-data", type=Path, metavar="DIR", help="the suites' files (default: in --data, or the hub's)"
    )
    general.add_argument("--suite-size", type=int, metavar="N", help="rows of each suite (default: all)")
    general.add_argument(
        "--suite-when", choices=("stage", "end"), help="run the suites after each stage (default), or only at the end"
    )


def plan_fields(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of a `RunPlan` that the flags set, except `stream`, `method` and `task_names`."""
    names = ("model", "recipe", "four_bit", "data", "dev", "anchor", "forward_transfer", "score_when")
    fields = {name: getattr(args, name) for name in (*names, "suite_data", "suite_size", "suite_when")}
    fields["suite"] = tuple(name.strip() for name in (args.suite or "").split(",") if name.strip())
    return fields | {"options": flags.method_options(args), "settings": flags.values(args, Settings)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stream", metavar="STREAM", help="a built-in stream (see `everlearn streams`), or a YAML file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the learner's folder")
    flags.add_model(parser)
    flags.add_json(parser)
    add_stream_arguments(parser)
    flags.add_training(parser)


def main(args: argparse.Namespace) -> None:
    if args.model is None:
        raise InputError("A run needs --model, such as google-t5/t5-small.", argument="model")
    from everlearn.runner.run import RunPlan, run_stream

    default_method = args.recipe if args.recipe in RECIPES else "routed"  # each recipe is named after its method
    method = args.method or default_method
    plan = RunPlan(stream=args.stream, method=method, task_names=args.task_names is not False, **plan_fields(args))
    show_status(run_stream(plan, args.out, flags.hardware(args), track=args.track), args.json)
