"""Markov moves that need no gradient. Each leaves the posterior as it is."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.evidence import Evidence, Sample
from ppl_its.runtime.linalg import apply, covariance_root, product, solve, transpose

Density = Callable[[Array], Array]
_MAX_SHRINKS = 100
_MAX_JUMPS = 60


def elliptical_slice(key: Array, z: Array, log_density: Density) -> tuple[Array, Array]:
    """One step of Murray, Adams and MacKay (2010) about N(0, I), and its count of evaluations."""

    def excess(x: Array) -> Array:
        return log_density(x) + 0.5 * (x**2).sum()

    key, axis_key, level_key = random.split(key, 3)
    axis = random.normal(axis_key, z.shape)
    height, turn = random.uniform(level_key, (2,))
    level = excess(z) + jnp.log(height)

    def shrink(carry: tuple) -> tuple:
        _, _, angle, low, high, count = carry
        proposal = z * jnp.cos(angle) + axis * jnp.sin(angle)
        low, high = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
        angle = low + (high - low) * random.uniform(random.fold_in(key, count))
        return proposal, excess(proposal) > level, angle, low, high, count + 1

    angle = 2 * jnp.pi * turn
    proposal, accepted, *_, count = lax.while_loop(
        lambda carry: ~carry[1] & (carry[5] < _MAX_SHRINKS),
        shrink,
        (z, jnp.array(False), angle, angle - 2 * jnp.pi, angle, jnp.array(0)),
    )
    return jnp.where(accepted, proposal, z), count + 1


def trust_jumps(
    key: Array, z: Array, log_density: Density, coordinates: tuple[int, ...], rounds: int
) -> Array:
    """Propose each λ, lapse rate and bias afresh, to cross between "is right" and "is wrong".

    The frame moves θ and the belief along with them, so such a jump is often accepted.
    """
    if not coordinates:
        return z
    proposal_key, level_key, turn_key = random.split(key, 3)
    targets = jnp.array(coordinates * rounds)
    if len(targets) > _MAX_JUMPS:  # Each costs a whole density, so a crowd takes turns.
        first = random.randint(turn_key, (), 0, len(targets))
        targets = lax.dynamic_slice_in_dim(jnp.tile(targets, 2), first, _MAX_JUMPS)
    proposals = random.logistic(proposal_key, targets.shape)
    levels = jnp.log(random.uniform(level_key, targets.shape))

    def log_proposal(x: Array) -> Array:
        return -x - 2 * jnp.logaddexp(0.0, -x)

    def jump(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        z, value = carry
        moved = jnp.where(jnp.arange(len(z)) == targets[i], proposals[i], z)
        reached = log_density(moved)
        gain = reached - value + log_proposal(z[targets[i]]) - log_proposal(proposals[i])
        accepted = levels[i] < gain
        return jnp.where(accepted, moved, z), jnp.where(accepted, reached, value)

    return lax.fori_loop(0, len(targets), jump, (z, log_density(z)))[0]


def redraw_theta(key: Array, sample: Sample, evidence: Evidence) -> Array:
    """A fresh θ given the beliefs, at fixed parameters. The choices bear on θ only through them.

    θ stays as it is where it is not Gaussian given the beliefs, or is one of them.
    """
    factor, scale = evidence.conditional(), evidence.error_scale(evidence.fixed)
    if factor.rewards is not None:
        return sample["theta"]
    whitener = evidence.model.belief_whitener / jnp.where(scale > 0, scale, 1.0)[:, None, None]
    precisions = product(transpose(whitener), whitener)
    root = covariance_root(factor.precision + precisions.sum(0))
    pull = apply(precisions, sample["belief"] - factor.centre.theta[None, :]).sum(0)
    noise = apply(root, random.normal(key, pull.shape))
    fresh = factor.centre.theta + solve(root, pull) + noise
    return jnp.where((scale > 0).all(), fresh, sample["theta"])
