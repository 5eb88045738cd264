"""SPARTA's activations on sets of inputs: the routers' weights, and the output of each branch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everlearn.console import progress
from everlearn.lm.analysis.divergence import h_divergence, jensen_shannon, tsne
from everlearn.methods.sparta import GatedBranches, Sparta
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row


class Activations(NamedTuple):
    """What SPARTA computed on one set of inputs."""

    weights: Tensor | None
    """(components,): α averaged over prompt tokens, layers and rows. None if the router does not use attention."""
    features: dict[str, np.ndarray]
    """For each branch, (rows, d_out): its gated output in the last layer, averaged over a prompt's tokens."""


def _prompt_adapters(method: Sparta) -> list[GatedBranches]:
    """Return the adapters that the prompt passes through: the encoder's if there is one, and otherwise all."""
    return [adapter for adapter in method.adapters if adapter.layer.in_encoder] or method.adapters


@torch.no_grad()
def record(method: Sparta, rows: Sequence[Row]) -> Activations:
    """Run the model on the prompts, and record the router weights and the last layer's branch outputs."""
    backbone, adapters = method.backbone, {adapter.layer: adapter for adapter in _prompt_adapters(method)}
    last_adapter = [*adapters.values()][-1]
    # With an answer of one token, a decoder's input is the prompt and nothing else.
    rows = [replace(row, answer=(backbone.tokens.end_id,)) for row in rows]
    features = {name: torch.zeros(len(rows), last_adapter.layer.d_out) for name in last_adapter.branches}
    weights: list[Tensor] = []

    def row_means(by_token: Tensor) -> Tensor:
        parts = by_token.split([len(rows[index].prompt) for index in batch])
        return torch.stack([part.mean(dim=0) for part in parts]).cpu()

    def hook(layer: Layer, x: Tensor, output: Tensor) -> None:
        if (alpha := adapters[layer].weights(x)) is not None:
            weights.append(row_means(alpha).sum(dim=0))
        if layer is last_adapter.layer:
            for name, branch in last_adapter.branches.items():
                features[name][batch] = row_means(last_adapter.add(branch, x, alpha, torch.zeros_like(output)))

    with backbone.watching(list(adapters), hook):
        for batch in backbone.batches(rows):
            backbone.logits([rows[index] for index in batch])
    mean = torch.stack(weights).sum(dim=0) / (len(rows) * len(adapters)) if weights else None
    return Activations(mean, {name: values.numpy() for name, values in features.items()})


def record_all(method: Sparta, inputs: Mapping[str, Sequence[Row]]) -> dict[str, Activations]:
    activations = {}
    with progress("running inputs", sum(map(len, inputs.values())), "row") as bar:
        for name, rows in inputs.items():
            activations[name] = record(method, rows)
            bar.update(len(rows))
    return activations


def router_weights(activations: Mapping[str, Activations], tasks: Sequence[str]) -> dict[str, Any] | None:
    """Return `weights[input][task][component]` and their sums `shares[input][task]`, or None without a router."""
    by_input = [recorded.weights for recorded in activations.values() if recorded.weights is not None]
    if not by_input:
        return None
    weights = torch.stack(by_input).view(len(by_input), len(tasks), -1)  # every task adds equally many components
    return {
        "inputs": list(activations),
        "tasks": list(tasks),
        "weights": weights.tolist(),
        "shares": weights.sum(dim=2).tolist(),
    }


def compare_branches(activations: Mapping[str, Activations]) -> dict[str, Any]:
    """For each branch, return `tsne[input][row]` and the two divergences between consecutive sets of inputs."""
    names = list(activations)
    branch_names = list(activations[names[0]].features)
    rows = [len(next(iter(recorded.features.values()))) for recorded in activations.values()]
    result: dict[str, Any] = {"inputs": names, "rows": rows}
    for branch in branch_names:
        features = [recorded.features[branch] for recorded in activations.values()]
        result[branch] = {
            "h_divergence": [h_divergence(*pair) for pair in pairwise(features)],
            "jensen_shannon": [jensen_shannon(*pair) for pair in pairwise(features)],
            "tsne": [points.tolist() for points in np.split(tsne(np.vstack(features)), np.cumsum(rows)[:-1])],
        }
    return result
