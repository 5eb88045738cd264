"""Departures from SPARTA and CP-Rank, which experiments/grids/remedies.yaml tries."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from everlearn.config import option
from everlearn.methods.cp_rank import CpRank, CpRankOptions, basis
from everlearn.methods.sparta import Sparta, SpartaOptions


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(CpRankOptions):
    side: Literal["output", "input"] = option("output", "the singular vectors that are compared: B's span, or A's")
    project: bool = option(False, "after each step, take the earlier spans out of the new factor")


class CpRankReadings(CpRank):
    Options = ReadingOptions

    def __init__(self, backbone: Any, options: Any) -> None:
        super().__init__(backbone, options)
        for group in self.groups if options.side == "input" else ():
            group.stacked_B = lambda loras=group.loras: torch.stack([lora.A.T for lora in loras])

    def begin_task(self, rows: Any) -> None:
        self.spans = [basis(torch.cat(group.bases, dim=-1)) for group in self.groups if group.bases]

    def after_step(self, step: int, steps: int) -> None:
        for group, span in zip(self.groups, self.spans, strict=False) if self.options.project else ():
            own = group.stacked_B()
            factors = [lora.A.T if self.options.side == "input" else lora.B for lora in group.loras]
            torch._foreach_copy_(factors, list(own - span @ (span.mT @ own)))
        super().after_step(step, steps)


@dataclass(frozen=True, kw_only=True)
class HeldOptions(SpartaOptions):
    later: float = option(1.0, "share of its step that a branch takes after the first task", low=0)


class SpartaHeld(Sparta):
    Options = HeldOptions

    def old(self) -> list[Tensor]:
        return [part for adapter in self.adapters for one in adapter.branches.values() for part in (one.A, one.B)]

    def before_step(self) -> None:
        self.before = [part.clone() for part in self.old()] if len(self.tasks) > 1 else []

    def after_step(self, step: int, steps: int) -> None:
        if self.before:
            torch._foreach_lerp_(self.old(), self.before, 1 - self.options.later)
        super().after_step(step, steps)
