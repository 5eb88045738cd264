"""Running a batch through the model one new token at a time, for each kind of model."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from everlearn.models.generator import Generator
from everlearn.models.packed_t5 import PackedT5
from everlearn.models.tokens import Row


class Batch(Protocol):
    def logits(self) -> Tensor:
        """(rows, vocabulary) in float32, for the next token."""

    def advance(self, tokens: list[int]) -> None:
        """Append a token to each row."""

    def keep(self, places: list[int]) -> None:
        """Go on with these rows only."""


def begin(backbone: Generator, rows: Sequence[Row]) -> Batch:
    if packed := backbone.packed:
        return _PackedBatch(packed, rows)
    return _EncoderDecoderBatch(backbone, rows) if backbone.encoder_decoder else _DecoderBatch(backbone, rows)


class _PackedBatch:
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


class _PaddedBatch:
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
        self.inputs["cache"].reorder_cache(kept)
        self.inputs |= {name: value[kept] for name, value in self.inputs.items() if isinstance(value, Tensor)}


class _DecoderBatch(_PaddedBatch):
    """A row is laid out as: shared prefix, padding, the rest of its prompt, new tokens."""

    def __init__(self, backbone: Generator, rows: Sequence[Row]) -> None:
        shared, cache = backbone.run_shared_prefix(rows)
        ids, mask = backbone.pad([row.prompt[shared:] for row in rows], left=True)
        mask = torch.nn.functional.pad(mask, (shared, 0), value=True)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, shared:]
        super().__init__(backbone, input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache)

    def advance(self, tokens: list[int]) -> None:
        last_position = self.backbone.positions and self.backbone.positions - 1
        self.inputs |= {
            "input_ids": self.column(tokens),
            "attention_mask": torch.nn.functional.pad(self.inputs["attention_mask"], (0, 1), value=True),
            # A finished row may stay in the batch, and must not run off GPT-2's table of positions.
            "position_ids": (self.inputs["position_ids"][:, -1:] + 1).clamp(0, last_position),
        }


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
