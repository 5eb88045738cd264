"""SPARTA: each layer gets a low-rank and a high-rank LoRA branch, whose outputs are gated for each token.

The gate is a weighted sum of "components". Each task adds new components and freezes the earlier ones.
docs/sparta.md lists our choices where the paper is silent, and how its published code differs.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from everlearn.components.adapters import Factors, add_product, concatenate, grouped, project
from everlearn.config import option
from everlearn.errors import InputError, NotLowRankError
from everlearn.methods.anchoring import Anchoring
from everlearn.methods.base import TrainedMap
from everlearn.methods.lora import AdapterOptions
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer, weight_flops

_MAX_FUSED_PAIRS = 200  # components × ranks; beyond this, gating a branch separately is faster than fusing


@dataclass(frozen=True, kw_only=True)
class SpartaOptions(AdapterOptions):
    low_rank: int = option(2, "rank of the shared branch; 0 turns it off", low=0, high=4096)
    high_rank: int = option(8, "rank of the task-specific branch; 0 turns it off", low=0, high=4096)
    router: Literal["attention", "constant", "none"] = option(
        "attention", "the gate depends on the token, is learned but constant, or is fixed at 1"
    )
    gate: Literal["centred", "plain"] = option("centred", "λ = 1 + √d·Σαv, or √d·Σαv")
    components: int | None = option(
        None, "components added by each task (default: a quarter of the blocks, at least 2)", low=1
    )
    orthogonality: float = option(10.0, "β, the weight of the orthogonality loss (Eq. 4)", low=0)
    restore: float = option(
        1e-3, "p, the probability that a parameter is reset to its value at the task's start", low=0, high=1
    )
    restore_every: int = option(200, "steps between restorations", low=1)
    anchoring: float = option(
        0.0, "not in the paper: the strength of anchored's penalty on the branches' change", low=0
    )

    def __post_init__(self) -> None:
        if not self.low_rank and not self.high_rank:
            raise InputError("SPARTA needs a branch: set low_rank or high_rank above 0.", argument="options")


class Components(nn.Module):
    """Holds one vector for each component, as rows. The newest task's are trained, and the earlier ones are frozen."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.earlier = torch.empty(0, size)
        self.newest = nn.Parameter(torch.empty(0, size))

    def forward(self) -> Tensor:
        return torch.cat([self.earlier, self.newest])

    def grow(self, count: int) -> None:
        """Freeze the existing vectors and add `count` unit vectors, orthogonal to them as far as the size allows."""
        self.earlier = torch.cat([self.earlier.to(self.newest), self.newest.detach()])
        n_earlier, size = self.earlier.shape
        new = nn.functional.normalize(torch.randn(count, size), dim=1)
        # Trained vectors are only nearly orthogonal, so Gram-Schmidt against them would be inexact.
        orthogonal = torch.linalg.qr(torch.cat([self.earlier.cpu(), new]).T).Q.T[n_earlier:]
        new[: len(orthogonal)] = orthogonal
        self.newest = nn.Parameter(new.to(self.newest))


class Branch(nn.Module):
    """Holds one LoRA's factors and, if it is gated, the value vectors of its gate."""

    def __init__(self, layer: Layer, rank: int, gated: bool) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.zeros(rank, layer.d_in))
        self.B = nn.Parameter(torch.zeros(layer.d_out, rank))
        self.values = Components(layer.d_out) if gated else None


class _ProjectSquares(torch.autograd.Function):
    """Computes (x ⊙ x)·Fᵀ. Autograd would store x ⊙ x, and make three more passes over tensors of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, F: Tensor) -> Tensor:
        ctx.save_for_backward(x, F)
        return project(x * x, F)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, F = ctx.saved_tensors
        x_gradient = (gradient @ (2 * F)).mul_(x) if ctx.needs_input_grad[0] else None
        return x_gradient, gradient.flatten(0, -2).T @ (x * x).flatten(0, -2)


class GatedBranches(nn.Module):
    """Computes Eq. 1 for one layer. Each token is routed independently, so this is causal and unaffected by padding."""

    def __init__(self, layer: Layer, options: SpartaOptions) -> None:
        super().__init__()
        self.layer, self.centre = layer, float(options.gate == "centred")
        ranks = {"low": options.low_rank, "high": options.high_rank}
        self.branches: Any = nn.ModuleDict(
            {name: Branch(layer, rank, options.router != "none") for name, rank in ranks.items() if rank}
        )
        uses_attention = options.router == "attention"
        self.keys = Components(layer.d_in) if uses_attention else None
        self.filters = Components(layer.d_in) if uses_attention else None

    def factors(self) -> Factors:
        """Return the factors of the sum of the branches, without their gates."""
        return concatenate([Factors(branch.A, branch.B) for branch in self.branches.values()])

    def weights(self, x: Tensor) -> Tensor | None:
        """Compute Eq. 2's α, (..., components), with the cosine for Sim and τ = 1/√d_in. None means uniform."""
        if self.keys is None or self.filters is None:
            return None
        x, filters = x.float(), self.filters()
        directions = filters * nn.functional.normalize(self.keys(), dim=1) * math.sqrt(self.layer.d_in)
        # cos(x ⊙ a, k) as two products: the (tokens, components, d_in) tensor is never built.
        squared_norms = _ProjectSquares.apply(x, filters * filters)
        return (project(x, directions) * torch.rsqrt(squared_norms + 1e-12)).softmax(dim=-1)

    def gates(self, values: Components) -> Tensor:
        """Return Eq. 3's V, (components, d_out). Eq. 4 keeps each v at norm 1, so √d_out scales entries to about 1."""
        return self.centre + math.sqrt(self.layer.d_out) * values()

    def add(self, branch: Branch, x: Tensor, weights: Tensor | None, output: Tensor) -> Tensor:
        """Compute output + λ ⊙ (B·A·x) for one branch."""
        hidden = project(x, branch.A)
        if branch.values is None:
            return add_product(output, hidden, branch.B)
        gates = self.gates(branch.values)
        if weights is None:
            return add_product(output, hidden, gates.mean(dim=0)[:, None] * branch.B)
        ungated = hidden @ branch.B.to(x.dtype).T.contiguous()  # a CPU computes the gradient faster this way
        return torch.addcmul(output, weights.to(x.dtype) @ gates.to(x.dtype), ungated)

    def flops(self) -> int:
        """Return the operations of Eq. 1 to 3 in a training pass, for one token."""
        frozen = sum(module.earlier.numel() for module in self.modules() if isinstance(module, Components))
        return weight_flops(sum(map(Tensor.numel, self.parameters())), True) + weight_flops(frozen, False)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        weights = self.weights(x)
        branches = list(self.branches.values())
        if weights is None:
            for branch in reversed(branches):
                output = self.add(branch, x, None, output)
            return output
        # Apply branches separately, the high-rank one first, until the rest are small enough to fuse.
        while weights.shape[-1] * sum(len(branch.A) for branch in branches) > _MAX_FUSED_PAIRS:
            output = self.add(branches.pop(), x, weights, output)
        if not branches:
            return output
        # λ ⊙ (B·h) = Σ_m Σ_r α_m·h_r·(V_m ⊙ B_r): one product, with no intermediate of the output's size.
        hidden = project(x, torch.cat([branch.A for branch in branches]))
        pairs = weights.to(x.dtype)[..., :, None] * hidden[..., None, :]  # (..., components, ranks)
        gated = torch.cat([self.gates(branch.values)[:, None] * branch.B.T for branch in branches], dim=1)
        return add_product(output, pairs.flatten(-2), gated.flatten(0, 1).T)


