"""routed: each stage trains its own LoRA, which is then frozen. `everlearn.components.routing` chooses among them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from everlearn.config import option
from everlearn.methods.base import Traits
from everlearn.methods.lora import LoraOptions
from everlearn.methods.selected import TaskLoras
from everlearn.models.generator import Generator


@dataclass(frozen=True, kw_only=True)
class RoutedOptions(LoraOptions):
    targets: Literal["qv", "all"] | None = option(  # type: ignore[assignment]
        None, "adapt the query and value projections, or all linear layers (default: all on a decoder, qv on T5)"
    )
    encoder: str = option("auto", "the router's sentence encoder; none uses the base model's hidden states")
    blocks: int = option(2, "blocks of the base model that compute the router's features, if it has no encoder", low=0)
    tolerance: float | None = option(
        3.0, "how far out of scope an input may be before it goes to the base model; none for never", low=0
    )


class Routed(TaskLoras):
    """Trains a LoRA for each stage, and routes each input to the stage with the nearest label."""

    Options: ClassVar[type[LoraOptions]] = RoutedOptions
    small_t5_rate = small_decoder_rate = 3e-3
    mixes_routes = True
    traits = Traits(tasks="routed")

    def __init__(self, backbone: Generator, options: Any) -> None:
        # All layers score far higher on a decoder, and about the same on a T5. experiments/README.md has the trials.
        targets = options.targets or ("qv" if backbone.encoder_decoder else "all")
        super().__init__(backbone, replace(options, targets=targets))

    def adapter_key(self, task: str, version: int | None = None) -> Hashable:
        """Key LoRAs by task and version. A task's stages are its versions, from 0, and the default is the newest."""
        if version is None:
            version = self.tasks.count(task) - 1
        return task, version

    def start_from(self, version: int) -> None:
        """Initialise the newest stage's LoRA with a copy of an earlier version of the same task."""
        for lora in self.loras:
            lora.start_from((self.tasks[-1], version))
