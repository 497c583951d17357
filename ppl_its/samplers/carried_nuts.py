"""NUTS between online decisions, where its chain is carried along."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.seeds import light_key
from ppl_its.samplers.contract import Info
from ppl_its.samplers.leapfrog import MAX_HALVINGS
from ppl_its.samplers.moves import Position, elliptical_slice
from ppl_its.samplers.nuts_transition import NUTSState, default_accept, transition

_WARMUP = 30  # sweeps, which the first draw makes
# Pooled experts need short steps. In a frame past this size each of those is dear too, and a usual
# draw would take seconds. There a draw is half the transitions, with paths of at most this depth.
_DEAR_FRAME = 1500
_DEAR_DEPTH = 5
_DEAR_WARMUP = 12
# The chain and the sweeps of warm-up still to make. Saved agents have it as a plain tuple.
_State: TypeAlias = tuple[NUTSState, Array]


class _Sweep(NamedTuple):
    z: Position
    step_size: Array
    totals: Info  # over its transitions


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
    takes_padding: ClassVar[bool] = True
    starts_quickly: ClassVar[bool] = True

    def init(self, key: Array, evidence: Target) -> _State:
        frame = evidence.frame()
        chain = NUTSState.untuned(frame, jnp.zeros(frame.size), self.max_tree_depth)
        return chain, jnp.array(_DEAR_WARMUP if _is_dear(frame, evidence) else _WARMUP)

    def draw(self, key: Array, state: _State, evidence: Target) -> tuple[Sample, _State, Info]:
        chain, warmup = state
        chain = chain._replace(frame=evidence.frame(chain.frame))
        sampler, start = self, chain
        if _is_dear(chain.frame, evidence):
            sampler = replace(self, transitions=max(1, self.transitions // 2))
            start = chain._replace(max_depth=jnp.minimum(chain.max_depth, _DEAR_DEPTH))
        run = fused(sampler._run, evidence.is_light)
        sample, z, step_size, info = run(key, start, warmup, evidence)
        return sample, (chain._replace(z=z, step_size=step_size), 0 * warmup), info

    def frame_position(self, state: _State) -> tuple[Frame, Position]:
        chain, _ = state
        return chain.frame, chain.z

    def _run(
        self, key: Array, chain: NUTSState, warmup: Array, evidence: Target
    ) -> tuple[Sample, Position, Array, Info]:
        """Any warm-up, and then the one sweep of this draw."""
        key = light_key(key)
        # A pooled expert's β and λ have long tails, where longer steps diverge.
        steep = 0.95 if "population" in evidence.inferred else 0.9
        aim = self.target_accept or default_accept(chain.frame, evidence, 0.8, steep)

        def tuned_sweep(number: Array, now: _Sweep) -> _Sweep:
            start = chain._replace(z=now.z, step_size=now.step_size)
            # As in a fit, the warm-up tunes the step size by how whole steps fare.
            halvings = jnp.where(number < warmup, 0, MAX_HALVINGS)
            z, totals = self._sweep(random.fold_in(key, number), start, evidence, halvings)
            # After the warm-up the gain is so low that the step size barely depends on the draw.
            gain = jnp.where(number < warmup, 0.7, 0.05)
            miss = totals["acceptance_rate"] / self.transitions - aim
            return _Sweep(z, (now.step_size * jnp.exp(gain * miss)).clip(1e-3, 1.5), totals)

        first = _Sweep(chain.z, chain.step_size, _no_totals())
        last = lax.fori_loop(0, warmup + 1, tuned_sweep, first)
        info = {
            "diverging": last.totals["diverging"] > 0,
            "n_steps": last.totals["n_steps"],
            "stuck": jnp.all(last.z == chain.z),
        }
        return chain.frame.sample(last.z, evidence), last.z, last.step_size, info

    def _sweep(
        self, key: Array, chain: NUTSState, evidence: Target, halvings: Array
    ) -> tuple[Position, Info]:
        """A slice step and then the transitions, with the sums of their statistics."""
        slice_key, _, tree_key = random.split(key, 3)
        rounds = 2 if len(chain.frame.jumps) == 1 else 1
        # Only an inferred parameter makes a narrow place that the step size cannot allow for.
        most = None if chain.frame.is_log_concave else halvings

        def onward(number: Array, carry: tuple[Position, Info]) -> tuple[Position, Info]:
            z, totals = carry
            own_key = random.fold_in(tree_key, number)
            start = chain._replace(z=z)
            end = transition(
                own_key, start, evidence, self.max_tree_depth, rounds, max_halvings=most
            )
            return end.z, {name: total + end.info[name] for name, total in totals.items()}

        log_density = partial(chain.frame.log_density, evidence=evidence)
        z, _ = elliptical_slice(slice_key, chain.z, log_density)
        return lax.fori_loop(0, self.transitions, onward, (z, _no_totals()))


def _is_dear(frame: Frame, evidence: Target) -> bool:
    return frame.size > _DEAR_FRAME and "population" in evidence.inferred and not evidence.is_light


def _no_totals() -> Info:
    return {name: jnp.zeros(()) for name in ("acceptance_rate", "diverging", "n_steps")}
