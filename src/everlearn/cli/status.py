"""`everlearn status` verifies a learner's files and prints its status, without loading a model."""

import argparse

from everlearn.cli import flags
from everlearn.cli.status_text import show_status
from everlearn.store.folder import Folder
from everlearn.store.status import status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    show_status(status(Folder(args.folder), verify=True), args.json, full=True)
