"""Rewards whose distribution is a user's function of a·θ."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float

from ppl_its.model import shapes
from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import Part, checked_part, stand_ins
from ppl_its.model.rewards.family import Family
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.mapping import computed

# A reward's mean is tried at these values, under so many draws of its parameters.
_VALUES, _DRAWS = np.sinh(np.linspace(-21, 21, 2001)) / 1000, 32


class OwnFamily(Family):
    part: Part
    name = "own"
    has_heavy_tails = True

    @classmethod
    def of(cls, function: Callable[[Array], dist.Distribution]) -> "OwnFamily":
        part = checked_part("reward", function)
        return cls(part, rises=not computed(_mean_falls, part, _VALUES))

    @property
    def requirement(self) -> str:  # type: ignore[override]
        return f"{self.part} needs a number in {self.part.support}"

    def draw(self, parameters: Parameters) -> Parameters:
        fn, own = self.part.draw(*stand_ins("reward", 0, parameters.level))
        # The scale may vanish at the stand-in, as one that grows with the value does.
        scale = shapes.spread(fn) if shapes.is_location_scale(fn) else jnp.ones(())
        return parameters._replace(
            own=parameters.own | own, noise_sd=jnp.where(scale > 0, scale, 1)
        )

    def coordinates(self, parameters: Parameters) -> Float[AnyArray, " p"]:
        values = (jnp.ravel(parameters.own[name]) for name in self.part.names)
        return jnp.concatenate([jnp.zeros(0), *values])

    @property
    def num_coordinates(self) -> int:
        return sum(math.prod(shape) for _, shape in self.part.sites)

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return self.part.given(parameters.own, value)

    def refuses(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        support = self.part.support
        return super().refuses(rewards) if support is None else ~np.asarray(support(rewards))

    def __str__(self) -> str:
        return str(self.part)


def _mean_falls(part: Part, values: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether it does so anywhere as the value rises. A NaN is no fall."""

    def falls(key: Array) -> Array:
        with numpyro.handlers.block(), numpyro.handlers.seed(rng_seed=key):
            means = jnp.broadcast_to(part.function(values).mean, values.shape)
        return (jnp.diff(means) < -1e-9 * jnp.abs(means[1:])).any()

    return jax.vmap(falls)(jax.random.split(jax.random.key(0), _DRAWS)).any()
