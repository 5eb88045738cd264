"""Running frozen linear layers through oneDNN on AMD processors with AVX-512.

There it is over twice as fast as MKL, which torch uses by default. With only AVX2 it is a little slower.
"""

import torch
from torch import Tensor, nn


class _OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def use_onednn_if_faster(model: nn.Module, device: torch.device) -> None:
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if device.type == "cpu" and is_amd and has_avx512 and torch.backends.mkldnn.is_available():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _OneDnnLinear
