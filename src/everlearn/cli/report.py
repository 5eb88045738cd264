"""`everlearn report` prints a table of results, or writes them as a page, a table or a figure."""

import argparse

from everlearn.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a learner, a comparison, a folder that holds several of them, or a results file",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help=".html, .md, .csv, .tex, .png, .pdf, or .json for a results file (default: print a table)",
    )
    parser.add_argument("--baseline", metavar="LABEL", help="the method to compare the others with (default: seq-lora)")
    parser.add_argument(
        "--figure", metavar="overview|matrix|curves|losses", help="what a .png or .pdf shows (default: overview)"
    )


def main(args: argparse.Namespace) -> None:
    from everlearn.report import summary_table, write_report

    if args.out is not None:
        print(write_report(args.paths, args.out, args.baseline, figure=args.figure))
    elif args.figure:
        raise InputError("A figure needs a file: add --out FILE.png or --out FILE.pdf.", argument="out")
    else:
        print(summary_table(args.paths, args.baseline), end="")