class Sparta(Anchoring):
    """Trains two LoRA branches on all tasks, gated for each token by components that freeze after their task."""

    Options = SpartaOptions
    search = {"lr_scale": (1.0, 0.3, 3.0), "orthogonality": (10.0, 1.0, 100.0)}

    def __init__(self, backbone: Generator, options: Any) -> None:
        super().__init__(backbone, options)
        self.adapters = [GatedBranches(layer, options) for layer in backbone.layers(options.targets)]
        self.layers = nn.ModuleList(self.adapters).to(backbone.device)
        for adapter in self.adapters:
            backbone.attach(adapter.layer, adapter)
        self.banks = [module for module in self.modules() if isinstance(module, Components)]  # keys, filters, values
        if options.anchoring:
            self.small_t5_rate = 3e-3  # with less to forget, it can learn faster
            self.anchor_layers([adapter.layer for adapter in self.adapters])

    def add_task(self) -> None:
        if len(self.tasks) == 1:
            for branch in (module for module in self.modules() if isinstance(module, Branch)):
                branch.A.copy_(torch.randn(branch.A.shape) / len(branch.A) ** 2)
        for bank in self.banks:
            bank.grow(self.options.components or max(2, self.backbone.depth // 4))
        self.initial_parameters = [parameter.detach().clone() for parameter in self.parameters()]
        # Concatenated with the current factors, these give the change in B·A since the task began.
        self.negated_initial_factors = [Factors(A, -B) for A, B in (adapter.factors() for adapter in self.adapters)]

    def penalty(self) -> Tensor | None:
        terms = [self._orthogonality()] if self.options.orthogonality and self.banks else []
        if self.is_anchored():
            pairs = zip(self.adapters, self.negated_initial_factors, strict=True)
            updates = {adapter.layer: concatenate([adapter.factors(), negated]) for adapter, negated in pairs}
            terms.append(self.options.anchoring * self.output_change(updates))
        return torch.stack(terms).sum() if terms else None

    def _orthogonality(self) -> Tensor:
        """Compute β times Eq. 4, summed over a router's matrices and averaged over the routers."""
        terms = []
        for banks in grouped(self.banks, lambda bank: bank.newest.shape):
            parts = [torch.stack([bank.earlier for bank in banks]), torch.stack([bank.newest for bank in banks])]
            vectors = torch.cat(parts, dim=1)  # (banks, components, size)
            identity = torch.eye(vectors.shape[1], device=vectors.device)
            terms.append((vectors @ vectors.mT - identity).square().sum())
        return self.options.orthogonality * torch.stack(terms).sum() / len(self.adapters)

    def after_step(self, step: int, steps: int) -> None:
        """Apply stochastic restoration (Eq. 5), except after the last step."""
        if self.options.restore and step % self.options.restore_every == 0 and step < steps:
            for parameter, initial in zip(self.parameters(), self.initial_parameters, strict=True):
                restored = (torch.rand(parameter.shape) < self.options.restore).to(parameter.device)
                parameter.copy_(torch.where(restored, initial, parameter))

    def deltas(self, task: str | None = None) -> dict[Layer, Factors]:
        raise NotLowRankError("SPARTA's gate depends on each token, so no fixed change of the weights equals it.")

    def adapter_flops(self) -> dict[Layer, int]:
        return {adapter.layer: adapter.flops() for adapter in self.adapters}

    def trained_maps(self) -> list[TrainedMap]:
        return [
            TrainedMap(adapter.layer, branch.B, branch.A)
            for adapter in self.adapters
            for branch in adapter.branches.values()
        ]
