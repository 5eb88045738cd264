"""What a router reads of a message: a sentence encoder's vector, or else the base model's early states."""

import logging
import math
import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.config import Hardware
from everlearn.data.task import Example, Task
from everlearn.errors import InputError
from everlearn.models import Generator, Row
from everlearn.models.encoder import Encoder
from everlearn.models.loading import model_name
from everlearn.models.sentences import MULTILINGUAL, SMALL_ENCODER

log = logging.getLogger(__name__)

_WINDOW = 256  # tokens that an encoder reads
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
        model = self.encoder or self.backbone
        read = self.encoder.features if self.encoder else partial(self.backbone.features, blocks=self.blocks)
        if self.encoder:
            max_length = _WINDOW
            messages = [Example(" ".join(message.prompt.casefold().split())) for message in messages]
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
    encoder = Encoder(name, Hardware(device=str(device)), revision=revision)
    if expected not in (None, encoder.fingerprint):
        raise InputError(f"{name} is no longer the encoder that this router was fitted on. Put that one back.")
    return encoder


def choose_encoder(name: str, task: Task, device: torch.device) -> Encoder | None:
    """For a learner's first task. A benchmark's prompt names its question, which the model's own states show."""
    if name == "auto":
        name = "none" if task.published else os.environ.get("EVERLEARN_ENCODER") or "auto"
    if name != "auto":
        return None if name.lower() == "none" else open_encoder(model_name(name), device)
    foreign = sum(any(char.isalpha() and not char.isascii() for char in row.prompt[:200]) for row in task.train)
    try:
        return open_encoder(MULTILINGUAL if foreign > 0.1 * len(task.train) else SMALL_ENCODER, device)
    except InputError as error:
        log.warning("%s This learner will route by the base model's own states, which is less exact.", error)
        return None
