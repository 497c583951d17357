"""A compiled program as an entry of the cache, and back."""

import functools
import pickle
import re
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.tree_util import PyTreeDef

from ppl_its.runtime import cache, keys

_BATCHED_LAPACK = re.compile(r"@lapack_.*: \(tensor<(?:\d+x){3,}")


class Program(NamedTuple):
    """Machine code, and what must be known to run it."""

    code: jax.stages.Compiled
    calls_lapack: bool
    batches_lapack: bool

    @classmethod
    def of(cls, code: jax.stages.Compiled, text: str) -> "Program":
        return cls(code, "@lapack_" in text, bool(_BATCHED_LAPACK.search(text)))

    def runnable(self) -> Any:
        return _OneAtATime(self.code) if self.batches_lapack else self.code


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


# JAX does not say what it raises for a program that it cannot store or load. Whatever that is,
# compiling gives the same answers, so each function below takes any error for a missing entry.


def store(key: str, program: Program) -> None:
    """Keep `program` under a key from `keys.of_program`."""
    with suppress(Exception):
        from jax._src import compilation_cache

        # The program may have come from JAX's own cache, if the user has that on. Stored a second
        # time, it would lose its kernels, and fail only when it is run.
        if compilation_cache._cache is not None:
            return
        executable: Any = program.code.runtime_executable()
        devices = [device.id for device in executable.local_devices()]
        cache.write(key, pickle.dumps((serialize(program.code)[0], devices, *program[1:])))


def load(key: str, arguments: PyTreeDef, result: PyTreeDef) -> Program | None:
    """The program under `key`, for arguments and a result of these structures."""
    if (content := cache.read(key)) is None:
        return None
    try:
        serialised, ids, calls_lapack, batches_lapack = pickle.loads(content)
        if calls_lapack:
            _prepare_lapack()
        # By default JAX would load it for all devices, and then ask for arguments on each.
        devices = [device for i in ids for device in jax.devices() if device.id == i]
        code = deserialize_and_load(serialised, arguments, result, execution_devices=devices)
    except Exception:
        return None
    return Program(code, calls_lapack, batches_lapack)


class Shortcut(NamedTuple):
    """What tracing a call has shown."""

    program_key: str
    result: Any  # A pytree of shapes.


def store_shortcut(call_key: str, shortcut: Shortcut) -> None:
    """Keep `shortcut` under a key from `keys.of_call`, unless its result cannot be rebuilt."""
    leaves, structure = jax.tree.flatten(shortcut.result)
    description = keys.describe(structure)
    # Tracing may have imported a module since the key was made.
    if description is None or not keys.sources_are_as_imported():
        return
    with suppress(Exception):
        shapes = [(x.shape, x.dtype, x.weak_type) for x in leaves]
        content = pickle.dumps((shortcut.program_key, structure, shapes, description))
        if pickle.loads(content)[1] == structure:
            cache.write(call_key, content)


def load_shortcut(call_key: str) -> Shortcut | None:
    if (content := cache.read(call_key)) is None:
        return None
    with suppress(Exception):
        program_key, structure, shapes, description = pickle.loads(content)
        # A distribution in the result may order its fields otherwise in this process.
        if keys.describe(structure) == description:
            leaves = [jax.ShapeDtypeStruct(*x[:2], weak_type=x[2]) for x in shapes]
            return Shortcut(program_key, jax.tree.unflatten(structure, leaves))
    return None


@functools.cache
def _prepare_lapack() -> None:
    """JAX finds LAPACK when it first lowers a call to it. Until then, such a call crashes."""
    jax.jit(lambda matrix: jnp.linalg.cholesky(matrix)).lower(np.eye(2, dtype=np.float32))
