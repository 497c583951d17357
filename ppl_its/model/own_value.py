"""A user's function in the place of a·θ: checking it, and calling it for many θ at once."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.model.parts import Part, traced_call
from ppl_its.problem.table import Options
from ppl_its.runtime import keys
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.index import take_rows

# The function may do much work on θ and little on each option, as backward induction does. So with
# up to this many θs, each is tried on all the decisions at once.
_FEW_THETAS = 8


@float64
def checked_value(function: Callable[..., Array], dim: int, shape: tuple[int, int]) -> Part:
    """Trace `function` on one decision of this `shape`, on a stack of them, and on lone options."""
    part = Part("value", keys.identity(function), function)
    width, num_features = shape

    def check(lead: tuple[int, ...]) -> None:
        options = jnp.ones((*lead, num_features))
        values, sites = traced_call(part, jnp.ones(dim), options)
        if sites:
            raise InputError(f"{part} has the site {sites[0][0]!r}; make it an entry of theta")
        if not isinstance(values, Array) or values.shape != lead:
            found = f"the shape {values.shape}" if isinstance(values, Array) else repr(values)
            raise InputError(
                f"{part} returns {found} for options of shape {options.shape}; it must return an "
                f"array of shape {lead}, with one value for each option"
            )

    for lead in ((width,), (width + 1, width), (width + 2, 1)):
        part.on_shapes(partial(check, lead))
    return part


def own_values(
    part: Part,
    thetas: Float[Array, "B d"],
    whose: Int[AnyArray, " N"] | None,
    options: Options,
    offered: Bool[AnyArray, "N K"] | None,
) -> Float[Array, "N K"]:
    """See `model.value`."""
    function = part.function
    features = jnp.asarray(dense(options))
    under_each = jax.vmap(function, (0, None))
    if features.ndim == 2:
        return take_rows(under_each(thetas, features), whose)
    if offered is not None:
        features = _with_stand_ins(features, offered)
    if len(thetas) == 1:
        return function(thetas[0], features)
    if whose is not None and len(thetas) <= _FEW_THETAS:
        return under_each(thetas, features)[whose, np.arange(len(features))]
    return jax.vmap(function)(take_rows(thetas, whose), features)


def _with_stand_ins(
    features: Float[Array, "N K f"], offered: Bool[AnyArray, "N K"]
) -> Float[Array, "N K f"]:
    """What is not on offer has features of 0, where a NaN would spoil the gradient of the rest."""
    first = jnp.take_along_axis(features, jnp.argmax(offered, 1)[:, None, None], 1)
    first = jnp.where(offered.any(1)[:, None, None], first, 1.0)
    return jnp.where(offered[..., None], features, first)
