"""MIGU (Du et al. 2024): at each step, only the rows of a weight matrix with the largest outputs get a gradient."""

from collections import defaultdict
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.methods.base import Method
from everlearn.models.layers import Layer


class Migu:
    """Sums |output| for each row of each trained matrix over one step's non-padding tokens, then masks by the sums."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.maps = defaultdict(list)
        self.magnitudes: dict[Tensor, Tensor] = {}
        for trained in method.trained_maps():
            self.maps[trained.layer].append(trained)
            self.magnitudes[trained.up] = trained.up.new_zeros(trained.layer.d_out)
            if trained.down is not None:
                self.magnitudes[trained.down] = trained.down.new_zeros(len(trained.down))

    def watching(self) -> AbstractContextManager[None]:
        """Within this block, forward passes add to the sums."""
        return self.method.backbone.watching(list(self.maps), self._accumulate)

    def _accumulate(self, layer: Layer, x: Tensor, output: Tensor) -> None:
        for trained in self.maps[layer]:
            # B's rows are ranked by the whole layer's output, because B·A·x starts at 0.
            self.magnitudes[trained.up] += output.abs().sum(dim=0)
            if trained.down is not None:
                self.magnitudes[trained.down] += (x @ trained.down.T).abs().sum(dim=0)

    def mask_gradients(self) -> None:
        """Zero the gradient of each row whose sum is below the quantile that the option `migu` gives."""
        distributed.add_up(list(self.magnitudes.values()))
        transposed = {layer.module.weight for layer in self.maps if layer.transposed}
        for weight, magnitudes in self.magnitudes.items():
            if weight.grad is not None:
                keep = magnitudes >= torch.quantile(magnitudes, self.method.options.migu)
                weight.grad *= keep if weight in transposed else keep[:, None]
