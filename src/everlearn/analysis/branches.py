"""SPARTA on sets of inputs: which components its routers weigh, and what each branch puts out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everlearn.analysis.divergence import h_divergence, jensen_shannon, tsne
from everlearn.console import progress
from everlearn.methods.sparta import GatedBranches, Sparta
from everlearn.models import Layer, Row


class Observed(NamedTuple):
    weights: Tensor | None
    """(components,): the mean α over a prompt's tokens, the routers and the rows. None without attention."""
    features: dict[str, np.ndarray]
    """For each branch, (rows, d_out): its gated output in the last layer, averaged over a prompt's tokens."""


def prompt_adapters(method: Sparta) -> list[GatedBranches]:
    """Those that every token of the prompt passes through: an encoder's, or else all."""
    return [adapter for adapter in method.adapters if adapter.layer.in_encoder] or method.adapters


@torch.no_grad()
def observe(method: Sparta, rows: Sequence[Row]) -> Observed:
    backbone, adapters = method.backbone, {adapter.layer: adapter for adapter in prompt_adapters(method)}
    last = [*adapters.values()][-1]
    # With an answer of one token, a decoder's input is the prompt and nothing else.
    rows = [replace(row, answer=(backbone.tokens.end_id,)) for row in rows]
    features = {name: torch.zeros(len(rows), last.layer.d_out) for name in last.branches}
    weights: list[Tensor] = []

    def row_means(by_token: Tensor) -> Tensor:
        parts = by_token.split([len(rows[index].prompt) for index in batch])
        return torch.stack([part.mean(dim=0) for part in parts]).cpu()

    def see(layer: Layer, x: Tensor, output: Tensor) -> None:
        if (alpha := adapters[layer].weights(x)) is not None:
            weights.append(row_means(alpha).sum(dim=0))
        for name, branch in last.branches.items() if layer is last.layer else ():
            features[name][batch] = row_means(last.add(branch, x, alpha, torch.zeros_like(output)))

    with backbone.watching(list(adapters), see):
        for batch in backbone.batches(rows):
            backbone.logits([rows[index] for index in batch])
    mean = torch.stack(weights).sum(dim=0) / (len(rows) * len(adapters)) if weights else None
    return Observed(mean, {name: values.numpy() for name, values in features.items()})


def observe_all(method: Sparta, inputs: Mapping[str, Sequence[Row]]) -> dict[str, Observed]:
    observed = {}
    with progress("running inputs", sum(map(len, inputs.values())), "row") as bar:
        for name, rows in inputs.items():
            observed[name] = observe(method, rows)
            bar.update(len(rows))
    return observed


def router_weights(observed: Mapping[str, Observed], tasks: Sequence[str]) -> dict[str, Any] | None:
    """`weights[input][task][component]`, and their sums in `shares`. Each task added as many as any other."""
    found = [one.weights for one in observed.values() if one.weights is not None]
    if not found:
        return None
    weights = torch.stack(found).view(len(found), len(tasks), -1)
    return {
        "inputs": list(observed),
        "tasks": list(tasks),
        "weights": weights.tolist(),
        "shares": weights.sum(dim=2).tolist(),
    }


def compare_branches(observed: Mapping[str, Observed]) -> dict[str, Any]:
    """For each branch: `tsne[input][row]`, and both divergences between each set of inputs and the next."""
    names = list(observed)
    first = observed[names[0]].features
    rows = [len(next(iter(one.features.values()))) for one in observed.values()]
    found: dict[str, Any] = {"inputs": names, "rows": rows}
    for branch in first:
        sets = [one.features[branch] for one in observed.values()]
        found[branch] = {
            "h_divergence": [h_divergence(*pair) for pair in pairwise(sets)],
            "jensen_shannon": [jensen_shannon(*pair) for pair in pairwise(sets)],
            "tsne": [points.tolist() for points in np.split(tsne(np.vstack(sets)), np.cumsum(rows)[:-1])],
        }
    return found
