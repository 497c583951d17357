"""One transition of NumPyro's No-U-Turn sampler, in the evidence's frame.

This calls NumPyro's tree builder directly. Its `hmc` kernel keeps the last energy and gradient,
with which a chain freezes as soon as the data change, and `MCMC` compiles on every run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import Bool, Float
from numpyro.infer import hmc_util

from ppl_its.inference.target import Frame, Target
from ppl_its.samplers.contract import Info
from ppl_its.samplers.leapfrog import Potential, Trail, splitting
from ppl_its.samplers.moves import Jumper, Position

_HOPELESS = 1e300


class NUTSState(NamedTuple):
    frame: Frame
    z: Position
    step_size: Array
    inverse_mass: Float[Array, " size"]
    max_depth: Array

    @classmethod
    def untuned(cls, frame: Frame, z: Position, max_depth: int) -> "NUTSState":
        return cls(frame, z, jnp.array(0.5), jnp.ones(frame.size), jnp.array(max_depth))


class Transition(NamedTuple):
    z: Position
    potential: Potential
    info: Info
    jumped: Bool[Array, " jumps"]  # which of the frame's jumps were accepted


def default_accept(
    frame: Frame, evidence: Target, gentle: float, otherwise: float
) -> Array | float:
    """The default acceptance rate. The steeper a known softmax, the shorter a step must be."""
    if not frame.is_log_concave:
        return otherwise
    greediness = evidence.greediness(evidence.typical).max(initial=0.0)
    # The rate starts to rise at a decisiveness of 7, and is 0.92 at 15 and 0.95 at 30.
    return 0.98 - (0.98 - gentle) * (0.055 / jnp.maximum(greediness, 0.055))


def no_info() -> Info:
    """Zeros in the place of a transition's statistics."""
    counts = {name: jnp.zeros((), int) for name in ("n_steps", "tree_depth", "shrinks", "one_way")}
    numbers = {name: jnp.zeros(()) for name in ("acceptance_rate", "step_size", "energy", "lp")}
    return {"diverging": jnp.array(False)} | counts | numbers


def transition(
    key: Array,
    state: NUTSState,
    evidence: Target,
    max_tree_depth: int,
    rounds: int,
    known: Potential | None = None,
    wanted: Bool[Array, " jumps"] | None = None,
    max_halvings: Array | None = None,
) -> Transition:
    """`rounds` of any `wanted` jumps, and then one NUTS transition.

    `known` may have the potential at the start, on the evidence as it is now. Without
    `max_halvings` no step is split.
    """
    trees = _Trees(key, state, evidence, max_tree_depth)
    if state.frame.is_log_concave and known is None:
        end = trees.grow(state.z, None, state.step_size, state.max_depth, max_halvings)
        extra_gradients: int | Array = 1
    else:
        jumper = Jumper(random.fold_in(key, 2), state.frame, rounds, wanted)
        end, extra_gradients = _jump_and_grow(trees, jumper, known, max_halvings)
    return end._replace(info=end.info | {"n_steps": end.info["n_steps"] + extra_gradients})


class _Trees:
    """NumPyro's tree builder, with one transition's momentum and key."""

    def __init__(self, key: Array, state: NUTSState, evidence: Target, max_tree_depth: int) -> None:
        self.state = state
        self._max_tree_depth = max_tree_depth
        self._start, self._leapfrog = hmc_util.velocity_verlet(
            lambda z: -state.frame.log_density(z, evidence), hmc_util.euclidean_kinetic_energy
        )
        momentum_key, self._key = random.split(key)
        self._momentum = random.normal(momentum_key, state.z.shape) * lax.rsqrt(state.inverse_mass)

    def grow(
        self,
        z: Position,
        potential: Potential | None,
        step_size: Array,
        depth: Array,
        max_halvings: Array | None,
    ) -> Transition:
        """The point that a tree from z proposes. A potential that is not given is worked out."""
        root = self._start(z, self._momentum, *(potential or ()))
        tree = hmc_util.build_tree(
            splitting(self._leapfrog, max_halvings),
            hmc_util.euclidean_kinetic_energy,
            root._replace(z_grad=Trail.at(Potential(root.potential_energy, root.z_grad))),
            self.state.inverse_mass,
            step_size,
            self._key,
            max_tree_depth=(depth, self._max_tree_depth),
        )
        left, right = tree.z_left_grad, tree.z_right_grad
        is_one_way = left.is_one_way | right.is_one_way
        info = {
            "diverging": tree.diverging & ~is_one_way,
            "shrinks": left.shrinks + right.shrinks,
            "one_way": is_one_way.astype(int),
            "n_steps": tree.num_proposals + left.extra_gradients + right.extra_gradients,
            "tree_depth": tree.depth,
            "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
            "step_size": self.state.step_size,
            "energy": tree.z_proposal_energy,
            "lp": -tree.z_proposal_pe,
        }
        reached = tree.z_proposal_grad.potential
        return Transition(tree.z_proposal, reached, info, _no_jumps(self.state.frame))


def _jump_and_grow(
    trees: _Trees, jumper: Jumper, known: Potential | None, max_halvings: Array | None
) -> tuple[Transition, int | Array]:
    """The jumper's turns and then a tree, and the count of gradients before that tree.

    A frame's density takes seconds to compile, for each place that calls it. So the tree builder
    evaluates the first point (turn −1) and each jump too: a tree of one step of length 0, from a
    root of hopeless energy, returns the potential at that root.
    """
    state = trees.state

    def turn(number: Array, now: Transition) -> Transition:
        is_last = number == jumper.count
        is_jump = (number >= 0) & ~is_last
        z, needed = jumper.propose(number, now.z)
        energy = jnp.where(is_last, now.potential.energy, _HOPELESS)
        root = Potential(energy, is_last * now.potential.gradient)
        depth = jnp.where(is_last, state.max_depth, 1)
        halvings = None if max_halvings is None else is_last * max_halvings
        found = trees.grow(z, root, is_last * state.step_size, depth, halvings)

        is_taken = ~is_jump | (now.potential.energy - found.potential.energy > needed)
        z, potential = jax.tree.map(
            lambda new, old: jnp.where(is_taken, new, old),
            (found.z, found.potential),
            (now.z, now.potential),
        )
        is_this_jump = jnp.arange(len(now.jumped)) == jumper.which(number)
        return Transition(z, potential, found.info, now.jumped | is_this_jump & is_jump & is_taken)

    if known is None:
        first_turn: int | Array = -1
        known = Potential(jnp.zeros(()), jnp.zeros_like(state.z))
    else:
        first_turn = jnp.where(jnp.isnan(known.energy), -1, 0)
    first = Transition(state.z, known, no_info(), _no_jumps(state.frame))
    return lax.fori_loop(first_turn, jumper.count + 1, turn, first), jumper.count - first_turn


def _no_jumps(frame: Frame) -> Bool[Array, " jumps"]:
    return jnp.zeros(len(frame.jumps), bool)
