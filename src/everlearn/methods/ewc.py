"""Elastic weight consolidation (Kirkpatrick et al. 2017), with one summed Fisher and one copy of the old weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.components.moments import sample_rows
from everlearn.config import option
from everlearn.methods.base import Options
from everlearn.methods.seq_ft import SeqFt
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row


@dataclass(frozen=True, kw_only=True)
class EwcOptions(Options):
    penalty: float = option(2e4, "λ, the weight of the Fisher-weighted distance from the earlier weights", low=0)
    fisher_rows: int = option(1000, "rows of each task on which the Fisher information is measured", low=1)


class Ewc(SeqFt):
    """Fine-tunes all weights, and penalises changing each by its Fisher information on earlier tasks."""

    Options = EwcOptions
    small_t5_rate = 3e-4
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (2e4, 400.0, 1e6)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.fisher = nn.Module()
        for name, weight in self.weights().items():
            self.fisher.register_buffer(name.replace(".", "-"), torch.zeros_like(weight))
        self.old_weights: list[Tensor] = []

    def begin_task(self, rows: list[Row]) -> None:
        # Not in `add_task`, so that a learner loaded only for inference holds no second copy of its weights.
        if len(self.tasks) > 1:
            self.old_weights = [weight.detach().clone() for weight in self.weights().values()]

    def penalty(self) -> Tensor | None:
        if not self.old_weights:
            return None
        triples = zip(self.fisher.buffers(), self.weights().values(), self.old_weights, strict=True)
        terms = [(fisher * (weight - old).square()).sum() for fisher, weight, old in triples]
        return self.options.penalty / 2 * torch.stack(terms).sum()

    def end_task(self, rows: list[Row]) -> None:
        self.old_weights = []
        rows = sample_rows(rows, self.options.fisher_rows)
        weights = list(self.weights().values())
        squared_gradients = [torch.zeros_like(weight) for weight in weights]
        # One row at a time: squaring a batch's mean gradient would underestimate the Fisher.
        for row in self.backbone.share(rows):
            with torch.enable_grad():
                loss = self.backbone.cross_entropy([row]) / len(row.targets)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            for total, gradient in zip(squared_gradients, gradients, strict=True):
                total.addcmul_(gradient, gradient)
        for fisher, total in zip(self.fisher.buffers(), squared_gradients, strict=True):
            self.backbone.add_up([total])
            fisher.add_(total, alpha=1 / len(rows))

    def keeps(self) -> list[str]:
        return ["Fisher information: the mean squared gradient of each weight"]
