"""What draws from a part's own prior show: where its parameters lie, and where it then lies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jaxtyping import Float
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from ppl_its.errors import InputError
from ppl_its.model import shapes
from ppl_its.model.handlers import log_chances
from ppl_its.model.parts import Part, stand_ins
from ppl_its.model.supply import Supply
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.mapping import computed

_DRAWS = 1000
LEVELS = np.array([0.1587, 0.5, 0.8413])  # A normal's mean, and one sd to each side.


class PriorQuantiles(NamedTuple):
    centres: dict[str, Array]  # each parameter's middle, in the coordinates of `shapes.from_free`
    spreads: dict[str, Array]  # and roughly its sd there
    location: Float[Array, " d"]  # for a prior or a belief whose parameters are at their middles
    root: Float[Array, "d d"]  # the Cholesky factor of a covariance of about its size
    leak: float | Array  # a choice rule's chance of taking an option that is not on offer
    total: float | Array  # and of taking any option


@float64
def prior_quantiles(part: Part, size: int, typical: ArrayLike) -> PriorQuantiles:
    """`typical` stands for the part's argument."""
    typical = np.asarray(typical, np.float64)
    found: PriorQuantiles = computed(_quantiles, (part, size), typical)
    for name, spread in found.spreads.items():
        if not (np.isfinite(spread) & (spread > 0)).all():
            raise InputError(
                f"{part} has the parameter {name!r}, whose prior gives no usable draws. It must "
                "be proper, have valid arguments, and not depend on the part's own argument"
            )
    if not (np.isfinite(found.root).all() and (np.diag(found.root) > 0).all()):
        raise InputError(f"{part} returns a distribution without a finite, positive spread")
    if not abs(float(found.total) - 1) < 1e-5:
        raise InputError(f"the chances of {part} add up to {found.total:.6g}, and not to 1")
    return found


def _quantiles(settings: tuple[Part, int], typical: Array) -> PriorQuantiles:
    part, size = settings

    def draw(key: Array) -> dict[str, Array]:
        frees: dict[str, Array] = {}

        def supplied(name: str, fn: Distribution, _: None) -> tuple[Array, Array]:
            frees[name] = shapes.draw_free(fn, random.fold_in(key, len(frees)))
            return shapes.from_free(fn, frees[name])

        # A prior that leans on the argument then gives NaN.
        with Supply(free=dict.fromkeys(part.names), convert=supplied) as supply:
            part.draw(*stand_ins(part.role, size, jnp.nan))
        return {name: x + 0 * supply.values[name].sum() for name, x in frees.items()}

    frees = jax.vmap(draw)(random.split(random.key(0), _DRAWS))
    centres, spreads = {}, {}
    for name, draws in frees.items():
        low, centres[name], high = jnp.quantile(draws, LEVELS, axis=0)
        spreads[name] = (high - low) / 2
    with Supply(free=centres):
        fn, own = part.draw(*stand_ins(part.role, size, typical))
    found = PriorQuantiles(centres, spreads, jnp.zeros(1), jnp.ones((1, 1)), 0.0, 1.0)
    if part.role in ("prior", "belief"):
        root = getattr(shapes.unwrapped(fn), "scale_tril", jnp.diag(shapes.spread(fn)))
        return found._replace(location=shapes.location(fn), root=root)
    if part.role == "choice":
        logits = jnp.linspace(-1, 1, size)
        offered = jnp.arange(size) < max(1, size - 1)
        chances = jnp.exp(log_chances(part.given(own, logits, offered), size))
        everything = jnp.exp(log_chances(part.given(own, logits, offered | True), size))
        return found._replace(leak=(chances * ~offered).sum(), total=everything.sum())
    return found
