"""Keeping work in a sampler's state for as long as the data stay the same."""

from collections.abc import Callable
from typing import TypeVar

from jax import Array, lax

T = TypeVar("T")


def when(condition: Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if `condition`, else `state`.

    A loop of one turn or none, since `lax.cond` copies the state, and under `vmap` always updates.
    XLA has aborted where `update` called a `fused` function, so fuse the caller instead.
    """
    return lax.fori_loop(0, condition.astype(int), lambda _, state: update(state), state)
