"""CP-Rank: each task after the first starts at rank 1, and a layer gains rank while it differs from earlier tasks.

The paper compares the top left singular vectors of B·A. They span the same space as the columns of B, so this code
uses B alone, and never differentiates an SVD. Every layer allocates `max_rank` rows of A and columns of B. The unused
ones are zero in both factors, so they add nothing, get no gradient and stay zero until the rank grows.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.caller import method_option
from everlearn.components.adapters import Factors, Lora, grouped
from everlearn.components.moments import for_linalg
from everlearn.config import option
from everlearn.methods.anchoring import Anchoring
from everlearn.methods.lora import LoraMethod, LoraOptions
from everlearn.models.generator import Generator

log = logging.getLogger(__name__)

RIDGE = 1e-8  # far below the squared norm of any trained column, so the penalty equals the paper's
NEW_COLUMN_STD = 1e-4


@dataclass(frozen=True, kw_only=True)
class CpRankOptions(LoraOptions):
    rank: int = option(8, "LoRA rank of the first task", low=1, high=4096)
    max_rank: int = option(16, "highest rank that a later task can grow to", low=1, high=4096)
    penalty: float = option(
        0.1, "λ₁, the weight of the overlap with earlier tasks; 0 is the paper's 'without OP'", low=0
    )
    ridge: float = option(
        RIDGE, "δ, not in the paper: a column of B is hardly penalised until its norm reaches √δ", low=1e-12
    )
    threshold: float | None = option(
        None, "ε: a layer grows while its similarity is below it (default: 0.001, or 0.5 with no penalty)", low=0
    )
    interval: int | None = option(
        None, "k: steps between checks for growth (default: a sixth of the task, at most 50)", low=1
    )
    growth: Literal["add", "double"] = option("add", "grow a rank r to r + 1, or to 2r")
    anchoring: float = option(0.0, "not in the paper: the strength of anchored's penalty", low=0)


def basis(B: Tensor) -> Tensor:
    """Return an orthonormal basis of the columns of B, padded with zero columns to B's shape, (..., d_out, rank)."""
    U, values, _ = torch.linalg.svd(B.detach().cpu().double(), full_matrices=False)
    return (U * (values > 1e-9 * values[..., :1])[..., None, :]).to(B)


def similarity(U: Tensor, V: Tensor) -> Tensor:
    """Compute the subspace similarity φ = ‖UᵀV‖² / min(ranks), from 0 to 1, for two results of `basis`."""
    ranks = torch.minimum(U.any(dim=-2).sum(dim=-1), V.any(dim=-2).sum(dim=-1))
    return (U.mT @ V).square().sum(dim=(-2, -1)) / ranks.clamp(min=1)


def overlap(B: Tensor, old_bases: Tensor, ridge: float = RIDGE) -> Tensor:
    """Compute Eq. 8's Σ_m ‖UᵀU_m‖², where U is a basis of B and `old_bases` holds the U_m side by side.

    This uses the equivalent form tr((BᵀB + δI)⁻¹·CᵀC), which is smooth at B = 0.
    """
    C = old_bases.mT @ B
    gram = B.mT @ B + ridge * torch.eye(B.shape[-1], device=B.device)
    solved = torch.linalg.solve_ex(for_linalg(gram), for_linalg(C.mT @ C)).result
    return solved.diagonal(dim1=-2, dim2=-1).sum().to(B.device)


@dataclass
class _LoraGroup:
    """Holds the LoRAs of one shape, and each earlier task's bases for them, (layers, d_out, rank)."""

    loras: list[Lora]
    bases: list[Tensor]

    def stacked_B(self) -> Tensor:
        return torch.stack([lora.B for lora in self.loras])


