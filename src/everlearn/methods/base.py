"""The interface between a method and the one training loop. docs/extending.md walks through it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from everlearn.caller import argument
from everlearn.components.adapters import Factors
from everlearn.config import option
from everlearn.errors import InputError, NotLowRankError
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

GENERATIVE_REPLAY_HELP = (
    "generated examples of each earlier task to rehearse; none for 40% of the new rows, 160 to 1,000"
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the options that all methods share. Subclass it to add a method's own."""

    replay: float = option(0.0, "share of each task's rows to store and mix into later tasks", low=0, high=1)
    generative_replay: int | None = option(0, GENERATIVE_REPLAY_HELP, low=0)
    sample_tokens: int = option(128, "maximum tokens of an input that a generator learns to write", low=8, high=4096)
    rehearsal: float | None = option(
        0.0,
        "rehearsal examples per training example; each is the base model's reply to a general prompt",
        low=0,
        high=4,
    )
    migu: float = option(
        0.0, "share of each trained weight matrix's rows that MIGU masks at each step", low=0, high=0.99
    )

    @property
    def rehearses_generated(self) -> bool:
        return self.generative_replay != 0


class TrainedMap(NamedTuple):
    """Holds the parameters that are trained at one linear layer.

    `up` has a row for each of the layer's outputs: it is a LoRA's B, or a dense matrix. `down` is a LoRA's A.
    """

    layer: Layer
    up: nn.Parameter
    down: nn.Parameter | None = None


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Describes what a method trains and how its tasks share it, so that no other code checks a method's class."""

    trains: Literal["adapters", "prompts", "weights"] = "adapters"
    """What is trained. The model's own weights can be trained only if they are unquantised, unsharded and float32."""
    tasks: Literal["shared", "joint", "separate", "routed"] = "shared"
    """Tasks train the same parameters one after another ("shared") or all in one stage ("joint"). Or each task has
    its own parameters, which are selected by the task's name ("separate") or by the router ("routed")."""

    @property
    def isolated(self) -> bool:
        """Whether each task has its own parameters, so that learning one cannot change another's answers."""
        return self.tasks in ("separate", "routed")

    @property
    def routes(self) -> bool:
        """Whether a router chooses the task of each input."""
        return self.tasks == "routed"

    @property
    def newest_state_suffices(self) -> bool:
        """Whether each stage saves the whole model, so that loading needs no earlier stage's state."""
        return self.trains == "weights" and not self.isolated


