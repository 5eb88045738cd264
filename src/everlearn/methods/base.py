"""The interface between a method and the one training loop. docs/extending.md walks through it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from everlearn.caller import argument
from everlearn.components.adapters import Factors
from everlearn.config import option
from everlearn.errors import InputError, NotLowRankError
from everlearn.models import Generator, Layer, Row


@dataclass(frozen=True, kw_only=True)
class Options:
    """What any method can be given. A method's own options extend these."""

    replay: float = option(0.0, "share of each task's rows to store and mix into later tasks", low=0, high=1)
    rehearsal: float | None = option(
        0.0, "the base model's replies to general prompts to mix in, a row of the task", low=0, high=4
    )
    migu: float = option(0.0, "share of each trained map's rows that MIGU masks at each step", low=0, high=0.99)


class TrainedMap(NamedTuple):
    """What is trained at one layer: `up` has a row for each of its outputs, and `down` is a LoRA's A."""

    layer: Layer
    up: nn.Parameter
    down: nn.Parameter | None = None


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a method needs and does, for the rest of the program to go by."""

    trains: Literal["adapters", "prompts", "weights"] = "adapters"
    """What is trained. Training the model's own weights needs them unquantised, unsharded and in float32."""
    tasks: Literal["shared", "joint", "separate", "routed"] = "shared"
    """Tasks share what is trained, in turn or all in one stage, or each has its own: by name, or by the router."""

    @property
    def isolated(self) -> bool:
        """Learning a task never changes the answers that are given under another task."""
        return self.tasks in ("separate", "routed")

    @property
    def routes(self) -> bool:
        return self.tasks == "routed"

    @property
    def newest_state_suffices(self) -> bool:
        """Whether each stage saves the whole model, so that loading needs no earlier stage's state."""
        return self.trains == "weights" and not self.isolated


class Method(nn.Module):
    """A way to learn tasks in turn. Override only the hooks that it needs.

    A stage saves `state()`: what that task trained or measured. Loading calls `add_task` and `restore` for
    each stage in order, so whatever `add_task` freezes or derives needs no saving of its own.
    """

    Options: ClassVar[type[Options]] = Options
    needs_task_id: ClassVar[bool] = False
    mergeable: ClassVar[bool] = False
    """Its result is one set of weights, whatever the input."""
    mixes_routes: ClassVar[bool] = False
    """`condition` takes rows of several tasks at once."""
    traits: ClassVar[Traits] = Traits()
    small_t5_rate: float = 1e-3
    """The default rate on an encoder-decoder as narrow as t5-small. experiments/README.md has the trials."""
    small_decoder_rate: ClassVar[float] = 1e-3
    """Likewise on a decoder."""
    takes_recipe_rate: ClassVar[bool] = True
    """If it trains adapters. The papers' rates are for low-rank ones."""
    search: ClassVar[dict[str, tuple[Any, ...]]] = {"lr_scale": (1.0, 0.3, 3.0)}
    """Values of settings and options for `compare` to try, the default first."""

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__()
        self.backbone, self.options = backbone, options
        self.tasks: list[str] = []
        """Every stage's task so far, the one being added included. A task learned twice is there twice."""
        self.added_tokens = 0
        """The most that `condition` adds to a prompt."""

    @classmethod
    def variant(cls, options: Any) -> "type[Method]":
        """The class that these options ask for."""
        return cls

    def learning_rate(self) -> float:
        """The default. It falls with the width: to the papers' 1e-3 on T5, and their 1e-4 or so on a 7B decoder."""
        if self.backbone.encoder_decoder:
            return max(1e-3, self._narrowed(self.small_t5_rate, 512))
        return self._narrowed(self.small_decoder_rate, 512)

    def _full_rate(self) -> float:
        """For dense weights. A decoder's are far smaller than T5's. The rate falls with the width, to 1e-5 at 7B."""
        if self.backbone.encoder_decoder:
            return max(1e-4, self._narrowed(self.small_t5_rate, 512))
        return self._narrowed(5e-5, 800)

    def _narrowed(self, rate: float, width: int) -> float:
        """`rate` on models up to `width` wide, and less in proportion on wider ones."""
        return rate * min(1.0, width / self.backbone.width)

    def add_task(self) -> None:
        """Allocate and freeze for `self.tasks[-1]`. It sees no data, and torch's generator is seeded."""

    def begin_task(self, rows: list[Row]) -> None:
        """Before training, without gradients, with the task's rows. It runs again when a task is resumed."""

    def examples(self, rows: list[Row]) -> list[Row]:
        """What to train on. It runs again, under the same seed, when a task is resumed."""
        return rows

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Get ready for a batch, in training and inference alike, and give the rows to run.

        What it sets must stay until the next call: checkpointing runs the layers again in the backward pass.
        """
        return rows

    def loss(self, rows: Sequence[Row]) -> Tensor:
        """Of a micro-batch, summed over its answer tokens."""
        return self.backbone.cross_entropy(self.condition(rows))

    def penalty(self) -> Tensor | None:
        """Added once a step to the mean loss. It sees no data."""
        return None

    def before_step(self) -> None:
        """Between the clipped gradient and the optimizer's step, where a method may project that gradient."""

    def after_step(self, step: int, steps: int) -> None:
        """After the optimizer's step number `step`, from 1. Torch's generator is the same on all processes."""

    def end_task(self, rows: list[Row]) -> None:
        """After training, without dropout or gradients, with the task's rows for the last time."""

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        """The low-rank update of each layer: the whole of it, or the one that serves `task`."""
        raise NotLowRankError("This method's update is not a low-rank change of the weights.")

    def trained_maps(self) -> list[TrainedMap]:
        """The linear maps being trained, for MIGU."""
        return []

    def adopt(self, update: Mapping[str, Factors]) -> None:
        """Take an existing LoRA, by layer name, in place of training the newest task."""
        raise InputError("This method cannot adopt a LoRA. Choose one built on LoRA, such as routed or anchored.")

    def protect(self, rows: list[Row]) -> None:
        """Before training: keep the model's present behaviour on these rows of general text."""
        raise InputError(
            f"Only the method anchored takes {argument('anchor')}. "
            f"Leave it out, or use {argument('method', 'anchored')}.",
            argument="anchor",
        )

    def details(self) -> dict[str, Any]:
        """Facts about the newest task for its stage's record, as JSON."""
        return {}

    def trainable_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def flops(self, rows: Sequence[Row]) -> float:
        """Of `loss` and its backward pass on these rows."""
        return self.backbone.flops(rows, trains_weights=self.traits.trains == "weights", added=self.added_tokens)

    def keeps(self) -> list[str]:
        """In words, what it retains of the data besides trained weights."""
        return []

    def state(self) -> dict[str, Tensor]:
        """The trainable parameters and the persistent buffers."""
        persistent = self.state_dict(keep_vars=True)
        buffers = {name: buffer for name, buffer in self.named_buffers() if name in persistent}
        return {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad} | buffers

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Take back what `state` gave. Shapes may differ from those of `add_task`, as statistics' do."""
        own = self.state()
        if differing := sorted(own.keys() ^ saved.keys()):
            raise KeyError(differing[0])
        for name, tensor in own.items():
            tensor.data = saved[name].to(tensor.device, tensor.dtype, copy=True)
