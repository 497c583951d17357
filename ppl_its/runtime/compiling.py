"""How the package runs JAX: in float64, and compiled once for each shape."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from ppl_its.runtime import cache, executables, forks, fusing, keys
from ppl_its.runtime.executables import Program, Shortcut
from ppl_its.runtime.fusing import fused as fused, is_key as is_key

P = ParamSpec("P")
T = TypeVar("T")

_MAX_IN_MEMORY = 64
# Past this many numbers a problem needs the memory that a second compilation would take.
_LARGE = 200_000
# XLA's own level runs a tenth faster, and takes up to 1.6 times as long to compile.
_QUICKLY: dict[str, dict[str, Any]] = {"cpu": {"xla_backend_optimization_level": 1}}
_in_memory: OrderedDict[Hashable, Program] = OrderedDict()
_memory_lock = threading.Lock()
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
) -> Any:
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


@functools.lru_cache(_MAX_IN_MEMORY)
def _traced_shapes(
    function: Callable[..., Any], static: Hashable, structure: Any, leaves: tuple
) -> Any:
    with tracing:
        return jax.eval_shape(functools.partial(function, static), *structure.unflatten(leaves))


def compiled_all(
    start: Callable[..., Any],
    static: Hashable,
    example: tuple,
    others: Callable[[Any], list[tuple[Callable[..., Any], tuple]]],
) -> list[Any]:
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
    """The way to one program: from memory, from disk without tracing, from disk, or from XLA.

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
        self.function, self.static, self.example = function, static, example
        self.fuse = fusing.is_wanted()
        self.level = {} if long_running else _QUICKLY.get(jax.default_backend(), {})
        variant = (static, long_running)
        leaves, structure = jax.tree.flatten(example)
        shapes = tuple((x.shape, x.dtype) for x in leaves)
        self.memory_key = (function, variant, structure, shapes, self.fuse)
        self.call_key: str | None = None
        self.program_key: str | None = None
        self.lowered: Any = None
        with _memory_lock:
            self.program = _in_memory.get(self.memory_key)
        if self.program is not None:
            self.result = _shapes(self.program.code.out_info)
            return
        self.uses_disk = cache.folder() is not None
        if self.uses_disk:
            with tracing:  # The key looks at NumPyro's handlers.
                self.call_key = keys.of_call(function, variant, example, fuse=self.fuse)
        if self.call_key and (shortcut := executables.load_shortcut(self.call_key)):
            self.program_key, self.result = shortcut
        else:
            self._trace()

    def build(self) -> None:
        """Load the program, or else compile it if it has been traced."""
        if self.program is None and self.program_key:
            arguments = jax.tree.structure((self.example, {}))
            result = jax.tree.structure(self.result)
            self.program = executables.load(self.program_key, arguments, result)
        if self.program is None and self.lowered is not None:
            try:
                self._compile()
            except jax.errors.JaxRuntimeError:
                if not self.fuse:
                    raise

    def finish(self) -> Any:
        """The program, ready to call."""
        if self.program is None and self.lowered is None:  # The shortcut outlived its program.
            self._trace()
            self.build()
        if self.program is None:
            # Fusing leans on XLA's internals. A version that refuses it gives the same answers.
            # They are kept under the fused program's key, so that the next process need not try.
            self.fuse = False
            self._lower()
            self._compile()
        assert self.program is not None
        if self.call_key and self.program_key and self.lowered is not None:
            executables.store_shortcut(self.call_key, Shortcut(self.program_key, self.result))
        with _memory_lock:
            _in_memory[self.memory_key] = self.program
            _in_memory.move_to_end(self.memory_key)
            if len(_in_memory) > _MAX_IN_MEMORY:
                _in_memory.popitem(last=False)
        return self.program.runnable()

    def _trace(self) -> None:
        self._lower()
        self.result = _shapes(self.lowered.out_info)
        if self.uses_disk:
            self.program_key = keys.of_program(self.lowered, self.text, self.options)

    def _lower(self) -> None:
        with tracing, fusing.switched(self.fuse):
            # A new wrapper, or JAX would reuse a trace made with fusing on when it is off.
            wrapper = functools.partial(self.function, self.static)
            self.lowered = jax.jit(wrapper).lower(*self.example)
        self.text = self.lowered.as_text()
        self.options = (fusing.OPTIONS if self.fuse else {}) | self.level

    def _compile(self) -> None:
        self.program = Program.of(self.lowered.compile(dict(self.options)), self.text)
        if self.program_key:
            executables.store(self.program_key, self.program)


def _shapes(result: Any) -> Any:
    """Without the devices that a compiled program names, which would change the next one's key."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), result
    )
