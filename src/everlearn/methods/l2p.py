"""Learning to Prompt (Wang et al. 2022), with the mean token embedding as the query of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from everlearn.components.prompts import embed_queries
from everlearn.config import option
from everlearn.errors import InputError
from everlearn.methods.base import Options
from everlearn.methods.prompted import PromptMethod
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row


@dataclass(frozen=True, kw_only=True)
class L2pOptions(Options):
    pool: int = option(10, "prompts in the pool", low=1, high=4096)
    length: int = option(5, "vectors in a prompt", low=1, high=4096)
    top: int = option(3, "prompts put before each input", low=1)
    pull: float = option(0.5, "weight of the loss that pulls the chosen keys towards the query", low=0)

    def __post_init__(self) -> None:
        if self.top > self.pool:
            raise InputError(
                f"l2p cannot choose {self.top} prompts of {self.pool}. Lower top, or raise pool.", argument="options"
            )


class L2p(PromptMethod):
    """Trains a shared pool of soft prompts, and gives each input the prompts whose keys are nearest to it."""

    Options = L2pOptions
    search = {"lr_scale": (1.0, 0.3, 3.0), "length": (5, 20)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.reserve(options.top * options.length)

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            self.pool = nn.Parameter(self.soft_prompts.random_embeddings(self.options.pool, self.options.length))
            self.keys = nn.Parameter(self.pool.mean(dim=1))

    def vectors(self) -> Tensor:
        return self.pool.flatten(0, 1)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        return self._select_prompts(rows)[0] if self.tasks else rows

    def loss(self, rows: Sequence[Row]) -> Tensor:
        prompted, cosines = self._select_prompts(rows)
        # 1 − cos has the same gradient as the paper's −cos. Each row is weighted by its number of answer tokens,
        # because the loop divides by their total.
        answer_lengths = torch.tensor([len(row.answer) for row in rows], device=cosines.device)
        distance = ((1 - cosines).sum(dim=1) * answer_lengths).sum()
        return self.backbone.cross_entropy(prompted) + self.options.pull * distance

    def _select_prompts(self, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        """Prepend each row's nearest prompts, nearest first. Also return those keys' cosines, (rows, top)."""
        embeddings, mask = embed_queries(self.backbone, rows)
        queries = normalize((embeddings * mask).sum(dim=1))
        cosines, chosen = (queries @ normalize(self.keys).T).topk(self.options.top)
        vector_indices = torch.arange(self.options.pool * self.options.length).view(self.options.pool, -1)
        indices_by_row = vector_indices[chosen.cpu()].flatten(1).tolist()
        return [
            self.soft_prompts.prepend(row, indices) for row, indices in zip(rows, indices_by_row, strict=True)
        ], cosines
