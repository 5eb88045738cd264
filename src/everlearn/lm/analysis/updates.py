"""The weight update of each stage, measured by loading the stages one after another."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from everlearn.components.adapters import Factors
from everlearn.console import progress
from everlearn.errors import InputError
from everlearn.lm.analysis.subspaces import Spectrum, effective_rank, similarity, spectrum
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method
from everlearn.methods.cp_rank import CpRank
from everlearn.methods.selected import TaskLoras
from everlearn.methods.sparta import Sparta
from everlearn.models.layers import Layer
from everlearn.store.records import Stage

LoadStages = Callable[[Sequence[Stage]], Predictor]
"""Loads the learner as it was after the given stages, which are the first ones of its history."""
_MAX_LISTED_VALUES = 128


def stage_names(stages: Sequence[Stage]) -> list[str]:
    """Name each stage after its task, and add the stage's number if that task was learned more than once."""
    names = [stage.names[0] if len(stage.names) == 1 else "all tasks" for stage in stages]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} ({stage.number})" for name, stage in zip(names, stages, strict=True)
    ]


def analyze_updates(stages: Sequence[Stage], load_stages: LoadStages) -> dict[str, Any]:
    """Return `effective_rank`, `similarity` and `rank_growth`. Each is a dict, or the reason why it was skipped."""
    method = load_stages([]).method
    measured = _describe_update(method)
    # If every task starts from the base model, an update is not measured from the stage before.
    independent_tasks = method.traits.isolated or isinstance(method, TaskLoras)
    before = _snapshot(method) if method.traits.trains == "weights" else {}
    spectra: list[list[Spectrum]] = []
    histories = []
    with progress("decomposing updates", len(stages), "stage") as bar:
        for count in range(1, len(stages) + 1):
            method = load_stages(stages[:count]).method
            if not (after := _snapshot(method)):
                reason = "This method makes no fixed change to the weights, so it has no update to decompose."
                return dict.fromkeys(("effective_rank", "similarity"), reason)
            spectra.append([spectrum(state, before.get(layer)) for layer, state in after.items()])
            if not independent_tasks:
                before = after
            if isinstance(method, CpRank):
                histories.append(method.history.tolist())
            bar.update()
    names = stage_names(stages)
    axes = {"tasks": names, "layers": [_describe_layer(layer, method.backbone.encoder_decoder) for layer in after]}
    analyses: dict[str, Any] = {
        "effective_rank": axes | {"measured": measured} | effective_ranks(spectra),
    }
    if len(stages) > 1:
        analyses["similarity"] = {"tasks": names} | similarity(spectra)
    else:
        analyses["similarity"] = "There is one stage, and this compares two or more."
    if histories:
        analyses["rank_growth"] = axes | rank_growth(histories, [stage.cost.steps for stage in stages])
    return analyses


def effective_ranks(spectra: Sequence[Sequence[Spectrum]]) -> dict[str, Any]:
    """Summarise `spectra[task][layer]`. `r90` uses every singular value, but only the largest are listed."""
    r90 = [[effective_rank(layer.values) for layer in task] for task in spectra]
    return {
        "r90": r90,
        "mean": [fmean(task) for task in r90],
        "spectra": [[layer.values[:_MAX_LISTED_VALUES].tolist() for layer in task] for task in spectra],
    }


def rank_growth(histories: Sequence[Sequence[Sequence[int]]], steps: Sequence[int]) -> dict[str, Any]:
    """Rearrange each task's `CpRank.history`, whose rows are [step, *ranks], and extend it to the task's last step."""
    extended = [
        [*rows, [last_step, *rows[-1][1:]]] if last_step > rows[-1][0] else rows
        for rows, last_step in zip(histories, steps, strict=True)
    ]
    return {
        "ranks": [list(rows[-1][1:]) for rows in extended],
        "steps": [[row[0] for row in rows] for rows in extended],
        "history": [[list(row[1:]) for row in rows] for rows in extended],
    }


def _describe_update(method: Method) -> str:
    if isinstance(method, Sparta):
        return "the change over each stage in the sum of both branches' B·A, without the gate"
    if method.traits.trains == "weights":
        start = "from the base model's" if method.traits.isolated else "over each stage"
        return f"the change in each linear layer's weights {start}"
    if isinstance(method, TaskLoras):
        return "each task's own adapter"
    return "the change over each stage in the low-rank update"


def _snapshot(method: Method) -> dict[Layer, Factors | Tensor]:
    """Copy each layer's trained weights or factors to the CPU. The result is empty if the method changes no weight."""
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


def _describe_layer(layer: Layer, encoder_decoder: bool) -> dict[str, Any]:
    """Return a layer's name, block and `module`, which is its role in any block, like `decoder EncDecAttention.v`."""
    module = ".".join(part for part in layer.name.split(".")[-2:] if not part.isdigit())
    if encoder_decoder:
        module = f"{'encoder' if layer.in_encoder else 'decoder'} {module}"
    return {"name": layer.name, "module": module, "block": layer.block}
