import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.config import Hardware
from everlearn.console import printable, table
from everlearn.errors import InputError
from everlearn.results import Analysis
from everlearn.store.folder import Folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write analysis.json and the figures there")
    parser.add_argument("--format", metavar="png|pdf", help="of the figures (default: png)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="SPARTA: the benchmarks' files of a run")
    parser.add_argument("--inputs", nargs="+", metavar="FILE", help="SPARTA: a file of inputs for each task")
    flags.add_json(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    Folder(args.folder).config()
    if args.format and args.out is None:
        raise InputError("Figures need a folder: add --out DIR.")
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.given(args, Hardware))
    result = learner.analyze(args.out, data=args.data, inputs=args.inputs, format=args.format or "png")
    show(result, args.json, "\n\n".join(_sections(result)))


def _sections(result: Analysis) -> Iterator[str]:
    yield printable(f"{result['method']} on {result['model']}")
    if found := result.get("effective_rank"):
        yield _section(f"Effective rank r90 of {found['measured']}:", _over_layers(found, "r90"))
    if found := result.get("similarity"):
        yield _section("Similarity of the subspaces, from 0 to 1:", _nearest(found))
    if found := result.get("rank_growth"):
        yield _section("CP-Rank's final rank:", _over_layers(found, "ranks"))
    if found := result.get("router_weights"):
        yield _section("Router weight on the components that each task added:", _heaviest(found))
    if found := result.get("branches"):
        yield _section("H-divergence (0 to 2) and Jensen-Shannon (0 to 0.69) by branch:", _divergences(found))
    if found := result.get("routes"):
        yield _section("Where the router sent each task's test rows:", _routes(found))
    if result["skipped"]:
        yield "\n".join(f"Skipped {name}: {reason}" for name, reason in result["skipped"].items())
    written = "\n".join(f"Wrote {printable(path)}" for path in result["files"])
    yield written or "For the figures and every number, add --out DIR."


def _section(title: str, rows: Iterator[list[str]]) -> str:
    return f"{title}\n{table(list(rows), numbers=True)}"


def _over_layers(found: dict[str, Any], key: str) -> Iterator[list[str]]:
    yield ["task", f"mean of {len(found['layers'])} layers", "least", "most"]
    for task, values in zip(found["tasks"], found[key], strict=True):
        yield [task, f"{fmean(values):.1f}", str(min(values)), str(max(values))]


def _nearest(found: dict[str, Any]) -> Iterator[list[str]]:
    yield ["task", "most like", "similarity", "chance"]
    for own, (task, row) in enumerate(zip(found["tasks"], found["phi"], strict=True)):
        if others := [(phi, other) for other, phi in enumerate(row) if other != own and phi is not None]:
            phi, other = max(others)
            yield [task, found["tasks"][other], f"{phi:.3f}", f"{found['chance'][own][other]:.3f}"]


def _heaviest(found: dict[str, Any]) -> Iterator[list[str]]:
    yield ["inputs of", "most on", "share", "if even"]
    for name, shares in zip(found["inputs"], found["shares"], strict=True):
        share, task = max(zip(shares, found["tasks"], strict=True))
        yield [name, task, f"{share:.0%}", f"{1 / len(shares):.0%}"]


def _divergences(found: dict[str, Any]) -> Iterator[list[str]]:
    columns = {
        f"{name} {branch}": found[branch][key]
        for name, key in (("H", "h_divergence"), ("JS", "jensen_shannon"))
        for branch in ("low", "high")
        if branch in found
    }
    yield ["between", *columns]
    for place, pair in enumerate(pairwise(found["inputs"])):
        yield [" and ".join(pair), *(f"{values[place]:.2f}" for values in columns.values())]


def _routes(found: dict[str, Any]) -> Iterator[list[str]]:
    yield ["task", "to itself", "to another", "to the base model", "most confused with"]
    for name, counts, base in zip(found["inputs"], found["counts"], found["base"], strict=True):
        others = {task: count for task, count in zip(found["tasks"], counts, strict=True) if count}
        own = others.pop(name, 0)
        yield [name, str(own), str(sum(others.values())), str(base), max(others, key=others.__getitem__, default="")]
