"""Random Fourier features, which let a linear model approximate a Gaussian kernel."""

import math

import numpy as np
import torch
from torch import Tensor, nn


class RandomFourierFeatures(nn.Module):
    """Maps vectors to orthogonal random features φ (arXiv 1610.09072), with φ(x) · φ(y) ≈ exp(-gamma² |x - y|² / 2).

    The projection is not stored. NumPy guarantees RandomState's stream, so every later version draws the same one.
    """

    projection: Tensor  # (width, features / 2)

    def __init__(self, width: int, features: int, gamma: float) -> None:
        super().__init__()
        rng, blocks = np.random.RandomState(0), []
        for start in range(0, features // 2, width):
            q, r = np.linalg.qr(rng.standard_normal((min(width, features // 2 - start), width)).T)
            blocks.append(q * np.sign(r.diagonal()))  # the signs are otherwise LAPACK's choice
        projection = torch.from_numpy(np.hstack(blocks) * gamma * math.sqrt(width)).float()
        self.register_buffer("projection", projection, persistent=False)
        self.width, self.features = width, 2 * projection.shape[1]

    def forward(self, vectors: Tensor) -> Tensor:
        angles = vectors @ self.projection
        return torch.cat([angles.cos(), angles.sin()], dim=1) * math.sqrt(2 / self.features)
