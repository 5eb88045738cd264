"""Departures from SPARTA and CP-Rank, which experiments/grids/causes.yaml tries."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from everlearn.config import option
from everlearn.methods import cp_rank
from everlearn.methods.cp_rank import CpRank, CpRankOptions, basis
from everlearn.methods.sparta import Sparta, SpartaOptions


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(CpRankOptions):
    side: Literal["output", "input"] = option("output", "the singular vectors that are compared: B's span, or A's")
    project: bool = option(False, "after each step, take the earlier spans out of the new factor")
    ridge: float = option(cp_rank.RIDGE, "δ in the penalty", low=0)


class CpRankReadings(CpRank):
    Options = ReadingOptions

    def __init__(self, backbone: Any, options: Any) -> None:
        super().__init__(backbone, options)
        for group in self.groups if options.side == "input" else ():
            group.B = lambda loras=group.loras: torch.stack([lora.A.T for lora in loras])

    def begin_task(self, rows: Any) -> None:
        cp_rank.RIDGE = self.options.ridge
        self.spans = [basis(torch.cat(group.bases, dim=-1)) for group in self.groups if group.bases]

    def end_task(self, rows: Any) -> None:
        cp_rank.RIDGE = 1e-8

    def after_step(self, step: int, steps: int) -> None:
        super().after_step(step, steps)
        for group, span in zip(self.groups, self.spans, strict=False) if self.options.project else ():
            own = group.B()
            factors = [lora.A.T if self.options.side == "input" else lora.B for lora in group.loras]
            torch._foreach_copy_(factors, list(own - span @ (span.mT @ own)))


@dataclass(frozen=True, kw_only=True)
class HeldOptions(SpartaOptions):
    later: float = option(1.0, "share of its step that an old part of a branch takes after the first task", low=0)
    grow: bool = option(False, "each task adds ranks to the high branch")
    size: float = option(1.0, "multiplies the high branch's first A", low=0)


class SpartaHeld(Sparta):
    Options = HeldOptions

    def add_task(self) -> None:
        super().add_task()
        rank = self.options.high_rank
        for high in (adapter.branches["high"] for adapter in self.adapters):
            if len(self.tasks) == 1:
                high.A.mul_(self.options.size)
            elif self.options.grow:
                A = self.options.size * torch.randn(rank, high.A.shape[1]) / rank**2
                high.A = nn.Parameter(torch.cat([high.A, A.to(high.A)]))
                high.B = nn.Parameter(nn.functional.pad(high.B, (0, rank)))
        self.start = [parameter.detach().clone() for parameter in self.parameters()]

    def old(self) -> list[Tensor]:
        parts = []
        for adapter in self.adapters:
            low, high = adapter.branches["low"], adapter.branches["high"]
            kept = len(high.A) - self.options.grow * self.options.high_rank
            parts += [low.A, low.B, high.A[:kept], high.B[:, :kept]]
        return parts

    def before_step(self) -> None:
        self.before = [part.clone() for part in self.old()] if len(self.tasks) > 1 else []

    def after_step(self, step: int, steps: int) -> None:
        if self.before:
            torch._foreach_lerp_(self.old(), self.before, 1 - self.options.later)
        super().after_step(step, steps)
