"""A sampler's state as few arrays, since each that a compiled program returns costs 15 µs."""

import math
from typing import Any

import jax
import numpy as np

Packed = tuple[Any, list[Any]]


def pack(state: Any, xp: Any) -> Packed:
    """The float64 leaves as one vector, and the other leaves. `xp` is NumPy or JAX's NumPy."""
    leaves = jax.tree.leaves(state)
    floats = [xp.ravel(xp.asarray(leaf)) for leaf in leaves if _is_float(leaf)]
    return xp.concatenate([xp.zeros(0), *floats]), [x for x in leaves if not _is_float(x)]


def unpack(packed: Packed, like: Any) -> Any:
    """The inverse of `pack`, given any state of the same shapes."""
    floats, others, start = packed[0], iter(packed[1]), 0

    def next_leaf(leaf: Any) -> Any:
        nonlocal start
        if not _is_float(leaf):
            return next(others)
        first, start = start, start + math.prod(leaf.shape)
        return floats[first:start].reshape(leaf.shape)

    return jax.tree.map(next_leaf, like)


def _is_float(leaf: Any) -> bool:
    return bool(jax.typeof(leaf).dtype == np.float64)
