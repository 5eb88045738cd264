import argparse

from everlearn.cli import flags
from everlearn.cli.show import show_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("--to", required=True, metavar="TASK", help="the stages after it are deleted")
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner import Learner

    show_status(Learner.open(args.folder).rollback(args.to), args.json)
