"""How the package runs JAX: in float64, and compiled once for each shape."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from numpyro import handlers

from ppl_its.runtime import executables, fusing, keys, process
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.executables import Executable, Lowering, Program, Recent

P = ParamSpec("P")
T = TypeVar("T")

# Past this many numbers a problem needs the memory that a second compilation would take.
_LARGE = 200_000
_programs = Recent[Program]()
# By a program's key. Threads that want the same program wait for the first to compile it.
_building: WeakValueDictionary[str | None, threading.Lock] = WeakValueDictionary()
# NumPyro's handler stack is shared between threads, so only one of them may trace at a time.
tracing = threading.RLock()


class Effort(IntEnum):
    """XLA's level of optimisation, for a program that runs so long."""

    BRIEF = 0  # It compiles in half the time of the next, and loops run five times slower.
    USUAL = 1
    LONG = 3  # It runs a tenth faster, and takes up to twice as long to compile.


@contextmanager
def lenient() -> Iterator[None]:
    """NumPy's rules for broadcasting and for mixing types, which a user may have made stricter."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def float64(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with JAX in float64 and `lenient`, and leave the user's settings alone."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        process.refuse_fork()
        with jax.enable_x64(True), lenient():
            return function(*args, **kwargs)

    return wrapped


def to_numpy(tree: T) -> T:
    """Copy a pytree out of JAX, whose float64 arrays break outside `float64`."""
    return jax.tree.map(np.array, tree)


def compiled(
    function: Callable[..., object],
    static: Hashable,
    *example: object,
    effort: Effort = Effort.USUAL,
) -> Program:
    """`function(static, *args)`, compiled for arguments of the shapes of `example`.

    Unlike `jax.jit` this separates compiling from running, so that the result can be called from
    many threads and timed alone. It forgets old programs, so that memory stays bounded, and keeps
    them on disk for later processes.
    """
    plan = _plan(function, static, example, effort)
    return plan.program or _finish(plan, _build(plan))


def compiled_all(
    start: Callable[..., object],
    static: Hashable,
    example: tuple,
    others: Callable[[PyTree], list[tuple[Callable[..., object], tuple]]],
    *,
    is_quick: bool = False,
) -> list[Program]:
    """Several programs, `compiled` side by side.

    `others` takes the shapes of the result of `start`, and lists functions with their examples.
    `is_quick` says that `start` does little work.
    """
    first = _plan(start, static, example, Effort.BRIEF if is_quick else Effort.USUAL)
    with ThreadPoolExecutor(1 if _is_large(example) else 2) as pool:
        jobs = [(first, pool.submit(float64(_build), first))]
        for function, arguments in others(first.result):
            plan = _plan(function, static, arguments, Effort.USUAL)
            jobs.append((plan, pool.submit(float64(_build), plan)))
    return [_finish(plan, built.result()) for plan, built in jobs]


def result_shapes(function: Callable[..., T], static: Hashable, *example: object) -> T:
    """The shapes of `function(static, *example)`, traced once for arguments of these shapes."""
    leaves, structure = jax.tree.flatten(example)
    return _traced_shapes(function, static, structure, _shapes(tuple(leaves)))


@functools.lru_cache(Recent.SIZE)
def _traced_shapes(
    function: Callable[..., object], static: Hashable, structure: PyTreeDef, leaves: tuple
) -> PyTree:
    arguments = jax.tree.unflatten(structure, leaves)
    with tracing, handlers.block():
        return jax.eval_shape(functools.partial(function, static), *arguments)


class _Call(NamedTuple):
    """What is asked for, but for the arguments' arrays."""

    function: Callable[..., object]
    static: Hashable
    structure: PyTreeDef  # of the arguments
    effort: int  # A key can describe a plain number, and no enum.
    fuse: bool


class _Plan(NamedTuple):
    """The way to one program: from memory, from the cache without tracing, from it, or from XLA."""

    call: _Call
    leaves: list[AnyArray]  # of the example
    result: PyTree  # its shapes
    program: Program | None = None  # if it is in memory
    call_key: str | None = None
    program_key: str | None = None
    lowering: Lowering | None = None  # if the function had to be traced


