"""What a router reads of a message: a sentence encoder's vector, or else the base model's early states."""

import logging
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.data.task import Example, Task
from everlearn.errors import InputError
from everlearn.models import Generator, Row
from everlearn.models.encoder import Encoder
from everlearn.models.loading import model_name

log = logging.getLogger(__name__)

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MOST_DIMENSIONS = 1024  # it and the projection are part of the format


class Features(NamedTuple):
    means: Tensor  # (rows, dimensions)
    lengths: Tensor  # (rows,) in tokens; ones from a sentence encoder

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
            means = self.encoder.embed([" ".join(message.prompt.casefold().split()) for message in messages])
            return Features(means, means.new_ones(len(means)))
        backbone = self.backbone
        rows = [backbone.tokens.encode(message, max_length) for message in messages]
        # Not the default type, which Transformers changes while a server loads its next stage in a thread.
        means = torch.zeros(len(rows), backbone.width, dtype=torch.float32)
        for batch in backbone.share(backbone.batches([Row(row.query) for row in rows]) if rows else []):
            means[batch] = backbone.early_means([rows[index] for index in batch], self.blocks).cpu()
        backbone.add_up([means])
        lengths = torch.tensor([len(row.query) for row in rows]).float()
        return Features(means if self._projection is None else means @ self._projection, lengths)


def choose_encoder(name: str, task: Task, device: torch.device) -> Encoder | None:
    """For a learner's first task. A benchmark's prompt names its question, which the model's own states show."""
    if name == "auto":
        name = "none" if task.published else os.environ.get("EVERLEARN_ENCODER") or "auto"
    if name != "auto":
        return None if name.lower() == "none" else Encoder(model_name(name), None, device)
    foreign = sum(any(char.isalpha() and not char.isascii() for char in row.prompt[:200]) for row in task.train)
    try:
        return Encoder(MULTILINGUAL if foreign > 0.1 * len(task.train) else ENGLISH, None, device)
    except InputError as error:
        log.warning("%s This learner will route by the base model's own states, which is less exact.", error)
        return None
