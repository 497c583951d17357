"""Moving every expert of a crowd at once, given what they have in common.

One Hamiltonian path through all of them is accepted or refused whole, so its steps must shrink as
they grow in number. Here each expert's path is judged by itself, and the cost is linear.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.scipy.special import logit
from jaxtyping import Bool, Float

from ppl_its.inference.fast.crowd_frame import CrowdFrame
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.runtime.loops import when
from ppl_its.samplers.moves import Position, jump_proposal
from ppl_its.samplers.tuning import Tuning, within_modes

# Now and then an expert's softmax is steep, and only short steps are accepted there.
_ACCEPT = 0.985
_GAIN = 10.0  # Dual averaging is made for misses ten times as large as this rate allows.
_PATH = 2.0  # A quarter turn, π/2, would make a Gaussian's draws independent.
_MOST_STEPS = 32
_MAX_ENERGY_ERROR = 1000.0  # Past it a path has diverged, as one of NUTS's has.


class _Point(NamedTuple):
    rows: Float[Array, "J width"]
    density: Float[Array, " J"]
    gradient: Float[Array, "J width"]

    def where(self, condition: Array, other: "_Point") -> "_Point":
        """For each expert, this point if `condition` holds, and else the other."""
        return jax.tree.map(lambda x, y: jnp.where(condition, x.T, y.T).T, self, other)


class _Path(NamedTuple):
    start: _Point
    end: _Point
    momentum: Float[Array, "J width"]  # at the end


class _Jumps(NamedTuple):
    """Turns at which each expert may jump in one entry of their row."""

    entries: Bool[np.ndarray, "turns J width"]
    gaps: Float[np.ndarray, " turns"]
    uniform: Float[Array, "turns 2 J"]  # for the proposal, and for accepting it


class Move(NamedTuple):
    members: "Members"
    gradients: Array
    divergences: Array  # the count of experts whose path diverged


class Members(NamedTuple):
    """The experts' half of a chain."""

    rows: Float[Array, "J width"]
    typical_rows: Float[Array, "J width"]
    tuning: Tuning

    @classmethod
    def split_off(
        cls, key: Array, frame: Frame, evidence: Target
    ) -> tuple[Frame, "Members | None"]:
        """The frame of what a crowd has in common, and its members; or else `frame`, and None."""
        blocks = CrowdFrame.of(frame, evidence)
        if blocks is None:
            return frame, None
        rows = 0.5 * random.normal(key, blocks.rows.shape)
        tuning = Tuning.start(jnp.array(0.15), jnp.ones(rows.size))
        return cast(Frame, blocks), cls(rows, rows, tuning)

    def given(self, frame: Frame) -> Frame:
        """The frame for the chain's other half, with the experts where they now are."""
        return cast(Frame, self._placed(frame))

    def moved(
        self, key: Array, frame: Frame, z: Position, target: Target, index: Array, warmup: Array
    ) -> Move:
        """After any jumps and a path of HMC for each expert, as the chain's transition `index`."""
        blocks = self._placed(frame)
        evidence = cast(Evidence, target)
        momentum_key, key = random.split(key)
        entries, gaps = blocks.row_jumps(evidence)
        count = len(self.rows)
        uniform = random.uniform(key, (3 + 2 * len(gaps), count))
        for_traits, for_errors, level = uniform[:3]
        jumps = _Jumps(entries, gaps, uniform[3:].reshape(len(gaps), 2, count))

        variances = self.tuning.inverse_mass.reshape(self.rows.shape)
        sd = jnp.sqrt(within_modes(variances, entries[gaps > 0].any(0)))
        # A belief that a steep softmax holds fast must not hold β too, so its steps can be tiny.
        is_trait = np.arange(self.rows.shape[1]) < len(blocks.traits)
        jitter = jnp.where(
            is_trait, 1.2 - 0.6 * for_traits[:, None], 1.2 * (1 - for_errors[:, None] ** 2)
        )
        stride = self.tuning.step_size * jitter * sd
        steps = jnp.ceil(_PATH / self.tuning.step_size).clip(2, _MOST_STEPS).astype(int)
        momentum = random.normal(momentum_key, self.rows.shape)
        path = _travel(blocks.row_densities(z, evidence), self.rows, jumps, momentum, stride, steps)

        kinetic_gain = 0.5 * (path.momentum**2 - momentum**2).sum(-1)
        log_ratios = path.end.density - path.start.density - kinetic_gain
        chances = jnp.nan_to_num(jnp.exp(log_ratios.clip(max=0.0)))
        reached = path.end.where(level < chances, path.start)
        has_diverged = ~(log_ratios > -_MAX_ENERGY_ERROR)  # A NaN counts too.
        members = self._at(reached, chances.mean(), index, warmup)
        return Move(members, 1 + len(gaps) + steps, has_diverged.sum())

    def _placed(self, frame: Frame) -> CrowdFrame:
        return replace(cast(CrowdFrame, frame), rows=self.rows, typical_rows=self.typical_rows)

    def _at(self, point: _Point, accepted: Array, index: Array, warmup: Array) -> "Members":
        def tune(old: Tuning) -> Tuning:
            seen = jnp.stack([point.rows, point.gradient, point.rows - self.rows]).reshape(3, -1)
            return old.after(index + 1, warmup, _GAIN * (_ACCEPT - accepted), seen)

        # New typical rows move θ, so only the start of the warm-up may take them.
        typical = jnp.where(index < warmup // 4, point.rows, self.typical_rows)
        return Members(point.rows, typical, when(index < warmup, tune, self.tuning))


def _travel(
    densities: Callable[[Array], Array],
    rows: Float[Array, "J width"],
    jumps: _Jumps,
    momentum: Float[Array, "J width"],
    stride: Float[Array, "J width"],
    steps: Array,
) -> _Path:
    """The jumps, and then a path of leapfrog steps from where they ended.

    A density takes seconds to compile for each place that calls it, so one loop serves the first
    point (turn −1), each jump, and each step of the path.
    """
    num_jumps = len(jumps.gaps)

    def evaluated(rows: Array) -> _Point:
        values, pull_back = jax.vjp(densities, rows)
        (gradient,) = pull_back(jnp.ones_like(values))
        return _Point(rows, values, gradient)

    def evaluated_or_jumped(number: Array, rows: Array, before: _Point) -> _Point:
        is_jump = (number >= 0) & (number < num_jumps)
        at = number.clip(0, num_jumps - 1)
        entries, gap, (fresh, level) = (jnp.asarray(x)[at] for x in jumps)
        is_moved = is_jump & entries
        new, hastings = jump_proposal((is_moved * rows).sum(-1), gap, logit(fresh))
        found = evaluated(jnp.where(is_moved, new[:, None], rows))
        is_accepted = found.density - before.density > hastings + jnp.log(level)
        return found.where(~is_jump | is_accepted, before)

    def turn(number: Array, path: _Path) -> _Path:
        is_step = number >= num_jumps
        momentum = path.momentum + jnp.where(is_step, 0.5 * stride * path.end.gradient, 0.0)
        rows = path.end.rows + is_step * stride * momentum
        end = evaluated_or_jumped(number, rows, path.end) if num_jumps else evaluated(rows)
        momentum += jnp.where(is_step, 0.5 * stride * end.gradient, 0.0)
        return _Path(path.start.where(is_step, end), end, momentum)

    blank = _Point(rows, jnp.zeros(len(rows)), jnp.zeros_like(rows))
    return lax.fori_loop(-1, num_jumps + steps, turn, _Path(blank, blank, momentum))
