"""Moving every expert of a crowd at once, given what they have in common.

One Hamiltonian path through all of them is accepted or refused whole, so its steps must shrink as
they grow in number. Here each expert's path is judged by itself, and the cost is linear.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.scipy.special import logit

from ppl_its.inference.fast.crowd_frame import CrowdFrame
from ppl_its.runtime.loops import when
from ppl_its.samplers.moves import jump_proposal
from ppl_its.samplers.tuning import Tuning, within_modes

# Now and then an expert's softmax is steep, and only short steps are accepted there.
_ACCEPT = 0.985
_GAIN = 10.0  # Dual averaging is made for misses ten times as large as this rate allows.
_PATH = 2.0  # A quarter turn, π/2, would make a Gaussian's draws independent.
_MOST_STEPS = 32


class _Point(NamedTuple):
    rows: Array
    density: Array
    gradient: Array

    def where(self, condition: Array, other: "_Point") -> "_Point":
        """For each expert, this point if `condition` holds, and else the other."""
        return jax.tree.map(lambda x, y: jnp.where(condition, x.T, y.T).T, self, other)


class Members(NamedTuple):
    """The experts' half of a chain."""

    rows: Array
    typical_rows: Array
    tuning: Tuning

    @classmethod
    def start(cls, key: Array, frame: CrowdFrame) -> "Members":
        rows = 0.5 * random.normal(key, frame.rows.shape)
        return cls(rows, rows, Tuning.start(jnp.array(0.15), jnp.ones(rows.size)))

    def given(self, frame: Any) -> Any:
        """The frame for the chain's other half, with the experts where they now are."""
        return replace(frame, rows=self.rows, typical_rows=self.typical_rows)

    def moved(
        self, key: Array, frame: Any, z: Array, evidence: Any, index: Array, warmup: Array
    ) -> tuple["Members", Array]:
        """After any jumps and a path of HMC for each expert; and the count of gradients."""
        frame, (momentum_key, key) = self.given(frame), random.split(key)
        densities, (movable, gaps) = frame.row_densities(z, evidence), frame.row_jumps(evidence)
        jumps, (count, width) = len(gaps), frame.rows.shape
        uniform = random.uniform(key, (3 + 2 * jumps, count))
        variances = self.tuning.inverse_mass.reshape(count, width)
        sd = jnp.sqrt(within_modes(variances, movable[gaps > 0].any(0)))
        steps = jnp.ceil(_PATH / self.tuning.step_size).clip(2, _MOST_STEPS).astype(int)
        # A belief that a steep softmax holds fast must not hold β too, so its steps can be tiny.
        is_trait = np.arange(width) < len(frame.traits)
        jitter = jnp.where(
            is_trait, 1.2 - 0.6 * uniform[0, :, None], 1.2 * (1 - uniform[1, :, None] ** 2)
        )
        stride = self.tuning.step_size * jitter * sd

        def evaluated(rows: Array) -> _Point:
            values, pull_back = jax.vjp(densities, rows)
            return _Point(rows, values, pull_back(jnp.ones_like(values))[0])

        # A density takes seconds to compile for each place that calls it, so one loop serves the
        # first point (turn −1), each jump, and each step of the path.
        def turn(number: Array, carry: tuple) -> tuple:
            (start, end, momentum), is_path = carry, number >= jumps
            momentum += jnp.where(is_path, 0.5 * stride * end.gradient, 0.0)
            rows = end.rows + is_path * stride * momentum
            if not jumps:
                end = evaluated(rows)
            else:
                at, is_jump = number.clip(0, jumps - 1), (number >= 0) & ~is_path
                is_moved = is_jump & jnp.asarray(movable)[at]
                new, hastings = jump_proposal(
                    (is_moved * rows).sum(-1), jnp.asarray(gaps)[at], logit(uniform[3 + 2 * at])
                )
                found = evaluated(jnp.where(is_moved, new[:, None], rows))
                needed = hastings + jnp.log(uniform[4 + 2 * at])
                end = found.where(~is_jump | (found.density - end.density > needed), end)
            momentum += jnp.where(is_path, 0.5 * stride * end.gradient, 0.0)
            return start.where(is_path, end), end, momentum

        momentum = random.normal(momentum_key, frame.rows.shape)
        blank = _Point(frame.rows, jnp.zeros(count), jnp.zeros_like(frame.rows))
        start, end, last = lax.fori_loop(-1, jumps + steps, turn, (blank, blank, momentum))
        gain = end.density - start.density - 0.5 * (last**2 - momentum**2).sum(-1)
        chances = jnp.nan_to_num(jnp.exp(gain.clip(max=0.0)))
        rows, _, gradient = end.where(uniform[2] < chances, start)

        def tune(old: Tuning) -> Tuning:
            seen = jnp.stack([rows, gradient, rows - frame.rows]).reshape(3, -1)
            return old.after(index + 1, warmup, _GAIN * (_ACCEPT - chances.mean()), seen)

        # New typical rows move θ, so only the start of the warm-up may take them.
        typical = jnp.where(index < warmup // 4, rows, self.typical_rows)
        return Members(rows, typical, when(index < warmup, tune, self.tuning)), 1 + jumps + steps
