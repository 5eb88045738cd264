"""Frozen linear layers through oneDNN, on AMD's processors with AVX-512.

There it is over twice as fast as the MKL that torch uses. With only AVX2 it is a little slower.
"""

import torch
from torch import Tensor, nn


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def speed_up(model: nn.Module, device: torch.device) -> None:
    amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if device.type == "cpu" and amd and wide and torch.backends.mkldnn.is_available():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear
