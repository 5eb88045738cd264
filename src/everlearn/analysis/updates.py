"""What each stage did to the weights, found by replaying the stages in order."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from everlearn.analysis.subspaces import Spectrum, effective_rank, similarity, spectrum
from everlearn.components.adapters import Factors
from everlearn.console import progress
from everlearn.errors import InputError
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method
from everlearn.methods.cp_rank import CpRank
from everlearn.methods.selected import TaskLoras
from everlearn.methods.sparta import Sparta
from everlearn.models import Layer
from everlearn.store.records import Stage

Replay = Callable[[Sequence[Stage]], Predictor]
"""Gives the learner as some first stages left it."""
_LISTED_VALUES = 128


def stage_names(stages: Sequence[Stage]) -> list[str]:
    """A task that was learned more than once is told apart by its stage's number."""
    names = [stage.names[0] if len(stage.names) == 1 else "all tasks" for stage in stages]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} ({stage.number})" for name, stage in zip(names, stages, strict=True)
    ]


def analyze_updates(stages: Sequence[Stage], replay: Replay) -> dict[str, Any]:
    """`effective_rank`, `similarity` and `rank_growth`, each as numbers or the reason for none."""
    method = replay([]).method
    measured, separate = _measured(method), method.traits.isolated or isinstance(method, TaskLoras)
    before = _snapshot(method) if method.traits.trains == "weights" else {}
    spectra: list[list[Spectrum]] = []
    histories = []
    with progress("decomposing updates", len(stages), "stage") as bar:
        for count in range(1, len(stages) + 1):
            method = replay(stages[:count]).method
            if not (now := _snapshot(method)):
                reason = "This method makes no fixed change to the weights, so it has no update to decompose."
                return dict.fromkeys(("effective_rank", "similarity"), reason)
            spectra.append([spectrum(state, before.get(layer)) for layer, state in now.items()])
            before = before if separate else now
            if isinstance(method, CpRank):
                histories.append(method.history.tolist())
            bar.update()
    names = stage_names(stages)
    axes = {"tasks": names, "layers": [_describe(layer, method.backbone.encoder_decoder) for layer in now]}
    found: dict[str, Any] = {
        "effective_rank": axes | {"measured": measured} | effective_ranks(spectra),
        "similarity": {"tasks": names} | similarity(spectra)
        if len(stages) > 1
        else "There is one stage, and this compares two or more.",
    }
    if histories:
        found["rank_growth"] = axes | rank_growth(histories, [stage.cost.steps for stage in stages])
    return found


def effective_ranks(spectra: Sequence[Sequence[Spectrum]]) -> dict[str, Any]:
    """Of `spectra[task][layer]`. `r90` counts every singular value, and `spectra` lists the largest."""
    r90 = [[effective_rank(one.values) for one in task] for task in spectra]
    return {
        "r90": r90,
        "mean": [fmean(task) for task in r90],
        "spectra": [[one.values[:_LISTED_VALUES].tolist() for one in task] for task in spectra],
    }


def rank_growth(histories: Sequence[Sequence[Sequence[int]]], steps: Sequence[int]) -> dict[str, Any]:
    """From each task's `CpRank.history` and its number of steps, which closes the history."""
    closed = [
        [*rows, [last, *rows[-1][1:]]] if last > rows[-1][0] else rows
        for rows, last in zip(histories, steps, strict=True)
    ]
    return {
        "ranks": [list(rows[-1][1:]) for rows in closed],
        "steps": [[row[0] for row in rows] for rows in closed],
        "history": [[list(row[1:]) for row in rows] for rows in closed],
    }


def _measured(method: Method) -> str:
    if isinstance(method, Sparta):
        return "the change over each stage in the sum of both branches' B·A, without the gate"
    if method.traits.trains == "weights":
        start = "from the base model's" if method.traits.isolated else "over each stage"
        return f"the change in each linear layer's weights {start}"
    if isinstance(method, TaskLoras):
        return "each task's own adapter"
    return "the change over each stage in the low-rank update"


def _snapshot(method: Method) -> dict[Layer, Factors | Tensor]:
    """A copy, on the CPU, of what the method has made of each layer. Empty if it changes no weight."""
    if method.traits.trains == "weights":
        weights = {layer: layer.module.weight.detach() for layer in method.backbone.all_layers}
        return {layer: (W.T if layer.transposed else W).to("cpu", copy=True) for layer, W in weights.items()}
    if isinstance(method, Sparta):
        factors = {adapter.layer: adapter.factors() for adapter in method.adapters}
    elif isinstance(method, TaskLoras):
        factors = {lora.layer: lora.update() for lora in method.loras}
    else:
        try:
            factors = method.deltas()
        except InputError:
            return {}
    return {
        layer: Factors(*(factor.detach().to("cpu", copy=True) for factor in pair)) for layer, pair in factors.items()
    }


def _describe(layer: Layer, two_stacks: bool) -> dict[str, Any]:
    """`module` is the same for the layer's like in every block, such as `decoder EncDecAttention.v`."""
    stack = ("encoder " if layer.in_encoder else "decoder ") * two_stacks
    module = ".".join(part for part in layer.name.split(".")[-2:] if not part.isdigit())
    return {"name": layer.name, "module": stack + module, "block": layer.block}