def _plan(
    function: Callable[..., object], static: Hashable, example: tuple, effort: Effort
) -> _Plan:
    leaves, structure = jax.tree.flatten(example)
    if _is_large(leaves):
        effort = max(effort, Effort.USUAL)
    call = _Call(function, static, structure, int(effort), fusing.is_wanted())
    if program := _programs.get(_memory_key(call, leaves)):
        return _Plan(call, leaves, program.out_info, program)
    plan = _Plan(call, leaves, result=None, call_key=keys.of_call(call, leaves))
    if shortcut := executables.load_shortcut(plan.call_key):
        program_key, result = shortcut
        return plan._replace(program_key=program_key, result=result)
    return _trace(plan, fuse=call.fuse)


def _trace(plan: _Plan, *, fuse: bool) -> _Plan:
    """`plan`, with all that tracing its function shows."""
    call = plan.call
    shapes = None

    def flat(*leaves: jax.Array) -> tuple:
        nonlocal shapes
        result = call.function(call.static, *jax.tree.unflatten(call.structure, leaves))
        shapes = _shapes(result)
        return tuple(jax.tree.leaves(result))

    # `block` keeps any handler that the user has entered from acting on our model.
    with tracing, handlers.block(), fusing.switched(fuse):
        traced = jax.jit(flat, keep_unused=True).trace(*plan.leaves)
    lowered = traced.lower()
    text = lowered.as_text()
    options = _options(plan, text, fuse=fuse)
    key = keys.of_program(traced.jaxpr, text, plan.leaves, options)
    lowering = Lowering(lowered, text, options, fuse)
    return plan._replace(result=shapes, program_key=key, lowering=lowering)


def _options(plan: _Plan, text: str, *, fuse: bool) -> dict[str, str | int]:
    """XLA's options for the program that has this `text`."""
    options: dict[str, str | int] = dict(fusing.OPTIONS) if fuse else {}
    if jax.default_backend() != "cpu":
        return options
    options["xla_backend_optimization_level"] = plan.call.effort
    if jax.__version_info__ < (0, 11):
        # XLA's older generator of kernels takes as little as half the time. Its code is about as
        # fast, except for a long scatter. JAX 0.12 no longer has it.
        scatters = "stablehlo.scatter" in text
        options["xla_cpu_use_fusion_emitters"] = scatters and _is_large(plan.leaves)
    return options


def _is_large(arguments: PyTree) -> bool:
    return sum(x.size for x in jax.tree.leaves(arguments)) > _LARGE


def _build(plan: _Plan) -> Executable | None:
    """Load the executable, or else compile it if the function has been traced.

    This is the slow part. It never traces, so a thread that holds the tracing lock can hand it to
    another and wait.
    """
    outputs = len(jax.tree.leaves(plan.result))
    with _building.setdefault(plan.program_key, threading.Lock()):
        loaded = executables.load(plan.program_key, len(plan.leaves), outputs)
        if loaded is not None or plan.lowering is None:
            return loaded
        try:
            return executables.compile(plan.program_key, plan.lowering)
        except jax.errors.JaxRuntimeError:
            if plan.lowering.is_fused:
                return None
            raise


def _finish(plan: _Plan, executable: Executable | None) -> Program:
    if plan.program is not None:
        return plan.program
    while executable is None:
        # Either a shortcut outlived its executable, or this version of XLA refuses to fuse.
        plan = _trace(plan, fuse=plan.call.fuse and plan.lowering is None)
        executable = _build(plan)
    if plan.lowering is not None:
        executables.store_shortcut(plan.call_key, plan.program_key, plan.result)
    return _programs.put(_memory_key(plan.call, plan.leaves), Program(executable, plan.result))


def _memory_key(call: _Call, leaves: list[AnyArray]) -> Hashable:
    return call, tuple((x.shape, x.dtype) for x in leaves)


def _shapes(arrays: PyTree) -> PyTree:
    def shape(array: AnyArray) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(array)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    return jax.tree.map(shape, arrays)
