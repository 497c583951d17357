"""A sampler as plain data, for the files of agents and studies."""

from typing import Any

from ppl_its.problem.serialising import settings_of
from ppl_its.samplers.contract import Sampler
from ppl_its.samplers.polished import Polished
from ppl_its.samplers.registry import CLASSES, built_in, resolve


def describe_sampler(sampler: object) -> dict[str, Any]:
    """A built-in sampler's name and settings, or the class of one that holds a user's code."""
    adapter = resolve(sampler)
    own = adapter.sampler
    kind = type(own)
    if type(own) is Polished:
        inner = describe_sampler(own.sampler)
        if "settings" in inner:
            return {"name": "polished", "settings": {"sampler": inner, "steps": int(own.steps)}}
    if kind in CLASSES.values() and not any(map(callable, vars(own).values())):
        return {"name": kind.__name__.lower(), "settings": settings_of(own)}
    return {"name": adapter.name, "class": f"{kind.__module__}.{kind.__qualname__}"}


def described_sampler(description: dict[str, Any]) -> Sampler:
    """The inverse, for a description that has `settings`."""
    name = description["name"]
    settings = description["settings"]
    if name == "polished":
        return Polished(described_sampler(settings["sampler"]), steps=settings["steps"])
    return built_in(name)(**settings)
