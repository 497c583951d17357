"""Markov moves that need no gradient. Each leaves the posterior as it is."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.evidence import Evidence, Sample
from ppl_its.inference.frames import Jumps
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
    angle = 2 * jnp.pi * turn

    # The first turn is at z itself and sets the level, so that the density is compiled only once.
    def shrink(carry: tuple) -> tuple:
        _, level, _, angle, low, high, count = carry
        proposal = jnp.where(count == 0, z, z * jnp.cos(angle) + axis * jnp.sin(angle))
        value = excess(proposal)
        low, high = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
        following = low + (high - low) * random.uniform(random.fold_in(key, count - 1))
        angle = jnp.where(count == 0, angle, following)
        level = jnp.where(count == 0, value + jnp.log(height), level)
        return proposal, level, (count > 0) & (value > level), angle, low, high, count + 1

    proposal, _, accepted, *_, count = lax.while_loop(
        lambda carry: ~carry[2] & (carry[6] <= _MAX_SHRINKS),
        shrink,
        (z, jnp.zeros(()), jnp.array(False), angle, angle - 2 * jnp.pi, angle, jnp.array(0)),
    )
    return jnp.where(accepted, proposal, z), count


def trust_jumps(key: Array, z: Array, log_density: Density, jumps: Jumps, rounds: int) -> Array:
    """Propose each λ, lapse rate and bias afresh, to cross between "is right" and "is wrong".

    The frame moves θ and the belief along with them, so such a jump is often accepted. Where the two
    modes' places are known, the proposal is the mirror image in the other.
    """
    if not jumps:
        return z
    proposal_key, level_key, turn_key = random.split(key, 3)
    targets, mirrors = map(jnp.array, zip(*jumps * rounds, strict=True))
    count = min(len(targets), _MAX_JUMPS)  # Each costs a whole density, so a crowd takes turns.
    first = random.randint(turn_key, (), 0, len(targets)) if count < len(targets) else 0
    proposals = random.logistic(proposal_key, (count,))
    levels = jnp.log(random.uniform(level_key, (count,)))

    def log_proposal(x: Array) -> Array:
        return -x - 2 * jnp.logaddexp(0.0, -x)

    def jump(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (z, value), at = carry, (first + i) % len(targets)
        old, mirrored = z[targets[at]], mirrors[at] > 0
        new = jnp.where(mirrored, mirrors[at] - old, proposals[i])
        moved = jnp.where((jnp.arange(len(z)) == targets[at]) & (i >= 0), new, z)
        reached = log_density(moved)
        gain = reached - value + jnp.where(mirrored, 0.0, log_proposal(old) - log_proposal(new))
        accepted = (i < 0) | (levels[i] < gain)
        return jnp.where(accepted, moved, z), jnp.where(accepted, reached, value)

    # Turn −1 only finds the density at z, which is then compiled once and not twice.
    return lax.fori_loop(-1, count, jump, (z, jnp.zeros(())))[0]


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
