"""Linear discriminant analysis over the class means of all stages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from everlearn.components.routing.profile import Profile

_SHRINKAGE = 0.3  # of the pooled covariance, toward its diagonal. Older stages are solved on loading, so keep it fixed


class Discriminant:
    """Scores each class by the cosine between its mean and the input, after centring and whitening.

    The usual Mahalanobis distance does worse, because the norm of a short text's features is noisy.
    """

    def __init__(self, profiles: Sequence[Profile], directions: Tensor | None = None) -> None:
        """Use the stored `directions`, or else solve them from the profiles' scatter matrices."""
        means = torch.cat([profile.means for profile in profiles]).double()
        self.centre = means.mean(dim=0)
        self.directions = _solve(profiles, means - self.centre) if directions is None else directions

    def scores(self, vectors: Tensor) -> Tensor:
        """Return (rows, classes), with the classes of all profiles in order."""
        return (vectors.double() - self.centre) @ self.directions


def _solve(profiles: Sequence[Profile], centred_means: Tensor) -> Tensor:
    """Return (dimensions, classes), scaled so that each class mean has unit length after whitening."""
    width = centred_means.shape[1]
    scatter = torch.zeros(width, width, dtype=torch.double)
    for profile in profiles:
        assert profile.scatter is not None
        scatter += profile.scatter
    variances = scatter.diagonal()
    floor = 1e-4 * variances.mean() + 1e-12
    shrunk = (1 - _SHRINKAGE) * scatter + torch.diag(_SHRINKAGE * variances + floor)
    directions = torch.linalg.solve(shrunk, centred_means.T)
    return directions / (centred_means.T * directions).sum(dim=0).clamp(min=1e-30).sqrt()
