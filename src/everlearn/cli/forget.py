import argparse

from everlearn.cli import flags
from everlearn.cli.show import show_status
from everlearn.config import Hardware


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("task", metavar="TASK")
    flags.add_json(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner import Learner

    show_status(Learner.open(args.folder, **flags.given(args, Hardware)).forget(args.task), args.json)
