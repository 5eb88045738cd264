"""Two other readings of SPARTA, which experiments/grids/sparta-readings.yaml tries."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.methods.base import Method
from everlearn.methods.sparta import Branch, Components, Sparta, SpartaOptions
from everlearn.models.layers import Layer
from everlearn.models.tokens import Ids, Row

_BLOCKS_PER_ROUTER = 4
_COMPONENTS_PER_TASK = 8


class SpartaFrozenHigh(Sparta):
    """Our own variant: each task adds a high-rank branch, and the earlier tasks' high-rank branches are frozen."""

    def add_task(self) -> None:
        rank = self.options.high_rank
        for adapter in self.adapters if len(self.tasks) > 1 else ():
            branch = adapter.branches["high"]
            new_A = torch.randn(rank, adapter.layer.d_in).to(branch.A) / rank**2
            branch.A = nn.Parameter(torch.cat([branch.A, new_A]))
            branch.B = nn.Parameter(nn.functional.pad(branch.B, (0, rank)))
            is_new = torch.arange(len(branch.A), device=branch.A.device) >= len(branch.A) - rank
            branch.A.register_hook(is_new[:, None].mul)
            branch.B.register_hook(is_new.mul)
        super().add_task()


class SequenceRouter(nn.Module):
    """Computes one gate between 0 and 1 for each sequence, as the code of SPARTA's authors does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys, self.filters, self.values = (Components(width) for _ in range(3))

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        scores = nn.functional.normalize(hidden.float() @ self.filters().T, dim=-1)  # (rows, tokens, components)
        weights = nn.functional.normalize(self.keys(), dim=1).sum(dim=1) * self.values().sum(dim=1)
        return torch.sigmoid((scores @ weights * mask).sum(dim=1) / math.sqrt(hidden.shape[-1]))

    def orthogonality(self) -> Tensor:
        matrices = torch.stack([nn.functional.normalize(self.keys(), dim=1), self.filters(), self.values()])
        return (matrices @ matrices.mT - torch.eye(matrices.shape[1], device=matrices.device)).square().mean()


class SpartaAsCoded(Method):
    """SPARTA with its authors' router: one for every four blocks and each branch, which reads the residual stream.

    Unlike theirs, it reads no padding or answer tokens and is not told the task. A T5's decoder has no prompt tokens,
    so its routers read the start token. As in their README, the penalty has weight 1 and nothing is restored.
    """

    Options = SpartaOptions

    def __init__(self, backbone: Any, options: Any) -> None:
        super().__init__(backbone, options)
        backbone.rowwise = True
        ranks = (options.low_rank, options.high_rank)
        self.routers: Any = nn.ModuleDict()
        for index, stack in enumerate(backbone.stacks):
            for block in range(0, len(stack.blocks), _BLOCKS_PER_ROUTER):
                group = f"{index}-{block // _BLOCKS_PER_ROUTER}"
                self.routers[group] = nn.ModuleList(SequenceRouter(backbone.width) for _ in ranks)
                stack.blocks[block].register_forward_pre_hook(partial(self._route, group, index > 0))
        self.branches = nn.ModuleList()
        for layer in backbone.layers(options.targets):
            self.branches.append(branches := nn.ModuleList(Branch(layer, rank, gated=False) for rank in ranks))
            backbone.attach(layer, partial(self._adapt, self._group_of(layer), branches))
        self.to(backbone.device)
        self.gates: dict[str, Tensor] = {}  # (rows, branches) for each group of blocks
        self.prompt_lengths: Tensor | None = None  # set while the routers should read the forward pass
        self.gates_by_prompt: dict[Ids, dict[str, Tensor]] = {}

    def _group_of(self, layer: Layer) -> str:
        return f"{int(self.backbone.encoder_decoder and not layer.in_encoder)}-{layer.block // _BLOCKS_PER_ROUTER}"

    def add_task(self) -> None:
        self.gates_by_prompt = {}
        for module in self.modules():
            if isinstance(module, Components):
                module.grow(_COMPONENTS_PER_TASK)
            elif isinstance(module, Branch) and len(self.tasks) == 1:
                module.A.copy_(torch.randn(module.A.shape) / len(module.A) ** 2)

    def _route(self, group: str, reads_start_token: bool, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self.prompt_lengths is not None:
            hidden = inputs[0]
            lengths = 1 if reads_start_token else self.prompt_lengths[:, None]
            mask = torch.arange(hidden.shape[1], device=hidden.device) < lengths
            with torch.autocast(hidden.device.type, enabled=False):
                self.gates[group] = torch.stack([router(hidden, mask) for router in self.routers[group]], dim=1)

    def _adapt(self, group: str, branches: Any, x: Tensor, output: Tensor) -> Tensor:
        for gate, branch in zip(self.gates[group].T, branches, strict=True):
            hidden = x @ branch.A.T.to(x.dtype) * gate[:, None, None].to(x.dtype)
            output = output + hidden @ branch.B.T.to(x.dtype)
        return output

    def _route_during(self, forward: Any, rows: Sequence[Row]) -> Tensor:
        self.prompt_lengths = torch.tensor([len(row.prompt) for row in rows], device=self.backbone.device)
        result, self.prompt_lengths = forward(rows), None
        return result

    def loss(self, rows: Sequence[Row]) -> Tensor:
        self.gates_by_prompt = {}
        return self._route_during(self.backbone.cross_entropy, rows)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Route each prompt in a pass of its own, since later decoding steps no longer see the prompt."""
        if new := [replace(row, answer=(0,)) for row in rows if row.prompt not in self.gates_by_prompt]:
            self._route_during(self.backbone.logits, new)
            for index, row in enumerate(new):
                self.gates_by_prompt[row.prompt] = {group: gates[index] for group, gates in self.gates.items()}
        known = [self.gates_by_prompt[row.prompt] for row in rows]
        self.gates = {group: torch.stack([gates[group] for gates in known]) for group in self.routers}
        return rows

    def penalty(self) -> Tensor:
        return torch.stack([router.orthogonality() for pair in self.routers.values() for router in pair]).mean()
