"""`everlearn forget` removes a task, a label or some rows from a learner."""

import argparse
import logging

from everlearn.cli import flags
from everlearn.cli.status_text import show_status
from everlearn.config import Hardware
from everlearn.data.options import ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument(
        "task", nargs="?", metavar="TASK", help="the task to remove or, with --label or --rows, the task to search"
    )
    parser.add_argument("--label", metavar="NAME", help="analytic: remove this label")
    parser.add_argument("--rows", metavar="FILE", help="analytic: remove the effect of these rows from every stage")
    flags.add_json(parser)
    flags.add_fields(parser, ReadOptions, "reading --rows", without=("answers",))
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.values(args, Hardware))
    status = learner.forget(args.task, label=args.label, rows=args.rows, **flags.values(args, ReadOptions))
    show_status(status, args.json)
    logging.getLogger(__name__).info(
        "Removed from this learner. Its copies and exports are unchanged, so replace them too."
    )
