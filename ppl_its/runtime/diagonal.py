"""Diagonal matrices, which keep the cost of independent arms linear in their number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, cast

import numpy as np
from jaxtyping import Float
from numpy.typing import DTypeLike

from ppl_its.errors import InputError

if TYPE_CHECKING:  # Reading a log does not wait for JAX.
    from ppl_its.runtime.arrays import AnyArray

A = TypeVar("A", bound="AnyArray")
A_co = TypeVar("A_co", bound="AnyArray", covariant=True)

# The most rows of a square matrix that is ever written out.
MAX_DENSE = 2_000


class Structured(Protocol[A_co]):
    """A matrix, or a stack of them, that is stored by its structure."""

    def dense(self) -> A_co: ...


@dataclass(frozen=True, eq=False)
class Diagonal(Generic[A]):
    """A diagonal matrix, or a stack of them. NumPy reads it as the dense one."""

    entries: A  # (..., d)
    __array_ufunc__ = None  # So that `array @ diagonal` comes here, and writes nothing out.

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.entries.shape, self.entries.shape[-1]

    @property
    def ndim(self) -> int:
        return self.entries.ndim + 1

    @property
    def T(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, at: int | slice | tuple | AnyArray) -> Any:
        """Some matrices of a stack, or some rows of one matrix."""
        if self.ndim > 2:
            return Diagonal(self.entries[at])
        columns = np.arange(len(self))
        return np.where(columns[at][..., None] == columns, self.entries, 0.0)

    def __matmul__(self, other: AnyArray | Diagonal) -> Any:
        if isinstance(other, Diagonal):
            return Diagonal(self.entries * other.entries)
        return self.entries * other if other.ndim == 1 else self.entries[..., None] * other

    def __rmatmul__(self, other: AnyArray) -> Any:
        return other * (self.entries if self.ndim == 2 else self.entries[..., None, :])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype)

    def diagonal(self) -> A:
        return self.entries

    def apply(self, vector: AnyArray) -> Any:
        return self.entries * vector

    apply_transposed = apply

    def dense(self) -> A:
        dim = self.shape[-1]
        if dim > MAX_DENSE:
            raise InputError(
                f"this needs a matrix with a row and a column for each of {dim:,} arms, which is "
                f"past the limit of {MAX_DENSE:,}. More arms need the sampler 'nuts' or "
                "'elliptical', independent priors and beliefs, and no features."
            )
        identity = np.eye(dim).reshape((1,) * (self.ndim - 2) + (dim, dim))
        return cast(A, self.entries[..., None] * identity)


def dense(matrix: A | Structured[A]) -> A:
    """An array, from one or from any matrix that is stored by its structure."""
    return matrix.dense() if hasattr(matrix, "dense") else matrix


def compact(
    matrix: Float[np.ndarray, "*stack d d"] | Diagonal,
) -> Float[np.ndarray, "*stack d d"] | Diagonal:
    """A NumPy matrix or stack as a `Diagonal` if it is one, and else as it is."""
    if isinstance(matrix, Diagonal):
        return matrix
    entries = np.diagonal(matrix, axis1=-2, axis2=-1)
    is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(entries)
    return Diagonal(entries.copy()) if is_diagonal else matrix


def spectrum(
    matrix: Float[np.ndarray, "d d"] | Diagonal,
) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, "d d"] | Diagonal]:
    """A symmetric NumPy matrix's eigenvalues, in any order, and its eigenvectors as columns."""
    if isinstance(matrix, Diagonal):
        return matrix.entries, Diagonal(np.ones(len(matrix)))
    return np.linalg.eigh(matrix)


def equilibrated(
    gram: Float[np.ndarray, "d d"] | Diagonal,
) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, "d d"] | Diagonal]:
    """Values and vectors V with Vᵀ gram V = diag(values), which do not depend on θ's units.

    Scaling first keeps the small eigenvalues accurate when the features' units differ widely.
    """
    squares = gram.diagonal()
    units = Diagonal(1 / np.sqrt(np.where(squares > 0, squares, 1.0)))
    values, vectors = spectrum(units @ gram @ units)
    return values, units @ vectors
