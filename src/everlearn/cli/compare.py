"""`everlearn compare` runs a grid of streams, methods, options and seeds, and prints a table of the results."""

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
    parser.add_argument("--methods", metavar="A,B", help="methods to compare; with a grid, the labels of those to run")
    parser.add_argument("--seeds", metavar="0,1", help="run each stream with each of these seeds (default: 0)")
    parser.add_argument("--trials", metavar="N", help="tune each method with N trials on development rows")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="split the grid into N parts and run only part I")
    add_stream_arguments(parser)
    flags.add_training(parser)


def main(args: argparse.Namespace) -> None:
    part, hardware = _parse_part(args.part), flags.hardware(args)
    definition, labels = _grid_definition(args)

    from everlearn.report import summary_table
    from everlearn.runner.compare import compare
    from everlearn.runner.grid import make_grid

    grid = make_grid(definition)
    status = compare(grid.only(labels) if labels else grid, Path(args.out), hardware, part=part, track=args.track)
    if status.pending:
        log.info("Cells left to other processes or parts: %d.", status.pending)
    elif status.finished:
        print(summary_table(args.out), end="")
    if status.failures:
        raise EverlearnError(
            "\n  ".join(["These cells failed:", *status.failures])
            + f"\nTracebacks are in {Path(args.out, 'failures')}. The same command tries these cells again."
        )
    log.info("For the page, run: everlearn report %s --out report.html", args.out)


def _grid_definition(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """Return the contents of the grid file, if one is named, with the flags overriding them.

    If the file lists methods, `--methods` selects among them by label. Those labels are the second value.
    """
    definition, streams = _read_positionals(args.streams)
    overrides = plan_fields(args)
    for section in ("settings", "options"):  # in a grid, each of these may list several values
        candidates = {key.replace("-", "_"): _split_commas(value) for key, value in overrides.pop(section).items()}
        definition[section] = definition.get(section, {}) | candidates
    seeds = _split_commas(args.seeds)
    if args.seed is not None:
        seeds += definition["settings"].pop("seed")
    if streams or seeds:
        _unpair_runs(definition)
    if args.task_names is not None:  # the only flag for which False does not mean "not given"
        definition["task_names"] = args.task_names
    overrides |= {"streams": streams, "seeds": seeds, "trials": args.trials}
    definition |= {key: value for key, value in overrides.items() if value}

    names = _split_commas(args.methods) + _split_commas(args.method)
    if definition.get("methods"):
        return definition, names
    return definition | {"methods": [{"method": name} for name in names]}, []


def _read_positionals(names: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the contents of the grid among `names`, if there is one, and the other names, which are streams."""
    from everlearn.runner import grid_file
    from everlearn.streams import BUILT_IN_STREAMS

    grids = [name for name in names if grid_file.is_grid(name)]
    streams = [name for name in names if name not in grids]
    if len(grids) > 1:
        raise InputError(f"Give one grid, not {' and '.join(grids)}.")
    for name in streams:
        is_bare_name = re.fullmatch(r"[\w-]+", name) and not Path(name).is_file()
        if is_bare_name and name not in BUILT_IN_STREAMS:
            raise UnknownNameError("stream or grid", name, [*BUILT_IN_STREAMS, *grid_file.BUILT_IN_GRIDS])
    return grid_file.read_grid(grids[0]) if grids else {}, streams


def _unpair_runs(definition: dict[str, Any]) -> None:
    """Turn a grid's (stream, seed) pairs into `streams` and `seeds`, so that the command line can replace either."""
    if runs := definition.pop("runs", None):
        definition["streams"] = list(dict.fromkeys(stream for stream, _ in runs))
        definition["seeds"] = list(dict.fromkeys(seed for _, seed in runs))


def _split_commas(value: object) -> list[str]:
    return [] if value is None else [item.strip() for item in str(value).split(",")]


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--part takes I/N with I from 1 to N, such as 2/4, not {text!r}.", argument="part")
    return int(match[1]), int(match[2])
