import argparse
from pathlib import Path

from everlearn.cli import flags
from everlearn.cli.show import evaluation_text, show
from everlearn.config import Hardware
from everlearn.console import table
from everlearn.data.options import ReadOptions
from everlearn.errors import InputError, ScoreError
from everlearn.store.folder import Folder

_OF_FILE = ("task", "metric", "abstain", "by_label", "errors", "min_score", "out_of_scope")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", nargs="?", metavar="FILE", help="labelled rows")
    parser.add_argument("--task", help="tell the learner whose rows these are")
    parser.add_argument("--metric", help="default: the task's")
    parser.add_argument("--by-label", action="store_true", default=None, help="each label's precision, recall and F1")
    parser.add_argument("--errors", metavar="FILE", help="write the rows that it gets wrong to a .csv or .jsonl file")
    parser.add_argument("--min-score", type=float, metavar="S", help="exit with status 3 below this score")
    parser.add_argument("--out-of-scope", metavar="LABEL", help="the label of the rows that it should abstain on")
    flags.add_abstain(parser)
    flags.add_json(parser)
    general = parser.add_argument_group("general ability, in place of FILE")
    general.add_argument(
        "--suite", metavar="NAME,...", help="mmlu, bbh, gsm8k, agieval, or any task of lm-evaluation-harness"
    )
    general.add_argument("--suite-data", type=Path, metavar="DIR", help="the suites' files (default: the hub's)")
    general.add_argument("--suite-size", type=int, metavar="N", help="rows of each suite (default: all)")
    flags.add_fields(parser, ReadOptions, "reading files")
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    Folder(args.folder).config()
    _check(args)
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.given(args, Hardware))
    if args.suite is None:
        asked = {name: getattr(args, name) for name in _OF_FILE}
        try:
            result = learner.evaluate(args.file, **asked, **flags.given(args, ReadOptions))
        except ScoreError as error:
            show(error.result, args.json, evaluation_text(error.result))
            raise
        show(result, args.json, evaluation_text(result))
        return
    results = learner.evaluate_suite(args.suite, data=args.suite_data, size=args.suite_size)
    rows = [["suite", "metric", "rows", "base model", "learner", "change"]]
    for name, one in results.items():
        scores = [f"{one['base']:.1f}", f"{one['score']:.1f}", f"{one['score'] - one['base']:+.1f}"]
        rows.append([name, one["metric"], str(one["rows"]), *scores])
    show(results, args.json, table(rows, numbers=True))


def _check(args: argparse.Namespace) -> None:
    if (args.file is None) == (args.suite is None):
        raise InputError("Give either a FILE of labelled rows, or --suite for general ability.")
    of_file = [*_OF_FILE, *flags.given(args, ReadOptions)]
    for name in of_file if args.file is None else ["suite_data", "suite_size"]:
        if getattr(args, name) is not None:
            partner = "a FILE" if args.file is None else "--suite"
            raise InputError(f"--{name.replace('_', '-')} goes only with {partner}. Leave it out.")
