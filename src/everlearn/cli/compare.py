"""everlearn compare"""

import argparse
import logging
import re
from pathlib import Path
from typing import Any

from everlearn.cli import flags
from everlearn.cli.run import add_stream_arguments, plan_fields
from everlearn.errors import EverlearnError, InputError, UnknownNameError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "streams",
        nargs="+",
        metavar="STREAM|GRID",
        help="streams, or a grid: a YAML file, or a built-in one such as sparta-ablation",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the comparison's folder")
    flags.add_model(parser)
    parser.add_argument("--methods", metavar="A,B", help="methods to compare; with a grid, the labels to run")
    parser.add_argument("--seeds", metavar="0,1", help="each stream is run with each (default: 0)")
    parser.add_argument("--trials", metavar="N", help="tune each method with N trials on development rows")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="run only the I-th of N shares of the grid")
    add_stream_arguments(parser)
    flags.add_training(parser)


def main(args: argparse.Namespace) -> None:
    part, hardware = _part(args.part), flags.hardware(args)
    given, labels = _given(args)

    from everlearn.report import summary_table
    from everlearn.runner.compare import compare
    from everlearn.runner.grid import make_grid

    grid = make_grid(given)
    outcome = compare(grid.only(labels) if labels else grid, Path(args.out), hardware, part=part, track=args.track)
    if outcome.pending:
        log.info("Cells left to other processes or parts: %d.", outcome.pending)
    elif outcome.finished:
        print(summary_table(args.out), end="")
    if outcome.failures:
        raise EverlearnError(
            "\n  ".join(["These cells failed:", *outcome.failures])
            + f"\nTracebacks are in {Path(args.out, 'failures')}. The same command tries these cells again."
        )
    log.info("For the page, run: everlearn report %s --out report.html", args.out)


def _given(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The grid's keys with the flags laid over them, and the labels to keep of a grid file's methods."""
    from everlearn.runner import grid_file
    from everlearn.streams import BUILT_IN_STREAMS

    grids = [name for name in args.streams if grid_file.is_grid(name)]
    streams = [name for name in args.streams if name not in grids]
    if len(grids) > 1:
        raise InputError(f"Give one grid, not {' and '.join(grids)}.")
    for name in streams:
        if name not in BUILT_IN_STREAMS and re.fullmatch(r"[\w-]+", name) and not Path(name).is_file():
            raise UnknownNameError("stream or grid", name, [*BUILT_IN_STREAMS, *grid_file.BUILT_IN_GRIDS])
    given = grid_file.read_grid(grids[0]) if grids else {}

    typed = plan_fields(args)
    for kind in ("settings", "options"):
        listed = {key.replace("-", "_"): _listed(value) for key, value in typed.pop(kind).items()}
        given[kind] = given.get(kind, {}) | listed
    seeds = _listed(args.seeds) + (given["settings"].pop("seed") if args.seed is not None else [])
    if (streams or seeds) and (runs := given.pop("runs", None)):
        given["streams"], given["seeds"] = (list(dict.fromkeys(column)) for column in zip(*runs, strict=True))
    if args.task_names is not None:  # the one flag whose false is not the same as its absence
        given["task_names"] = args.task_names
    typed |= {"streams": streams, "seeds": seeds, "trials": args.trials}
    given |= {key: value for key, value in typed.items() if value}

    names = _listed(args.methods) + _listed(args.method)
    if given.get("methods"):
        return given, names
    return given | {"methods": [{"method": name} for name in names]}, []


def _listed(value: object) -> list[str]:
    return [] if value is None else [item.strip() for item in str(value).split(",")]


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--part takes I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(match[1]), int(match[2])
