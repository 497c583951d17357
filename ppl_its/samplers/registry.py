"""The samplers that have a name."""

import json
from importlib import import_module
from typing import Any

from ppl_its.errors import InputError
from ppl_its.samplers.contract import Adapter, Sampler

# Each lives in the module of its name.
CLASSES = {
    "nuts": "NUTS",
    "bootstrap": "Bootstrap",
    "grid": "Grid",
    "exact": "Exact",
    "laplace": "Laplace",
    "variational": "Variational",
    "elliptical": "Elliptical",
}


def built_in(name: str) -> Any:
    """The class of the sampler called `name`."""
    return getattr(import_module(f"ppl_its.samplers.{name}"), CLASSES[name])


def resolve(sampler: Any) -> Adapter:
    """A name or a user's object, as the rest of the package uses it."""
    if isinstance(sampler, Adapter):
        return sampler
    if isinstance(sampler, str):
        if sampler not in CLASSES:
            raise InputError(f"unknown sampler {sampler!r}; choose from {', '.join(CLASSES)}")
        return Adapter(built_in(sampler)())
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise InputError(
            "a sampler is a name, or an object (not a class) with the methods init(key, evidence) "
            f"and draw(key, state, evidence); got {sampler!r}"
        )
    return Adapter(sampler)


def describe_sampler(sampler: Any) -> dict[str, Any]:
    """A built-in sampler's name and settings, or a user's own sampler's class, as plain data."""
    inner = resolve(sampler).sampler
    kind = type(inner)
    for name, class_name in CLASSES.items():
        if kind.__name__ == class_name and kind is built_in(name):
            return {"name": name, "settings": json.loads(json.dumps(vars(inner), default=_plain))}
    return {"name": resolve(sampler).name, "class": f"{kind.__module__}.{kind.__qualname__}"}


def _plain(scalar: Any) -> Any:
    return scalar.item()
