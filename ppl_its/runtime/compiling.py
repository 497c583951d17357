"""How the package runs JAX: in float64, and compiled once for each shape."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from numpyro import handlers

from ppl_its.runtime import executables, forks, fusing, keys
from ppl_its.runtime.executables import Executable, Program, Recent

P = ParamSpec("P")
T = TypeVar("T")

# Past this many numbers a problem needs the memory that a second compilation would take.
_LARGE = 200_000
# XLA's own level runs a tenth faster, and takes up to 1.6 times as long to compile.
_QUICKLY: dict[str, dict[str, Any]] = {"cpu": {"xla_backend_optimization_level": 1}}
_programs = Recent[Program]()
# NumPyro's handler stack is shared between threads, so only one of them may trace at a time.
tracing = threading.RLock()


@contextmanager
def lenient() -> Iterator[None]:
    """NumPy's rules for broadcasting and for mixing types, which a user may have made stricter."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def float64(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with JAX in float64 and `lenient`, and leave the user's settings alone."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        forks.enter()
        with jax.enable_x64(True), lenient():
            return function(*args, **kwargs)

    return wrapped


def to_numpy(tree: T) -> T:
    """Copy a pytree out of JAX, whose float64 arrays break outside `float64`."""
    return jax.tree.map(np.array, tree)


def compiled(
    function: Callable[..., Any], static: Hashable, *example: Any, long_running: bool = False
) -> Program:
    """`function(static, *args)`, compiled for arguments of the shapes of `example`.

    Unlike `jax.jit` this separates compiling from running, so that the result can be called from
    many threads and timed alone. It forgets old programs, so that memory stays bounded, and keeps
    them on disk for later processes. Only a `long_running` program is optimised in full, since
    the wait for any other is mostly its compilation.
    """
    job = _Job(function, static, example, long_running=long_running)
    job.build()
    return job.finish()


def result_shapes(function: Callable[..., Any], static: Hashable, *example: Any) -> Any:
    """The shapes of `function(static, *example)`, traced once for arguments of these shapes."""
    leaves, structure = jax.tree.flatten(example)
    return _traced_shapes(function, static, structure, _shapes(tuple(map(jax.typeof, leaves))))


@functools.lru_cache(Recent.SIZE)
def _traced_shapes(
    function: Callable[..., Any], static: Hashable, structure: Any, leaves: tuple
) -> Any:
    with tracing, handlers.block():
        return jax.eval_shape(functools.partial(function, static), *structure.unflatten(leaves))


def compiled_all(
    start: Callable[..., Any],
    static: Hashable,
    example: tuple,
    others: Callable[[Any], list[tuple[Callable[..., Any], tuple]]],
) -> list[Program]:
    """Several programs, `compiled` side by side.

    `others` takes the shapes of the result of `start`, and lists functions with their examples.
    """
    jobs = [_Job(start, static, example)]
    large = sum(x.size for x in jax.tree.leaves(example)) > _LARGE
    with ThreadPoolExecutor(1 if large else 2) as pool:
        built = [pool.submit(float64(jobs[0].build))]
        for function, arguments in others(jobs[0].result):
            jobs.append(_Job(function, static, arguments))
            built.append(pool.submit(float64(jobs[-1].build)))
        for future in built:
            future.result()
    return [job.finish() for job in jobs]


class _Job:
    """The way to one program: from memory, from the cache without tracing, from it, or from XLA.

    Making a job tells the shapes of its `result`. `build` is the slow part. It never traces, so a
    thread that holds the tracing lock can hand it to another and wait.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: Hashable,
        example: tuple,
        *,
        long_running: bool = False,
    ) -> None:
        self.function, self.fuse = functools.partial(function, static), fusing.is_wanted()
        self.level = {} if long_running else _QUICKLY.get(jax.default_backend(), {})
        self.leaves, self.structure = jax.tree.flatten(example)
        self.call = (function, static, long_running, self.fuse, self.structure)
        self.memory_key = (self.call, tuple((x.shape, x.dtype) for x in self.leaves))
        self.executable: Executable | None = None
        self.lowered: jax.stages.Lowered | None = None
        self.program = _programs.get(self.memory_key)
        if self.program is not None:
            self.result = self.program.out_info
            return
        self.call_key = keys.of_call(self.call, self.leaves)
        if shortcut := executables.load_shortcut(self.call_key):
            self.program_key, self.result = shortcut
        else:
            self._trace()

    def build(self) -> None:
        """Load the executable, or else compile it if the function has been traced."""
        if self.program is not None:
            return
        outputs = len(jax.tree.leaves(self.result))
        self.executable = executables.load(self.program_key, len(self.leaves), outputs)
        if self.executable is None and self.lowered is not None:
            try:
                self.executable = executables.compile(self.program_key, self.lowered, self.options)
            except jax.errors.JaxRuntimeError:
                if not self.fuse:
                    raise

    def finish(self) -> Program:
        if self.program is not None:
            return self.program
        while self.executable is None:
            # Either a shortcut outlived its executable, or this version of XLA refuses to fuse.
            self.fuse = self.fuse and self.lowered is None
            self._trace()
            self.build()
        if self.lowered is not None:
            executables.store_shortcut(self.call_key, self.program_key, self.result)
        return _programs.put(self.memory_key, Program(self.executable, self.result))

    def _trace(self) -> None:
        def flat(*leaves: Any) -> tuple:
            result = self.function(*jax.tree.unflatten(self.structure, leaves))
            self.result = _shapes(jax.tree.map(jax.typeof, result))
            return tuple(jax.tree.leaves(result))

        # `block` keeps any handler that the user has entered from acting on our model.
        with tracing, handlers.block(), fusing.switched(self.fuse):
            traced = jax.jit(flat, keep_unused=True).trace(*self.leaves)
        self.lowered = traced.lower()
        self.options = (fusing.OPTIONS if self.fuse else {}) | self.level
        self.program_key = keys.of_program(
            traced, self.lowered.as_text(), self.leaves, self.options
        )


def _shapes(result: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), result
    )
