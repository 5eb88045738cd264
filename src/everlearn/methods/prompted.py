"""The base of methods that leave the model frozen and train vectors to put before its input."""

from typing import Any

from torch import Tensor

from everlearn.components.adapters import Factors
from everlearn.components.prompts import SoftPrompts
from everlearn.errors import NotLowRankError
from everlearn.methods.base import Method, Traits
from everlearn.models import Generator, Layer


class PromptMethod(Method):
    traits = Traits(trains="prompts")
    t5_share = 0.18
    """The default rate on an encoder-decoder, as a share of an embedding's entries."""

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.soft = SoftPrompts(backbone, self.vectors)

    def vectors(self) -> Tensor:
        """(virtual tokens, width): what the numbers given to `soft.prepend` stand for."""
        raise NotImplementedError

    def reserve(self, count: int) -> None:
        self.soft.check_room(count)
        self.added_tokens = count

    def learning_rate(self) -> float:
        """It follows the embeddings, which are large on a T5. experiments/README.md has the trials."""
        share = self.t5_share if self.backbone.encoder_decoder else 0.02
        return float(f"{share * self.soft.scale:.2g}")

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError(
            "This method trains soft prompts and changes no weight, so it has no low-rank update.",
            "Use it through predict or serve, or choose a LoRA method.",
        )
