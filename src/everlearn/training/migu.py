"""MIGU (Du et al. 2024): at each step, only the rows of a map with the largest outputs get a gradient."""

from collections import defaultdict
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.methods.base import Method
from everlearn.models import Layer


class Migu:
    """One step's totals of |output| for every row of every trained map, over real tokens."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.maps = defaultdict(list)
        self.totals: dict[Tensor, Tensor] = {}
        for trained in method.trained_maps():
            self.maps[trained.layer].append(trained)
            self.totals[trained.up] = trained.up.new_zeros(trained.layer.d_out)
            if trained.down is not None:
                self.totals[trained.down] = trained.down.new_zeros(len(trained.down))

    def watching(self) -> AbstractContextManager[None]:
        return self.method.backbone.watching(list(self.maps), self._see)

    def _see(self, layer: Layer, x: Tensor, output: Tensor) -> None:
        for trained in self.maps[layer]:
            # B's rows are ranked by the whole layer's output, because B·A·x starts at 0.
            self.totals[trained.up] += output.abs().sum(dim=0)
            if trained.down is not None:
                self.totals[trained.down] += (x @ trained.down.T).abs().sum(dim=0)

    def mask_gradients(self) -> None:
        distributed.add_up(list(self.totals.values()))
        transposed = {layer.module.weight for layer in self.maps if layer.transposed}
        for weight, totals in self.totals.items():
            if weight.grad is not None:
                learns = totals >= torch.quantile(totals, self.method.options.migu)
                weight.grad *= learns if weight in transposed else learns[:, None]
