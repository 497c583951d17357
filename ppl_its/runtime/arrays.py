"""Arrays of NumPy and of JAX alike: their type, some operations, and their classes of size.

An annotation gives the axes too, as `Float[AnyArray, "N K d"]` does. They are N decisions,
n rewards or draws, K options, d entries of θ, J experts, G groups and T tasks.
"""

import itertools
import math
from types import ModuleType
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

# For code that runs both on NumPy's arrays and while JAX traces.
AnyArray: TypeAlias = np.ndarray | jax.Array


def namespace(array: object) -> ModuleType:
    """JAX's NumPy for one of JAX's arrays, and else NumPy."""
    # Asking `Array` is slow, and an agent does so many times for each reward.
    return np if type(array) is np.ndarray or not isinstance(array, Array) else jnp


def sum_by(index: Int[AnyArray, " n"], values: Float[AnyArray, " n"], size: int) -> Any:
    """(size,): the sum of the `values` at each `index`."""
    if namespace(index) is np:
        return np.bincount(index, values, size)
    if len(index) == 1:  # A fused kernel cannot scatter.
        return jnp.where(jnp.arange(size) == index[0], values[0], 0.0)
    return jax.ops.segment_sum(values, index, size)


def with_rows_at(array: AnyArray, index: Int[AnyArray, " n"], rows: AnyArray) -> Any:
    """A copy of `array` with `rows` at `index`. A row whose index is past the end is left out."""
    if namespace(index) is jnp:
        return jnp.asarray(array).at[index].set(rows, mode="drop")
    copy = np.asarray(array).copy()
    inside = index < len(array)
    copy[index[inside]] = rows[inside]
    return copy


def size_class(count: int, *, per_doubling: int = 4) -> int:
    """The next of 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, ..., or of a coarser such series.

    A program is compiled for one shape, and so serves all the sizes that are padded to it.
    """
    next_power_of_two = 2 ** (count - 1).bit_length()
    step = max(4, next_power_of_two // (2 * per_doubling))
    return max(4, math.ceil(count / step) * step)


def widened(
    array: ArrayLike, *sizes: int | None, mode: Literal["constant", "edge"] = "constant"
) -> Any:
    """`array` with its first axes padded at their ends to `sizes`; None leaves one as it is."""
    shape = np.shape(array)
    pairs = itertools.zip_longest(sizes[: len(shape)], shape)
    pads = [(0, 0 if size is None else size - have) for size, have in pairs]
    return np.pad(array, pads, mode)
