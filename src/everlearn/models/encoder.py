"""A frozen model that gives features. A `Generator` also gives logits and text."""

import sys
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.config import Hardware
from everlearn.models import batching, loading
from everlearn.models.tokens import Row, Tokens

T = TypeVar("T")


class Encoder:
    def __init__(
        self,
        name: str,
        hardware: Hardware,
        *,
        revision: str | None = None,
        chat_template: Any = None,
        today: date | None = None,
        **weights: bool,
    ) -> None:
        """`chat_template` stands in for the model's own, and an empty one for its having none."""
        self.name, self.device = name, loading.choose_device(hardware.device)
        self.dtype, self.model, tokenizer = self._load(hardware, revision, **weights)
        self.precision = "fp32" if self.dtype == torch.float32 else "bf16"
        self.revision = None if Path(name).is_dir() else loading.commit(name, revision)
        self.fingerprint = loading.fingerprint(self.model)
        if chat_template is not None:
            tokenizer.chat_template = chat_template or None
        self.tokens = Tokens(tokenizer, self.model, today)
        self.encoder_decoder: bool = self.model.config.is_encoder_decoder
        self.parameter_count: int = self.model.num_parameters()
        text_config = self.model.config.get_text_config()
        self.width: int = text_config.hidden_size
        self.positions: int | None = getattr(text_config, "max_position_embeddings", None)
        """How long a sequence may be. T5 has no limit."""
        self.sharded, self.micro_tokens = False, hardware.micro_tokens or 1024
        self.cache_tokens = sys.maxsize
        """How many tokens' keys and values the rows being answered may hold."""

    def _load(self, hardware: Hardware, revision: str | None, **weights: bool) -> tuple[torch.dtype, Any, Any]:
        """In float32 anywhere, so that a feature depends on neither the device nor the batch."""
        model, tokenizer = loading.load_encoder(self.name, revision, hardware)
        return torch.float32, model.to(self.device), tokenizer

    @torch.no_grad()
    def features(self, rows: Sequence[Row]) -> Tensor:
        """(rows, width): the mean token of each query, scaled to length 1."""
        ids, mask = self.pad([row.query for row in rows])
        states = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1))

    def batches(self, rows: Sequence[Row], *, training: bool = False, added: int = 0) -> list[list[int]]:
        """Indices of the rows of each pass, each row to gain `added` tokens."""
        return self.cut([added + len(row.prompt) for row in rows], 4 * self.micro_tokens)

    def cut(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Indices of the rows of each pass, none of which holds more than `budget` tokens with its padding."""
        return batching.cut(lengths, budget, budget // 2 if self.device.type == "cuda" else budget // 16)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of some work without gradients. A sharded model needs all in step on all of it."""
        return items if self.sharded else items[distributed.rank() :: distributed.size()]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Sum what each process gathered from its `share`."""
        (distributed.agree if self.sharded else distributed.add_up)(tensors)

    def pad(self, sequences: Sequence[tuple[int, ...]], *, left: bool = False) -> tuple[Tensor, Tensor]:
        return batching.pad(sequences, self.tokens.pad, self.device, left=left)
