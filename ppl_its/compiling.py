"""How the package runs JAX: in float64, compiled once for each shape, on every core."""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

P = ParamSpec("P")
T = TypeVar("T")

_CACHE_SIZE = 64
_cache: OrderedDict[Hashable, Any] = OrderedDict()
# NumPyro's handler stack is shared between threads, so only one of them may trace at a time.
tracing = threading.RLock()


def float64(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with JAX in float64, and leave the user's own setting alone."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


def to_numpy(tree: T) -> T:
    """Copy a pytree out of JAX, whose float64 arrays break outside `float64`."""
    return jax.tree.map(np.array, tree)


def compiled(function: Callable[..., Any], static: Hashable, *example: Any) -> Any:
    """`function(static, *args)`, compiled for arguments of the shapes of `example`.

    Unlike `jax.jit` this separates compiling from running, so that the result can be called from
    many threads and timed alone, and it forgets old programs, so that memory stays bounded.
    """
    leaves, structure = jax.tree.flatten(example)
    key = (function, static, structure, tuple((x.shape, x.dtype) for x in leaves))
    with tracing:
        if key in _cache:
            _cache.move_to_end(key)
            return _cache[key]
        lowered = jax.jit(functools.partial(function, static)).lower(*example)
    program = lowered.compile()
    with tracing:
        _cache[key] = program
        if len(_cache) > _CACHE_SIZE:
            _cache.popitem(last=False)
    return program


def fused(function: Callable[P, T], enabled: bool = True) -> Callable[P, T]:
    """Ask XLA to compile `function`, loops and all, into one CPU kernel.

    Otherwise each operation is dispatched alone, which for small arrays costs five times the
    arithmetic. The function must not call LAPACK, scatter or sort; see `ppl_its.model.linalg`.
    """
    if not enabled or jax.default_backend() != "cpu":
        return function

    def kernel(*args: P.args, **kwargs: P.kwargs) -> T:
        result = jax.jit(function)(*args, **kwargs)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return kernel


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    function: Callable[[Any], T],
    items: Iterable[Any],
    threads: int | None = None,
    *,
    on_exit: Callable[[], None] = lambda: None,
) -> Iterator[T]:
    """`map`, on every core. Compiled programs release the GIL, so threads are enough.

    `on_exit` runs before the threads are waited for, so that it can tell long jobs to stop.
    """
    pool = ThreadPoolExecutor(threads or num_cores())
    try:
        yield from pool.map(float64(function), items)
    finally:
        on_exit()
        pool.shutdown(cancel_futures=True)
