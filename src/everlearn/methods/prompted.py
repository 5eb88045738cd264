"""The base class of methods that freeze the model and train soft prompts."""

from typing import Any

from torch import Tensor

from everlearn.components.adapters import Factors
from everlearn.components.prompts import SoftPrompts
from everlearn.errors import NotLowRankError
from everlearn.methods.base import Method, Traits
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer


class PromptMethod(Method):
    """Trains vectors to put before the input. A subclass defines `vectors`, and prepends them in `condition`."""

    traits = Traits(trains="prompts")
    t5_relative_rate = 0.18
    """The default learning rate on an encoder-decoder, divided by the root mean square of the embeddings."""

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.soft_prompts = SoftPrompts(backbone, self.vectors)

    def vectors(self) -> Tensor:
        """Return the table that `soft_prompts.prepend` indexes, (virtual tokens, width)."""
        raise NotImplementedError

    def reserve(self, length: int) -> None:
        """Declare the longest soft prompt that a row can get, and check that the model has room for it."""
        self.soft_prompts.check_length(length)
        self.added_tokens = length

    def learning_rate(self) -> float:
        """Scale the rate with the embeddings, which are large on a T5. experiments/README.md has the trials."""
        relative_rate = self.t5_relative_rate if self.backbone.encoder_decoder else 0.02
        return float(f"{relative_rate * self.soft_prompts.scale:.2g}")

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "This method trains soft prompts and changes no weight, so it has no low-rank update.",
            "Use it through predict or serve, or choose a LoRA method.",
        )
