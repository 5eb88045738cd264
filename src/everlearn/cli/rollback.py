"""`everlearn rollback` returns a learner to an earlier stage."""

import argparse

from everlearn.cli import flags
from everlearn.cli.status_text import show_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument(
        "--to",
        required=True,
        metavar="TASK|N",
        help="a task, for the last stage that learned it, or a stage's number, even if it is undone",
    )
    parser.add_argument("--erase", action="store_true", help="delete the later stages now, not at the next learn")
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner import Learner

    show_status(Learner.open(args.folder).rollback(args.to, erase=args.erase), args.json)
