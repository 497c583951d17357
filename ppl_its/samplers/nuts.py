"""The No-U-Turn sampler in a fit: its settings, its warm-up and its draws."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jaxtyping import Bool

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.loops import when
from ppl_its.runtime.seeds import light_key
from ppl_its.samplers.carried_nuts import CarriedNUTS
from ppl_its.samplers.conjugate import redraw_theta
from ppl_its.samplers.contract import Info, Stats
from ppl_its.samplers.crowd import Members
from ppl_its.samplers.leapfrog import MAX_HALVINGS, Potential
from ppl_its.samplers.moves import Position, elliptical_slice
from ppl_its.samplers.nuts_transition import (
    NUTSState,
    Transition,
    default_accept,
    no_info,
    transition,
)
from ppl_its.samplers.tuning import Tuning, within_modes

_JUMPS = 12  # between two transitions, about
_SELDOM = 0.1
# The largest frame whose transitions cost less than checking their draws does.
_SMALL_FRAME = 200
# With more entries than this in a belief, its β and λ drift too slowly for a warm-up to see it.
_LONG_BELIEF = 32
_SUMMED = ("n_steps", "shrinks", "one_way", "divergences", "expert_divergences")


class _Chain(NamedTuple):
    """All that a transition can change. The first draw does the warm-up, to compile NUTS once."""

    z: Position
    potential: Potential
    crowd: Members | None  # the experts, where they move by themselves and are no part of z
    tuning: Tuning
    max_depth: Array
    warmup: Array  # its transitions, or 0 once it is over
    depths: Array  # the sum of the trees' depths in its second half
    transitions: AnyArray  # for each draw
    has_jumped: Bool[Array, " jumps"]


class _State(NamedTuple):
    frame: Frame
    chain: _Chain


class _Draw(NamedTuple):
    """A draw in the making."""

    done: Array  # transitions, with those of any warm-up
    chain: _Chain
    info: Info


@dataclass(frozen=True, kw_only=True)
class NUTS:
    """The No-U-Turn sampler on Eq. 3.1, which is the default and the reference for the others.

    A step that is too long for a narrow part of the posterior is split into up to 32.

    In some crowds it moves only what the experts have in common, and takes turns with a path of
    HMC for each expert. docs/frames.md says which, and why.

    Args:
        num_warmup: transitions that tune the step size and, if needed, a diagonal mass matrix. By
            default 200, or 500 for a whole model, a `value` of your own or `fast=False`.
        target_accept: the acceptance rate to tune for; higher gives fewer divergences. Where only θ
            and the beliefs are unknown, the default is 0.75 to 0.98 as an expert gets greedier.
            Otherwise it is 0.8, or 0.9 with a part or a model of your own. A carried chain aims at
            0.9, or 0.95 for pooled experts.
        max_tree_depth: a transition takes at most 2 to this power gradients.
        transitions: transitions for each online decision, where the chain is carried along, and
            for each draw of a small problem where more than θ and the beliefs is unknown. Any other
            takes half as many, or if it mixes slowly, up to twice as many.
    """

    num_warmup: int | None = None
    target_accept: float | None = None
    max_tree_depth: int = 10
    transitions: int = 2
    name: ClassVar[str] = "nuts"
    approximate: ClassVar[bool] = False
    takes_padding: ClassVar[bool] = True
    starts_quickly: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.integer(self.max_tree_depth, "max_tree_depth")
        checks.integer(self.transitions, "transitions")
        if self.num_warmup is not None:
            checks.integer(self.num_warmup, "num_warmup")
        if self.target_accept is not None:
            checks.share(self.target_accept, "target_accept", strictly=True)

    def init(self, key: Array, evidence: Target) -> _State:
        key = light_key(key)
        whole = evidence.frame()
        frame, crowd = Members.split_off(random.fold_in(key, 1), whole, evidence)
        chain = _Chain(
            z=_scattered(key, whole, frame.size, evidence),
            potential=Potential.unknown(frame.size),
            crowd=crowd,
            tuning=Tuning.start(jnp.array(0.5), jnp.ones(frame.size)),
            max_depth=jnp.array(self.max_tree_depth),
            warmup=jnp.array(self.num_warmup or (200 if _is_tailored(whole) else 500)),
            depths=jnp.array(0),
            transitions=jnp.array(_Transitions(self, frame, evidence, crowd).least_transitions),
            has_jumped=jnp.zeros(len(frame.jumps), bool),
        )
        return _State(frame, chain)

    def draw(self, key: Array, state: _State, evidence: Target) -> tuple[Sample, _State, Info]:
        frame, chain = state
        key, theta_key = random.split(light_key(key))
        if chain.crowd is None:
            frame = evidence.frame(frame)
        if frame is not state.frame:  # The data may have changed.
            chain = chain._replace(potential=Potential.unknown(frame.size))
        kernel = _Transitions(self, frame, evidence, chain.crowd)
        sample, chain, info = fused(kernel.draw, evidence.is_light)(key, chain)
        if frame.is_log_concave and evidence.is_small:
            sample["theta"] = redraw_theta(theta_key, sample, evidence)
        return sample, _State(frame, chain), info

    def summarise(self, stats: Stats) -> dict[str, float]:
        return {"step_size_shrinks": float(stats["shrinks"].sum())}

    def online(self) -> CarriedNUTS:
        return CarriedNUTS(self.transitions, self.target_accept, min(self.max_tree_depth, 7))

    def diagnose(self, stats: Stats) -> list[str]:
        share = (stats["tree_depth"] >= self.max_tree_depth).mean()
        if share < 0.2:
            return []
        return [
            f"{share:.0%} of NUTS's draws had a path cut short at max_tree_depth, so it explored "
            "slowly. If an expert is almost greedy, use sampler='elliptical'; else raise "
            "max_tree_depth."
        ]


def _is_tailored(frame: Frame) -> bool:
    """Whether it was made for the model, and so removes its funnels. Any other is linear."""
    return frame.is_structured or frame.is_learned


def _scattered(key: Array, frame: Frame, size: int, evidence: Target) -> Position:
    """A chain's start. Chains must start apart for R-hat to mean anything, yet not beyond a wall.

    Slice steps see to both. They would take seconds to compile in a frame with parameters, which
    gets a random point instead, nearer to its centre as an expert is greedier.
    """
    if frame.is_structured and not frame.is_log_concave:
        gentleness = 1 - evidence.greediness(evidence.typical).max(initial=0.0)
        return 0.7 * gentleness**4 * random.normal(key, (size,))
    if frame.is_learned:
        return random.normal(key, (size,))
    log_density = partial(frame.log_density, evidence=evidence)

    def step(number: Array, z: Position) -> Position:
        z, _ = elliptical_slice(random.fold_in(key, number), z, log_density)
        return z

    return fused(lax.fori_loop, evidence.is_light)(0, 10, step, jnp.zeros(size))


class _Transitions:
    """NUTS's transitions on one posterior, and the choices that follow from its size and kind."""

    def __init__(
        self, settings: NUTS, frame: Frame, evidence: Target, crowd: Members | None
    ) -> None:
        self.settings = settings
        self.frame = frame
        self.evidence = evidence
        self.is_block = crowd is not None  # Then z is only what the experts have in common.
        self.is_cheap = evidence.is_light and frame.size <= _SMALL_FRAME and not self.is_block
        self.has_cheap_jumps = evidence.is_light and bool(frame.jumps)
        # No frame removes those of a user's code.
        self.may_have_funnels = evidence.model.has_parts or evidence.is_whole

    @property
    def least_transitions(self) -> int:
        """For each draw. The warm-up may find that more are needed."""
        usual = self.settings.transitions
        if self.has_cheap_jumps and self.evidence.dim > _LONG_BELIEF:
            return 2 * usual
        if self.is_cheap and not self.frame.is_log_concave:
            return usual
        # Across tasks, a guesser's record has a long tail, which a warm-up seldom visits.
        if not self.is_block and self.frame.is_learned and self.evidence.is_light:
            return usual
        return max(1, usual // 2)

    def _aim(self) -> Array | float:
        """The acceptance rate to tune for."""
        if self.settings.target_accept is not None:
            return self.settings.target_accept
        if self.may_have_funnels:
            return 0.9
        return default_accept(self.frame, self.evidence, 0.75, 0.8)

    def draw(self, key: Array, chain: _Chain) -> tuple[Sample, _Chain, Info]:
        """Any warm-up, and then the transitions of one draw."""
        aim = self._aim()
        warmup = chain.warmup

        def step(now: _Draw) -> _Draw:
            chain, end = self._transition(random.fold_in(key, now.done), now.chain, now.done)
            chain = self._adapted(chain, end, now.done, aim)
            chain = chain._replace(z=end.z, potential=end.potential)
            return _Draw(now.done + 1, chain, _tallied(now.info, end.info, now.done - warmup + 1))

        first = _Draw(jnp.array(0), chain, self._no_info())
        last = lax.while_loop(lambda now: now.done < warmup + now.chain.transitions, step, first)
        chain = last.chain._replace(warmup=0 * warmup)
        return self._frame_of(chain).sample(chain.z, self.evidence), chain, last.info

    def _transition(self, key: Array, chain: _Chain, index: Array) -> tuple[_Chain, Transition]:
        """The chain once any crowd has moved, and a transition of its z."""
        tree_key, own_key = random.split(key)
        jitter, chance = random.uniform(own_key, (2,))
        # A path that ends a whole turn from its start shows no U-turn, and goes round again.
        step_size = chain.tuning.step_size * (0.85 + 0.3 * jitter)
        known: Potential | None = chain.potential
        move = None
        if chain.crowd is not None:
            crowd_key = random.fold_in(own_key, 1)
            move = chain.crowd.moved(
                crowd_key, self.frame, chain.z, self.evidence, index, chain.warmup
            )
            chain = chain._replace(crowd=move.members)
            known = None

        wanted = None
        if self.frame.jumps and not self.evidence.is_light:
            # Where a density is dear, a jump that has never been accepted is seldom tried.
            wanted = chain.has_jumped | (index < chain.warmup // 2) | (chance < _SELDOM)
        # Five rounds do all that jumps can between two transitions; a crowd cannot afford them.
        rounds = min(5, 1 + _JUMPS // max(1, len(self.frame.jumps)))
        inverse_mass = self._inverse_mass(chain.tuning)
        state = NUTSState(self._frame_of(chain), chain.z, step_size, inverse_mass, chain.max_depth)
        # The warm-up tunes the step size by how whole steps fare.
        halvings = jnp.where(index < chain.warmup, 0, MAX_HALVINGS)
        deepest = self.settings.max_tree_depth
        end = transition(tree_key, state, self.evidence, deepest, rounds, known, wanted, halvings)

        info = end.info | {"divergences": end.info["diverging"].astype(int)}
        if move is not None:
            info["n_steps"] += move.gradients
            info["expert_divergences"] = move.divergences
        return chain, end._replace(info=info)

    def _adapted(self, chain: _Chain, end: Transition, index: Array, aim: Array | float) -> _Chain:
        """With what the transition from its z to `end` teaches. Only a warm-up tunes anything."""
        warmup = chain.warmup
        is_last = index == warmup - 1

        def tune(old: Tuning) -> Tuning:
            seen = jnp.stack([end.z, end.potential.gradient, end.z - chain.z])
            miss = aim - end.info["acceptance_rate"]
            new = old.after(index + 1, warmup, miss, seen, is_block=self.is_block)
            if self.frame.is_log_concave:  # It is whitened better than a short warm-up could do.
                return new._replace(inverse_mass=old.inverse_mass)
            return new

        chain = chain._replace(
            tuning=when(index < warmup, tune, chain.tuning),
            has_jumped=chain.has_jumped | (end.jumped & (index >= warmup // 4)),
        )
        if self.frame.is_log_concave:  # There, a doubling past the usual depth retraces the path.
            is_late = (index >= warmup // 2) & (index < warmup)
            depths = chain.depths + is_late * end.info["tree_depth"]
            usual = depths // jnp.maximum(warmup - warmup // 2, 1)
            usual = usual.clip(min(3, self.settings.max_tree_depth))
            max_depth = jnp.where(is_last, usual, chain.max_depth)
            chain = chain._replace(depths=depths, max_depth=max_depth)
        transitions = when(is_last, lambda _: self._enough_transitions(chain), chain.transitions)
        return chain._replace(transitions=transitions)

    def _enough_transitions(self, chain: _Chain) -> Array:
        """For each draw, by the autocorrelations that the warm-up saw."""
        # At 0.7 between draws, 4000 of them just suffice for R-hat. So where there may be a second
        # mode, which a warm-up can miss, a chain does better if it can afford to.
        correlation = 0.5 if self.is_cheap or self.has_cheap_jumps else 0.7
        if self.may_have_funnels:  # Else a chain would pass its checks only by missing the neck.
            correlation = 0.3
        count = jnp.maximum(chain.transitions, chain.tuning.transitions_for(correlation))
        if chain.crowd is not None:
            count = jnp.maximum(count, chain.crowd.tuning.transitions_for(correlation))
        return count.clip(max=2 * self.settings.transitions)

    def _inverse_mass(self, tuning: Tuning) -> Array:
        split = [entry for entry, gap in self.frame.jumps if gap is not None]
        variances = within_modes(tuning.inverse_mass, np.isin(range(self.frame.size), split))
        return variances if self.is_block else variances * self.frame.pace(self.evidence)

    def _frame_of(self, chain: _Chain) -> Frame:
        return self.frame if chain.crowd is None else chain.crowd.given(self.frame)

    def _no_info(self) -> Info:
        info = no_info() | {"divergences": jnp.zeros((), int)}
        if self.is_block:
            info["expert_divergences"] = jnp.zeros((), int)
        return info


def _tallied(before: Info, new: Info, count: Array) -> Info:
    """A draw's statistics after `count` of its own transitions, which is under 1 in a warm-up.

    `energy`, `lp` and `step_size` are the last transition's, since that ends at the draw.
    """
    info = new | {name: before[name] + new[name] for name in _SUMMED if name in new}
    info["diverging"] = before["diverging"] | new["diverging"]
    info["tree_depth"] = jnp.maximum(before["tree_depth"], new["tree_depth"])
    mean = before["acceptance_rate"]
    info["acceptance_rate"] = mean + (new["acceptance_rate"] - mean) / jnp.maximum(count, 1)
    return {name: jnp.where(count > 0, info[name], x) for name, x in before.items()}
