"""Markov moves that need no gradient. Each leaves the posterior as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import apply, covariance_root, product, solve, transpose

Density = Callable[[Array], Array]
_MAX_SHRINKS = 100
_MAX_JUMPS = 40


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


class Jumper:
    """Proposes each λ, lapse rate and bias afresh, to cross between "is right" and "is wrong".

    The frame moves θ and the belief along with them, so such a jump is often accepted. Where the
    two modes' places are known, the proposal is the mirror image in the other.
    """

    def __init__(self, key: Array, frame: Frame, rounds: int, wanted: Array | None = None) -> None:
        """`wanted` marks those of the frame's jumps that are to be tried. By default all are."""
        proposal_key, level_key, turn_key = random.split(key, 3)
        entries = [(at, 0.0 if gap is None else gap) for at, gap in frame.jumps] or [(0, 0.0)]
        self._targets, self._mirrors = map(jnp.array, zip(*entries, strict=True))
        self._ranks = None if wanted is None else wanted.cumsum()
        self._choices: Any = len(entries) if wanted is None else jnp.maximum(wanted.sum(), 1)
        # Each jump costs a density, so the members of a large crowd take turns.
        most = min(len(frame.jumps) * rounds, _MAX_JUMPS)
        self.count = most if wanted is None else jnp.minimum(wanted.sum() * rounds, most)
        takes_turns = len(entries) * rounds > _MAX_JUMPS
        self._first = random.randint(turn_key, (), 0, len(entries) * rounds) if takes_turns else 0
        self._proposals = random.logistic(proposal_key, (max(1, most),))
        self._levels = jnp.log(random.uniform(level_key, self._proposals.shape))

    def which(self, turn: Array) -> Array:
        """The place among the frame's jumps of this turn's."""
        rank = (self._first + turn) % self._choices
        return rank if self._ranks is None else (self._ranks <= rank).sum()

    def propose(self, turn: Array, z: Array) -> tuple[Array, Array]:
        """A point and the gain in log density that it needs. Outside `range(count)`, z itself."""
        at, jumps = self.which(turn), (turn >= 0) & (turn < self.count)
        new, hastings = jump_proposal(
            z[self._targets[at]], self._mirrors[at], self._proposals[turn]
        )
        moved = jnp.where((jnp.arange(len(z)) == self._targets[at]) & jumps, new, z)
        return moved, self._levels[turn] + hastings


def jump_proposal(old: Array, gap: Array, fresh: Array) -> tuple[Array, Array]:
    """The mirror image, or with no `gap` the `fresh` logistic draw; and the Hastings term."""
    new = jnp.where(gap > 0, gap - old, fresh)
    return new, jnp.where(gap > 0, 0.0, _log_logistic(new) - _log_logistic(old))


def _log_logistic(x: Array) -> Array:
    return -x - 2 * jnp.logaddexp(0.0, -x)


def jump_between_modes(key: Array, z: Array, log_density: Density, frame: Frame) -> Array:
    """One round of the `Jumper`'s proposals."""
    if not frame.jumps:
        return z
    jumper = Jumper(key, frame, 1)

    def jump(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        moved, needed = jumper.propose(turn, carry[0])
        reached = log_density(moved)
        accepted = (turn < 0) | (reached - carry[1] > needed)
        return jnp.where(accepted, moved, carry[0]), jnp.where(accepted, reached, carry[1])

    # Turn −1 only finds the density at z, which is then compiled once and not twice.
    return lax.fori_loop(-1, jumper.count, jump, (z, jnp.zeros(())))[0]


def slice_steps(
    key: Array, z: Array, frame: Frame, evidence: Target, steps: int
) -> tuple[Array, Array]:
    """Slice steps, each followed by the frame's jumps; and the slices' count of evaluations."""
    log_density = partial(frame.log_density, evidence=evidence)

    def step(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        slice_key, jump_key = random.split(random.fold_in(key, i))
        z, count = elliptical_slice(slice_key, carry[0], log_density)
        return jump_between_modes(jump_key, z, log_density, frame), carry[1] + count

    return fused(lax.fori_loop, evidence.is_light)(0, steps, step, (z, jnp.array(0)))


def redraw_theta(key: Array, sample: Sample, evidence: Evidence) -> Array:
    """A fresh θ given the beliefs, at fixed parameters. The choices bear on θ only through them.

    θ stays as it is where it is not Gaussian given the beliefs, or is one of them.
    """
    factor, scale = evidence.conditional(), evidence.error_scale(evidence.fixed)
    if factor.rewards is not None:
        return sample["theta"]
    whitener = (
        dense(evidence.model.belief_whitener) / jnp.where(scale > 0, scale, 1.0)[:, None, None]
    )
    precisions = product(transpose(whitener), whitener)
    root = covariance_root(factor.precision + precisions.sum(0))
    gradient = apply(precisions, sample["belief"] - factor.centre.theta[None, :]).sum(0)
    noise = apply(root, random.normal(key, gradient.shape))
    fresh = factor.centre.theta + solve(root, gradient) + noise
    return jnp.where((scale > 0).all(), fresh, sample["theta"])
