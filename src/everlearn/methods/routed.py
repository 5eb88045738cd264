"""routed: a LoRA for each stage that is never trained again. `everlearn.components.routing` chooses among them."""

from collections.abc import Hashable
from dataclasses import dataclass

from everlearn.config import option
from everlearn.methods.base import Traits
from everlearn.methods.lora import LoraOptions
from everlearn.methods.selected import TaskLoras


@dataclass(frozen=True, kw_only=True)
class RoutedOptions(LoraOptions):
    encoder: str = option("auto", "the sentence encoder that the router reads; none for the base model's own states")
    blocks: int = option(2, "of the base model that the router reads, where it has no encoder", low=0)
    tolerance: float | None = option(
        3.0, "how unlike every task an input may be before it goes to the base model; none for never", low=0
    )


class Routed(TaskLoras):
    """A LoRA for each stage, and a router that sends an input to the stage with the nearest label."""

    Options = RoutedOptions
    small_t5_rate = small_decoder_rate = 3e-3
    mixes_routes = True
    traits = Traits(tasks="routed")

    def adapter(self, task: str, version: int | None = None) -> Hashable:
        return task, self.tasks.count(task) - 1 if version is None else version

    def start_from(self, version: int) -> None:
        """Begin the newest stage with a copy of one of its task's earlier adapters."""
        for lora in self.loras:
            lora.start_from((self.tasks[-1], version))
