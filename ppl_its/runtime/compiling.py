"""How the package runs JAX: in float64, and compiled once for each shape."""

import functools
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

P = ParamSpec("P")
T = TypeVar("T")

_CACHE_SIZE = 64
# Past this many numbers a problem needs the memory that a second compilation would take.
_LARGE = 200_000
_cache: OrderedDict[Hashable, Any] = OrderedDict()
# NumPyro's handler stack is shared between threads, so only one of them may trace at a time.
tracing = threading.RLock()
_fusing = ContextVar("fusing", default=False)
_BATCHED_LAPACK = re.compile(r"@lapack_.*: \(tensor<(?:\d+x){3,}")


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
    return _begin(function, static, example)[1]()


def compiled_pair(
    start: Callable[..., Any],
    step: Callable[..., Any],
    static: Hashable,
    example: tuple,
    step_example: Callable[[Any], tuple],
) -> tuple[Any, Any]:
    """Two programs, `compiled` side by side. `step_example` takes the result of `start`."""
    if sum(x.size for x in jax.tree.leaves(example)) > _LARGE:
        first = compiled(start, static, *example)
        return first, compiled(step, static, *step_example(first.out_info))
    state, finish_start = _begin(start, static, example)
    finish_step = _begin(step, static, step_example(state))[1]
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(float64(finish_step))
        return finish_start(), second.result()


def _begin(
    function: Callable[..., Any], static: Hashable, example: tuple
) -> tuple[Any, Callable[[], Any]]:
    """The shapes of a program's result, and a function that does the slow part of compiling it."""
    leaves, structure = jax.tree.flatten(example)
    key = (function, static, structure, tuple((x.shape, x.dtype) for x in leaves))
    with tracing:
        if (known := _cache.get(key)) is not None:
            _cache.move_to_end(key)
            return known.out_info, lambda: known
    fuse = jax.default_backend() == "cpu"
    lowered = _lower(function, static, example, fuse=fuse)

    def finish() -> Any:
        try:
            program = _compile(lowered, fuse=fuse)
        except jax.errors.JaxRuntimeError:
            # Fusing leans on XLA's internals. A version that refuses it gives the same answers.
            program = _compile(_lower(function, static, example, fuse=False), fuse=False)
        with tracing:
            _cache[key] = program
            if len(_cache) > _CACHE_SIZE:
                _cache.popitem(last=False)
        return program

    return lowered.out_info, finish


class _OneAtATime:
    """A program that must not run beside another of its kind.

    jaxlib spreads a batch of LAPACK calls over XLA's thread pool and waits for them inside that
    pool. As many such programs as cores, run at once, wait for ever.
    """

    _lock = threading.Lock()

    def __init__(self, program: Any) -> None:
        self._program, self.out_info = program, program.out_info

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            return jax.block_until_ready(self._program(*args))


def _lower(function: Callable[..., Any], static: Hashable, example: tuple, *, fuse: bool) -> Any:
    with tracing:
        token = _fusing.set(fuse)
        try:
            # A new wrapper, or JAX would reuse a trace made with fusing on when it is off.
            return jax.jit(functools.partial(function, static)).lower(*example)
        finally:
            _fusing.reset(token)


def _compile(lowered: Any, *, fuse: bool) -> Any:
    # XLA hands large sums to a library that a fused kernel cannot call.
    program = lowered.compile({"xla_cpu_experimental_ynn_fusion_type": ""} if fuse else None)
    return _OneAtATime(program) if _BATCHED_LAPACK.search(lowered.as_text()) else program


def fused(function: Callable[P, T], enabled: bool = True) -> Callable[P, T]:
    """Ask XLA to compile `function`, loops and all, into one CPU kernel.

    Otherwise each operation is dispatched alone, which for small arrays costs five times the
    arithmetic. The function must not call LAPACK, scatter or sort; see `ppl_its.runtime.linalg`.
    This has an effect only inside a function that is `compiled`.
    """
    if not (enabled and _fusing.get()):
        return function

    def kernel(*args: P.args, **kwargs: P.kwargs) -> T:
        # Traced without arguments, all that it reads becomes its constants, closures included.
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()

        def body(inputs: list[Any]) -> tuple[list[Any], Any]:
            return jax.core.eval_jaxpr(traced.jaxpr, inputs), _witness(inputs)

        outputs, witness = set_xla_metadata(
            jax.jit(body)(traced.consts), xla_cpu_small_call="true", inlineable="false"
        )
        outputs = [jax.lax.optimization_barrier((x, witness))[0] for x in outputs]
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return kernel


def _witness(inputs: list[Any]) -> Any:
    """A number that depends on every input.

    XLA aborts the process if it simplifies away the last use of a kernel's input, as it does with
    the arms' features when there is no expert.
    """
    total = jnp.zeros(())
    for x in inputs:
        if jnp.size(x):
            x = jax.random.key_data(x) if is_key(x) else x
            total += jnp.ravel(x)[0].astype(total.dtype)
    return total


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
