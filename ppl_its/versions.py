"""The versions that a result was computed with."""

from importlib.metadata import version

from ppl_its._version import __version__


def library_versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "numpyro", "numpy")
    return {"ppl_its": __version__} | {name: version(name) for name in libraries}
