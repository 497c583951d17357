"""A sampler's state as few arrays, since each that a compiled program returns costs 15 µs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_its.runtime.linalg import pytree, static


@pytree
class Packed:
    floats: Any  # the float64 leaves, one after another
    others: list[Any]
    structure: Any = static()
    sizes: tuple[tuple[int, ...] | None, ...] = static()  # each leaf's shape, if it is a float

    def tree(self) -> Any:
        others, start, leaves = iter(self.others), 0, []
        for shape in self.sizes:
            first, start = start, start + (0 if shape is None else math.prod(shape))
            leaves.append(
                next(others) if shape is None else self.floats[first:start].reshape(shape)
            )
        return self.structure.unflatten(leaves)

    def shapes(self) -> Any:
        return jax.eval_shape(Packed.tree, self)


def pack(state: Any, xp: Any = jnp) -> Packed:
    leaves, structure = jax.tree.flatten(state)
    sizes = tuple(np.shape(x) if jax.typeof(x).dtype == np.float64 else None for x in leaves)
    floats = [xp.ravel(x) for x, shape in zip(leaves, sizes, strict=True) if shape is not None]
    others = [x for x, shape in zip(leaves, sizes, strict=True) if shape is None]
    return Packed(xp.concatenate([xp.zeros(0), *floats]), others, structure, sizes)
