"""Counting the densities and gradients that any sampler evaluates, without its help.

The likelihood passes its argument through `counted`. That does nothing, unless it is traced inside
`metering`: then the program reports each evaluation to Python as it runs, which is slow.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap

_asked: ContextVar[set[str] | None] = ContextVar("asked", default=None)
_counts = Counter[str]()
_one_reader = threading.Lock()


@contextmanager
def metering() -> Iterator[set[str]]:
    """Trace with counts. The set gains the coordinates of each frame that is asked for."""
    asked: set[str] = set()
    token = _asked.set(asked)
    try:
        yield asked
    finally:
        _asked.reset(token)


@contextmanager
def uncounted() -> Iterator[None]:
    """For code that traces the likelihood and drops it, so that only its count would ever run."""
    token = _asked.set(None)
    try:
        yield
    finally:
        _asked.reset(token)


@contextmanager
def reading() -> Iterator[Counter[str]]:
    """The `gradients`, `densities` and `reports` of the metered programs that run inside."""
    with _one_reader:
        _counts.clear()
        yield _counts


def note_coordinates(coordinates: str) -> None:
    if (asked := _asked.get()) is not None:
        asked.add(coordinates)


def counted(x: Array, *, gradients: int = 0) -> Array:
    """`x`, as one density, or as one gradient under differentiation, or as so many `gradients`."""
    if _asked.get() is None:
        return x
    if not gradients:
        return _density(x)
    _report("gradients", x, gradients)
    return x


@jax.custom_jvp
def _density(x: Array) -> Array:
    _report("densities", x)
    return x


@_density.defjvp
def _gradient(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    _report("gradients", primals[0])
    return primals[0], tangents[0]


def _report(kind: str, x: Array, times: int = 1) -> None:
    """The count is fixed while tracing, since a callback with an argument is six times slower."""

    @custom_vmap
    def report(x: Array) -> tuple[()]:
        jax.debug.callback(lambda: _counts.update({kind: times, "reports": 1}))
        return ()

    @report.def_vmap
    def report_a_batch(size: int, _: object, x: Array) -> tuple[tuple[()], tuple[()]]:
        _report(kind, x, size * times)
        return (), ()

    report(lax.stop_gradient(x).sum())
