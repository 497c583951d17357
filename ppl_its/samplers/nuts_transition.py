"""One transition of NumPyro's No-U-Turn sampler, in the evidence's frame.

This calls NumPyro's tree builder directly. Its `hmc` kernel keeps the last energy and gradient,
with which a chain freezes as soon as the data change, and `MCMC` compiles on every run.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from numpyro.infer import hmc_util

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.samplers.contract import Info
from ppl_its.samplers.moves import Jumper

_HOPELESS = 1e300


class NUTSState(NamedTuple):
    frame: Frame
    z: Array
    step_size: Array
    inverse_mass: Array
    max_depth: Array

    @classmethod
    def untuned(cls, frame: Frame, z: Array, max_depth: int) -> "NUTSState":
        return cls(frame, z, jnp.array(0.5), jnp.ones(frame.size), jnp.array(max_depth))


def default_accept(
    frame: Frame, evidence: Target, gentle: float, otherwise: float
) -> Array | float:
    """The default acceptance rate. The steeper a known softmax, the shorter a step must be."""
    if not (isinstance(evidence, Evidence) and frame.is_log_concave):
        return otherwise
    greediness = evidence.greediness().max(initial=0.0)
    # The rate starts to rise at a decisiveness of 7, and is 0.92 at 15 and 0.95 at 30.
    return 0.98 - (0.98 - gentle) * (0.055 / jnp.maximum(greediness, 0.055))


def no_info() -> Info:
    kinds = {"diverging": bool, "n_steps": int, "tree_depth": int}
    kinds |= dict.fromkeys(("acceptance_rate", "step_size", "energy", "lp"), float)
    return {name: jnp.zeros((), kind) for name, kind in kinds.items()}


def transition(
    key: Array,
    state: NUTSState,
    evidence: Target,
    max_tree_depth: int,
    rounds: int,
    known: tuple | None = None,
    wanted: Array | None = None,
) -> tuple[tuple, Info]:
    """Any `wanted` jumps, then one NUTS transition. It gives z, its potential energy and gradient.

    `known` may have those two at the start, on the evidence as it is now. The statistic `jumped`
    marks the jumps that were accepted.
    """
    kinetic = hmc_util.euclidean_kinetic_energy
    start, leapfrog = hmc_util.velocity_verlet(
        lambda z: -state.frame.log_density(z, evidence), kinetic
    )
    momentum_key, tree_key = random.split(key)
    momentum = random.normal(momentum_key, state.z.shape) * lax.rsqrt(state.inverse_mass)

    def grow(root: Any, step_size: Array, depth: Array) -> tuple[tuple, Info]:
        tree = hmc_util.build_tree(
            leapfrog,
            kinetic,
            root,
            state.inverse_mass,
            step_size,
            tree_key,
            max_tree_depth=(depth, max_tree_depth),
        )
        info = {
            "diverging": tree.diverging,
            "n_steps": tree.num_proposals,
            "tree_depth": tree.depth,
            "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
            "step_size": state.step_size,
            "energy": tree.z_proposal_energy,
            "lp": -tree.z_proposal_pe,
        }
        return (tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad), info

    if state.frame.is_log_concave and known is None:
        point, info = grow(start(state.z, momentum), state.step_size, state.max_depth)
        return point, info | {"n_steps": info["n_steps"] + 1}
    # A frame's density takes seconds to compile, for each place that calls it. So the tree
    # builder evaluates the first point and each jump too: a tree of one step of length 0, from a
    # root of hopeless energy, returns the energy and the gradient at that root.
    jumper = Jumper(random.fold_in(key, 2), state.frame, rounds, wanted)

    def turn(number: Array, carry: tuple) -> tuple:
        (z, energy, gradient), is_last = carry[0], number == jumper.count
        moved, needed = jumper.propose(number, z)
        root = start(moved, momentum, jnp.where(is_last, energy, _HOPELESS), is_last * gradient)
        found, info = grow(root, is_last * state.step_size, jnp.where(is_last, state.max_depth, 1))
        taken = (number < 0) | is_last | (energy - found[1] > needed)
        jumped = taken & (number >= 0) & ~is_last & (jnp.arange(len(none)) == jumper.which(number))
        point = jax.tree.map(lambda new, old: jnp.where(taken, new, old), found, carry[0])
        return point, info | {"jumped": carry[1]["jumped"] | jumped}

    first_turn = -1 if known is None else -jnp.isnan(known[0]).astype(int)
    point = (state.z, *(known or (jnp.zeros(()), jnp.zeros_like(state.z))))
    none = jnp.zeros(len(state.frame.jumps), bool)
    first = point, no_info() | {"jumped": none}
    point, info = lax.fori_loop(first_turn, jumper.count + 1, turn, first)
    return point, info | {"n_steps": info["n_steps"] + jumper.count - first_turn}
