"""Many draws of a posterior that keeps changing, for the price of about one.

A frame follows the posterior, so a point z that was typical stays nearly so. A pool keeps the last
points of a chain. After new rewards, it maps them through the new frame, weights them by how much
their density has changed, and replaces the oldest with fresh draws: one, or as many as it takes to
keep half of its effective size. A sampler that has no frame is simply asked for all the draws.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.arrays import AnyArray, namespace

# Below this share of its size, a pool makes up for the difference over so many steps.
_AIM = 0.625
_STEPS_TO_AIM = 6


class Pool(NamedTuple):
    z: Float[AnyArray, "n size"]
    log_density: Float[AnyArray, " n"]  # when each was last weighted
    # 1 for a fresh draw. The older ones add up to their effective size.
    weights: Float[AnyArray, " n"]
    drawn: Int[AnyArray, ""]  # The next draw takes the place `drawn` mod n.

    @classmethod
    def empty(cls, count: int, size: int, xp: ModuleType) -> "Pool":
        return cls(xp.zeros((count, size)), xp.zeros(count), xp.zeros(count), xp.zeros((), int))

    @property
    def shares(self) -> Float[AnyArray, " n"]:
        return self.weights / self.weights.sum()

    def refreshed(
        self,
        z: Float[AnyArray, "m size"],
        fresh: Int[AnyArray, ""],
        evaluate: Callable[[AnyArray], tuple[Sample, AnyArray]],
    ) -> tuple["Pool", Sample]:
        """With the first `fresh` of `z` in place of its oldest points; and all its samples.

        `evaluate` gives the samples and the log densities at many points, as `revisit` does.
        """
        xp = namespace(self.weights)
        count = len(self.weights)
        turn = (xp.arange(count) - self.drawn) % count
        is_fresh = turn < fresh
        z = xp.where(is_fresh[:, None], z[xp.minimum(turn, len(z) - 1)], self.z)
        samples, log_density = evaluate(z)
        change = log_density - self.log_density
        usable = ~is_fresh & (self.weights > 0) & xp.isfinite(change)
        change = xp.where(usable, change, -1e300)
        old = xp.where(usable, self.weights * xp.exp(change - change.max()), 0.0)
        old = old / xp.maximum(old.max(), 1e-300)
        old = old * old.sum() / xp.maximum((old**2).sum(), 1.0)
        return Pool(z, log_density, xp.where(is_fresh, 1.0, old), self.drawn + fresh), samples

    def upkeep(self) -> Int[AnyArray, ""]:
        """The fresh draws for a step: one, and more as the effective size nears a half.

        That spreads the work over the steps, so that few of them meet a `shortfall`.
        """
        xp = namespace(self.weights)
        count = len(self.weights)
        more = xp.maximum(_AIM * count - self.weights.sum(), 0) // _STEPS_TO_AIM
        return xp.where(self.drawn == 0, count, 1 + more).astype(int)

    def shortfall(self) -> Int[AnyArray, ""]:
        """The fresh draws to make next: none once half of the effective size is there."""
        xp = namespace(self.weights)
        lack = len(self.weights) / 2 - self.weights.sum()
        # More than is lacking, since the points that they replace had some weight too.
        return xp.where(lack <= 0, 0, xp.ceil(1.5 * lack)).astype(int)


def revisit(
    frame: Frame, z: Float[AnyArray, "n size"], target: Target
) -> tuple[Sample, Float[Array, " n"]]:
    """At each point, its density and θ, λ and the sites that value options or are no expert's."""
    wanted = {"theta", "lam", *target.value_sites, *target.model.shared.sites}

    def one(z: Array) -> tuple[Sample, Array]:
        sample = {name: x for name, x in frame.sample(z, target).items() if name in wanted}
        return sample, frame.log_density(z, target)

    return jax.vmap(one)(jnp.asarray(z))
