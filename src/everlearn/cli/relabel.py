"""`everlearn relabel` renames, merges or splits a classifier's label."""

import argparse

from everlearn.cli import flags
from everlearn.cli.status_text import show_status
from everlearn.config import Hardware


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("old", metavar="OLD", help="the label to change")
    parser.add_argument(
        "new", nargs="+", metavar="NEW", help="its new name, a label to merge it into, or several to split it into"
    )
    parser.add_argument("--task", help="if several heads have the label, a task that belongs to the head to change")
    flags.add_json(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.values(args, Hardware))
    show_status(learner.relabel(args.old, args.new, task=args.task), args.json)
