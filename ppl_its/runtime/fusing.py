"""Compiling a small function, loops and all, into one CPU kernel."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ppl_its.runtime.cache import is_off

P = ParamSpec("P")
T = TypeVar("T")

VARIABLE = "PPL_ITS_FUSE"
# XLA hands large sums to a library that a fused kernel cannot call.
OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
_fusing = ContextVar("fusing", default=False)
# XLA runs these by calling out of the kernel, which a fused one cannot do.
_CALLS_OUT = {
    *("sort", "top_k", "approx_top_k", "fft", "select_and_scatter", "select_and_scatter_add"),
    *("ffi_call", "pure_callback", "io_callback", "debug_callback", "debug_print"),
    *("cholesky", "cholesky_update", "triangular_solve", "tridiagonal_solve", "lu", "svd"),
    *("qr", "geqrf", "geqp3", "ormqr", "householder_product"),
    *("eig", "eigh", "schur", "hessenberg", "tridiagonal"),
}


def is_wanted() -> bool:
    """Whether programs compiled now should be fused."""
    return jax.default_backend() == "cpu" and not is_off(VARIABLE)


@contextmanager
def switched(on: bool) -> Iterator[None]:
    """Give `fused` its effect, or none, in what is traced inside."""
    token = _fusing.set(on)
    try:
        yield
    finally:
        _fusing.reset(token)


def fused(function: Callable[P, T], enabled: bool = True) -> Callable[P, T]:
    """Ask XLA to compile `function`, loops and all, into one CPU kernel.

    Otherwise each operation is dispatched alone, which for small arrays costs several times the
    arithmetic. A function that calls LAPACK, scatters or sorts is left as it is. This has an effect
    only inside a program that the package compiles, such as a sampler's `draw`.
    """
    if not (enabled and _fusing.get()):
        return function

    def kernel(*args: P.args, **kwargs: P.kwargs) -> T:
        # Traced without arguments, all that it reads becomes its constants, closures included.
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        structure = jax.tree.structure(shapes)
        if not _fits_a_kernel(traced.jaxpr):
            return jax.tree.unflatten(structure, jax.core.eval_jaxpr(traced.jaxpr, traced.consts))

        def body(inputs: list[Array]) -> tuple[list[Array], Array]:
            return jax.core.eval_jaxpr(traced.jaxpr, inputs), _witness(inputs)

        # If XLA saw that an input is a constant, it would copy it in and leave the input unused.
        inputs = [jax.lax.optimization_barrier(x) for x in traced.consts]
        outputs, witness = set_xla_metadata(
            jax.jit(body)(inputs), xla_cpu_small_call="true", inlineable="false"
        )
        outputs = [jax.lax.optimization_barrier((x, witness))[0] for x in outputs]
        return jax.tree.unflatten(structure, outputs)

    return kernel


def _fits_a_kernel(jaxpr: Jaxpr) -> bool:
    return all(
        not _calls_out(step) and all(map(_fits_a_kernel, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )


def _calls_out(step: JaxprEqn) -> bool:
    if step.primitive.name.startswith("scatter"):
        indices: Any = step.invars[1].aval
        return math.prod(indices.shape[:-1]) > 1  # XLA turns a write to one place into a slice.
    return step.primitive.name in _CALLS_OUT


def _witness(inputs: list[Array]) -> Array:
    """A number that depends on every input.

    XLA aborts the process if it simplifies away the last use of a kernel's input, as it does with
    the arms' features when there is no expert.
    """
    total = jnp.zeros(())
    for x in inputs:
        if jnp.size(x):
            x = jax.random.key_data(x) if is_key(x) else x
            total += jnp.ravel(x)[0].real.astype(total.dtype)
    return total


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
