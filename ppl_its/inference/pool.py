"""Many draws of a posterior that keeps changing, for the price of about one.

A frame follows the posterior, so a point z that was typical stays nearly so. A pool keeps the last
points of a chain. After new rewards, it maps them through the new frame, weights them by how much
their density has changed, and replaces the oldest with fresh draws: one, or as many as it takes to
keep half of its effective size. A sampler that has no frame is simply asked for all the draws.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model.spec import Sample
from ppl_its.runtime.compiling import fused
from ppl_its.samplers.contract import Adapter


class Pool(NamedTuple):
    z: Any  # (n, size)
    log_density: Any  # (n,), when each was last weighted
    weights: Any  # (n,): 1 for a fresh draw. The older ones add up to their effective size.
    drawn: Any  # The next draw takes the place `drawn` mod n.

    @classmethod
    def empty(cls, count: int, size: int, xp: Any) -> "Pool":
        return cls(xp.zeros((count, size)), xp.zeros(count), xp.zeros(count), xp.zeros((), int))

    def reweighted(self, log_density: Any, fresh: Any, xp: Any) -> "Pool":
        """At the points' new densities, where the last `fresh` of them were drawn under those."""
        count = len(self.weights)
        is_fresh = (self.drawn - 1 - xp.arange(count)) % count < fresh
        change = log_density - self.log_density
        usable = ~is_fresh & (self.weights > 0) & xp.isfinite(change)
        change = xp.where(usable, change, -1e300)
        old = xp.where(usable, self.weights * xp.exp(change - change.max()), 0.0)
        old = old / xp.maximum(old.max(), 1e-300)
        old = old * old.sum() / xp.maximum((old**2).sum(), 1.0)
        return self._replace(log_density=log_density, weights=xp.where(is_fresh, 1.0, old))

    def shortfall(self, xp: Any) -> Any:
        """The fresh draws to make next: none once half of the effective size is there."""
        count, size = len(self.weights), self.weights.sum()
        return xp.where(size >= count / 2, 0, xp.ceil(0.75 * count - size)).astype(int)


def revisit(frame: Any, z: Array, evidence: Evidence, names: tuple[str, ...]) -> tuple:
    """The sites `names` and the log density at each of the points `z`."""

    def one(z: Array) -> tuple[Sample, Array]:
        sample = frame.sample(z, evidence)
        return {name: sample[name] for name in names}, frame.log_density(z, evidence)

    return jax.vmap(one)(z)


def start(sampler: Adapter, state: Any, count: int) -> Pool | None:
    return Pool.empty(count, len(sampler.position(state)[1]), jnp) if sampler.has_frame else None


def refresh(
    sampler: Adapter, key: Array, state: Any, pool: Pool | None, evidence: Evidence, count: int
) -> tuple[Any, Pool | None, Sample, Array, dict[str, Array]]:
    """The next state and pool, `count` samples, their weights, and the last draw's statistics."""
    names = ("theta", *(x for x in evidence.inferred if x in ("lam", *evidence.model.reward_sites)))
    if pool is None:
        state, (drawn, info) = sampler.draws(key, state, evidence, count)
        last = {name: x[-1] for name, x in info.items()}
        return state, None, {k: drawn[k] for k in names}, jnp.full(count, 1 / count), last

    def draw(_: Array, carry: tuple) -> tuple:
        state, pool, _ = carry
        state, info = sampler.draw(random.fold_in(key, pool.drawn), state, evidence)[1:]
        z = lax.dynamic_update_index_in_dim(
            pool.z, sampler.position(state)[1], pool.drawn % count, 0
        )
        return state, pool._replace(z=z, drawn=pool.drawn + 1), info

    def weigh(frame: Any, pool: Pool, fresh: Array) -> tuple:
        samples, log_density = revisit(frame, pool.z, evidence, names)
        pool = pool.reweighted(log_density, fresh, jnp)
        return pool.log_density, pool.weights, samples, pool.shortfall(jnp)

    def top_up(carry: tuple) -> tuple:
        state, pool, info, _, fresh = carry
        state, pool, info = lax.fori_loop(0, fresh, draw, (state, pool, info))
        frame = sampler.position(state)[0]
        density, weights, samples, fresh = fused(weigh, evidence.is_small)(frame, pool, fresh)
        return state, pool._replace(log_density=density, weights=weights), info, samples, fresh

    sample, _, info = jax.eval_shape(sampler.draw, key, state, evidence)
    info = {name: jnp.zeros(x.shape, x.dtype) for name, x in info.items()}
    samples = {name: jnp.zeros((count, *sample[name].shape)) for name in names}
    first = (state, pool, info, samples, jnp.where(pool.drawn == 0, count, 1))
    state, pool, info, samples, _ = lax.while_loop(lambda carry: carry[4] > 0, top_up, first)
    assert pool is not None
    return state, pool, samples, pool.weights / pool.weights.sum(), info
