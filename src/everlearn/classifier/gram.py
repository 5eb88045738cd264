"""The Gram matrix G = Σ φφᵀ of a head's rows, kept in factored form for as long as that is smaller.

With 3,072 features the whole matrix takes 19 MB and half a second to factorise, however few rows it has. Fifty rows
take 0.6 MB as factors, and are solved in milliseconds.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

# Smaller eigenvalues are the float32 errors that subtracted rows leave. A whole row adds 1 to the eigenvalues' sum.
_ROUNDING, _ROUNDING_PER_ROW = 1e-5, 3e-7


@dataclass(frozen=True, eq=False)
class Block:
    """A symmetric matrix that never changes. Blocks are compared by identity."""

    matrix: Tensor
    """The matrix itself, or else its factors U, as (rank, features)."""
    weights: Tensor | None = None
    """If given, the matrix is Uᵀ diag(weights) U. A weight may be negative."""

    def to_tensors(self) -> dict[str, Tensor]:
        if self.weights is None:
            return {"gram": self.matrix[_upper_triangle(len(self.matrix))].float()}
        return {"factors": self.matrix, "factor_weights": self.weights}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        if "factors" in tensors:
            return cls(tensors["factors"], tensors["factor_weights"])
        size = math.isqrt(2 * len(tensors["gram"]))  # the triangle has size * (size + 1) / 2 entries
        upper = torch.zeros(size, size, dtype=torch.float32).masked_scatter_(_upper_triangle(size), tensors["gram"])
        return cls(upper.triu(1).T + upper)


class Solver(NamedTuple):
    """G + λI, factorised."""

    solve: Callable[[Tensor], Tensor]
    """Takes vectors b as (rows, features), and returns (G + λI)⁻¹b for each."""
    quadratic_form: Callable[[Tensor], Tensor]
    """Returns bᵀ(G + λI)⁻¹b for each."""
    log_determinant: float
    """Of I + G/λ."""


@dataclass(frozen=True, eq=False)
class Gram:
    """A weighted sum of blocks. Sums that share a block cancel it exactly when one is subtracted from the other."""

    size: int
    terms: Mapping[Block, float]

    @classmethod
    def of(cls, block: Block) -> "Gram":
        return cls(block.matrix.shape[1], {block: 1.0})

    @classmethod
    def from_rows(cls, features: Tensor, weights: Tensor) -> "Gram":
        return cls.of(Block(features, weights))._merged_if_large()

    def __rmul__(self, weight: float) -> "Gram":
        return Gram(self.size, {block: weight * value for block, value in self.terms.items() if weight})

    def __add__(self, other: "Gram") -> "Gram":
        return self._plus(other)._merged_if_large()

    def _plus(self, other: "Gram") -> "Gram":
        terms = {block: self.terms.get(block, 0) + other.terms.get(block, 0) for block in {**self.terms, **other.terms}}
        return Gram(self.size, {block: value for block, value in terms.items() if value})

    def _merged_if_large(self) -> "Gram":
        return self if len(self._whole_terms) <= 1 and self._has_few_factors else Gram.of(Block(self.dense()))

    @property
    def _whole_terms(self) -> list[tuple[Tensor, float]]:
        return [(block.matrix, value) for block, value in self.terms.items() if block.weights is None]

    @property
    def _has_few_factors(self) -> bool:
        """Whether the factors take no more room than one triangle of the matrix."""
        return 2 * sum(len(block.weights) for block in self.terms if block.weights is not None) <= self.size

    def _factors(self) -> tuple[Tensor, Tensor]:
        """Return U and the weights of all the factored blocks together, in float32 and float64."""
        parts = [
            (block.matrix, value * block.weights) for block, value in self.terms.items() if block.weights is not None
        ]
        factors, weights = zip((torch.zeros(0, self.size), torch.zeros(0, dtype=torch.double)), *parts, strict=True)
        return torch.cat(factors), torch.cat(weights)

    def dense(self) -> Tensor:
        """Return the whole matrix, as a new tensor in float64."""
        total = (
            self._factored_part.double()
            if self._factored_part is not None
            else torch.zeros(self.size, self.size, dtype=torch.double)
        )
        for matrix, value in self._whole_terms:
            total.add_(matrix, alpha=value)
        return total

    @functools.cached_property
    def _factored_part(self) -> Tensor | None:
        """Uᵀ diag(weights) U in float32, or None if there are no factors."""
        factors, weights = self._factors()
        return factors.T @ (factors * weights.float()[:, None]) if len(factors) else None

    @functools.cached_property
    def trace(self) -> float:
        factors, weights = self._factors()
        whole = sum(value * float(matrix.diagonal().double().sum()) for matrix, value in self._whole_terms)
        return whole + float(factors.square().sum(dim=1).double() @ weights)

    def difference(self, earlier: "Gram") -> Block | None:
        """Return this matrix minus an earlier one as factors, or None if it has too many."""
        difference = self._plus(-1 * earlier)
        return difference.to_block() if difference._is_factored else None

    @property
    def _is_factored(self) -> bool:
        return not self._whole_terms and self._has_few_factors

    def to_block(self) -> Block:
        """Return the matrix as one block, in a form that depends on the matrix alone.

        Its factors are eigenvectors. They do not show the rows' features, or that a row was added and then subtracted.
        """
        if not self._is_factored:
            return Block(self.dense())
        factors, weights = self._factors()
        basis, coordinates = torch.linalg.qr(factors.T)
        values, vectors = torch.linalg.eigh(coordinates.double() * weights @ coordinates.double().T)
        kept = values.abs() > _ROUNDING + _ROUNDING_PER_ROW * weights.abs().sum()
        return Block(vectors[:, kept].float().T @ basis.T, values[kept])

    def regularised(self, ridge: float) -> Solver:
        return self._woodbury_solver(ridge) if self._is_factored else self._cholesky_solver(ridge)

    def _cholesky_solver(self, ridge: float) -> Solver:
        upper = self.dense().T  # R, with RᵀR = G + λI. LAPACK works in place on column-major memory
        upper.diagonal().add_(ridge)
        torch.linalg.cholesky(upper, upper=True, out=upper)

        def whiten(rows: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(upper, rows, upper=True, left=False)

        return Solver(
            lambda rows: torch.linalg.solve_triangular(upper.T, whiten(rows), upper=False, left=False),
            lambda rows: whiten(rows).square().sum(dim=1),
            float((upper.diagonal().square() / ridge).log().sum()),
        )

    @functools.cached_property
    def _kernel(self) -> tuple[Tensor, Tensor, Tensor]:
        """U, the weights s, and UUᵀ diag(s), in float64."""
        factors, weights = self._factors()
        factors = factors.double()
        return factors, weights, factors @ factors.T * weights

    def _woodbury_solver(self, ridge: float) -> Solver:
        """(G + λI)⁻¹ = (I − Uᵀ diag(s) (UUᵀ diag(s) + λI)⁻¹ U) / λ, where the inverse is only (rank, rank)."""
        factors, weights, kernel = self._kernel
        lu, pivots = torch.linalg.lu_factor(kernel + ridge * torch.eye(len(kernel), dtype=torch.double))

        def solve(rows: Tensor) -> Tensor:
            return (rows - (torch.linalg.lu_solve(lu, pivots, factors @ rows.T).T * weights) @ factors) / ridge

        return Solver(
            solve, lambda rows: (solve(rows) * rows).sum(dim=1), float((lu.diagonal().abs() / ridge).log().sum())
        )


def _upper_triangle(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()
