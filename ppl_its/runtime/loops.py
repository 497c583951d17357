"""Loops that are cheap to trace and to run."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ppl_its.runtime.arrays import namespace

T = TypeVar("T")
Result = TypeVar("Result")
Work = TypeVar("Work")


def when(condition: Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if `condition`, else `state`.

    A loop of one turn or none, since `lax.cond` copies the state, and under `vmap` always updates.
    XLA has aborted where `update` called a `fused` function, so fuse the caller instead.
    """
    return lax.fori_loop(0, condition.astype(int), lambda _, state: update(state), state)


def traced_once(function: Callable[..., T], *example: object) -> tuple[Callable[..., T], T]:
    """`function`, and zeros in the shape of its result. Calling it again costs no tracing."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def replay(*arguments: object) -> T:
        flat = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), flat)

    return replay, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


class _Repetition(NamedTuple):
    carry: PyTree
    result: PyTree
    work: PyTree


def repeat(
    step: Callable[[T, Work], tuple[T, Result, Work]], carry: T, work: Work
) -> tuple[T, Result]:
    """`carry, result, work = step(carry, work)`, until there is no work. Gives the first two."""
    if namespace(work) is np:
        while work:
            carry, result, work = step(carry, work)
        return carry, result
    step, (_, result, _) = traced_once(step, carry, work)
    last = lax.while_loop(
        lambda turn: turn.work > 0,
        lambda turn: _Repetition(*step(turn.carry, turn.work)),
        _Repetition(carry, result, work),
    )
    return last.carry, last.result
