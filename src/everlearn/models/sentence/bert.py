"""The forward pass of BERT and MPNet with mean pooling, on the tensors of a checkpoint as they are stored."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, scaled_dot_product_attention

# A checkpoint's names for the query, key, value and output projections of attention, and for the norm after them.
_ATTENTION_NAMES = {
    "bert": ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"),
    "mpnet": ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"),
}
_MAX_DISTANCE = 128  # tokens. MPNet gives all longer distances the same attention bias


class BertEncoder(nn.Module):
    """The first and only module of an `EncoderNetwork`. It shares its memory with `tensors`."""

    word_embeddings: Tensor
    position_embeddings: Tensor
    distance_bias: Tensor | None  # MPNet only: (heads, 2 * positions - 1), by key position minus query position

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        positions, distance_bias = tensors["embeddings.position_embeddings.weight"], None
        if config["model_type"] == "mpnet":
            positions = positions[config["pad_token_id"] + 1 :]
            bias_table = tensors["encoder.relative_attention_bias.weight"]
            distance_bias = bias_table[_buckets(torch.arange(1 - len(positions), len(positions)), len(bias_table))].T
        else:
            positions = positions + tensors["embeddings.token_type_embeddings.weight"][0]
        self.register_buffer("word_embeddings", tensors["embeddings.word_embeddings.weight"])
        self.register_buffer("position_embeddings", positions)
        self.register_buffer("distance_bias", distance_bias)
        self.norm = _layer_norm(tensors, "embeddings.LayerNorm", config)
        self.layers = nn.ModuleList(_Layer(config, tensors, index) for index in range(config["num_hidden_layers"]))

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        ids, mask = features["input_ids"], features["attention_mask"]
        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.norm(embedding(ids, self.word_embeddings) + self.position_embeddings[positions])
        bias = (1 - mask[:, None, None].float()) * torch.finfo(torch.float32).min  # (rows, 1, 1, tokens)
        if self.distance_bias is not None:
            bias = bias + self.distance_bias[:, positions - positions[:, None] + len(self.position_embeddings) - 1]
        states = [hidden]
        for layer in self.layers:
            states.append(hidden := layer(hidden, bias))
        # The network normalises the result, so a sum is as good as a mean.
        return features | {"sentence_embedding": (hidden * mask[..., None]).sum(dim=1), "all_layer_embeddings": states}


class _Layer(nn.Module):
    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], index: int) -> None:
        super().__init__()
        prefix, self.n_heads = f"encoder.layer.{index}", config["num_attention_heads"]
        *projections, norm = (f"{prefix}.attention.{name}" for name in _ATTENTION_NAMES[config["model_type"]])
        self.query, self.key, self.value, self.output = (_linear(tensors, name) for name in projections)
        self.attention_norm = _layer_norm(tensors, norm, config)
        self.up, self.down = (_linear(tensors, f"{prefix}.{name}.dense") for name in ("intermediate", "output"))
        self.norm = _layer_norm(tensors, f"{prefix}.output.LayerNorm", config)

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        query, key, value = (
            projection(hidden).unflatten(2, (self.n_heads, -1)).transpose(1, 2)  # (rows, heads, tokens, head width)
            for projection in (self.query, self.key, self.value)
        )
        attended = scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)
        hidden = self.attention_norm(hidden + self.output(attended))
        return self.norm(hidden + self.down(gelu(self.up(hidden))))


def _buckets(distances: Tensor, n_buckets: int) -> Tensor:
    """T5's buckets: half for each direction, of which half are exact and the rest grow logarithmically."""
    half, exact, lengths = n_buckets // 2, n_buckets // 4, distances.abs()
    coarse = exact + ((lengths.clamp(min=1) / exact).log() / math.log(_MAX_DISTANCE / exact) * (half - exact)).long()
    return half * (distances > 0) + torch.where(lengths < exact, lengths, coarse.clamp(max=half - 1))


def _linear(tensors: Mapping[str, Tensor], name: str) -> nn.Module:
    return _with_weights(nn.Linear(1, 1), tensors, name)


def _layer_norm(tensors: Mapping[str, Tensor], name: str, config: Mapping[str, Any]) -> nn.Module:
    return _with_weights(nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"]), tensors, name)


def _with_weights(module: nn.Module, tensors: Mapping[str, Tensor], name: str) -> nn.Module:
    module.weight, module.bias = (nn.Parameter(tensors[f"{name}.{part}"], False) for part in ("weight", "bias"))
    return module
