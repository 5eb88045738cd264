"""Running a batch through the model one new token at a time, for each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from everlearn.models.cache import SlotLayer
from everlearn.models.generator import Generator
from everlearn.models.packed_t5 import PackedT5
from everlearn.models.tokens import Row


class Batch(ABC):
    joins = False
    """Whether it can take in another's rows. That is known once it has advanced."""

    @abstractmethod
    def logits(self) -> Tensor:
        """(rows, vocabulary) in float32, for the next token."""

    @abstractmethod
    def advance(self, tokens: list[int]) -> None:
        """Append a token to each row."""

    @abstractmethod
    def keep(self, places: list[int]) -> None:
        """Go on with these rows only, in this order."""

    def join(self, other: Any) -> None:
        """Go on with the other's rows too, after its own."""
        raise NotImplementedError


def begin(backbone: Generator, rows: Sequence[Row]) -> Batch:
    if packed := backbone.packed:
        return _PackedBatch(packed, rows)
    return _EncoderDecoderBatch(backbone, rows) if backbone.encoder_decoder else _DecoderBatch(backbone, rows)


class _PackedBatch(Batch):
    joins = True

    def __init__(self, packed: PackedT5, rows: Sequence[Row]) -> None:
        self.packed, self.decoder = packed, packed.begin([row.prompt for row in rows])
        self.tokens = [packed.model.generation_config.decoder_start_token_id] * len(rows)

    def logits(self) -> Tensor:
        return self.packed.step(self.decoder, self.tokens)

    def advance(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def keep(self, places: list[int]) -> None:
        self.decoder.keep(places)
        self.tokens = [self.tokens[place] for place in places]

    def join(self, other: "_PackedBatch") -> None:
        self.decoder.join(other.decoder)
        self.tokens += other.tokens


class _PaddedBatch(Batch):
    def __init__(self, backbone: Generator, **inputs: Any) -> None:
        self.backbone, self.inputs = backbone, inputs

    def logits(self) -> Tensor:
        output = self.backbone.forward((slice(None), -1), **self.inputs, use_cache=True)
        self.inputs["cache"] = output.cache
        return output.logits[0].float()

    def column(self, tokens: list[int]) -> Tensor:
        return torch.tensor(tokens, device=self.backbone.device)[:, None]

    def keep(self, places: list[int]) -> None:
        kept = torch.tensor(places, device=self.backbone.device)
        if not self.joins:
            self.inputs["cache"].reorder_cache(kept)
        self.inputs |= {name: value[kept] for name, value in self.inputs.items() if isinstance(value, Tensor)}


class _DecoderBatch(_PaddedBatch):
    """A row is laid out as: shared prefix, padding, the rest of its prompt, new tokens."""

    def __init__(self, backbone: Generator, rows: Sequence[Row]) -> None:
        shared, cache = backbone.run_shared_prefix(rows)
        ids, mask = backbone.pad([row.prompt[shared:] for row in rows], left=True)
        mask = pad(mask, (shared, 0), value=True)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, shared:]
        super().__init__(backbone, input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache)
        self.widths = [mask.shape[1]] * len(rows)  # of each row's columns, which end with the last one
        self.layers: list[SlotLayer] = []

    def advance(self, tokens: list[int]) -> None:
        cache, last_position = self.inputs["cache"], self.backbone.positions and self.backbone.positions - 1
        if self.backbone.shortcuts and not self.joins and _is_plain(cache):
            self.layers = cache.layers = [*map(SlotLayer, cache.layers)]
            self.joins = True
        self.widths = [width + 1 for width in self.widths]
        self.inputs |= {
            "input_ids": self.column(tokens),
            "attention_mask": pad(self.inputs["attention_mask"], (0, 1), value=True),
            # A label is written whole whatever the limit, and must not run off GPT-2's table of positions.
            "position_ids": (self.inputs["position_ids"][:, -1:] + 1).clamp(0, last_position),
        }

    def keep(self, places: list[int]) -> None:
        super().keep(places)
        self.widths = [self.widths[place] for place in places]
        if self.joins:
            width = max(self.widths)
            self.inputs["attention_mask"] = self.inputs["attention_mask"][:, -width:]
            for layer in self.layers:
                for slots in layer.slots:
                    slots.keep(places, width - 1)  # the newest token has not been read yet
                layer.refresh()

    def join(self, other: "_DecoderBatch") -> None:
        self.widths += other.widths
        for name in ("input_ids", "position_ids", "attention_mask"):
            parts = self.inputs[name], other.inputs[name]
            width = max(part.shape[1] for part in parts)
            self.inputs[name] = torch.cat([pad(part, (width - part.shape[1], 0)) for part in parts])
        for layer, theirs in zip(self.layers, other.layers, strict=True):
            for slots, more in zip(layer.slots, theirs.slots, strict=True):
                slots.join(more)
            layer.refresh()


def _is_plain(cache: Any) -> bool:
    """Every layer holds all tokens' keys and values: no sliding window, and no recurrent state."""
    return type(cache) is DynamicCache and all(type(one) is DynamicLayer and one.is_initialized for one in cache.layers)


class _EncoderDecoderBatch(_PaddedBatch):
    def __init__(self, backbone: Generator, rows: Sequence[Row]) -> None:
        ids, mask = backbone.pad([row.prompt for row in rows])
        with backbone.autocast():
            encoded = backbone.model.get_encoder()(input_ids=ids, attention_mask=mask)
        start = torch.full_like(ids[:, :1], backbone.model.generation_config.decoder_start_token_id)
        super().__init__(backbone, encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=start)

    def advance(self, tokens: list[int]) -> None:
        self.inputs["decoder_input_ids"] = self.column(tokens)

    def keep(self, places: list[int]) -> None:
        super().keep(places)
        self.inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=self.inputs["encoder_outputs"][0][places])
