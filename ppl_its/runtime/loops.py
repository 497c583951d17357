"""Loops and array operations that work alike on NumPy arrays and while JAX traces."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


def namespace(array: Any) -> ModuleType:
    """JAX's NumPy for one of JAX's arrays, and else NumPy."""
    # Asking `Array` is slow, and an agent does so many times for each reward.
    return np if type(array) is np.ndarray or not isinstance(array, Array) else jnp


def sum_by(index: Any, values: Any, size: int) -> Any:
    """(size,): the sum of the `values` at each `index`."""
    if namespace(index) is np:
        return np.bincount(index, values, size)
    if len(index) == 1:  # A fused kernel cannot scatter.
        return jnp.where(jnp.arange(size) == index[0], values[0], 0.0)
    return jax.ops.segment_sum(values, index, size)


def with_rows_at(array: Any, index: Any, rows: Any) -> Any:
    """A copy of `array` with `rows` at `index`. A row whose index is past the end is left out."""
    if namespace(index) is jnp:
        return jnp.asarray(array).at[index].set(rows, mode="drop")
    array, inside = array.copy(), index < len(array)
    array[index[inside]] = rows[inside]
    return array


def when(condition: Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if `condition`, else `state`.

    A loop of one turn or none, since `lax.cond` copies the state, and under `vmap` always updates.
    XLA has aborted where `update` called a `fused` function, so fuse the caller instead.
    """
    return lax.fori_loop(0, condition.astype(int), lambda _, state: update(state), state)


def traced_once(function: Callable[..., T], *example: Any) -> tuple[Callable[..., T], T]:
    """`function`, and zeros in the shape of its result. Calling it again costs no tracing."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def replay(*arguments: Any) -> T:
        flat = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), flat)

    return replay, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def repeat(step: Callable[[T, Any], tuple[T, Any, Any]], carry: T, work: Any) -> tuple[T, Any]:
    """`carry, result, work = step(carry, work)`, until there is no work. Gives the first two."""
    if namespace(work) is np:
        while work:
            carry, result, work = step(carry, work)
        return carry, result
    step, (_, result, _) = traced_once(step, carry, work)
    return lax.while_loop(lambda x: x[2] > 0, lambda x: step(x[0], x[2]), (carry, result, work))[:2]
