"""Random Fourier features, which let a linear model approximate a Gaussian kernel."""

import math

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from everlearn.store import cache
from everlearn.store.tensors import tensor_bytes


class RandomFourierFeatures(nn.Module):
    """Maps vectors to orthogonal random features φ (arXiv 1610.09072), with φ(x) · φ(y) ≈ exp(-gamma² |x - y|² / 2).

    A learner does not store the projection. NumPy guarantees RandomState's stream, so every version draws the same one.
    """

    projection: Tensor  # (width, features / 2)

    def __init__(self, width: int, features: int, gamma: float) -> None:
        super().__init__()
        key = ["random features", width, features, gamma]
        if content := cache.read(key):
            projection = load(content)["projection"]
        else:
            projection = _draw_projection(width, features // 2, gamma)
            cache.write(key, tensor_bytes({"projection": projection}))
        self.register_buffer("projection", projection, persistent=False)
        self.width, self.features = width, 2 * projection.shape[1]

    def forward(self, vectors: Tensor) -> Tensor:
        angles = vectors @ self.projection
        return torch.cat([angles.cos(), angles.sin()], dim=1) * math.sqrt(2 / self.features)


def _draw_projection(width: int, n_columns: int, gamma: float) -> Tensor:
    rng, blocks = np.random.RandomState(0), []
    for start in range(0, n_columns, width):
        q, r = np.linalg.qr(rng.standard_normal((min(width, n_columns - start), width)).T)
        blocks.append(q * np.sign(r.diagonal()))  # the signs are otherwise LAPACK's choice
    return torch.from_numpy(np.hstack(blocks) * gamma * math.sqrt(width)).float().contiguous()
