"""The two keys under which a compiled program is found.

`of_program` digests the traced program, and so is right for anyone's code. `of_call` digests what
was asked for. It saves the tracing, and exists only where all the code is ours or NumPyro's.
"""

import functools
import hashlib
import os
import platform
import re
import sys
import types
import uuid
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import numpyro
import scipy
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import PyTreeDef

from ppl_its.runtime import IMPORTED_AT
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.fusing import is_key

# Raise this when an entry's content changes its meaning.
_FORMAT = 4
_PACKAGE = Path(__file__).parent.parent
_CALLBACK = re.compile(r"custom_call @\w*callback")
_TRUSTED = ("ppl_its", "numpyro")
# Listed once, since parts of JAX add settings of their own whenever they are first imported.
_SETTINGS = sorted(jax.config.values)

# By `id`. Each object is kept beside its identity, so that no other can take its `id`.
Identities = dict[int, tuple[object, uuid.UUID]]
_identities: ContextVar[Identities] = ContextVar("identities")


class _Foreign(Exception):
    """A value whose effect on tracing cannot be told from its description."""


def of_program(
    traced: ClosedJaxpr, text: str, leaves: list[AnyArray], options: Mapping[str, object]
) -> str | None:
    """A key for a traced function. None if it must not be stored, or its text does not tell all."""
    constants = list(map(_constant, _constants(traced)))
    # From JAX 0.12, the text leaves out the values of large constants, and marks their places.
    if _CALLBACK.search(text) or text.count("jax.const = true") > len(constants):
        return None
    # Loading such a program would unpickle a copy of the keys' type, which JAX then takes for the
    # original. From there on, `jax.random.poisson` would fail in the whole process.
    if any(map(is_key, [*leaves, *traced.out_avals])):
        return None
    # The text does not say which types are weak, or which device an argument is on.
    signature = repr(traced.out_avals), list(map(_argument, leaves))
    return _digest(text, constants, signature, options, _surroundings())


def of_call(call: tuple, leaves: list[AnyArray]) -> str | None:
    """A key for a function, its settings and its arguments. None if any of it is the user's."""
    if (text := describe(call)) is None or not sources_are_as_imported():
        return None
    libraries = (sys.version, np.__version__, scipy.__version__, numpyro.__version__)
    arguments = list(map(_argument, leaves))
    return _digest(text, arguments, _source_digest(), libraries, _surroundings())


def of_constants(traced: ClosedJaxpr) -> str:
    """A digest of all the numbers that a jaxpr holds, in whatever order."""
    return _digest(sorted(map(_constant, _constants(traced, least_ndim=0))))


def identity(code: object) -> Hashable:
    """Equal only for objects that are sure to trace alike, and unchanged by pickling.

    A user's code may read anything, such as a file, so it is traced again on each call of `fit`,
    `Agent` or `simulate`. It is compiled again only if that gives another program.
    """
    known = _identities.get({})
    return describe(code) or known.setdefault(id(code), (code, uuid.uuid4()))[1]


@contextmanager
def within_one_call(known: Identities) -> Iterator[None]:
    """For a call that builds many models: a user's code keeps its `identity` in `known`."""
    token = _identities.set(known)
    try:
        yield
    finally:
        _identities.reset(token)


def describe(value: object) -> str | None:
    """Text that is equal, in any process, only for values that trace alike; None if unsure."""
    try:
        return repr(_parts(value))
    except (_Foreign, RecursionError):
        return None


def sources_are_as_imported() -> bool:
    """False after an edit or an upgrade, when the files may not be the code that is running."""
    try:
        changed = [max(x.st_mtime, x.st_ctime) for x in map(os.stat, _sources())]
    except OSError:
        return False
    return bool(changed) and max(changed) < IMPORTED_AT


