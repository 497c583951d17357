"""A digest of a user's sampler or part: the same in a new process, and changing with the code."""

import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_its.errors import InputError
from ppl_its.runtime.fusing import is_key

# What Python itself keeps in a class, which does not change what its methods compute.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl", "__repr__"),
    *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"),
}


# Stored digests name our classes and functions by the modules that first held them.
_FIRST_HOMES = {
    "inference.fast.evidence": "model.evidence",
    "inference.fast.conditional": "inference.fast.newton",
    "inference.numpyro_api": "model.plain",
    "posterior.result.TaskPosterior": "posterior.task_result.TaskPosterior",
    "agent.": "online.",
    **dict.fromkeys(("simulation.", "evaluation.", "laboratory."), "studies."),
}
# And they name these classes by the metaclasses that they first had.
_FIRST_METACLASSES = {
    "ppl_its.inference.fast.evidence.Evidence": "type",
    "ppl_its.inference.target.Target": "_ProtocolMeta",
}
# And they lack these fields, which therefore count only where they are not at their defaults.
_LATER_FIELDS: dict[str, dict[str, object]] = {
    "ppl_its.problem.expert.Expert": {
        "learning": 0.0,
        "conformity": 1.0,
        "one_sided": False,
        "maybe_shuffled": False,
    },
    "ppl_its.problem.logs.Demonstrations": {"answers": None},
}


def fingerprint(sampler: object) -> str:
    """Covers its attributes and methods, and the functions, closures and globals that they name.

    Code in another installed package counts by its name and version.
    """
    owner = sampler if isinstance(sampler, types.FunctionType) else type(sampler)
    walk = _Walk(str(owner.__module__).partition(".")[0])
    try:
        return hashlib.sha256(walk.text(sampler).encode()).hexdigest()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"out= cannot tell whether {type(sampler).__name__} has changed between two runs "
            f"({error}); keep only numbers, arrays and functions in it, or leave out= out"
        ) from None


class _Walk:
    def __init__(self, own_package: str) -> None:
        self.own_package = own_package
        self.open: list[int] = []
        self.definitions: dict[object, str] = {}

    def text(self, value: object) -> str:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) in self.open:
            return f"cycle {self.open.index(id(value))}"
        is_definition = isinstance(value, type | types.FunctionType)
        if is_definition and value in self.definitions:
            return self.definitions[value]
        self.open.append(id(value))
        parts = [_kind(value), *map(self.text, self.parts(value))]
        self.open.pop()
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()
        if is_definition:
            self.definitions[value] = digest
        return digest

    def parts(self, value: Any) -> Sequence[object]:
        if isinstance(value, jax.Array) and is_key(value):
            value = jax.random.key_data(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = np.asarray(value)
            data = array.tolist() if array.dtype.hasobject else array.tobytes()
            return [str(array.dtype), array.shape, data]
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (set, frozenset):
            return sorted(map(self.text, value))
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, types.ModuleType):
            return [value.__name__, self.installed(value.__name__)]
        # One that `frompyfunc` made of a user's code is named "f (vectorized)", and is refused.
        if isinstance(value, np.ufunc) and value.__name__.isidentifier():
            return [value.__name__]
        if isinstance(value, types.CodeType):
            shape = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
            return [value.co_code, value.co_consts, value.co_names, shape]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, types.FunctionType):
            return self.function(value)
        if isinstance(value, type):
            if version := self.installed(value.__module__):
                return [
                    _first_home(value.__module__, value.__qualname__),
                    value.__qualname__,
                    version,
                ]
            members = {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}
            return [value.__qualname__, value.__bases__, members]
        if hasattr(value, "__wrapped__"):  # as by `jax.jit` or `staticmethod`
            return [value.__wrapped__]
        recipe = value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return [recipe]
        if later := _LATER_FIELDS.get(f"{type(value).__module__}.{type(value).__qualname__}"):
            unset = {name for name, x in later.items() if repr(vars(value)[name]) == repr(x)}
            state = {name: x for name, x in vars(value).items() if name not in unset}
            recipe = (*recipe[:2], state, *recipe[3:])
        return [type(value), *(list(x) if isinstance(x, Iterator) else x for x in recipe)]

    def function(self, function: types.FunctionType) -> list[object]:
        module = function.__globals__.get("__name__", "")
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if version := self.installed(module):
            # What a library makes, as `jax.grad` does, may close over the user's code and numbers.
            name = function.__qualname__
            return [_first_home(module, name), name, version, closure]
        instructions = list(_instructions(function.__code__))
        names = {i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = {i.argval for i in instructions if i.opcode in dis.hasname}
        used = _pick(function.__globals__, names)
        imported = {i.argval for i in instructions if i.opname == "IMPORT_NAME"}
        if late := sorted(name for name in imported if not self.installed(name)):
            raise TypeError(f"it imports {late[0] or 'a module'} inside a function")
        reached = self.in_own_modules([*used.values(), *closure], attributes)
        defaults = (function.__defaults__, function.__kwdefaults__)
        return [function.__code__, defaults, closure, used, reached]

    def in_own_modules(self, values: list[object], names: set[str]) -> list[dict[str, object]]:
        """What has these `names` in the user's modules among `values`, and in those inside them."""
        modules = [x for x in values if isinstance(x, types.ModuleType)]
        reached = []
        for module in modules:  # The list grows as it is read.
            if not self.installed(module.__name__):
                found = _pick(vars(module), names)
                reached.append(found)
                inner = [x for x in found.values() if isinstance(x, types.ModuleType)]
                modules += [x for x in inner if x not in modules]
        return reached

    def installed(self, module: str) -> str | None:
        """The version of an installed package; None for the user's own code."""
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names:
            return "standard"
        place = Path(getattr(sys.modules.get(package), "__file__", None) or "")
        if package == "ppl_its":
            return "ours"  # Each piece records the version.
        if package != self.own_package and {"site-packages", "dist-packages"} & set(place.parts):
            return str(getattr(sys.modules[package], "__version__", "installed"))
        return None


def _first_home(module: str, name: str) -> str:
    path = f"{module}.{name}"
    for now, then in _FIRST_HOMES.items():
        if path.startswith(f"ppl_its.{now}"):
            return path.replace(now, then, 1).removesuffix(f".{name}")
    return module


def _kind(value: object) -> str:
    kind = type(value).__qualname__
    if isinstance(value, type):
        return _FIRST_METACLASSES.get(f"{value.__module__}.{value.__qualname__}", kind)
    return kind


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _pick(namespace: Mapping[str, object], names: set[str]) -> dict[str, object]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}
