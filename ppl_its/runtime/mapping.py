"""Running a compiled function from NumPy: once, or over many draws, a piece at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from ppl_its.runtime.compiling import Effort, compiled, float64, to_numpy

T = TypeVar("T")

# The numbers that one piece of work may hold.
CELLS = 4_000_000
_FEW_CELLS = 2_000_000  # in all, which take less time to work through than to compile for


@float64
def computed(
    function: Callable[..., object],
    static: Hashable,
    *arguments: object,
    effort: Effort = Effort.USUAL,
) -> PyTree:
    """`function(static, *arguments)`, by its `compiled` program, in NumPy's arrays."""
    return to_numpy(compiled(function, static, *arguments, effort=effort)(*arguments))


def over_draws(
    function: Callable[..., T],
    static: Hashable,
    draws: object,
    *constants: object,
    cells: int = 1,
    most: int = CELLS,
) -> Iterator[T]:
    """`function(static, draw, *constants)` for each row of the pytree `draws`, piece by piece.

    `cells` is the numbers that one draw needs. The pieces have one size, up to the `most`, and
    share one program.
    """
    count = len(jax.tree.leaves(draws)[0])
    enough = 1 << (count - 1).bit_length()
    affordable = 1 << (max(1, CELLS // cells).bit_length() - 1)
    size = min(enough, affordable, most)
    effort = Effort.BRIEF if enough * cells <= _FEW_CELLS else Effort.USUAL
    for start in range(0, count, size):
        rows = np.arange(start, start + size).clip(0, count - 1)
        piece = jax.tree.map(lambda x, at=rows: x[at], draws)
        results = computed(_mapped, (function, static), piece, *constants, effort=effort)
        yield jax.tree.map(lambda x, kept=count - start: x[:kept], results)


def gathered(pieces: Iterable[T]) -> T:
    """The pieces of `over_draws` as one."""
    return jax.tree.map(lambda *xs: np.concatenate(xs), *pieces)


def _mapped(call: tuple[Callable[..., T], Hashable], draws: object, *constants: object) -> T:
    function, static = call
    return jax.vmap(lambda draw: function(static, draw, *constants))(draws)
