"""`everlearn reproduce` regenerates a table or figure of the SPARTA or CP-Rank paper."""

import argparse
import json
import logging
from pathlib import Path

from everlearn.cli import flags
from everlearn.cli.keys import PaperItem
from everlearn.config import Settings, build
from everlearn.console import table
from everlearn.errors import InputError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="items such as sparta/table-4, or a paper for all of its items"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for the results, in which items share runs")
    parser.add_argument("--list", action="store_true", help="list the items")
    parser.add_argument(
        "--scale",
        choices=("small", "paper"),
        default="small",
        help="small models and samples for a CPU (default), or the paper's models and all rows, for a GPU",
    )
    parser.add_argument("--dry-run", action="store_true", help="only check the data and estimate the time")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the benchmarks' files (default: download them)")
    parser.add_argument(
        "--suite-data", type=Path, metavar="DIR", help="the suites' files (default: in --data, or the hub's)"
    )
    flags.add_json(parser)
    changes = parser.add_argument_group("changes to the scale")
    changes.add_argument("--model", help="use this model in place of each of the item's")
    changes.add_argument("--train-size", metavar="N", help="use at most this many training rows per task")
    changes.add_argument("--test-size", metavar="N", help="use at most this many test rows per task")
    changes.add_argument("--seeds", default="0", metavar="0,1", help="average over these seeds (default: 0)")
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.papers.items import all_items, find_items

    items = find_items(args.names) if args.names else list(all_items().values())
    if args.list or not args.names:
        listed = [PaperItem(name=item.name, title=item.title) for item in items]
        print(
            json.dumps(listed)
            if args.json
            else table([["name", "shows"], *([item.name, item.title] for item in items)])
        )
        return
    if args.json:
        raise InputError("--json goes with --list. Each item's runs are written as JSON in --out.", argument="json")
    if args.out is None:
        raise InputError("Give --out DIR, a folder for the runs and the results.", argument="out")
    hardware, typed = flags.hardware(args), flags.values(args, Settings)
    sizes = {name: getattr(build(Settings, typed), name) for name in typed}
    seeds = list(dict.fromkeys(build(Settings, {"seed": seed}).seed for seed in args.seeds.split(",")))

    from everlearn.papers.jobs import Plan
    from everlearn.papers.reproduce import describe_work, reproduce

    plan = Plan(
        out=args.out,
        scale=args.scale,
        model=args.model,
        sizes=sizes,
        seeds=seeds,
        data=args.data,
        suite_data=args.suite_data,
    )
    work = describe_work(items, plan, hardware)
    if args.dry_run:
        print(work)
        return
    log.info("%s", work)
    for markdown in reproduce(items, plan, hardware):
        print(markdown, flush=True)
