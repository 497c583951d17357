"""Linear algebra that is fast for tiny matrices, and broadcasts over leading axes.

A LAPACK call costs more than a 5 by 5 factorisation does, and cannot be part of a fused kernel.
"""

import math
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import Diagonal

# The largest dimension that plain loops serve. Above it, LAPACK and BLAS are faster.
SMALL = 16
# The most products in a sum that is still faster inside a fused kernel.
LIGHT = 200_000

T = TypeVar("T")
A = TypeVar("A", np.ndarray, Array)


class Operator(Protocol):
    """A matrix that is stored by its structure, and knows how to multiply a vector."""

    def apply(self, vector: Array, /) -> Array: ...

    def apply_transposed(self, vector: Array, /) -> Array: ...


def transpose(matrix: Float[AnyArray, "*stack m n"]) -> Float[Array, "*stack n m"]:
    return jnp.swapaxes(matrix, -1, -2)


def diagonal(matrix: Float[AnyArray, "*stack d d"]) -> Float[Array, "*stack d"]:
    """The gradient of `jnp.diagonal` scatters, which a fused kernel cannot."""
    return (matrix * jnp.eye(matrix.shape[-1])).sum(-1)


def apply(
    matrix: Float[AnyArray, "*#stack m n"] | Operator, vector: Float[Array, "*#stack n"]
) -> Float[Array, "*stack m"]:
    """matrix @ vector."""
    if hasattr(matrix, "apply"):
        return matrix.apply(vector)
    if _suits_blas(matrix, vector):
        return jnp.einsum("...ij,...j->...i", matrix, vector)
    return (matrix * vector[..., None, :]).sum(-1)


def apply_transposed(
    matrix: Float[AnyArray, "*#stack m n"] | Operator, vector: Float[Array, "*#stack m"]
) -> Float[Array, "*stack n"]:
    """matrixᵀ @ vector."""
    if hasattr(matrix, "apply_transposed"):
        return matrix.apply_transposed(vector)
    if _suits_blas(matrix, vector):
        return jnp.einsum("...ij,...i->...j", matrix, vector)
    return (matrix * vector[..., :, None]).sum(-2)


def _suits_blas(matrix: AnyArray, vector: Array) -> bool:
    """A fused kernel can multiply a matrix by a vector, but not by another matrix."""
    products = math.prod(jnp.broadcast_shapes(matrix.shape[:-2], vector.shape[:-1]))
    if products * math.prod(matrix.shape[-2:]) > LIGHT:
        return True
    one_vector_each = products == math.prod(matrix.shape[:-2]) > 0
    return one_vector_each and max(matrix.shape[-2:]) > SMALL


def product(
    left: Float[AnyArray, "*#stack m r"], right: Float[AnyArray, "*#stack r n"]
) -> Float[Array, "*stack m n"]:
    """left @ right."""
    if max(left.shape[-2], right.shape[-1]) > SMALL:
        return cast(Array, left @ right)
    return (left[..., :, :, None] * right[..., None, :, :]).sum(-2)


def covariance_root(precision: Float[Array, "*stack d d"]) -> Float[Array, "*stack d d"]:
    """The upper triangular R with R Rᵀ = precision⁻¹, so that R z is a draw for standard z."""
    dim = precision.shape[-1]
    if not dim:
        return precision
    if dim > SMALL:
        return each(_lapack_root, precision)
    identity = jnp.broadcast_to(jnp.eye(dim), precision.shape)
    rows = jnp.arange(dim)[:, None]

    def eliminate(k: Array, both: Array) -> Array:
        # Row operations that turn the precision into Lᵀ turn the identity beside it into L⁻¹.
        row = lax.dynamic_index_in_dim(both, k, -2)
        column = lax.dynamic_index_in_dim(both, k, -1)
        scale = lax.rsqrt(lax.dynamic_index_in_dim(row, k, -1))
        row = row * scale
        return jnp.where(rows == k, row, jnp.where(rows > k, both - column * scale * row, both))

    both = lax.fori_loop(0, dim, eliminate, jnp.concatenate([precision, identity], -1))
    return transpose(both[..., dim:])


def _lapack_root(precision: Array) -> Array:
    lower = jnp.linalg.cholesky(precision)
    return jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(lower)), lower=True).T


def back_substitute(
    upper: Float[Array, "*stack d d"], vector: Float[Array, "*stack d"]
) -> Float[Array, "*stack d"]:
    """upper⁻¹ @ vector, for upper triangular matrices."""
    dim = vector.shape[-1]

    def one_entry(done: Array, found: Array) -> Array:
        row = lax.dynamic_index_in_dim(upper, dim - 1 - done, -2, keepdims=False)
        entry = (vector - (row * found).sum(-1, keepdims=True)) / pivots
        return jnp.where(jnp.arange(dim) == dim - 1 - done, entry, found)

    pivots = diagonal(upper)
    return lax.fori_loop(0, dim, one_entry, jnp.zeros_like(vector))


def eigen(
    matrix: Float[Array, "*stack d d"],
) -> tuple[Float[Array, "*stack d"], Float[Array, "*stack d d"]]:
    """A symmetric matrix's eigenvalues in rising order, and its eigenvectors as columns."""
    return each(jnp.linalg.eigh, matrix)


def each(function: Callable[[Array], T], matrices: Array) -> T:
    """Apply a LAPACK routine to a matrix, or to a stack one by one, which cannot deadlock."""
    return function(matrices) if matrices.ndim == 2 else lax.map(function, matrices)


def solve(
    root: Float[Array, "*stack d d"], vector: Float[Array, "*stack d"]
) -> Float[Array, "*stack d"]:
    """precision⁻¹ @ vector, given `covariance_root(precision)`."""
    return apply(root, apply_transposed(root, vector))


def row_squares(root: A | Diagonal[A]) -> A:
    """The variances (..., d), from a covariance's root."""
    return root.entries**2 if isinstance(root, Diagonal) else (root**2).sum(-1)


def log_determinant(triangle: Float[AnyArray, "*stack d d"] | Diagonal) -> Float[Array, "*stack"]:
    if isinstance(triangle, Diagonal):
        return jnp.log(triangle.entries).sum(-1)
    return jnp.log(jnp.diagonal(triangle, axis1=-2, axis2=-1)).sum(-1)
