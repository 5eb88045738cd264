import argparse

from everlearn.cli import flags
from everlearn.cli.show import show_status
from everlearn.store.folder import Folder
from everlearn.store.status import status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    folder = Folder(args.folder)
    for stage in folder.stages():  # so that damage shows here, and not first in production
        for name in stage.files:
            folder.stage_file(stage, name)
    show_status(status(folder), args.json, full=True)
