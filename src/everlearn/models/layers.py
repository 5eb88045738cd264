"""Finding a model's Transformer blocks, and the linear layers in them that can take adapters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from everlearn.caller import method_option
from everlearn.errors import InputError

T = TypeVar("T")
TEXT_STACK = "language_model."
"""The extra part of a layer's name when the model is loaded together with a vision tower."""

# A fused projection holds q, k and v side by side. Like PEFT, we adapt it whole.
_QUERY_OR_VALUE = {"q", "v", "q_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value", "in_proj_qkv", "Wqkv"}
_LATENT_QUERY_OR_VALUE = {"q_b_proj", "kv_b_proj"}  # DeepSeek's, each of which has its own low-rank input
_KEY_OR_VALUE = {"k", "v", "k_proj", "v_proj"}
_CROSS_ATTENTION = {"EncDecAttention", "encoder_attn", "cross_attn"}
_READS_PARENT_INPUT = _QUERY_OR_VALUE | _KEY_OR_VALUE | {"gate_proj", "up_proj", "wi_0", "wi_1"}


@dataclass(frozen=True, kw_only=True)
class LayerRule:
    """Decides, by module name, which linear layers can take adapters."""

    excluded: frozenset[str]
    """Layers at or under a module with one of these names are never adapted."""
    query_or_value: frozenset[str]
    """The layers that `targets="qv"` selects."""


LAYER_RULE = 2
"""The version of `CURRENT_RULE`. A learner stores it, because its saved weights follow the order of its layers."""
CURRENT_RULE = LayerRule(
    # An expert sees only some tokens. The others choose experts or positions, so they give indices or no gradient.
    excluded=frozenset({"experts", "router", "gate", "indexer"}),
    query_or_value=frozenset(_QUERY_OR_VALUE | _LATENT_QUERY_OR_VALUE),
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer of the base model: `Linear`, GPT-2's `Conv1D` or a 4-bit one."""

    name: str
    module: Any
    d_in: int
    d_out: int
    block: int
    """The index of its block within the encoder or the decoder."""
    in_encoder: bool
    reads_encoder: bool
    """Whether its input has the encoder's positions: true in the encoder, and for cross-attention's keys and values."""
    input: str
    """Identifies its input. Layers with the same `input` receive the same tensor."""

    @property
    def kind(self) -> str:
        """The last part of the name, such as `q_proj`."""
        return self.name.rsplit(".", 1)[1]

    @property
    def transposed(self) -> bool:
        """Whether the weight is stored as (d_in, d_out)."""
        return isinstance(self.module, Conv1D)


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder. `attribute` is the name under which `module` holds its list of blocks."""

    module: Any
    attribute: str

    @property
    def blocks(self) -> nn.ModuleList:
        return getattr(self.module, self.attribute)


def find_stacks(model: Any) -> list[Stack]:
    """Return the encoder and the decoder, or the decoder alone. A vision tower is never included."""
    roots = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model.get_decoder()]
    stacks = []
    for root in roots:
        candidates = [
            Stack(module, name)
            for module in root.modules()
            for name, child in module.named_children()
            if isinstance(child, nn.ModuleList)
        ]
        if not candidates:
            message = f"No Transformer blocks were found in {type(model).__name__}. Choose another model."
            raise InputError(message, argument="model")
        stacks.append(max(candidates, key=lambda stack: sum(map(torch.numel, stack.blocks.parameters()))))
    return stacks


def find_layers(model: Any, stacks: list[Stack], rule: LayerRule = CURRENT_RULE) -> list[Layer]:
    """List the linear layers in the stacks' blocks that can take adapters, in the model's order."""
    names = {module: name for name, module in model.named_modules()}
    return [
        _describe(names[module], module, index, in_encoder=stack is not stacks[-1])
        for stack in stacks
        for index, block in enumerate(stack.blocks)
        for path, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and rule.excluded.isdisjoint(path.split("."))
    ]


def select(layers: list[Layer], targets: str, rule: LayerRule = CURRENT_RULE) -> list[Layer]:
    selected = layers if targets == "all" else [layer for layer in layers if layer.kind in rule.query_or_value]
    if not selected:
        raise InputError(
            f"This model has no layers named as query or value projections. Use {method_option('targets', 'all')}.",
            argument="options",
        )
    return selected


def match_layer_names(by_name: Mapping[str, T], layers: Iterable[Layer]) -> dict[str, T]:
    """Rename the keys to the names of `layers`, since an adapter may have been saved with or without `TEXT_STACK`."""
    full_names = {layer.name.replace(TEXT_STACK, ""): layer.name for layer in layers}
    return {full_names.get(name.replace(TEXT_STACK, ""), name): value for name, value in by_name.items()}


def _describe(name: str, module: Any, block: int, in_encoder: bool) -> Layer:
    parent, kind = name.rsplit(".", 1)
    # A 4-bit layer's weight is packed, so its shape cannot be used.
    d_in, d_out = module.weight.shape if isinstance(module, Conv1D) else (module.in_features, module.out_features)
    is_cross_key_or_value = kind in _KEY_OR_VALUE and parent.rsplit(".", 1)[-1] in _CROSS_ATTENTION
    source = parent if kind in _READS_PARENT_INPUT else name
    if is_cross_key_or_value:
        source = "encoder output"
    return Layer(name, module, d_in, d_out, block, in_encoder, in_encoder or is_cross_key_or_value, source)


def weight_flops(n_weights: int, trained: bool) -> int:
    """A weight costs 2 FLOPs per token in the forward pass, 2 in the backward pass, and 2 more if it is trained."""
    return (6 if trained else 4) * n_weights
