"""Running frozen linear layers through oneDNN on AMD processors with AVX-512.

There it is over twice as fast as MKL, which torch uses by default. With only AVX2 it is a little slower.
Products in bf16 are twice as fast again.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_in_bf16 = ContextVar("in_bf16", default=False)


class _OneDnnLinear(nn.Linear):
    _n_bf16_calls = 0

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(inputs)
        weight = self._bf16_weight() if _in_bf16.get() else self.weight
        return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, self.bias, "none", [], "")

    def _bf16_weight(self) -> Tensor:
        """Packing the weights takes longer than answering one text, so the first call does without it."""
        self._n_bf16_calls += 1
        return self._packed_bf16_weight if self._n_bf16_calls > 1 else self.weight.bfloat16()

    @functools.cached_property
    def _packed_bf16_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.bfloat16(), 1024)  # any number of rows works


def is_faster(device: torch.device) -> bool:
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return device.type == "cpu" and is_amd and has_avx512 and torch.backends.mkldnn.is_available()


def convert_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _OneDnnLinear


@contextmanager
def bf16_products(enabled: bool) -> Iterator[None]:
    """Within the block, and in this thread only, the converted layers multiply in bf16, and return that type."""
    token = _in_bf16.set(enabled)
    try:
        yield
    finally:
        _in_bf16.reset(token)
