import argparse

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import Hardware
from everlearn.data.reading import Reading
from everlearn.store.folder import Folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", metavar="FILE", help="labelled rows")
    parser.add_argument("--task", help="tell the learner whose rows these are")
    parser.add_argument("--metric", help="default: the task's")
    flags.add_json(parser)
    flags.add_hardware(parser)
    flags.add_fields(parser, Reading, "reading files")


def main(args: argparse.Namespace) -> None:
    Folder(args.folder).header()
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.given(args, Hardware))
    result = learner.evaluate(args.file, task=args.task, metric=args.metric, **flags.given(args, Reading))
    show(result, args.json, f"{result['metric']} {result['score']:.1f} on {result['rows']} rows")
