"""NumPyro's No-U-Turn sampler, run in the evidence's frame.

This calls NumPyro's tree builder and warm-up directly. Its `hmc` kernel keeps the last energy and
gradient, with which a chain freezes as soon as the data change, and `MCMC` compiles on every run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from numpyro.infer import hmc_util

from ppl_its.errors import InputError
from ppl_its.inference.evidence import Sample
from ppl_its.inference.frames import FixedFrame, Frame
from ppl_its.inference.samplers.contract import Info
from ppl_its.inference.samplers.moves import elliptical_slice, redraw_theta, trust_jumps
from ppl_its.problem import checks
from ppl_its.runtime.compiling import fused

_JUMPS = 30


class State(NamedTuple):
    frame: Frame
    z: Array
    step_size: Array
    inverse_mass: Array
    max_depth: Array


@dataclass(frozen=True, kw_only=True)
class NUTS:
    """The default sampler, and the reference for the others.

    Args:
        num_warmup: transitions that tune the step size and, if needed, a diagonal mass matrix.
        target_accept: the acceptance rate to tune for; higher gives fewer divergences. Where only θ
            and the beliefs are unknown, the default is 0.75 to 0.98 as an expert gets greedier.
            Otherwise it is 0.99 for a small problem, whose steps cost little, and else 0.95.
        max_tree_depth: a transition takes at most 2 to this power gradients.
        transitions: transitions for each online decision, where the chain is carried along, and
            for each draw where a λ is inferred, whose two modes slow the chain. There a small
            problem takes twice as many.
    """

    num_warmup: int = 500
    target_accept: float | None = None
    max_tree_depth: int = 10
    transitions: int = 2
    name: ClassVar[str] = "nuts"
    approximate: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("num_warmup", "max_tree_depth", "transitions"):
            checks.integer(getattr(self, name), name)
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise InputError(f"target_accept must lie between 0 and 1, not {self.target_accept}")

    def init(self, key: Array, evidence: Any) -> State:
        frame, deepest = evidence.frame(), jnp.array(self.max_tree_depth)
        # That frame is already whitened better than a mass matrix from a short warm-up could be.
        whitened, careful = isinstance(frame, FixedFrame), 0.99 if evidence.is_small else 0.95

        def warm_up(key: Array, frame: Frame, evidence: Any) -> State:
            start, adapt = hmc_util.warmup_adapter(
                self.num_warmup,
                adapt_mass_matrix=not whitened,
                target_accept_prob=self.target_accept or _target(frame, evidence, 0.75, careful),
            )

            def log_density(z: Array) -> Array:
                return frame.log_density(z, evidence)

            def step(carry: tuple, inputs: tuple) -> tuple:
                (z, tuning), (index, key) = carry, inputs
                state = State(frame, z, tuning.step_size, _within_modes(frame, tuning), deepest)
                z, info = self._step(key, state, evidence)
                return (z, adapt(index, info["acceptance_rate"], (z,), tuning)), info["tree_depth"]

            start_key, tuning_key, key = random.split(key, 3)
            # Chains must start apart for R-hat to mean anything, yet never beyond a wall.
            z = lax.fori_loop(
                0,
                10,
                lambda i, z: elliptical_slice(random.fold_in(start_key, i), z, log_density)[0],
                jnp.zeros(frame.size),
            )
            tuning = start((z,), tuning_key, jnp.array(0.5), mass_matrix_size=frame.size)
            inputs = jnp.arange(self.num_warmup), random.split(key, self.num_warmup)
            depths: Array
            (z, tuning), depths = lax.scan(step, (z, tuning), inputs)
            # In a whitened frame, a doubling past the usual depth mostly retraces the path.
            usual = depths[self.num_warmup // 2 :].mean().astype(int)
            depth = usual.clip(min(3, self.max_tree_depth)) if whitened else deepest
            return State(frame, z, tuning.step_size, _within_modes(frame, tuning), depth)

        return fused(warm_up, evidence.is_light)(key, frame, evidence)

    def draw(self, key: Array, state: State, evidence: Any) -> tuple[Sample, State, Info]:
        state = state._replace(frame=evidence.frame(state.frame))
        key, theta_key = random.split(key)
        advance = self._steps if state.frame.jumps else self._step
        z, info = fused(advance, evidence.is_light)(key, state, evidence)
        sample = state.frame.sample(z, evidence)
        if isinstance(state.frame, FixedFrame) and evidence.is_small:
            sample["theta"] = redraw_theta(theta_key, sample, evidence)
        return sample, state._replace(z=z), info

    def online(self) -> "CarriedNUTS":
        depth = min(self.max_tree_depth, 7)
        return CarriedNUTS(self.transitions, self.target_accept, depth)

    def diagnose(self, stats: Mapping[str, np.ndarray]) -> list[str]:
        share = (stats["n_steps"] >= 2**self.max_tree_depth - 1).mean()
        if share < 0.2:
            return []
        return [
            f"{share:.0%} of NUTS's paths were cut short at max_tree_depth, so it explored slowly. "
            "If an expert is almost greedy, use sampler='elliptical'; else raise max_tree_depth."
        ]

    def _step(self, key: Array, state: State, evidence: Any) -> tuple[Array, Info]:
        jump_key, key = random.split(key)
        # Five rounds do all that jumps can between two transitions; a crowd cannot afford them.
        rounds = min(5, 1 + _JUMPS // max(1, len(state.frame.jumps)))
        state = state._replace(z=_jump(jump_key, state, evidence, rounds))
        return _transition(key, state, evidence, self.max_tree_depth)

    def _steps(self, key: Array, state: State, evidence: Any) -> tuple[Array, Info]:
        """The statistics are the last transition's, but a divergence in any of them counts."""

        def step(z: Array, key: Array) -> tuple[Array, Info]:
            return self._step(key, state._replace(z=z), evidence)

        infos: Info
        count = self.transitions * (2 if evidence.is_small else 1)
        z, infos = lax.scan(step, state.z, random.split(key, count))
        last = {name: x[-1] for name, x in infos.items()}
        return z, last | {"diverging": infos["diverging"].any()}


