"""Elastic weight consolidation (Kirkpatrick et al. 2017), with one running Fisher and one anchor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.components.moments import sample
from everlearn.config import option
from everlearn.methods.base import Options
from everlearn.methods.seq_ft import SeqFt
from everlearn.models import Generator, Row


@dataclass(frozen=True, kw_only=True)
class EwcOptions(Options):
    penalty: float = option(2e4, "λ, on the Fisher-weighted distance from the earlier weights", low=0)
    fisher_rows: int = option(1000, "most rows of a task on which the Fisher is measured", low=1)


class Ewc(SeqFt):
    """Full fine-tuning that holds each weight in place as firmly as earlier tasks depended on it."""

    Options = EwcOptions
    small_t5_rate = 3e-4
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (2e4, 400.0, 1e6)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.fisher = nn.Module()
        for name, weight in self.weights().items():
            self.fisher.register_buffer(name.replace(".", "-"), torch.zeros_like(weight))
        self.anchor: list[Tensor] = []

    def begin_task(self, rows: list[Row]) -> None:
        # Here and not in `add_task`, so that a learner that only answers holds no copy of its weights.
        if len(self.tasks) > 1:
            self.anchor = [weight.detach().clone() for weight in self.weights().values()]

    def penalty(self) -> Tensor | None:
        if not self.anchor:
            return None
        triples = zip(self.fisher.buffers(), self.weights().values(), self.anchor, strict=True)
        terms = [(fisher * (weight - anchor).square()).sum() for fisher, weight, anchor in triples]
        return self.options.penalty / 2 * torch.stack(terms).sum()

    def end_task(self, rows: list[Row]) -> None:
        self.anchor = []
        rows = sample(rows, self.options.fisher_rows)
        weights = list(self.weights().values())
        totals = [torch.zeros_like(weight) for weight in weights]
        # One row at a time: the square of a batch's gradient is another quantity, and a smaller one.
        for row in self.backbone.share(rows):
            with torch.enable_grad():
                loss = self.backbone.cross_entropy([row]) / len(row.targets)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            for total, gradient in zip(totals, gradients, strict=True):
                total.addcmul_(gradient, gradient)
        for fisher, total in zip(self.fisher.buffers(), totals, strict=True):
            self.backbone.add_up([total])
            fisher.add_(total, alpha=1 / len(rows))

    def keeps(self) -> list[str]:
        return ["Fisher information: the mean squared gradient of each weight"]
