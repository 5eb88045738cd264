"""`everlearn analyze` prints a short table for each analysis of a learner."""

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write analysis.json and the figures to this folder")
    parser.add_argument("--format", metavar="png|pdf", help="the figures' format (default: png)")
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="SPARTA: the folder of benchmark files that the run used"
    )
    parser.add_argument("--inputs", nargs="+", metavar="FILE", help="SPARTA: a file of inputs for each task")
    flags.add_json(parser)
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    if args.format and args.out is None:
        raise InputError("Figures need a folder: add --out DIR.", argument="out")
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.values(args, Hardware))
    result = learner.analyze(args.out, data=args.data, inputs=args.inputs, format=args.format or "png")
    show(result, args.json, "\n\n".join(_sections(result)))


def _sections(result: Analysis) -> Iterator[str]:
    yield printable(f"{result['method']} on {result['model']}")
    if ranks := result.get("effective_rank"):
        yield _section(f"Effective rank r90 of {ranks['measured']}:", _rank_rows(ranks, "r90"))
    if similarity := result.get("similarity"):
        yield _section("Similarity of the subspaces, from 0 to 1:", _similarity_rows(similarity))
    if growth := result.get("rank_growth"):
        yield _section("CP-Rank's final rank:", _rank_rows(growth, "ranks"))
    if weights := result.get("router_weights"):
        yield _section("Router weight on the components that each task added:", _router_weight_rows(weights))
    if branches := result.get("branches"):
        yield _section("H-divergence (0 to 2) and Jensen-Shannon (0 to 0.69) by branch:", _divergence_rows(branches))
    if routes := result.get("routes"):
        yield _section("Where the router sent each task's test rows:", _route_rows(routes))
    if result["skipped"]:
        yield "\n".join(f"Skipped {name}: {reason}" for name, reason in result["skipped"].items())
    written = "\n".join(f"Wrote {printable(path)}" for path in result["files"])
    yield written or "For the figures and every number, add --out DIR."


def _section(title: str, rows: Iterator[list[str]]) -> str:
    return f"{title}\n{table(list(rows), numbers=True)}"


def _rank_rows(analysis: dict[str, Any], key: str) -> Iterator[list[str]]:
    """Summarise `analysis[key]`, which holds a rank for each task and layer."""
    yield ["task", f"mean of {len(analysis['layers'])} layers", "least", "most"]
    for task, ranks in zip(analysis["tasks"], analysis[key], strict=True):
        yield [task, f"{fmean(ranks):.1f}", str(min(ranks)), str(max(ranks))]


def _similarity_rows(similarity: dict[str, Any]) -> Iterator[list[str]]:
    """For each task, name the other task whose subspace is most similar."""
    yield ["task", "most like", "similarity", "chance"]
    tasks = similarity["tasks"]
    for index, (task, row) in enumerate(zip(tasks, similarity["phi"], strict=True)):
        candidates = [(phi, other) for other, phi in enumerate(row) if other != index and phi is not None]
        if candidates:
            phi, nearest = max(candidates)
            yield [task, tasks[nearest], f"{phi:.3f}", f"{similarity['chance'][index][nearest]:.3f}"]


def _router_weight_rows(weights: dict[str, Any]) -> Iterator[list[str]]:
    """For each task's inputs, name the task whose components get the most weight."""
    yield ["inputs of", "most on", "share", "if even"]
    for input_task, shares in zip(weights["inputs"], weights["shares"], strict=True):
        top_share, top_task = max(zip(shares, weights["tasks"], strict=True))
        yield [input_task, top_task, f"{top_share:.0%}", f"{1 / len(shares):.0%}"]


def _divergence_rows(branches: dict[str, Any]) -> Iterator[list[str]]:
    """For each pair of consecutive tasks, give the divergences between their outputs in each branch."""
    columns = {
        f"{abbreviation} {branch}": branches[branch][key]
        for abbreviation, key in (("H", "h_divergence"), ("JS", "jensen_shannon"))
        for branch in ("low", "high")
        if branch in branches
    }
    yield ["between", *columns]
    for index, pair in enumerate(pairwise(branches["inputs"])):
        yield [" and ".join(pair), *(f"{values[index]:.2f}" for values in columns.values())]


def _route_rows(routes: dict[str, Any]) -> Iterator[list[str]]:
    """Summarise each row of the router's confusion matrix."""
    yield ["task", "to itself", "to another", "to the base model", "most confused with"]
    for task, counts, n_base in zip(routes["inputs"], routes["counts"], routes["base"], strict=True):
        misrouted = {target: count for target, count in zip(routes["tasks"], counts, strict=True) if count}
        n_correct = misrouted.pop(task, 0)
        most_confused = max(misrouted, key=lambda target: misrouted[target], default="")
        yield [task, str(n_correct), str(sum(misrouted.values())), str(n_base), most_confused]
