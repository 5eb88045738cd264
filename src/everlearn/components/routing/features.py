"""What a router reads of a message: a sentence encoder's vector, or else the base model's early states."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.config import Hardware
from everlearn.data.language import needs_multilingual
from everlearn.data.task import Example, Task
from everlearn.errors import InputError
from everlearn.models import Generator, Row
from everlearn.models.encoder import Encoder
from everlearn.models.loading import model_name
from everlearn.models.sentences import FINGERPRINT_PREFIX, MULTILINGUAL, SMALL_ENCODER, SentenceEncoder

_MOST_WINDOWS = 8  # of a long message
_RULE_1_WINDOW = 256  # tokens. Routers of formats 1 and 2 read the mean of that many, whatever the encoder's pooling
MOST_DIMENSIONS = 1024  # it and the projection are part of the format


class Features(NamedTuple):
    means: Tensor  # (rows, dimensions)
    lengths: Tensor  # (rows,) in tokens

    def take(self, which: Tensor | list[int]) -> "Features":
        return Features(self.means[which], self.lengths[which])


class Reader:
    def __init__(self, backbone: Generator, blocks: int, encoder: Encoder | None) -> None:
        self.backbone, self.blocks, self.encoder = backbone, blocks, encoder
        self._projection = None
        if backbone.width > MOST_DIMENSIONS and encoder is None:  # bounds the statistics of a wide model
            signs = torch.randint(2, (backbone.width, MOST_DIMENSIONS), generator=torch.Generator().manual_seed(0))
            self._projection = (2.0 * signs - 1) / math.sqrt(MOST_DIMENSIONS)

    def features(self, messages: Sequence[Example], max_length: int) -> Features:
        """All processes call this together, and each gets them all."""
        if self.encoder:
            texts = [" ".join(message.prompt.casefold().split()) for message in messages]
            if isinstance(self.encoder, SentenceEncoder):
                counts = [sum(map(len, windows)) for windows in self.encoder.windows(texts, _MOST_WINDOWS)]
                return Features(self.encoder.vectors(texts, 0, _MOST_WINDOWS), torch.tensor(counts).float())
            messages, max_length = [*map(Example, texts)], _RULE_1_WINDOW
        model = self.encoder or self.backbone
        read = self.encoder.features if self.encoder else partial(self.backbone.features, blocks=self.blocks)
        rows = [model.tokens.encode(message, max_length) for message in messages]
        # Not the default type, which Transformers changes while a server loads its next stage in a thread.
        means = torch.zeros(len(rows), model.width, dtype=torch.float32)
        for batch in model.share(model.batches([Row(row.query) for row in rows]) if rows else []):
            means[batch] = read([rows[index] for index in batch]).cpu()
        model.add_up([means])
        lengths = torch.tensor([len(row.query) for row in rows]).float()
        return Features(means if self._projection is None else means @ self._projection, lengths)


def open_encoder(name: str, device: torch.device, revision: str | None = None, expected: str | None = None) -> Encoder:
    """`expected` is the fingerprint of the encoder that a router was fitted on."""
    hardware = Hardware(device=str(device))
    if expected is None or expected.startswith(FINGERPRINT_PREFIX):
        encoder: Encoder = SentenceEncoder(name, hardware, revision=revision, expected=expected)
    else:
        encoder = Encoder(name, hardware, revision=revision)
    if expected not in (None, encoder.fingerprint):
        raise InputError(f"{name} is no longer the encoder that this router was fitted on. Put that one back.")
    return encoder


def choose_encoder(name: str, task: Task, device: torch.device) -> Encoder | None:
    """For a learner's first task. A benchmark's prompt names its question, which the model's own states show."""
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
            "Set it to `none` to route by the base model's own states, which is less accurate."
        ) from error
