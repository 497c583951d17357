"""Markov moves that need no gradient. Each leaves the posterior as it is."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import Bool, Float

from ppl_its.inference.target import Frame, Target
from ppl_its.runtime.fusing import fused

Position: TypeAlias = Float[Array, " size"]  # a frame's z
Density: TypeAlias = Callable[[Position], Array]
_MAX_SHRINKS = 100
_MAX_JUMPS = 40


class _Slice(NamedTuple):
    proposal: Position
    level: Array  # that a proposal's density must exceed
    accepted: Array
    angle: Array  # of the next proposal, between `low` and `high`
    low: Array
    high: Array
    turns: Array


def elliptical_slice(key: Array, z: Position, log_density: Density) -> tuple[Position, Array]:
    """One step of Murray, Adams and MacKay (2010) about N(0, I), and its count of evaluations."""
    key, axis_key, level_key = random.split(key, 3)
    axis = random.normal(axis_key, z.shape)
    height, turn = random.uniform(level_key, (2,))
    angle = 2 * jnp.pi * turn

    # The first turn is at z itself and sets the level, so that the density is compiled only once.
    def shrink(now: _Slice) -> _Slice:
        is_first = now.turns == 0
        proposal = jnp.where(is_first, z, z * jnp.cos(now.angle) + axis * jnp.sin(now.angle))
        excess = log_density(proposal) + 0.5 * (proposal**2).sum()
        low = jnp.where(now.angle < 0, now.angle, now.low)
        high = jnp.where(now.angle < 0, now.high, now.angle)
        following = low + (high - low) * random.uniform(random.fold_in(key, now.turns - 1))
        angle = jnp.where(is_first, now.angle, following)
        level = jnp.where(is_first, excess + jnp.log(height), now.level)
        accepted = ~is_first & (excess > level)
        return _Slice(proposal, level, accepted, angle, low, high, now.turns + 1)

    first = _Slice(
        z, jnp.zeros(()), jnp.array(False), angle, angle - 2 * jnp.pi, angle, jnp.array(0)
    )
    last = lax.while_loop(lambda now: ~now.accepted & (now.turns <= _MAX_SHRINKS), shrink, first)
    return jnp.where(last.accepted, last.proposal, z), last.turns


class Jumper:
    """Proposes each λ, lapse rate and bias afresh, to cross between "is right" and "is wrong".

    The frame moves θ and the belief along with them, so such a jump is often accepted. Where the
    two modes' places are known, the proposal is the mirror image in the other.
    """

    def __init__(
        self, key: Array, frame: Frame, rounds: int, wanted: Bool[Array, " jumps"] | None = None
    ) -> None:
        """`wanted` marks those of the frame's jumps that are to be tried. By default all are."""
        proposal_key, level_key, turn_key = random.split(key, 3)
        jumps = frame.jumps or ((0, None),)  # No turn is taken, but each is traced.
        self._entries = jnp.array([entry for entry, _ in jumps])
        self._gaps = jnp.array([0.0 if gap is None else gap for _, gap in jumps])

        # Each jump costs a density, so the members of a large crowd take turns.
        turns = len(frame.jumps) * rounds
        most = min(turns, _MAX_JUMPS)
        self._first = random.randint(turn_key, (), 0, turns) if turns > most else 0
        self._proposals = random.logistic(proposal_key, (max(1, most),))
        self._levels = jnp.log(random.uniform(level_key, self._proposals.shape))

        self.count: int | Array = most
        self._choices: int | Array = len(jumps)
        self._ranks = None
        if wanted is not None:
            self.count = jnp.minimum(wanted.sum() * rounds, most)
            self._choices = jnp.maximum(wanted.sum(), 1)
            self._ranks = wanted.cumsum()

    def which(self, turn: Array) -> Array:
        """The place among the frame's jumps of this turn's."""
        rank = (self._first + turn) % self._choices
        return rank if self._ranks is None else (self._ranks <= rank).sum()

    def propose(self, turn: Array, z: Position) -> tuple[Position, Array]:
        """A point and the gain in log density that it needs. Outside `range(count)`, z itself."""
        at = self.which(turn)
        entry = self._entries[at]
        new, hastings = jump_proposal(z[entry], self._gaps[at], self._proposals[turn])
        is_jump = (turn >= 0) & (turn < self.count)
        moved = jnp.where((jnp.arange(len(z)) == entry) & is_jump, new, z)
        return moved, self._levels[turn] + hastings


def jump_proposal(old: Array, gap: Array, fresh: Array) -> tuple[Array, Array]:
    """The mirror image, or with no `gap` the `fresh` logistic draw; and the Hastings term."""
    new = jnp.where(gap > 0, gap - old, fresh)
    return new, jnp.where(gap > 0, 0.0, _log_logistic(new) - _log_logistic(old))


def _log_logistic(x: Array) -> Array:
    return -x - 2 * jnp.logaddexp(0.0, -x)


def jump_between_modes(key: Array, z: Position, log_density: Density, frame: Frame) -> Position:
    """One round of the `Jumper`'s proposals."""
    if not frame.jumps:
        return z
    jumper = Jumper(key, frame, 1)

    def jump(turn: Array, carry: tuple[Position, Array]) -> tuple[Position, Array]:
        z, density = carry
        moved, needed = jumper.propose(turn, z)
        reached = log_density(moved)
        accepted = (turn < 0) | (reached - density > needed)
        return jnp.where(accepted, moved, z), jnp.where(accepted, reached, density)

    # Turn −1 only finds the density at z, which is then compiled once and not twice.
    z, _ = lax.fori_loop(-1, jumper.count, jump, (z, jnp.zeros(())))
    return z


def slice_steps(
    key: Array, z: Position, frame: Frame, evidence: Target, steps: int
) -> tuple[Position, Array]:
    """Slice steps, each followed by the frame's jumps; and the slices' count of evaluations."""
    log_density = partial(frame.log_density, evidence=evidence)

    def step(number: Array, carry: tuple[Position, Array]) -> tuple[Position, Array]:
        z, total = carry
        slice_key, jump_key = random.split(random.fold_in(key, number))
        z, count = elliptical_slice(slice_key, z, log_density)
        return jump_between_modes(jump_key, z, log_density, frame), total + count

    return fused(lax.fori_loop, evidence.is_light)(0, steps, step, (z, jnp.array(0)))
