"""The versions that a result was computed with."""

from functools import cache
from importlib.metadata import version

from ppl_its._version import __version__

_installed = cache(version)


def library_versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "numpyro", "numpy")
    return {"ppl_its": __version__} | {name: _installed(name) for name in libraries}
