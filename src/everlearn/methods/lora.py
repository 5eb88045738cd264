"""Plain LoRA: one for all tasks (seq-lora), or a new one for each task (inc-lora). Most methods build on these."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from everlearn.caller import method_option
from everlearn.components.adapters import Factors, Lora
from everlearn.config import option
from everlearn.errors import InputError
from everlearn.methods.base import Method, Options, TrainedMap
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer, match_layer_names


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(Options):
    targets: Literal["qv", "all"] = option("qv", "adapt the query and value projections, or all linear layers")


@dataclass(frozen=True, kw_only=True)
class LoraOptions(AdapterOptions):
    """Holds the options of a `LoraMethod`: `targets`, `rank`, `scale` and `dropout`."""

    rank: int = option(8, "LoRA rank of each task's update", low=1, high=4096)
    scale: float = option(4.0, "multiplies B·A; in PEFT, lora_alpha / r", low=1e-6)
    dropout: float = option(0.0, "dropout probability on the adapter's input", low=0, high=0.99)


class LoraMethod(Method):
    """Puts a LoRA on each target layer. Each task freezes the earlier factors and trains new ones on top."""

    Options: ClassVar[type[Options]] = LoraOptions
    mergeable = True

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.loras = [self.new_lora(layer).to(backbone.device) for layer in backbone.layers(options.targets)]
        self.layers = nn.ModuleList(self.loras)
        for lora in self.loras:
            backbone.attach(lora.layer, lora)

    def new_lora(self, layer: Layer) -> Lora:
        """Create the adapter for one layer. Override this to use a subclass of `Lora`."""
        return Lora(layer, self.options.scale, self.options.dropout)

    def add_task(self) -> None:
        for lora in self.loras:
            if len(self.tasks) > 1:
                lora.freeze()
            lora.reset(self.options.rank)

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        return {lora.layer: lora.total() for lora in self.loras}

    def trained_maps(self) -> list[TrainedMap]:
        return [TrainedMap(lora.layer, lora.B, lora.A) for lora in self.loras]

    def adapter_flops(self) -> dict[Layer, int]:
        return {lora.layer: lora.flops() for lora in self.loras}

    def adopt(self, update: Mapping[str, Factors]) -> None:
        update = match_layer_names(update, self.backbone.all_layers)
        if unadapted := sorted(update.keys() - {lora.layer.name for lora in self.loras}):
            raise InputError(
                f"The adapter changes {unadapted[0]}, which this learner does not adapt. "
                f"Check that it was made for this model; if so, use {method_option('targets', 'all')}.",
                argument="adopt",
            )
        rank = max(len(factors.A) for factors in update.values())
        for lora in self.loras:
            lora.reset(rank)  # layers and ranks that the adapter lacks add nothing, and can be trained later
            if factors := update.get(lora.layer.name):
                if (factors.A.shape[1], len(factors.B)) != (lora.layer.d_in, lora.layer.d_out):
                    raise InputError(
                        f"The adapter's {lora.layer.name} has the wrong size, so the adapter was made for another "
                        "model.",
                        argument="adopt",
                    )
                with torch.no_grad():
                    lora.A[: len(factors.A)] = factors.A
                    lora.B[:, : len(factors.A)] = factors.B / lora.scale


class IncLora(LoraMethod):
    """Trains a new LoRA for each task, on top of the frozen earlier ones."""


class SeqLora(LoraMethod):
    """Trains one LoRA on each task in turn."""

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            super().add_task()
