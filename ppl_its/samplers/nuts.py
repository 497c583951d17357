"""The No-U-Turn sampler in a fit: its settings, its warm-up and its draws."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl_its.inference.fast.crowd_frame import CrowdFrame
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.loops import when
from ppl_its.runtime.splitmix import light_key
from ppl_its.samplers.carried_nuts import CarriedNUTS
from ppl_its.samplers.contract import Info
from ppl_its.samplers.crowd import Members
from ppl_its.samplers.moves import elliptical_slice, redraw_theta
from ppl_its.samplers.nuts_transition import NUTSState, default_accept, no_info, transition
from ppl_its.samplers.tuning import Tuning, within_modes

_JUMPS, _SELDOM = 12, 0.1
# The largest frame whose transitions cost less than checking their draws does.
_SMALL_FRAME = 200
# With more entries than this in a belief, its β and λ drift too slowly for a warm-up to see it.
_LONG_BELIEF = 32
# After a divergence the step size shrinks by this factor, at most so many times in a chain.
_SHRINK, _MOST_SHRINKS = 0.7, 6


class _Progress(NamedTuple):
    """The first draw does the warm-up, so that NUTS is compiled once and not twice."""

    warmup: Array  # the transitions still to make
    transitions: Array  # for each draw
    shrinks: Array
    energy: Array  # the potential at z; NaN if it is not known
    gradient: Array
    has_jumped: Array  # for each of the frame's jumps
    crowd: Members | None  # the experts, where they move by themselves and are no part of z


class _Loop(NamedTuple):
    """From one transition to the next."""

    done: Array
    z: Array
    progress: _Progress
    tuning: Tuning
    max_depth: Array
    depths: Array  # their sum over the second half of the warm-up
    info: Info


@dataclass(frozen=True, kw_only=True)
class NUTS:
    """The No-U-Turn sampler on Eq. 3.1, which is the default and the reference for the others.

    In some crowds it moves only what the experts have in common, and takes turns with a path of
    HMC for each expert. docs/frames.md says which, and why.

    Args:
        num_warmup: transitions that tune the step size and, if needed, a diagonal mass matrix. By
            default 200, or 500 for a whole model of your own.
        target_accept: the acceptance rate to tune for; higher gives fewer divergences. Where only θ
            and the beliefs are unknown, the default is 0.75 to 0.98 as an expert gets greedier.
            Otherwise it is 0.8, and each of a chain's first six divergences shrinks its step size
            and repeats the transition. With a part of your own it is 0.98, or 0.9 on a large
            problem. A carried chain aims at 0.9, or 0.95 for pooled experts.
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

    def __post_init__(self) -> None:
        for name in (
            "max_tree_depth",
            "transitions",
            *["num_warmup"] * (self.num_warmup is not None),
        ):
            checks.integer(getattr(self, name), name)
        if self.target_accept is not None:
            checks.share(self.target_accept, "target_accept", strictly=True)

    def init(self, key: Array, evidence: Target) -> tuple[NUTSState, _Progress]:
        frame: Any = evidence.frame()
        key = light_key(key)
        is_learned, crowd = getattr(frame, "is_learned", False), None
        if blocks := CrowdFrame.of(frame, evidence):
            frame, crowd = blocks, Members.start(random.fold_in(key, 1), blocks)

        def scatter(i: Array, z: Array) -> Array:
            log_density = partial(frame.log_density, evidence=evidence)
            return elliptical_slice(random.fold_in(key, i), z, log_density)[0]

        # Chains must start apart for R-hat to mean anything, yet never beyond a wall. Slice steps
        # see to both. They would take seconds to compile in a frame with parameters, which gets a
        # random point instead, nearer to its centre as an expert is greedier.
        if isinstance(evidence, Evidence) and not frame.is_log_concave:
            gentleness = 1 - evidence.greediness(evidence.typical).max(initial=0.0)
            z = 0.7 * gentleness**4 * random.normal(key, (frame.size,))
        elif is_learned:
            z = random.normal(key, (frame.size,))
        else:
            z = fused(lax.fori_loop, evidence.is_light)(0, 10, scatter, jnp.zeros(frame.size))
        warmup = self.num_warmup or (200 if isinstance(evidence, Evidence) or is_learned else 500)
        counts = map(jnp.array, (warmup, self._least_transitions(frame, evidence), 0))
        unknown = jnp.full((), jnp.nan), jnp.zeros(frame.size)
        progress = _Progress._make([*counts, *unknown, jnp.zeros(len(frame.jumps), bool), crowd])
        return NUTSState.untuned(frame, z, self.max_tree_depth), progress

    def draw(
        self, key: Array, state: tuple[NUTSState, _Progress], evidence: Target
    ) -> tuple[Sample, Any, Info]:
        (chain, progress), (key, theta_key) = state, random.split(light_key(key))
        frame = chain.frame if progress.crowd else evidence.frame(chain.frame)
        if frame is not chain.frame:  # The data may have changed.
            progress = progress._replace(energy=jnp.full((), jnp.nan))
        run = fused(self._run, evidence.is_light)
        moved, progress, sample, info = run(key, chain._replace(frame=frame), progress, evidence)
        if isinstance(evidence, Evidence) and frame.is_log_concave and evidence.is_small:
            sample["theta"] = redraw_theta(theta_key, sample, evidence)
        return sample, (NUTSState(frame, *moved), progress), info

    def online(self) -> CarriedNUTS:
        depth = min(self.max_tree_depth, 7)
        return CarriedNUTS(self.transitions, self.target_accept, depth)

    def diagnose(self, stats: Mapping[str, np.ndarray]) -> list[str]:
        share = (stats["tree_depth"] >= self.max_tree_depth).mean()
        if share < 0.2:
            return []
        return [
            f"{share:.0%} of NUTS's paths were cut short at max_tree_depth, so it explored slowly. "
            "If an expert is almost greedy, use sampler='elliptical'; else raise max_tree_depth."
        ]

    def summarise(self, stats: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {"step_size_shrinks": float(stats["shrinks"].max(-1).sum())}

    def _least_transitions(self, frame: Frame, evidence: Target) -> int:
        """For each draw. The warm-up may find that more are needed."""
        if evidence.is_light and frame.jumps and evidence.dim > _LONG_BELIEF:
            return 2 * self.transitions
        takes_all = _is_cheap(frame, evidence) and not frame.is_log_concave
        # Across tasks, a guesser's record has a long tail, which a warm-up seldom visits.
        takes_all = takes_all or (getattr(frame, "is_learned", False) and evidence.is_light)
        return max(1, self.transitions // (1 if takes_all else 2))

    def _run(self, key: Array, chain: NUTSState, progress: _Progress, evidence: Target) -> tuple:
        """The warm-up's transitions, then a draw's. It diverged if any of the latter did."""
        frame, warmup = chain.frame, progress.warmup
        # That frame is already whitened better than a mass matrix from a short warm-up could be.
        whitened = frame.is_log_concave
        is_cheap, target = _is_cheap(frame, evidence), self.target_accept
        if isinstance(evidence, Evidence) and evidence.model.has_parts:
            # A part can make a funnel that no frame removes, and that long steps pass by unwarned.
            target = target or (0.98 if is_cheap else 0.9)
        most_shrinks = 0 if whitened or target else _MOST_SHRINKS
        rate = target or default_accept(frame, evidence, 0.75, 0.8)
        # Between draws. At 0.7, 4000 of them just suffice for R-hat, so where there may be a second
        # mode, which a warm-up can miss, a chain does better if it can afford to.
        correlation = 0.5 if is_cheap or (evidence.is_light and frame.jumps) else 0.7
        pace = frame.pace(evidence) if hasattr(frame, "pace") else 1.0
        # Five rounds do all that jumps can between two transitions; a crowd cannot afford them.
        rounds = min(5, 1 + _JUMPS // max(1, len(frame.jumps)))

        def step(now: _Loop) -> _Loop:
            index, tuning, max_depth, own = now.done, now.tuning, now.max_depth, now.progress
            tree_key, own_key = random.split(random.fold_in(key, index + own.shrinks))
            jitter, chance = random.uniform(own_key, (2,))
            # A path that ends a whole turn from its start shows no U-turn, and goes round again.
            step_size = tuning.step_size * (0.85 + 0.3 * jitter)
            inverse_mass = within_modes(tuning.inverse_mass, _is_split(frame)) * pace
            state = NUTSState(frame, now.z, step_size, inverse_mass, max_depth)
            known: Any = own.energy, own.gradient
            spent: Any = 0
            if own.crowd:
                crowd_key = random.fold_in(own_key, 1)
                crowd, spent = own.crowd.moved(crowd_key, frame, now.z, evidence, index, warmup)
                own, state = own._replace(crowd=crowd), state._replace(frame=crowd.given(frame))
                known = None
            # Where a density is dear, a jump that has never been accepted is seldom tried.
            is_turn = (index < warmup // 2) | (chance < _SELDOM)
            wanted = None if evidence.is_light or not frame.jumps else own.has_jumped | is_turn
            (z, energy, gradient), info = transition(
                tree_key, state, evidence, self.max_tree_depth, rounds, known, wanted
            )
            own = own._replace(
                has_jumped=own.has_jumped | (info.pop("jumped") & (index >= warmup // 4))
            )

            def tune(old: Tuning) -> Tuning:
                seen = jnp.stack([z, gradient, z - now.z])
                new = old.after(
                    index + 1,
                    warmup,
                    rate - info["acceptance_rate"],
                    seen,
                    is_block=bool(own.crowd),
                )
                return new._replace(inverse_mass=old.inverse_mass) if whitened else new

            tuning, is_kept = when(index < warmup, tune, tuning), index >= warmup
            depths = now.depths + info["tree_depth"] * (index >= warmup // 2)
            if whitened:  # There, a doubling past the usual depth mostly retraces the path.
                usual = (depths // jnp.maximum(warmup - warmup // 2, 1)).clip(
                    min(3, self.max_tree_depth)
                )
                max_depth = jnp.where(index == warmup - 1, usual, max_depth)

            def thin(old: Array) -> Array:
                if own.crowd:
                    old = jnp.maximum(old, own.crowd.tuning.transitions_for(correlation))
                wanted = jnp.maximum(old, tuning.transitions_for(correlation))
                return wanted.clip(max=2 * self.transitions)

            count = when(index == warmup - 1, thin, own.transitions)
            # The warm-up is too short to meet a narrow place that one transition in 500 does.
            again = info["diverging"] & is_kept & (own.shrinks < most_shrinks)
            tuning = tuning._replace(step_size=tuning.step_size * jnp.where(again, _SHRINK, 1.0))
            info["diverging"] = is_kept & (now.info["diverging"] | (info["diverging"] & ~again))
            info["n_steps"] = is_kept * (now.info["n_steps"] + info["n_steps"] + spent)
            # A posterior with such a place often has a second mode too, and is slow to cross.
            count = jnp.where(again & is_cheap, 2 * self.transitions, count)
            own = own._replace(
                transitions=count, shrinks=own.shrinks + again, energy=energy, gradient=gradient
            )
            return _Loop(index + ~again, z, own, tuning, max_depth, depths, info)

        zero, tuning = jnp.array(0), Tuning.start(chain.step_size, chain.inverse_mass)
        first = _Loop(zero, chain.z, progress, tuning, chain.max_depth, zero, no_info())
        last = lax.while_loop(lambda now: now.done < warmup + now.progress.transitions, step, first)
        moved = last.z, last.tuning.step_size, last.tuning.inverse_mass, last.max_depth
        info = last.info | {"shrinks": last.progress.shrinks}
        final = last.progress.crowd.given(frame) if last.progress.crowd else frame
        return (
            moved,
            last.progress._replace(warmup=0 * warmup),
            final.sample(last.z, evidence),
            info,
        )


def _is_cheap(frame: Frame, evidence: Target) -> bool:
    return evidence.is_light and frame.size <= _SMALL_FRAME and not isinstance(frame, CrowdFrame)


def _is_split(frame: Frame) -> np.ndarray:
    """Which entries of z have two modes at known places."""
    return np.isin(range(frame.size), [entry for entry, gap in frame.jumps if gap is not None])
