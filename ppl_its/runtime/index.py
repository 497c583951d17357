"""Taking and summing rows by an index, in the ways that XLA runs fastest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped

from ppl_its.runtime.arrays import AnyArray

# Up to this many entries an index is used as a matrix, since a fused kernel cannot scatter.
FEW_ENTRIES = 2_500


def take_rows(
    values: Shaped[AnyArray, "size ..."], at: Int[AnyArray, " n"] | None
) -> Shaped[Array, "n ..."]:
    """`values[at]`. An index of None takes each row once."""
    values = jnp.asarray(values)
    size = len(values)
    if at is None or (isinstance(at, np.ndarray) and np.array_equal(at, np.arange(size))):
        return values
    if size == 1:
        return jnp.broadcast_to(values, (len(at), *values.shape[1:]))
    if len(at) * size <= FEW_ENTRIES:
        matches = _matches(at, size, values.ndim)
        return jnp.where(matches, values[None], 0).sum(1)
    # XLA would compute a value anew for each row that takes it, unless a scatter stores it.
    stored = jnp.zeros_like(values).at[jnp.arange(size)].add(values)
    return stored.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_rows(
    values: Float[AnyArray, "n ..."], at: Int[AnyArray, " n"], size: int
) -> Float[Array, "size ..."]:
    """For each of `size` places, the sum of the rows that point to it."""
    if len(at) * size <= FEW_ENTRIES:
        matches = _matches(at, size, values.ndim)
        return jnp.where(matches, values[:, None], 0).sum(0)
    sums = jax.ops.segment_sum(values, at, size, mode="promise_in_bounds")
    return sums[jnp.arange(size)]  # As in `take_rows`, for the gradient, where this scatters.


def _matches(at: Int[AnyArray, " n"], size: int, ndim: int) -> Shaped[Array, "n size ..."]:
    matches = jnp.asarray(at)[:, None] == jnp.arange(size)
    return jnp.expand_dims(matches, range(2, 1 + ndim))
