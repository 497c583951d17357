"""NUTS between online decisions, where its chain is carried along."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.splitmix import light_key
from ppl_its.samplers.contract import Info
from ppl_its.samplers.moves import elliptical_slice
from ppl_its.samplers.nuts_transition import NUTSState, default_accept, transition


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
    _WARMUP: ClassVar[int] = 30

    def init(self, key: Array, evidence: Target) -> tuple[NUTSState, Array]:
        frame = evidence.frame()
        chain = NUTSState.untuned(frame, jnp.zeros(frame.size), self.max_tree_depth)
        return chain, jnp.array(self._WARMUP)

    def draw(
        self, key: Array, state: tuple[NUTSState, Array], evidence: Target
    ) -> tuple[Sample, Any, Info]:
        chain, warmup = state
        chain = chain._replace(frame=evidence.frame(chain.frame))
        sample, z, step_size, info = fused(self._run, evidence.is_light)(
            key, chain, warmup, evidence
        )
        return sample, (chain._replace(z=z, step_size=step_size), 0 * warmup), info

    def frame_position(self, state: tuple[NUTSState, Array]) -> tuple[Frame, Array]:
        return state[0].frame, state[0].z

    def _run(self, key: Array, chain: NUTSState, warmup: Array, evidence: Target) -> tuple:
        key, log_density = light_key(key), partial(chain.frame.log_density, evidence=evidence)

        def sweep(left: Array, carry: tuple) -> tuple:
            z, step_size, _ = carry
            slice_key, _, tree_key = random.split(random.fold_in(key, left), 3)
            z = elliptical_slice(slice_key, z, log_density)[0]

            def onward(i: Array, inner: tuple) -> tuple:
                state = chain._replace(z=inner[0], step_size=step_size)
                (z, *_), info = transition(
                    random.fold_in(tree_key, i), state, evidence, self.max_tree_depth, rounds
                )
                return z, {name: total + info[name] for name, total in inner[1].items()}

            z, totals = lax.fori_loop(0, self.transitions, onward, (z, nothing))
            # After the warm-up the gain is so low that the step size barely depends on the draw.
            gain = jnp.where(left < warmup, 0.7, 0.05)
            miss = totals["acceptance_rate"] / self.transitions - target
            return z, (step_size * jnp.exp(gain * miss)).clip(1e-3, 1.5), totals

        # A pooled expert's β and λ have long tails, where longer steps diverge.
        steep = 0.95 if "population" in evidence.inferred else 0.9
        target = self.target_accept or default_accept(chain.frame, evidence, 0.8, steep)
        rounds = 2 if len(chain.frame.jumps) == 1 else 1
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
