"""Learning without forgetting (Li and Hoiem 2016), as distillation of the answer tokens' distributions.

The original distils the old tasks' outputs, and leaves the new task's own outputs free. A language model has one output
layer, so here the new outputs are the tokens of the new task's answers, and the old ones are all the other tokens.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from everlearn.config import option
from everlearn.methods.base import Options
from everlearn.methods.seq_ft import SeqFt
from everlearn.models import Generator, Row


@dataclass(frozen=True, kw_only=True)
class LwfOptions(Options):
    penalty: float = option(1.0, "weight of the KL divergence from the teacher", low=0)
    temperature: float = option(2.0, "softens the teacher's and the student's distributions", low=0.01)


class Lwf(SeqFt):
    """Fine-tunes all weights, and distils the model's own earlier predictions on the new task's rows."""

    Options = LwfOptions
    small_t5_rate = 3e-4
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (1.0, 0.3, 3.0)}
    teacher: Generator | None = None

    def begin_task(self, rows: list[Row]) -> None:
        # Not in `add_task`, so that a learner loaded only for inference holds no second model.
        if len(self.tasks) > 1:
            tokens = self.backbone.tokens
            self.teacher = copy.deepcopy(self.backbone, {id(tokens): tokens})  # the memo shares the tokenizer
            self.teacher.set_training(False)
            self.new_tokens = torch.unique(self.backbone.targets(rows))

    def loss(self, rows: Sequence[Row]) -> Tensor:
        if self.teacher is None:
            return super().loss(rows)
        temperature = self.options.temperature
        logits = self.backbone.logits(rows)
        is_old = torch.ones(logits.shape[1], dtype=torch.bool, device=logits.device).index_fill(
            0, self.new_tokens, False
        )
        with torch.no_grad():
            teacher_log_probs = (self.teacher.logits(rows)[:, is_old] / temperature).log_softmax(dim=1)
        log_probs = (logits[:, is_old] / temperature).log_softmax(dim=1)
        divergence = kl_div(log_probs, teacher_log_probs, reduction="sum", log_target=True)  # KL(teacher ‖ student)
        task_loss = cross_entropy(logits, self.backbone.targets(rows), reduction="sum")
        return task_loss + self.options.penalty * temperature**2 * divergence

    def flops(self, rows: Sequence[Row]) -> float:
        return super().flops(rows) * (4 / 3 if len(self.tasks) > 1 else 1)  # the teacher's forward pass

    def end_task(self, rows: list[Row]) -> None:
        self.teacher = None
