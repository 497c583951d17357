"""Machine code for a traced function: compiled once, then found in memory or on disk."""

import functools
import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxtyping import PyTree

from ppl_its.runtime import cache, keys

T = TypeVar("T")
_BATCHED_LAPACK = re.compile(r"@lapack_.*: \(tensor<(?:\d+x){3,}")
# jaxlib spreads a batch of LAPACK calls over XLA's thread pool and waits for them inside that pool.
# As many such programs as cores, run at once, would wait for ever.
_one_at_a_time = threading.Lock()


class Recent(Generic[T]):
    """The values that were used last."""

    SIZE = 64

    def __init__(self) -> None:
        self.values = OrderedDict[Hashable, T]()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (value := self.values.pop(key, None)) is not None:
                self.values[key] = value
            return value

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self.values[key] = value
            if len(self.values) > self.SIZE:
                self.values.popitem(last=False)
        return value


class Lowering(NamedTuple):
    """A traced function, ready for XLA."""

    lowered: jax.stages.Lowered
    text: str
    options: dict[str, Any]
    is_fused: bool


class Executable(NamedTuple):
    """It takes arrays, and gives a tuple of them."""

    code: jax.stages.Compiled
    calls_lapack: bool
    batches_lapack: bool


class Program:
    """An executable, as a function of pytrees."""

    def __init__(self, executable: Executable, out_info: PyTree) -> None:
        self.executable = executable
        self.out_info = out_info
        self._structure = jax.tree.structure(out_info)

    def __call__(self, *arguments: object) -> PyTree:
        leaves = jax.tree.leaves(arguments)
        if self.executable.batches_lapack:
            with _one_at_a_time:
                outputs = jax.block_until_ready(self.executable.code(*leaves))
        else:
            outputs = self.executable.code(*leaves)
        return jax.tree.unflatten(self._structure, outputs)


_executables = Recent[Executable]()

# JAX does not say what it raises for a program that it cannot store or load. Whatever that is,
# compiling gives the same answers, so each function below takes any error for a missing entry.


def compile(key: str | None, lowering: Lowering) -> Executable:
    """Compile, and keep the result under a key from `keys.of_program`."""
    code = lowering.lowered.compile(lowering.options)
    calls_lapack = "@lapack_" in lowering.text
    batches_lapack = bool(_BATCHED_LAPACK.search(lowering.text))
    executable = Executable(code, calls_lapack, batches_lapack)
    if key is None:
        return executable
    # Code that came from JAX's own cache loses its kernels if it is stored a second time.
    if not jax.config.values["jax_compilation_cache_dir"]:
        with suppress(Exception):
            loaded: Any = code.runtime_executable()
            devices = [device.id for device in loaded.local_devices()]
            serialised, *_ = serialize(code)
            cache.write(key, pickle.dumps((serialised, devices, calls_lapack, batches_lapack)))
    return _executables.put(key, executable)


def load(key: str | None, inputs: int, outputs: int) -> Executable | None:
    """The executable under `key`, which takes and gives so many arrays."""
    if key is None:
        return None
    if found := _executables.get(key):
        return found
    if (content := cache.read(key)) is None:
        return None
    try:
        serialised, ids, calls_lapack, batches_lapack = pickle.loads(content)
        if calls_lapack:
            _prepare_lapack()
        # By default JAX would load it for all devices, and then ask for arguments on each.
        devices = [device for i in ids for device in jax.devices() if device.id == i]
        takes = jax.tree.structure(((0,) * inputs, {}))  # by position, and none by keyword
        gives = jax.tree.structure((0,) * outputs)
        code = deserialize_and_load(serialised, takes, gives, execution_devices=devices)
    except Exception:
        return None
    return _executables.put(key, Executable(code, calls_lapack, batches_lapack))


def store_shortcut(call_key: str | None, program_key: str | None, result: PyTree) -> None:
    """Note what tracing a call has shown: its executable's key, and the shapes of its result."""
    leaves, structure = jax.tree.flatten(result)
    description = keys.describe(structure)
    # Tracing may have imported a module since the key was made.
    if call_key and program_key and description and keys.sources_are_as_imported():
        with suppress(Exception):
            shapes = [(x.shape, x.dtype, x.weak_type) for x in leaves]
            if pickle.loads(pickle.dumps(structure)) == structure:
                cache.write(call_key, pickle.dumps((program_key, structure, shapes, description)))


def load_shortcut(call_key: str | None) -> tuple[str, PyTree] | None:
    if call_key is None or (content := cache.read(call_key)) is None:
        return None
    with suppress(Exception):
        program_key, structure, shapes, description = pickle.loads(content)
        # A distribution in the result may order its fields otherwise in this process.
        if keys.describe(structure) == description:
            leaves = [jax.ShapeDtypeStruct(*kind, weak_type=is_weak) for *kind, is_weak in shapes]
            return program_key, jax.tree.unflatten(structure, leaves)
    return None


@functools.cache
def _prepare_lapack() -> None:
    """JAX finds LAPACK when it first lowers a call to it. Until then, such a call crashes."""
    jax.jit(lambda matrix: jnp.linalg.cholesky(matrix)).lower(np.eye(2, dtype=np.float32))