@dataclass(frozen=True)
class CarriedNUTS:
    """NUTS for a posterior that changes a little before every draw.

    The frame follows the posterior and takes the chain with it. Each draw begins with a slice step,
    which always moves, even from beyond a wall, and ends by nudging the step size.
    """

    transitions: int
    target_accept: float | None
    max_tree_depth: int
    name: ClassVar[str] = "nuts"
    approximate: ClassVar[bool] = False
    _WARMUP: ClassVar[int] = 30

    def init(self, key: Array, evidence: Any) -> tuple[State, Array]:
        frame = evidence.frame()
        state = State(
            frame,
            jnp.zeros(frame.size),
            jnp.array(0.5),
            jnp.ones(frame.size),
            jnp.array(self.max_tree_depth),
        )
        # The first draw does the warm-up, so that NUTS is compiled once and not twice.
        return state, jnp.array(self._WARMUP)

    def draw(
        self, key: Array, state: tuple[State, Array], evidence: Any
    ) -> tuple[Sample, Any, Info]:
        chain, warmup = state
        chain = chain._replace(frame=evidence.frame(chain.frame))
        sample, z, step_size, info = fused(self._run, evidence.is_light)(
            key, chain, warmup, evidence
        )
        return sample, (chain._replace(z=z, step_size=step_size), 0 * warmup), info

    def _run(self, key: Array, chain: State, warmup: Array, evidence: Any) -> tuple:
        def log_density(z: Array) -> Array:
            return chain.frame.log_density(z, evidence)

        def sweep(left: Array, carry: tuple) -> tuple:
            z, step_size, _ = carry
            slice_key, jump_key, tree_key = random.split(random.fold_in(key, left), 3)
            z = elliptical_slice(slice_key, z, log_density)[0]

            def transition(i: Array, inner: tuple) -> tuple:
                state = chain._replace(z=inner[0], step_size=step_size)
                state = state._replace(z=_jump(random.fold_in(jump_key, i), state, evidence, 2))
                z, info = _transition(
                    random.fold_in(tree_key, i), state, evidence, self.max_tree_depth
                )
                return z, {name: total + info[name] for name, total in inner[1].items()}

            z, totals = lax.fori_loop(0, self.transitions, transition, (z, nothing))
            # After the warm-up the gain is so low that the step size barely depends on the draw.
            gain = jnp.where(left < warmup, 0.7, 0.05)
            miss = totals["acceptance_rate"] / self.transitions - target
            return z, (step_size * jnp.exp(gain * miss)).clip(1e-3, 1.5), totals

        target = self.target_accept or _target(chain.frame, evidence, 0.8, 0.8)
        nothing = {name: jnp.zeros(()) for name in ("acceptance_rate", "diverging", "n_steps")}
        z, step_size, totals = lax.fori_loop(
            0, warmup + 1, sweep, (chain.z, chain.step_size, nothing)
        )
        info = {
            "diverging": totals["diverging"] > 0,
            "n_steps": totals["n_steps"],
            "stuck": jnp.all(z == chain.z),
        }
        return chain.frame.sample(z, evidence), z, step_size, info


def _target(frame: Frame, evidence: Any, gentle: float, otherwise: float) -> Array | float:
    """The default acceptance rate. The steeper a known softmax, the shorter a step must be."""
    if not isinstance(frame, FixedFrame):
        return otherwise
    greediness = evidence.greediness().max(initial=0.0)
    # The rate starts to rise at a decisiveness of 7, and is 0.92 at 15 and 0.95 at 30.
    return 0.98 - (0.98 - gentle) * (0.055 / jnp.maximum(greediness, 0.055))


def _within_modes(frame: Frame, tuning: Any) -> Array:
    """The tuned variances. Across two distant modes they would be far larger than in either."""
    split = np.isin(range(frame.size), [entry for entry, gap in frame.jumps if gap])
    return jnp.minimum(tuning.inverse_mass_matrix, np.where(split, 0.3, np.inf))


def _jump(key: Array, state: State, evidence: Any, rounds: int) -> Array:
    frame = state.frame
    return trust_jumps(key, state.z, lambda z: frame.log_density(z, evidence), frame.jumps, rounds)


def _transition(key: Array, state: State, evidence: Any, max_tree_depth: int) -> tuple[Array, Info]:
    """One NUTS transition, from an energy and a gradient computed on the evidence as it is now."""
    kinetic = hmc_util.euclidean_kinetic_energy
    start, leapfrog = hmc_util.velocity_verlet(
        lambda z: -state.frame.log_density(z, evidence), kinetic
    )
    momentum_key, tree_key = random.split(key)
    momentum = random.normal(momentum_key, state.z.shape) * lax.rsqrt(state.inverse_mass)
    tree = hmc_util.build_tree(
        leapfrog,
        kinetic,
        start(state.z, momentum),
        state.inverse_mass,
        state.step_size,
        tree_key,
        max_tree_depth=(state.max_depth, max_tree_depth),
    )
    return tree.z_proposal, {
        "diverging": tree.diverging,
        "n_steps": tree.num_proposals,
        "tree_depth": tree.depth,
        "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
        "step_size": state.step_size,
        "energy": tree.z_proposal_energy,
        "lp": -tree.z_proposal_pe,
    }
