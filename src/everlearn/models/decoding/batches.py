"""Running a batch through the model one new token at a time, with a key-value cache, for each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from everlearn.models.generator import Generator
from everlearn.models.kv_cache import CACHE, BufferedCacheLayer
from everlearn.models.packed_t5 import PackedT5
from everlearn.models.tokens import Row


class DecodingBatch(ABC):
    """The model's inputs and cache for a batch that is being decoded."""

    can_join = False
    """Whether it can be joined with another batch. This is only final after the first `advance`."""

    @abstractmethod
    def logits(self) -> Tensor:
        """Run the model, and return float32 logits for the next token, of shape (rows, vocabulary)."""

    @abstractmethod
    def advance(self, tokens: list[int]) -> None:
        """Append a token to each row."""

    @abstractmethod
    def keep(self, indices: list[int]) -> None:
        """Keep only these rows, in this order."""

    def join(self, other: Any) -> None:
        """Append the rows of another batch of the same class."""
        raise NotImplementedError


def start_batch(backbone: Generator, rows: Sequence[Row]) -> DecodingBatch:
    """Prepare the rows' prompts for decoding, in the kind of batch that suits the model."""
    if packed := backbone.packed:
        return _PackedBatch(packed, rows)
    return _EncoderDecoderBatch(backbone, rows) if backbone.encoder_decoder else _DecoderBatch(backbone, rows)


class _PackedBatch(DecodingBatch):
    """For T5 on a CPU."""

    can_join = True

    def __init__(self, packed: PackedT5, rows: Sequence[Row]) -> None:
        self.packed, self.state = packed, packed.start_decoding([row.prompt for row in rows])
        self.tokens = [packed.model.generation_config.decoder_start_token_id] * len(rows)

    def logits(self) -> Tensor:
        return self.packed.step(self.state, self.tokens)

    def advance(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def keep(self, indices: list[int]) -> None:
        self.state.keep(indices)
        self.tokens = [self.tokens[index] for index in indices]

    def join(self, other: "_PackedBatch") -> None:
        self.state.join(other.state)
        self.tokens += other.tokens


class _PaddedBatch(DecodingBatch):
    """Runs Transformers' own forward pass. `inputs` holds the keyword arguments of the next call."""

    def __init__(self, backbone: Generator, **inputs: Any) -> None:
        self.backbone, self.inputs = backbone, inputs

    def logits(self) -> Tensor:
        output = self.backbone.forward((slice(None), -1), **self.inputs, use_cache=True)
        self.inputs[CACHE] = output[CACHE]
        return output.logits[0].float()

    def as_column(self, tokens: list[int]) -> Tensor:
        return torch.tensor(tokens, device=self.backbone.device)[:, None]

    def keep(self, indices: list[int]) -> None:
        kept = torch.tensor(indices, device=self.backbone.device)
        if not self.can_join:  # otherwise the cache is in buffers, which the subclass updates
            self.inputs[CACHE].reorder_cache(kept)
        self.inputs |= {name: value[kept] for name, value in self.inputs.items() if isinstance(value, Tensor)}


class _DecoderBatch(_PaddedBatch):
    """For decoder-only models. A row is laid out as: shared prefix, padding, the rest of its prompt, new tokens."""

    def __init__(self, backbone: Generator, rows: Sequence[Row]) -> None:
        shared, cache = backbone.run_shared_prefix(rows)
        ids, mask = backbone.pad([row.prompt[shared:] for row in rows], left=True)
        mask = pad(mask, (shared, 0), value=True)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, shared:]
        super().__init__(backbone, input_ids=ids, attention_mask=mask, position_ids=positions, **{CACHE: cache})
        self.widths = [mask.shape[1]] * len(rows)  # how many of the last columns each row occupies
        self.layers: list[BufferedCacheLayer] = []

    def advance(self, tokens: list[int]) -> None:
        cache, max_positions = self.inputs[CACHE], self.backbone.max_positions
        last_position = max_positions - 1 if max_positions else None
        if self.backbone.shortcuts and not self.can_join and _is_full_cache(cache):
            self.layers = cache.layers = [*map(BufferedCacheLayer, cache.layers)]
            self.can_join = True
        self.widths = [width + 1 for width in self.widths]
        self.inputs |= {
            "input_ids": self.as_column(tokens),
            "attention_mask": pad(self.inputs["attention_mask"], (0, 1), value=True),
            # A label is generated whole whatever the limit, and must not run past GPT-2's position embeddings.
            "position_ids": (self.inputs["position_ids"][:, -1:] + 1).clamp(0, last_position),
        }

    def keep(self, indices: list[int]) -> None:
        super().keep(indices)
        self.widths = [self.widths[index] for index in indices]
        if self.can_join:
            width = max(self.widths)
            self.inputs["attention_mask"] = self.inputs["attention_mask"][:, -width:]
            for layer in self.layers:
                for buffer in layer.buffers:
                    buffer.keep(indices, width - 1)  # the newest token is not in the cache yet
                layer.refresh()

    def join(self, other: "_DecoderBatch") -> None:
        self.widths += other.widths
        for name in ("input_ids", "position_ids", "attention_mask"):
            parts = self.inputs[name], other.inputs[name]
            width = max(part.shape[1] for part in parts)
            self.inputs[name] = torch.cat([pad(part, (width - part.shape[1], 0)) for part in parts])
        for layer, other_layer in zip(self.layers, other.layers, strict=True):
            for buffer, other_buffer in zip(layer.buffers, other_layer.buffers, strict=True):
                buffer.join(other_buffer)
            layer.refresh()


def _is_full_cache(cache: Any) -> bool:
    """Return whether every layer holds all tokens' keys and values, with no sliding window or recurrent state."""
    return type(cache) is DynamicCache and all(
        type(layer) is DynamicLayer and layer.is_initialized for layer in cache.layers
    )


class _EncoderDecoderBatch(_PaddedBatch):
    def __init__(self, backbone: Generator, rows: Sequence[Row]) -> None:
        ids, mask = backbone.pad([row.prompt for row in rows])
        with backbone.autocast():
            encoded = backbone.model.get_encoder()(input_ids=ids, attention_mask=mask)
        start = torch.full_like(ids[:, :1], backbone.model.generation_config.decoder_start_token_id)
        super().__init__(backbone, encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=start)

    def advance(self, tokens: list[int]) -> None:
        self.inputs["decoder_input_ids"] = self.as_column(tokens)

    def keep(self, indices: list[int]) -> None:
        super().keep(indices)
        self.inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=self.inputs["encoder_outputs"][0][indices])
