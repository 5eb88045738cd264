import argparse

from everlearn.cli import flags
from everlearn.cli.show import show_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument(
        "--to", required=True, metavar="TASK|N", help="a task's last stage, or a stage's number, even an undone one"
    )
    parser.add_argument("--erase", action="store_true", help="delete the later stages now, not at the next learn")
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner import Learner

    show_status(Learner.open(args.folder).rollback(args.to, erase=args.erase), args.json)