def _parts(value: Any) -> object:
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, str, bytes):
        return repr(value)
    if kind in (tuple, list):
        return kind.__name__, [_parts(x) for x in value]
    if kind is dict:
        return "dict", [_parts(x) for x in value.items()]
    if kind is frozenset:
        return "frozenset", sorted(repr(_parts(x)) for x in value)
    if isinstance(value, np.dtype):
        return repr(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return kind.__name__, _constant(value)
    if kind is PyTreeDef:
        return _tree(value)
    if isinstance(value, type | types.FunctionType):
        return _name(value)
    if kind is functools.partial:
        return "partial", _parts((value.func, value.args, value.keywords))
    return _name(kind), _parts(_state(value))


def _state(value: object) -> object:
    """All that an instance of a trusted class holds."""
    if isinstance(value, tuple):
        return tuple(value), getattr(value, "__dict__", None)
    # A base class of another library, or slots, could hold more than the attributes show.
    for base in type(value).__mro__[:-1]:
        if vars(base).get("__slots__") or _package(base) not in (*_TRUSTED, "abc", "typing"):
            raise _Foreign
    if not hasattr(value, "__dict__"):
        raise _Foreign
    return sorted(vars(value).items())


def _tree(structure: PyTreeDef) -> object:
    if (node := structure.node_data()) is None:
        return "leaf"
    kind, static = node
    name = kind.__name__ if kind in (tuple, list, dict, type(None)) else _name(kind)
    # A NumPyro distribution lists its fields in an order that varies from process to process.
    order = []
    if hasattr(kind, "gather_pytree_data_fields"):
        order = [kind.gather_pytree_data_fields(), kind.gather_pytree_aux_fields()]
    return name, order, _parts(static), [_tree(child) for child in structure.children()]


def _name(definition: type | types.FunctionType) -> str:
    """The name of a trusted class or function, if importing that name gives this very object.

    That rules out closures, lambdas, and a user's function that has taken the name of ours.
    """
    module = str(definition.__module__)
    found: object = sys.modules.get(module)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is not definition or _package(definition) not in _TRUSTED:
        raise _Foreign
    return f"{module}:{definition.__qualname__}"


def _package(definition: type | types.FunctionType) -> str:
    return str(definition.__module__).partition(".")[0]


def _argument(leaf: Any) -> tuple:
    is_placed = isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "committed", False)
    place = repr(leaf.sharding if is_placed else None)
    return leaf.shape, str(leaf.dtype), getattr(leaf, "weak_type", False), place


def _constants(value: object, least_ndim: int = 1) -> Iterator[object]:
    """The arrays that a jaxpr, or any jaxpr inside it, closes over."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        yield from getattr(value, "consts", ())
        jaxpr: Any = getattr(value, "jaxpr", value)
        value = [jaxpr.outvars, *((x.invars, *x.params.values()) for x in jaxpr.eqns)]
    if isinstance(value, Literal) and np.ndim(value.val) >= least_ndim:
        yield value.val
    if isinstance(value, tuple | list):
        for item in value:
            yield from _constants(item, least_ndim)


def _constant(value: Any) -> tuple:
    if hasattr(value, "dtype") and is_key(value):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()


def _surroundings() -> tuple:
    """All that turns one program into different machine code, or one call into another program."""
    values = jax.config.values
    device = jax.devices()[0]
    return (
        (_FORMAT, jax.__version__, jaxlib.__version__, sys.version_info[:2]),
        (device.platform, device.device_kind, device.client.platform_version, _processor()),
        [os.environ.get(name, "").split() for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        [(name, repr(values[name])) for name in _SETTINGS],
        repr(jax.sharding.get_abstract_mesh()),
    )


@functools.cache
def _processor() -> list[str]:
    """Its model and its instructions or, where the system does not list them, this very machine."""
    wanted = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "isa", "cpu")
    try:
        lines = set(Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines())
    except (OSError, ValueError):
        lines = set()
    found = sorted(line for line in lines if line.partition(":")[0].strip() in wanted)
    return [sys.platform, platform.machine(), *(found or [platform.processor(), platform.node()])]


def _sources() -> list[str]:
    """In plain strings, since `pathlib` takes several times as long."""
    folders = os.walk(_PACKAGE)
    return sorted(f"{at}{os.sep}{x}" for at, _, names in folders for x in names if x[-3:] == ".py")


@functools.cache
def _source_digest() -> str:
    start = len(str(_PACKAGE))
    return _digest([(x[start:], hashlib.sha256(Path(x).read_bytes()).digest()) for x in _sources()])


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
