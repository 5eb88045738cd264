"""Progressive Prompts (Razdaibiedina et al. 2023)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.config import option
from everlearn.methods.base import Options, Traits
from everlearn.methods.prompted import PromptMethod
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row


@dataclass(frozen=True, kw_only=True)
class ProgPromptOptions(Options):
    length: int = option(10, "vectors in each task's prompt", low=1, high=4096)
    mlp: int = option(0, "width of a residual MLP through which the prompt is trained; 0 for none", low=0)


class ProgPrompt(PromptMethod):
    """Trains a new soft prompt for each task, placed before the frozen prompts of the earlier tasks."""

    Options = ProgPromptOptions
    needs_task_id = True
    traits = Traits(trains="prompts", tasks="separate")
    search = {"lr_scale": (1.0, 0.3, 3.0), "length": (10, 30)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.earlier = torch.empty(0, backbone.width, device=backbone.device)

    def add_task(self) -> None:
        self.reserve(len(self.tasks) * self.options.length)
        if len(self.tasks) > 1:
            self.earlier = self.vectors()
        self.prompt = nn.Parameter(self.soft_prompts.random_embeddings(self.options.length))
        if self.options.mlp:
            self.down = nn.Parameter(
                self.soft_prompts.scale * torch.randn(self.options.mlp, self.backbone.width).to(self.prompt)
            )
            self.up = nn.Parameter(torch.zeros_like(self.down))

    def vectors(self) -> Tensor:
        """Return all tasks' prompts, from the newest to the oldest."""
        prompt: Tensor = self.prompt
        if self.options.mlp:
            # The MLP's weights have the embeddings' scale, so that the prompt's learning rate suits them too.
            with torch.autocast(prompt.device.type, enabled=False):
                hidden = prompt @ self.down.T / (self.soft_prompts.scale**2 * math.sqrt(self.backbone.width))
                prompt = prompt + hidden.relu() @ self.up / self.options.mlp
        return torch.cat([prompt, self.earlier])

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Prepend the newest prompt of the row's task and all older prompts. A row of no known task gets them all."""
        newest_first = self.tasks[::-1]
        later_prompt_counts = [newest_first.index(row.task) if row.task in newest_first else 0 for row in rows]
        return [
            self.soft_prompts.prepend(row, range(n_later * self.options.length, self.added_tokens))
            for row, n_later in zip(rows, later_prompt_counts, strict=True)
        ]
