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
from everlearn.models import Generator, Row


@dataclass(frozen=True, kw_only=True)
class L2pOptions(Options):
    pool: int = option(10, "prompts in the pool", low=1, high=4096)
    length: int = option(5, "vectors in a prompt", low=1, high=4096)
    top: int = option(3, "prompts put before each input", low=1)
    pull: float = option(0.5, "how strongly the chosen keys are drawn to the query", low=0)

    def __post_init__(self) -> None:
        if self.top > self.pool:
            raise InputError(f"l2p cannot choose {self.top} prompts of {self.pool}. Lower top, or raise pool.")


class L2p(PromptMethod):
    """A shared pool of soft prompts, of which each input takes those whose keys are nearest to it."""

    Options = L2pOptions
    search = {"lr_scale": (1.0, 0.3, 3.0), "length": (5, 20)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.reserve(options.top * options.length)

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            self.pool = nn.Parameter(self.soft.fresh(self.options.pool, self.options.length))
            self.keys = nn.Parameter(self.pool.mean(dim=1))

    def vectors(self) -> Tensor:
        return self.pool.flatten(0, 1)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        return self._choose(rows)[0] if self.tasks else rows

    def loss(self, rows: Sequence[Row]) -> Tensor:
        prompted, cosines = self._choose(rows)
        # 1 − cos has the gradient of the paper's −cos. The loop divides by the number of answer tokens.
        tokens = torch.tensor([len(row.answer) for row in rows], device=cosines.device)
        distance = ((1 - cosines).sum(dim=1) * tokens).sum()
        return self.backbone.cross_entropy(prompted) + self.options.pull * distance

    def _choose(self, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        """The rows behind their prompts, nearest first, and those keys' cosines as (rows, top)."""
        embedded, real = embed_queries(self.backbone, rows)
        queries = normalize((embedded * real).sum(dim=1))
        cosines, chosen = (queries @ normalize(self.keys).T).topk(self.options.top)
        numbers = torch.arange(self.options.pool * self.options.length).view(self.options.pool, -1)
        each = numbers[chosen.cpu()].flatten(1).tolist()
        return [self.soft.prepend(row, own) for row, own in zip(rows, each, strict=True)], cosines
