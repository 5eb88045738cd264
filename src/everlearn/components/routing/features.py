"""Embeds messages for the router, with a sentence encoder or else the base model's early hidden states."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.config import Hardware
from everlearn.data.language import needs_multilingual
from everlearn.data.task import Example, Task
from everlearn.errors import InputError
from everlearn.models.files import model_name
from everlearn.models.generator import Generator
from everlearn.models.sentence import MULTILINGUAL, SMALL_ENCODER, SentenceEncoder
from everlearn.models.tokens import Row
from everlearn.store.migrate.router_encoder import router_encoder_class

_MAX_WINDOWS = 8  # a longer message loses its end
_MAX_DIMENSIONS = 1024  # stored statistics depend on this and on the random projection, so both are part of the format


class Features(NamedTuple):
    """The embedding and the length of each of a batch of texts."""

    means: Tensor  # (rows, dimensions), pooled over each text's tokens
    lengths: Tensor  # (rows,), in tokens

    def take(self, rows: Tensor | list[int]) -> "Features":
        return Features(self.means[rows], self.lengths[rows])

    @staticmethod
    def cat(batches: Sequence["Features"]) -> "Features":
        return Features(torch.cat([batch.means for batch in batches]), torch.cat([batch.lengths for batch in batches]))


class FeatureExtractor:
    """Embeds with `encoder`, or if that is None, with the mean hidden state after `blocks` blocks of `backbone`."""

    def __init__(self, backbone: Generator, blocks: int, encoder: SentenceEncoder | None) -> None:
        self.backbone, self.blocks, self.encoder = backbone, blocks, encoder
        self._projection = None
        if backbone.width > _MAX_DIMENSIONS and encoder is None:  # keeps a wide model's scatter matrices small
            signs = torch.randint(2, (backbone.width, _MAX_DIMENSIONS), generator=torch.Generator().manual_seed(0))
            self._projection = (2.0 * signs - 1) / math.sqrt(_MAX_DIMENSIONS)

    def features(self, messages: Sequence[Example], max_length: int) -> Features:
        """Embed the messages. In distributed runs every process must call this, and each gets the whole result."""
        if self.encoder:
            texts = [" ".join(message.prompt.casefold().split()) for message in messages]
            counts = [sum(map(len, windows)) for windows in self.encoder.windows(texts, _MAX_WINDOWS)]
            return Features(self.encoder.vectors(texts, 0, _MAX_WINDOWS), torch.tensor(counts).float())
        model = self.backbone
        rows = [model.tokens.encode(message, max_length) for message in messages]
        # The dtype is explicit because Transformers changes the default while another thread loads a model.
        means = torch.zeros(len(rows), model.width, dtype=torch.float32)
        for batch in model.share(model.batches([Row(row.query) for row in rows]) if rows else []):
            means[batch] = model.features([rows[index] for index in batch], self.blocks).cpu()
        model.add_up([means])
        lengths = torch.tensor([len(row.query) for row in rows]).float()
        return Features(means if self._projection is None else means @ self._projection, lengths)


def open_encoder(
    name: str, device: torch.device, revision: str | None = None, expected: str | None = None
) -> SentenceEncoder:
    """Load a router's encoder, and check that it has the fingerprint `expected`, if that is given."""
    hardware = Hardware(device=str(device))
    encoder = router_encoder_class(expected)(name, hardware, revision=revision, expected=expected)
    if expected not in (None, encoder.fingerprint):
        raise InputError(f"{name} is no longer the encoder that this router was fitted on. Restore the original.")
    return encoder


def choose_encoder(name: str, task: Task, device: torch.device) -> SentenceEncoder | None:
    """Load the encoder for a new router, given its first task. None means the base model's hidden states.

    Those are the default for a benchmark, whose prompts name the task, which the hidden states show well.
    """
    if name == "auto":
        name = "none" if task.published else os.environ.get("EVERLEARN_ENCODER") or "auto"
    if name != "auto":
        return None if name.lower() == "none" else open_encoder(model_name(name), device)
    name = MULTILINGUAL if needs_multilingual([row.prompt for row in task.train]) else SMALL_ENCODER
    try:
        return open_encoder(name, device)
    except InputError as error:
        raise InputError(
            f"The router needs a sentence encoder. {error} To use a local copy, set EVERLEARN_ENCODER to its folder. "
            "Set it to `none` to route by the base model's hidden states, which is less accurate."
        ) from error
