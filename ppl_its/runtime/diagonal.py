"""Diagonal matrices, which keep the cost of independent arms linear in their number."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_its.errors import InputError

# The most rows of a square matrix that is ever written out.
MAX_DENSE = 2_000


@dataclass(frozen=True, eq=False)
class Diagonal:
    """A diagonal matrix, or a stack of them. NumPy reads it as the dense one."""

    entries: Any  # (..., d), in NumPy or JAX
    __array_ufunc__ = None  # So that `array @ diagonal` comes here, and writes nothing out.

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.entries.shape, self.entries.shape[-1]

    @property
    def ndim(self) -> int:
        return self.entries.ndim + 1

    @property
    def T(self) -> "Diagonal":
        return self

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, at: Any) -> Any:
        """Some matrices of a stack, or some rows of one matrix."""
        if self.ndim > 2:
            return Diagonal(self.entries[at])
        columns = np.arange(len(self))
        return np.where(columns[at][..., None] == columns, self.entries, 0.0)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Diagonal):
            return Diagonal(self.entries * other.entries)
        return self.entries * other if other.ndim == 1 else self.entries[..., None] * other

    def __rmatmul__(self, other: Any) -> Any:
        return other * (self.entries if self.ndim == 2 else self.entries[..., None, :])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype)

    def diagonal(self) -> Any:
        return self.entries

    def apply(self, vector: Any) -> Any:
        return self.entries * vector

    apply_transposed = apply

    def dense(self) -> Any:
        dim = self.shape[-1]
        if dim > MAX_DENSE:
            raise InputError(
                f"this needs a matrix with a row and a column for each of {dim:,} arms, which is "
                f"past the limit of {MAX_DENSE:,}. More arms need the sampler 'nuts' or "
                "'elliptical', independent priors and beliefs, and no features."
            )
        identity = np.eye(dim).reshape((1,) * (self.ndim - 2) + (dim, dim))
        return self.entries[..., None] * identity


def dense(matrix: Any) -> Any:
    """An array, from one or from any matrix that is stored by its structure."""
    return matrix.dense() if hasattr(matrix, "dense") else matrix


def compact(matrix: Any) -> Any:
    """A NumPy matrix or stack as a `Diagonal` if it is one, and else as it is."""
    if isinstance(matrix, Diagonal):
        return matrix
    entries = np.diagonal(matrix, axis1=-2, axis2=-1)
    is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(entries)
    return Diagonal(entries.copy()) if is_diagonal else matrix


def spectrum(matrix: Any) -> tuple[np.ndarray, Any]:
    """A symmetric NumPy matrix's eigenvalues, in any order, and its eigenvectors as columns."""
    if isinstance(matrix, Diagonal):
        return matrix.entries, Diagonal(np.ones(len(matrix)))
    return np.linalg.eigh(matrix)