class CpRank(LoraMethod, Anchoring):
    """Trains a new LoRA for each task, and grows its rank in the layers where it differs from earlier tasks."""

    Options = CpRankOptions
    small_t5_rate = 3e-3
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.1, 0.02, 0.5)}
    history: Tensor

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        shapes = grouped(self.loras, lambda lora: (lora.layer.d_in, lora.layer.d_out))
        self.groups = [_LoraGroup(loras, []) for loras in shapes]
        # One row for the task's start and one for each growth check: the step, then every layer's rank.
        self.register_buffer("history", torch.zeros(0, 1 + len(self.loras), dtype=torch.long))
        if options.anchoring:
            self.anchor_layers([lora.layer for lora in self.loras])

    def add_task(self) -> None:
        is_first_task = len(self.tasks) == 1
        if not is_first_task:
            for group in self.groups:
                bases = basis(group.stacked_B())
                used_columns = bases.any(dim=1).any(dim=0)
                group.bases.append(bases[..., used_columns])
            for lora in self.loras:
                lora.freeze()
        for lora in self.loras:
            d_in, d_out = lora.layer.d_in, lora.layer.d_out
            max_rank = min(self.options.rank if is_first_task else self.options.max_rank, d_in, d_out)
            initial_rank = max_rank if is_first_task else 1
            A = torch.zeros(max_rank, d_in)
            A[:initial_rank] = _random_rows(initial_rank, d_in)
            lora.assign(A, torch.zeros(d_out, max_rank))
        self.history = torch.tensor([[0, *self.ranks()]])

    def ranks(self) -> list[int]:
        """Return the rank in use at each layer."""
        return torch.stack([lora.A.any(dim=1).sum() for lora in self.loras]).tolist()

    def penalty(self) -> Tensor | None:
        options, terms = self.options, []
        if len(self.tasks) > 1 and options.penalty:
            highest_rank = int(self.history[-1, 1:].max())
            for group in self.groups:
                B, old_bases = group.stacked_B()[..., :highest_rank], torch.cat(group.bases, dim=-1)
                terms.append(options.penalty * overlap(B, old_bases, options.ridge))
        if self.is_anchored():
            updates = {lora.layer: Factors(lora.A, lora.B) for lora in self.loras}
            terms.append(options.anchoring * options.scale**2 * self.output_change(updates))
        return torch.stack(terms).sum() if terms else None

    def after_step(self, step: int, steps: int) -> None:
        if len(self.tasks) == 1:
            return
        sixth_of_task = max(2, steps // 6)
        interval = self.options.interval or min(50, sixth_of_task)
        if step == 1 and self.options.interval and interval > steps:
            log.warning(
                "No rank will grow past 1: the interval is %d steps, and this task has %d. Try %s.",
                interval,
                steps,
                method_option("interval", sixth_of_task),
            )
        # The paper checks before the update of steps k, 2k, ..., which is after steps k − 1, 2k − 1, ...
        if (step + 1) % interval == 0 and step < steps:
            self._grow_dissimilar_layers()
            self.history = torch.cat([self.history.cpu(), torch.tensor([[step + 1, *self.ranks()]])])

    def _grow_dissimilar_layers(self) -> None:
        """Grow each layer whose mean similarity to the earlier tasks is below ε, unless its B is still zero."""
        threshold = self.options.threshold
        if threshold is None:
            threshold = 0.001 if self.options.penalty else 0.5
        for group in self.groups:
            new_bases = basis(group.stacked_B())
            mean_similarity = torch.stack([similarity(new_bases, old_bases) for old_bases in group.bases]).mean(dim=0)
            is_trained = new_bases.flatten(1).any(dim=1)
            should_grow = ((mean_similarity < threshold) & is_trained).long()
            distributed.broadcast([should_grow])
            for lora, grow in zip(group.loras, should_grow.tolist(), strict=True):
                if grow:
                    self._grow(lora)

    def _grow(self, lora: Lora) -> None:
        rank = int(lora.A.any(dim=1).sum())
        new_rank = min(len(lora.A), rank + 1 if self.options.growth == "add" else 2 * rank)
        lora.A[rank:new_rank] = _random_rows(new_rank - rank, lora.layer.d_in)
        lora.B[:, rank:new_rank] = NEW_COLUMN_STD * torch.randn(lora.layer.d_out, new_rank - rank)

    def trainable_count(self) -> int:
        sizes = [lora.layer.d_in + lora.layer.d_out for lora in self.loras]
        return sum(rank * size for rank, size in zip(self.ranks(), sizes, strict=True))

    def details(self) -> dict[str, Any]:
        return {"ranks": {lora.layer.name: rank for lora, rank in zip(self.loras, self.ranks(), strict=True)}}


def _random_rows(count: int, d_in: int) -> Tensor:
    """Draw Gaussian rows for A, with the variance of a standard LoRA's uniform A."""
    return torch.randn(count, d_in) / math.sqrt(3 * d_in)
