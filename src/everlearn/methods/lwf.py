"""Learning without forgetting (Li and Hoiem 2016), as distillation of the answer tokens' distributions."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from everlearn.config import option
from everlearn.methods.base import Options
from everlearn.methods.seq_ft import SeqFt
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row


@dataclass(frozen=True, kw_only=True)
class LwfOptions(Options):
    # Unless penalty × temperature is below 1, a confident teacher outweighs every new label, and nothing is learned.
    penalty: float = option(0.25, "weight of the KL divergence from the teacher", low=0)
    temperature: float = option(2.0, "softens the teacher's and the student's distributions", low=0.01)


class Lwf(SeqFt):
    """Fine-tunes all weights, and distils the model's own earlier predictions on the new task's rows."""

    Options = LwfOptions
    small_t5_rate = 3e-4
    search = {"lr_scale": (1.0, 0.3, 3.0), "penalty": (0.25, 0.1, 0.4)}
    teacher: Generator | None = None

    def begin_task(self, rows: list[Row]) -> None:
        # Not in `add_task`, so that a learner loaded only for inference holds no second model.
        if len(self.tasks) > 1:
            tokens = self.backbone.tokens
            self.teacher = copy.deepcopy(self.backbone, {id(tokens): tokens})  # the memo shares the tokenizer
            self.teacher.set_training(False)

    def loss(self, rows: Sequence[Row]) -> Tensor:
        if self.teacher is None:
            return super().loss(rows)
        temperature = self.options.temperature
        with torch.no_grad():
            teacher_log_probs = (self.teacher.logits(rows) / temperature).log_softmax(dim=1)
        logits = self.backbone.logits(rows)
        log_probs = (logits / temperature).log_softmax(dim=1)
        divergence = kl_div(log_probs, teacher_log_probs, reduction="sum", log_target=True)  # KL(teacher ‖ student)
        task_loss = cross_entropy(logits, self.backbone.targets(rows), reduction="sum")
        return task_loss + self.options.penalty * temperature**2 * divergence

    def flops(self, rows: Sequence[Row]) -> float:
        return super().flops(rows) * (4 / 3 if len(self.tasks) > 1 else 1)  # the teacher's forward pass

    def end_task(self, rows: list[Row]) -> None:
        self.teacher = None
