"""Algorithm 1, informed Thompson sampling, as pure `init`, `decide` and `update`.

    chain = learner.init(key, knowledge)                 knowledge starts as the experts' logs
    for each step:
        chain, decision = learner.decide(key, chain, knowledge, offer)      draw θ, take an arm
        knowledge = learner.update(knowledge, pull, actions)                keep its reward

`simulate` traces that loop. `Agent` runs the same code on NumPy arrays, with the three methods
that need JAX compiled (`agent/programs.py`). The sampler says how θ is drawn, and the policy how
draws become an arm: the paper's are `samplers/bootstrap.py` and `policies/thompson.py`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, random

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.pool import Pool, revisit
from ppl_its.model.arm_values import linear_values, mean_rewards
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import Sample
from ppl_its.policies.registry import Policy
from ppl_its.policies.rule import Outlook
from ppl_its.problem import Rows
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.loops import namespace, repeat
from ppl_its.samplers.chains import Drawn, draws
from ppl_its.samplers.contract import Adapter, Info
from ppl_its.samplers.health import faults

# Choices that weigh less than this are as good as forgotten, and would only underflow.
FAINTEST = 1e-12


class Knowledge(NamedTuple):
    """All that the posterior is conditioned on: the paper's 𝒟₀ and ℋₜ."""

    evidence: Evidence
    choice_weight: Any = None  # a factor on the experts' choices, for a learner that forgets

    def target(self) -> Evidence:
        if self.choice_weight is None:
            return self.evidence
        choices = self.evidence.choices
        counts = self.choice_weight * choices.counts
        return replace(self.evidence, choices=replace(choices, counts=counts))


class Chain(NamedTuple):
    """What is carried from one decision to the next."""

    state: Any  # the sampler's
    draws: Any  # made so far, which numbers their keys
    last_theta: Any
    health: Any  # (3,): how many draws had each fault in `samplers/health.py`
    pool: Pool | None = None

    def after(self, state: Any, drawn: Drawn, count: Any) -> "Chain":
        theta = drawn.samples["theta"]
        health = self.health + faults(drawn.info, theta, self.last_theta, count)
        return Chain(state, self.draws + count, theta[count - 1], health, self.pool)


class Offer(NamedTuple):
    options: Any  # (K, d), or a `Diagonal` for independent arms
    offered: Any  # (K,) booleans
    step: Any
    steps_left: Any


class Belief(NamedTuple):
    """Weighted draws from the posterior."""

    samples: Sample  # each (n, ...)
    weights: Any  # (n,), summing to 1
    info: Info  # the sampler's, at its last draw


class Decision(NamedTuple):
    arms: Any  # the best first
    is_sound: Any  # False if a draw or a score was NaN
    info: Info  # the rule's
    belief: Belief


@dataclass(unsafe_hash=True)
class Learner:
    sampler: Adapter
    policy: Policy

    def init(self, key: Any, knowledge: Knowledge, pool_size: int = 0) -> Chain:
        """`pool_size` is for a caller who wants more draws than the policy does."""
        state, pool = self.sampler.init(key, knowledge.target()), None
        size = max(pool_size, self.policy.num_draws)
        if self.sampler.has_frame and size > 1:
            pool = Pool.empty(size, len(self.sampler.position(state)[1]), jnp)
        nowhere = jnp.full(knowledge.evidence.dim, jnp.nan, float)
        return Chain(state, jnp.zeros((), int), nowhere, jnp.zeros(3, int), pool)

    def decide(
        self, key: Any, chain: Chain, knowledge: Knowledge, offer: Offer, top: int = 1
    ) -> tuple[Chain, Decision]:
        """Draw from the posterior, and take the `top` arms that the policy likes best."""
        chain, belief = self.believe(key, chain, knowledge, self.policy.num_draws)
        return chain, Decision(*self.choose(key, knowledge, belief, offer, top), belief)

    @staticmethod
    def update(knowledge: Knowledge, pulls: Rows, actions: Any, kept: Any = None) -> Knowledge:
        """Add rewards. To forget, all that came before them keeps the share `kept` of its weight.

        The learner's own choices are no evidence, since they follow from what it knew already.
        """
        evidence, choice_weight = knowledge
        rewards = evidence.rewards
        if kept is not None:
            rewards = rewards.discounted(kept)
            choice_weight = namespace(kept).maximum(kept * choice_weight, FAINTEST)
        return Knowledge(replace(evidence, rewards=rewards.add(pulls, actions)), choice_weight)

    def believe(
        self, key: Any, chain: Chain, knowledge: Knowledge, count: int
    ) -> tuple[Chain, Belief]:
        """`count` draws: fresh ones, or if the chain has a pool, that pool brought up to date."""
        xp = namespace(chain.health)
        if count == 1 or chain.pool is None:
            chain, drawn = self.advance(key, chain, knowledge, count)
            info = {name: x[-1] for name, x in drawn.info.items()}
            return chain, Belief(drawn.samples, xp.full(count, 1 / count), info)

        def top_up(chain: Chain, fresh: Any) -> tuple[Chain, Belief, Any]:
            chain, drawn = self.advance(key, chain, knowledge, fresh, count)
            assert chain.pool is not None
            pool, samples = self.reweigh(chain.state, knowledge, chain.pool, drawn.z, fresh)
            info = {name: x[fresh - 1] for name, x in drawn.info.items()}
            belief = Belief(samples, pool.weights / pool.weights.sum(), info)
            return chain._replace(pool=pool), belief, pool.shortfall()

        return repeat(top_up, chain, chain.pool.upkeep())

    def advance(
        self, key: Any, chain: Chain, knowledge: Knowledge, count: Any, most: int | None = None
    ) -> tuple[Chain, Drawn]:
        """`count` fresh draws. If that number is traced, `most` bounds it."""
        target = knowledge.target()
        state, drawn = draws(
            self.sampler, key, chain.state, target, count, first=chain.draws, rows=most
        )
        return chain.after(state, drawn, count), drawn

    def reweigh(
        self, state: Any, knowledge: Knowledge, pool: Pool, z: Any, fresh: Any
    ) -> tuple[Pool, Sample]:
        """The pool with the first `fresh` of the points `z` in it, and its samples."""
        frame, target = self.sampler.position(state)[0], knowledge.target()
        return fused(pool.refreshed, target.is_small)(
            z, fresh, lambda points: revisit(frame, points, target)
        )

    def choose(
        self, key: Any, knowledge: Knowledge, belief: Belief, offer: Offer, top: int
    ) -> tuple[Any, Any, Info]:
        """The arms, whether they are sound, and the rule's own statistics."""

        def chosen() -> tuple[Any, Any, Info]:
            linear = linear_values(belief.samples["theta"], offer.options)
            view = outlook(self.policy, knowledge.evidence.model.family, linear, belief, offer)
            return self.policy.choose(rule_key(key, offer.step), view, top)

        return fused(chosen, knowledge.evidence.is_small)()


def outlook(policy: Policy, family: Family, linear: Array, belief: Belief, offer: Offer) -> Outlook:
    """What a rule sees, from the draws of each option's a·θ."""
    # Unlike click rates, a·θ never rounds to a tie.
    is_enough = policy.needs_only_order and family.part is None
    values = linear if is_enough else mean_rewards(family, linear, belief.samples)
    return Outlook(family.sign * values, belief.weights, *offer[1:])


def rule_key(key: Array, step: Any) -> Array:
    """Apart from the sampler's keys, which count up from 0."""
    return random.fold_in(random.fold_in(key, 2**32 - 1), step)
