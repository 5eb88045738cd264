"""CP-Rank: a later task starts at rank 1, and a layer gains rank only while it is unlike the earlier tasks.

The paper compares the top left singular vectors of B·A. They span the columns of B, so B alone is used, and
no SVD is ever differentiated. Every layer holds `max_rank` rows of A and columns of B. Those not yet in use
are zero in both, so they add nothing, get no gradient and stay zero until they are grown.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.components.adapters import Factors, Lora, grouped
from everlearn.config import option
from everlearn.methods.anchoring import Anchoring
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models import Generator

log = logging.getLogger(__name__)

RIDGE = 1e-8  # far below the square of any trained column, so that the penalty is the paper's
NEW_COLUMN_SIZE = 1e-4


@dataclass(frozen=True, kw_only=True)
class CpRankOptions(LoraOptions):
    rank: int = option(8, "of the first task", low=1, high=4096)
    max_rank: int = option(16, "of each later task", low=1, high=4096)
    penalty: float = option(0.1, "λ₁, on the overlap with earlier tasks; 0 is the paper's 'without OP'", low=0)
    ridge: float = option(RIDGE, "δ; ours: a larger one spares new columns of B until they have grown to √δ", low=1e-12)
    threshold: float | None = option(
        None, "ε: a layer grows while its similarity is below it (default: 0.001, or 0.5 with no penalty)", low=0
    )
    interval: int | None = option(None, "k: steps between checks (default: a sixth of the task, at most 50)", low=1)
    growth: Literal["add", "double"] = option("add", "r + 1 or 2r")
    anchoring: float = option(0.0, "ours: adds anchored's penalty, at this strength", low=0)


def basis(B: Tensor) -> Tensor:
    """Orthonormal columns that span those of B (..., d_out, rank), then zero columns up to its shape."""
    U, sizes, _ = torch.linalg.svd(B.detach().cpu().double(), full_matrices=False)
    return (U * (sizes > 1e-9 * sizes[..., :1])[..., None, :]).to(B)


def similarity(U: Tensor, V: Tensor) -> Tensor:
    """φ = ‖UᵀV‖² / min(ranks), from 0 to 1, for two results of `basis`."""
    ranks = torch.minimum(U.any(dim=-2).sum(dim=-1), V.any(dim=-2).sum(dim=-1))
    return (U.mT @ V).square().sum(dim=(-2, -1)) / ranks.clamp(min=1)


def overlap(B: Tensor, old: Tensor, ridge: float = RIDGE) -> Tensor:
    """Eq. 8's Σ_m ‖UᵀU_m‖² for the earlier bases side by side in `old`. It is smooth at B = 0."""
    C = old.mT @ B
    gram = B.mT @ B + ridge * torch.eye(B.shape[-1], device=B.device)
    return torch.linalg.solve_ex(gram, C.mT @ C).result.diagonal(dim1=-2, dim2=-1).sum()


@dataclass
class _Group:
    """Layers of one shape, and each earlier task's bases for them: (layers, d_out, rank)."""

    loras: list[Lora]
    bases: list[Tensor]

    def B(self) -> Tensor:
        return torch.stack([lora.B for lora in self.loras])


class CpRank(LoraMethod, Anchoring):
    """A new LoRA for each task, whose rank grows layer by layer where it is unlike the earlier tasks'."""

    Options = CpRankOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.1, 0.02, 0.5)}
    history: Tensor

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        shapes = grouped(self.loras, lambda lora: (lora.layer.d_in, lora.layer.d_out))
        self.groups = [_Group(loras, []) for loras in shapes]
        # A row for the start and for each check of this task: the step, then every layer's rank.
        self.register_buffer("history", torch.zeros(0, 1 + len(self.loras), dtype=torch.long))
        if options.anchoring:
            self.anchor_layers([lora.layer for lora in self.loras])

    def add_task(self) -> None:
        first = len(self.tasks) == 1
        for group in () if first else self.groups:
            bases = basis(group.B())
            group.bases.append(bases[..., bases.any(dim=1).any(dim=0)])
        for lora in self.loras:
            if not first:
                lora.freeze()
            d_in, d_out = lora.layer.d_in, lora.layer.d_out
            room = min(self.options.rank if first else self.options.max_rank, d_in, d_out)
            A = torch.zeros(room, d_in)
            start = room if first else 1
            A[:start] = _random_rows(start, d_in)
            lora.assign(A, torch.zeros(d_out, room))
        self.history = torch.tensor([[0, *self.ranks()]])

    def ranks(self) -> list[int]:
        return torch.stack([lora.A.any(dim=1).sum() for lora in self.loras]).tolist()

    def penalty(self) -> Tensor | None:
        options, terms = self.options, []
        if len(self.tasks) > 1 and options.penalty:
            live = int(self.history[-1, 1:].max())
            for group in self.groups:
                old = torch.cat(group.bases, dim=-1)
                terms.append(options.penalty * overlap(group.B()[..., :live], old, options.ridge))
        if self.is_anchored():
            changes = {lora.layer: Factors(lora.A, lora.B) for lora in self.loras}
            terms.append(options.anchoring * options.scale**2 * self.movement(changes))
        return torch.stack(terms).sum() if terms else None

    def after_step(self, step: int, steps: int) -> None:
        interval = self.options.interval or min(50, max(2, steps // 6))
        if step == 1 and len(self.tasks) > 1 and self.options.interval and interval > steps:
            log.warning(
                "No rank will grow past 1: the interval is %d steps, and this task has %d. Try --set interval=%d.",
                *(interval, steps, max(2, steps // 6)),
            )
        # The paper checks before the update of steps k, 2k, ...: that is, after the step before.
        if len(self.tasks) == 1 or (step + 1) % interval or step == steps:
            return
        threshold = self.options.threshold
        if threshold is None:
            threshold = 0.001 if self.options.penalty else 0.5
        for group in self.groups:
            own = basis(group.B())
            alike = torch.stack([similarity(own, old) for old in group.bases]).mean(dim=0)
            grows = ((alike < threshold) & own.flatten(1).any(dim=1)).long()
            distributed.agree([grows])
            for lora, grow in zip(group.loras, grows.tolist(), strict=True):
                if grow:
                    self._grow(lora)
        self.history = torch.cat([self.history.cpu(), torch.tensor([[step + 1, *self.ranks()]])])

    def _grow(self, lora: Lora) -> None:
        rank = int(lora.A.any(dim=1).sum())
        grown = min(len(lora.A), rank + 1 if self.options.growth == "add" else 2 * rank)
        lora.A[rank:grown] = _random_rows(grown - rank, lora.layer.d_in)
        lora.B[:, rank:grown] = NEW_COLUMN_SIZE * torch.randn(lora.layer.d_out, grown - rank)

    def trainable_count(self) -> int:
        sizes = [lora.layer.d_in + lora.layer.d_out for lora in self.loras]
        return sum(rank * size for rank, size in zip(self.ranks(), sizes, strict=True))

    def details(self) -> dict[str, Any]:
        return {"ranks": {lora.layer.name: rank for lora, rank in zip(self.loras, self.ranks(), strict=True)}}


def _random_rows(count: int, d_in: int) -> Tensor:
    """Gaussian, with the variance of a standard LoRA's uniform A."""
    return torch.randn(count, d_in) / math.sqrt(3 * d_in)