class Method(nn.Module):
    """The base class of continual-learning methods. Override only the hooks that yours needs.

    For each task, the training loop calls the hooks in this order:

        add_task, begin_task, examples, rehearse
        for each optimizer step: penalty, loss (once per micro-batch), before_step, after_step
        end_task

    The loop owns the backward pass and the optimizer. A stage then saves `state()`, which is what the task trained or
    measured. Loading calls `add_task` and `restore` for each stage in order, so whatever `add_task` freezes or
    derives does not need to be saved.
    """

    Options: ClassVar[type[Options]] = Options
    """The dataclass of this method's options. `self.options` is an instance of it."""
    needs_task_id: ClassVar[bool] = False
    """Whether the method must be told each input's task at inference."""
    mergeable: ClassVar[bool] = False
    """Whether the result is one set of weights that does not depend on the input."""
    mixes_routes: ClassVar[bool] = False
    """Whether `condition` accepts a batch with rows of several tasks."""
    traits: ClassVar[Traits] = Traits()
    small_t5_rate: float = 1e-3
    """The default learning rate on an encoder-decoder of t5-small's width. experiments/README.md has the trials."""
    small_decoder_rate: ClassVar[float] = 1e-3
    """The default learning rate on a decoder-only model of that width."""
    takes_recipe_rate: ClassVar[bool] = True
    """Whether a recipe's learning rate applies to this method's adapters. The papers tuned theirs for low-rank ones."""
    search: ClassVar[dict[str, tuple[Any, ...]]] = {"lr_scale": (1.0, 0.3, 3.0)}
    """The values of settings and options that `compare` tries when it tunes, with the default first."""

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__()
        self.backbone, self.options = backbone, options
        self.tasks: list[str] = []
        """The task of each stage so far, including the one being added. A task that is learned twice occurs twice."""
        self.added_tokens = 0
        """The maximum number of tokens that `condition` adds to a prompt."""

    @classmethod
    def variant(cls, options: Any) -> "type[Method]":
        """Return the class to instantiate, for a method whose options select another implementation."""
        return cls

    def learning_rate(self) -> float:
        """Return the default learning rate.

        It falls as the model gets wider, to the papers' 1e-3 on T5 and to about their 1e-4 on a 7B decoder.
        """
        if self.backbone.encoder_decoder:
            return max(1e-3, self._scale_to_width(self.small_t5_rate, 512))
        return self._scale_to_width(self.small_decoder_rate, 512)

    def _full_weights_rate(self) -> float:
        """Return the default learning rate for full fine-tuning.

        It is lower on a decoder, whose weights are far smaller than T5's, and falls with the width to 1e-5 at 7B.
        """
        if self.backbone.encoder_decoder:
            return max(1e-4, self._scale_to_width(self.small_t5_rate, 512))
        return self._scale_to_width(5e-5, 800)

    def _scale_to_width(self, rate: float, width: int) -> float:
        """Return `rate` for a model up to `width` wide, and proportionally less for a wider one."""
        return rate * min(1.0, width / self.backbone.width)

    def add_task(self) -> None:
        """Allocate parameters for the new task, `self.tasks[-1]`, and freeze earlier ones.

        It also runs for each stage when a learner loads, so it gets no data. Torch's generator is seeded.
        """

    def begin_task(self, rows: list[Row]) -> None:
        """Prepare to train on the task's rows. It runs without gradients, and again when a task is resumed."""

    def examples(self, rows: list[Row]) -> list[Row]:
        """Return the rows to train on, given the task's. It runs again, with the same seed, when a task is resumed."""
        return rows

    def inputs_to_generate(self) -> int:
        """Return how many generated inputs of the newest task a later task needs, apart from `generative_replay`.

        It runs after `end_task`, and again once the task is loaded. If it is not 0, the task gets a generator.
        """
        return 0

    def rehearse(self, generated: Mapping[int, Sequence[Row]]) -> list[Row]:
        """Return the generated rows to train on. They come by the index of their task in `self.tasks`.

        Each has the answer and the soft targets of the model as it was after that task. It runs again when resuming.
        """
        return [row for rows in generated.values() for row in rows]

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Set up the model for a batch, in training and in inference, and return the rows to run it on.

        A method may select an adapter here, or add a soft prompt to each row. Whatever it sets must last until the
        next call, because activation checkpointing runs the layers again in the backward pass.
        """
        return rows

    def loss(self, rows: Sequence[Row]) -> Tensor:
        """Return the loss of a micro-batch, summed over its answer tokens. An override must call `condition`."""
        return self.backbone.cross_entropy(self.condition(rows))

    def penalty(self) -> Tensor | None:
        """Return a regularisation term that needs no data, or None. It is added to the mean loss once per step."""
        return None

    def before_step(self) -> None:
        """Modify the gradients, for example by projecting them. It runs after clipping and before the optimizer."""

    def after_step(self, step: int, steps: int) -> None:
        """Update the method after optimizer step number `step`, counted from 1, of the task's `steps`.

        Torch's generator has the same state on all processes.
        """

    def end_task(self, rows: list[Row]) -> None:
        """Measure what later tasks will need, such as Fisher information, and keep it in buffers.

        It runs after training, without dropout or gradients. The method never sees these rows again.
        """

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        """Return each layer's low-rank update, for `export` and `analyze`. With `task`, return the one that it uses."""
        raise NotLowRankError("This method's update is not a low-rank change of the weights.")

    def trained_maps(self) -> list[TrainedMap]:
        """Return the parameters that are trained at each linear layer, so that MIGU can mask their updates."""
        return []

    def adopt(self, update: Mapping[str, Factors]) -> None:
        """Use an existing LoRA's factors, keyed by layer name, instead of training the newest task."""
        raise InputError(
            "This method cannot adopt a LoRA. Choose one built on LoRA, such as routed or anchored.", argument="adopt"
        )

    def protect(self, rows: list[Row]) -> None:
        """Preserve the model's current behaviour on these rows of general text. It runs before training."""
        raise InputError(
            f"Only the method anchored takes {argument('anchor')}. "
            f"Leave it out, or use {argument('method', 'anchored')}.",
            argument="anchor",
        )

    def details(self) -> dict[str, Any]:
        """Return JSON-serialisable facts about the newest task, which are stored in its stage's record."""
        return {}

    def trainable_count(self) -> int:
        """Return the number of parameters that are being trained."""
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def flops(self, rows: Sequence[Row]) -> float:
        """Return the floating-point operations of `loss` and its backward pass on these rows."""
        return self.backbone.flops(
            rows, trains_weights=self.traits.trains == "weights", added=self.added_tokens, adapters=self.adapter_flops()
        )

    def adapter_flops(self) -> dict[Layer, int]:
        """Return the operations that the adapters add to each layer, for one token of a training pass."""
        return {}

    def keeps(self) -> list[str]:
        """Describe what the method retains of the data besides trained weights. `status` lists these phrases."""
        return []

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that a stage saves: the trainable parameters and the persistent buffers."""
        persistent = self.state_dict(keep_vars=True)
        buffers = {name: buffer for name, buffer in self.named_buffers() if name in persistent}
        return {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad} | buffers

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Load the tensors that `state` returned, or raise KeyError if their names do not match.

        A saved tensor may have another shape than `add_task` gave it, as a buffer of statistics does.
        """
        current = self.state()
        if mismatched := sorted(current.keys() ^ saved.keys()):
            raise KeyError(mismatched[0])
        for name, tensor in current.items():
            tensor.data = saved[name].to(tensor.device, tensor.dtype, copy=True)
