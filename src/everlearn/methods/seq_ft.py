"""Full fine-tuning. EWC, LwF and the bounds build on it."""

from typing import Any

from torch import nn

from everlearn.components.adapters import Factors
from everlearn.errors import InputError
from everlearn.methods.base import Method, TrainedMap, Traits
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer


class SeqFt(Method):
    """Fine-tunes all the model's weights on each task in turn."""

    small_t5_rate = 1e-4
    mergeable = True
    traits = Traits(trains="weights")

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.model = backbone.model
        # Train the text stacks and the output head. A vision tower sees no input here, so it stays frozen.
        for part in (*(stack.module for stack in backbone.stacks), self.model.get_output_embeddings()):
            part.requires_grad_(True)

    def learning_rate(self) -> float:
        return self._full_weights_rate()

    def weights(self) -> dict[str, nn.Parameter]:
        """Return the trainable weights by name. A tied weight appears once."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def trained_maps(self) -> list[TrainedMap]:
        return [TrainedMap(layer, layer.module.weight) for layer in self.backbone.all_layers]

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        raise InputError(
            "This method changes all the model's weights, so its update has no low-rank form. "
            "Export the whole model, or choose a LoRA method."
        )
