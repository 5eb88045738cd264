"""`everlearn discover` groups the inputs that fit no label."""

import argparse

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import Hardware
from everlearn.console import table
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import counted
from everlearn.results import Group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", metavar="FILE", help="a data file of inputs, or a .txt file with one per line")
    parser.add_argument(
        "--task", help="if there are several heads, a task that belongs to the head to use (default: the oldest)"
    )
    parser.add_argument("--output", metavar="FILE", help="write the input rows to this file, with each one's group")
    parser.add_argument(
        "--report", metavar="PAGE", help="write the learner's report, with the groups, to this .html file"
    )
    flags.add_json(parser)
    flags.add_input_reading(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.values(args, Hardware))
    reading = flags.values(args, ReadOptions)
    result = learner.discover(args.file, task=args.task, output=args.output, report=args.report, **reading)
    show(result, args.json, _groups_text(result["groups"], args.output))


def _groups_text(groups: list[Group], output: str | None) -> str:
    if not groups:
        return "No group of five or more similar inputs lies outside the labels."
    rows = [
        [str(number), str(len(group["rows"])), group["nearest_label"], ", ".join(group["keywords"])]
        for number, group in enumerate(groups, 1)
    ]
    summary = f"{counted(sum(len(group['rows']) for group in groups), 'input')} in {counted(len(groups), 'group')}."
    advice = "" if output else " To read and label them, give --output FILE."
    return f"{table([['group', 'rows', 'nearest label', 'keywords'], *rows])}\n\n{summary}{advice}"
