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
from everlearn.models import Generator, Row


@dataclass(frozen=True, kw_only=True)
class ProgPromptOptions(Options):
    length: int = option(10, "vectors in each task's prompt", low=1, high=4096)
    mlp: int = option(0, "width of a residual MLP through which the prompt is trained; 0 for none", low=0)


class ProgPrompt(PromptMethod):
    """A new soft prompt for each task, put before the frozen prompts of the earlier ones."""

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
        self.prompt = nn.Parameter(self.soft.fresh(self.options.length))
        if self.options.mlp:
            self.down = nn.Parameter(
                self.soft.scale * torch.randn(self.options.mlp, self.backbone.width).to(self.prompt)
            )
            self.up = nn.Parameter(torch.zeros_like(self.down))

    def vectors(self) -> Tensor:
        """The newest task's prompt first."""
        prompt: Tensor = self.prompt
        if self.options.mlp:
            # The MLP's weights are held at the embeddings' scale, so that the prompt's rate suits them too.
            with torch.autocast(prompt.device.type, enabled=False):
                hidden = prompt @ self.down.T / (self.soft.scale**2 * math.sqrt(self.backbone.width))
                prompt = prompt + hidden.relu() @ self.up / self.options.mlp
        return torch.cat([prompt, self.earlier])

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        """A task gets its newest prompt and all before it. A row of no known task gets every prompt."""
        newest_first = self.tasks[::-1]
        skipped = [newest_first.index(row.task) if row.task in newest_first else 0 for row in rows]
        return [
            self.soft.prepend(row, range(skip * self.options.length, self.added_tokens))
            for row, skip in zip(rows, skipped, strict=True)
        ]
