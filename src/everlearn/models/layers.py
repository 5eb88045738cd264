"""Finding the blocks of a model's text stacks, and the linear layers in them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from everlearn.errors import InputError

T = TypeVar("T")
LAYER_RULE = 2
"""A learner's stored weights follow the order of its layers, so it keeps the rule that chose them."""
TEXT_STACK = "language_model."

# A fused projection holds q, k and v side by side. Like PEFT, we adapt it whole.
_QUERY_OR_VALUE = {"q", "v", "q_proj", "v_proj", "c_attn", "qkv_proj", "query_key_value", "in_proj_qkv", "Wqkv"}
_FROM_LATENT = {"q_b_proj", "kv_b_proj"}  # DeepSeek's queries and values, each from a narrow input of its own
# An expert sees only some tokens. The others choose experts or positions, and give indices or pass no gradient.
_NOT_ADAPTED = {"experts", "router", "gate", "indexer"}
_KEY_OR_VALUE = {"k", "v", "k_proj", "v_proj"}
_CROSS_ATTENTION = {"EncDecAttention", "encoder_attn", "cross_attn"}
_READ_BLOCK_INPUT = _QUERY_OR_VALUE | _KEY_OR_VALUE | {"gate_proj", "up_proj", "wi_0", "wi_1"}


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer of the base model: `Linear`, GPT-2's `Conv1D` or a 4-bit one."""

    name: str
    module: Any
    d_in: int
    d_out: int
    block: int
    in_encoder: bool
    reads_encoder: bool
    """Its input has the encoder's positions: true in the encoder, and for cross-attention's keys and values."""
    input: str
    """Layers with equal `input` are fed the same tensor."""

    @property
    def kind(self) -> str:
        return self.name.rsplit(".", 1)[1]

    @property
    def transposed(self) -> bool:
        """Whether the weight is stored as (d_in, d_out)."""
        return isinstance(self.module, Conv1D)


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder, and the name of its list of blocks."""

    module: Any
    attribute: str

    @property
    def blocks(self) -> nn.ModuleList:
        return getattr(self.module, self.attribute)


def find_stacks(model: Any) -> list[Stack]:
    """The encoder and the decoder, or the decoder alone. A vision tower is never among them."""
    roots = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model.get_decoder()]
    stacks = []
    for root in roots:
        lists = [
            Stack(module, name)
            for module in root.modules()
            for name, child in module.named_children()
            if isinstance(child, nn.ModuleList)
        ]
        if not lists:
            raise InputError(f"No Transformer blocks were found in {type(model).__name__}. Choose another model.")
        stacks.append(max(lists, key=lambda stack: sum(map(torch.numel, stack.blocks.parameters()))))
    return stacks


def find_layers(model: Any, stacks: list[Stack], rule: int = LAYER_RULE) -> list[Layer]:
    names = {module: name for name, module in model.named_modules()}
    return [
        _describe(names[module], module, index, in_encoder=stack is not stacks[-1])
        for stack in stacks
        for index, block in enumerate(stack.blocks)
        for path, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and (rule == 1 or _NOT_ADAPTED.isdisjoint(path.split(".")))
    ]


def select(layers: list[Layer], targets: str, rule: int = LAYER_RULE) -> list[Layer]:
    kinds = _QUERY_OR_VALUE if rule == 1 else _QUERY_OR_VALUE | _FROM_LATENT
    chosen = layers if targets == "all" else [layer for layer in layers if layer.kind in kinds]
    if not chosen:
        raise InputError("This model has no layers named as query or value projections. Use --set targets=all.")
    return chosen


def by_own_names(named: Mapping[str, T], layers: Iterable[Layer]) -> dict[str, T]:
    """A text stack's names gain `language_model` beside a vision tower, and an adapter may be made either way."""
    own = {layer.name.replace(TEXT_STACK, ""): layer.name for layer in layers}
    return {own.get(name.replace(TEXT_STACK, ""), name): value for name, value in named.items()}


def _describe(name: str, module: Any, block: int, in_encoder: bool) -> Layer:
    parent, kind = name.rsplit(".", 1)
    # A 4-bit layer's weight is packed, so its shape says nothing.
    d_in, d_out = module.weight.shape if isinstance(module, Conv1D) else (module.in_features, module.out_features)
    crosses = kind in _KEY_OR_VALUE and parent.rsplit(".", 1)[-1] in _CROSS_ATTENTION
    source = "encoder output" if crosses else parent if kind in _READ_BLOCK_INPUT else name
    return Layer(name, module, d_in, d_out, block, in_encoder, in_encoder or crosses, source)
