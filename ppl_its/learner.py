"""Algorithm 1, informed Thompson sampling, as pure `init`, `decide` and `update`.

    chain = learner.init(key, knowledge)                 knowledge starts as the experts' logs
    for each step:
        chain, decision = learner.decide(key, chain, knowledge, offer)      draw θ, take an arm
        knowledge = learner.update(knowledge, pull, actions)                keep its reward

`simulate` traces that loop. `Agent` runs the same `Learner` on NumPy arrays, and gives it `Steps`
that are compiled one by one (`agent/programs.py`). The sampler says how θ is drawn, and the policy
how draws become an arm: the paper's are `samplers/bootstrap.py` and `policies/thompson.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, ParamSpec, TypeVar, cast

import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import Bool, Float, Int, PyTree

from ppl_its.inference.pool import Pool, revisit
from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.policies.registry import Policy
from ppl_its.policies.rule import Outlook
from ppl_its.problem.table import Options, Rows
from ppl_its.runtime.arrays import AnyArray, namespace
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.loops import repeat
from ppl_its.samplers.chains import Drawn, draws
from ppl_its.samplers.contract import Adapter, Info
from ppl_its.samplers.health import HEALTH, faults

P = ParamSpec("P")
T = TypeVar("T")

# Choices that weigh less than this are as good as forgotten, and would only underflow.
FAINTEST = 1e-12
# A search needs many draws. Where the target can redraw θ, each of the sampler's gives so many.
REDRAWS = 16


class Knowledge(NamedTuple):
    """All that the posterior is conditioned on: the paper's 𝒟₀ and ℋₜ."""

    target: Target
    # A factor on the experts' choices, for a learner that forgets.
    choice_weight: Float[AnyArray, ""] | None = None

    def weighted(self) -> Target:
        """What the sampler is given."""
        if self.choice_weight is None:
            return self.target
        return self.target.discount(choices=self.choice_weight)


class Chain(NamedTuple):
    """What is carried from one decision to the next."""

    state: PyTree  # the sampler's
    draws: int | Int[Array, ""]  # made so far, which numbers their keys
    last_theta: Float[AnyArray, " d"]
    health: Int[AnyArray, " 3"]  # how many draws had each fault in `samplers/health.py`
    pool: Pool | None = None


class Offer(NamedTuple):
    options: Options
    offered: Bool[AnyArray, " K"]
    step: int | Int[AnyArray, ""]
    steps_left: float | Float[AnyArray, ""]
    trials: Float[AnyArray, " K"] | None = None  # of each arm so far, for a rule that searches


class Belief(NamedTuple):
    """Weighted draws from the posterior."""

    samples: Sample  # each (n, ...)
    weights: Float[AnyArray, " n"]  # summing to 1
    info: Info  # the sampler's, at its last draw


class Choice(NamedTuple):
    arms: Int[AnyArray, " top"]  # the best first
    is_sound: bool | Bool[AnyArray, ""]  # False if a draw or a score was NaN
    info: Info  # the rule's


class Decision(NamedTuple):
    """A `Choice`, and the draws behind it."""

    arms: Int[AnyArray, " top"]
    is_sound: bool | Bool[AnyArray, ""]
    info: Info
    belief: Belief


class Steps:
    """All that a learner does with random keys or with the density, as JAX traces it."""

    def start(self, sampler: Adapter, key: AnyArray, knowledge: Knowledge, pooled: int) -> Chain:
        """With a pool for so many draws, if any."""
        state = sampler.init(cast(Array, key), knowledge.weighted())
        pool = Pool.empty(pooled, len(sampler.position(state)[1]), jnp) if pooled else None
        nowhere = jnp.full(knowledge.target.dim, jnp.nan, float)
        return Chain(state, jnp.zeros((), int), nowhere, jnp.zeros(len(HEALTH), int), pool)

    def advance(
        self,
        sampler: Adapter,
        key: AnyArray,
        chain: Chain,
        knowledge: Knowledge,
        count: int | Int[Array, ""],
        most: int | None = None,
    ) -> tuple[Chain, Drawn]:
        """`count` fresh draws. If that number is traced, `most` bounds it."""
        target = knowledge.weighted()
        key = cast(Array, key)
        state, drawn = draws(sampler, key, chain.state, target, count, first=chain.draws, rows=most)
        theta = drawn.samples["theta"]
        health = chain.health + faults(drawn.info, theta, chain.last_theta, count)
        return Chain(state, chain.draws + count, theta[count - 1], health, chain.pool), drawn

    def revisit(
        self, sampler: Adapter, chain: Chain, knowledge: Knowledge, z: Float[AnyArray, "n size"]
    ) -> tuple[Sample, Float[AnyArray, " n"]]:
        """The samples and the log densities at points of the chain's frame."""
        frame, _ = sampler.position(chain.state)
        return revisit(frame, z, knowledge.weighted())

    def redraw(
        self, sampler: Adapter, key: AnyArray, chain: Chain, knowledge: Knowledge, z: AnyArray
    ) -> Float[AnyArray, "n redraws d"]:
        """More values of θ about each of these points of the chain's frame."""
        frame, _ = sampler.position(chain.state)
        target = knowledge.weighted()
        own_key = random.fold_in(random.fold_in(key, 2**32 - 2), chain.draws)

        def about(point: tuple[Array, Array]) -> Array:
            key, z = point
            return target.redrawn(key, frame.sample(z, target), REDRAWS)

        # One at a time, since programs that batch LAPACK calls can deadlock.
        return lax.map(about, (random.split(own_key, len(z)), z))

    def choose(self, policy: Policy, key: AnyArray, view: Outlook, top: int) -> Choice:
        return Choice(*policy.choose(rule_key(key, view.step), view, top))

    def kernel(self, function: Callable[P, T], target: Target) -> Callable[P, T]:
        """The learner's own arithmetic between those steps, as it is best compiled."""
        return fused(function, target.is_small)


TRACED = Steps()


@dataclass(frozen=True)
class Learner:
    sampler: Adapter
    policy: Policy
    steps: Steps = TRACED

    def init(self, key: AnyArray, knowledge: Knowledge, pool_size: int = 0) -> Chain:
        """`pool_size` is for a caller who wants more draws than the policy does."""
        count = max(pool_size, sampled_draws(self.sampler, self.policy, knowledge.target))
        has_pool = count > 1 and self.sampler.has_frame
        return self.steps.start(self.sampler, key, knowledge, count if has_pool else 0)

    def decide(
        self, key: AnyArray, chain: Chain, knowledge: Knowledge, offer: Offer, top: int = 1
    ) -> tuple[Chain, Decision]:
        """Draw from the posterior, and take the `top` arms that the policy likes best."""
        count = sampled_draws(self.sampler, self.policy, knowledge.target)
        chain, belief = self.believe(key, chain, knowledge, count)
        choice = self.choose(key, knowledge, belief, offer, top)
        return chain, Decision(*choice, belief)

    @staticmethod
    def update(
        knowledge: Knowledge,
        pulls: Rows,
        actions: Options | None,
        kept: Float[AnyArray, ""] | None = None,
    ) -> Knowledge:
        """Add rewards. To forget, all that came before them keeps the share `kept` of its weight.

        The learner's own choices are no evidence, since they follow from what it knew already.
        """
        target, choice_weight = knowledge
        if kept is not None:
            assert choice_weight is not None
            target = target.discount(rewards=kept)
            choice_weight = namespace(kept).maximum(kept * choice_weight, FAINTEST)
        return Knowledge(target.observe(pulls, actions), choice_weight)

    def believe(
        self, key: AnyArray, chain: Chain, knowledge: Knowledge, count: int
    ) -> tuple[Chain, Belief]:
        """`count` draws: fresh ones, or if the chain has a pool, that pool brought up to date."""
        if count == 1 or chain.pool is None:
            chain, drawn = self.steps.advance(self.sampler, key, chain, knowledge, count)
            weights = namespace(chain.health).full(count, 1 / count)
            return chain, Belief(drawn.samples, weights, {k: x[-1] for k, x in drawn.info.items()})

        def top_up(chain: Chain, fresh: Int[AnyArray, ""]) -> tuple[Chain, Belief, AnyArray]:
            fresh = cast(Array, fresh)
            chain, drawn = self.steps.advance(self.sampler, key, chain, knowledge, fresh, count)
            assert chain.pool is not None and drawn.z is not None
            evaluate = partial(self.steps.revisit, self.sampler, chain, knowledge)
            refreshed = self.steps.kernel(chain.pool.refreshed, knowledge.target)
            pool, samples = refreshed(drawn.z, fresh, evaluate)
            belief = Belief(samples, pool.shares, {k: x[fresh - 1] for k, x in drawn.info.items()})
            return chain._replace(pool=pool), belief, pool.shortfall()

        chain, belief = repeat(top_up, chain, chain.pool.upkeep())
        return chain, self.multiplied(key, chain, knowledge, belief)

    def multiplied(
        self, key: AnyArray, chain: Chain, knowledge: Knowledge, belief: Belief
    ) -> Belief:
        """The `belief` of the chain's pool, with θ redrawn if a search wants more draws."""
        assert chain.pool is not None
        if not self.policy.is_search or len(belief.weights) >= self.policy.num_draws:
            return belief
        theta = self.steps.redraw(self.sampler, key, chain, knowledge, chain.pool.z)
        samples = {name: x.repeat(REDRAWS, 0) for name, x in belief.samples.items()}
        samples["theta"] = cast(Array, theta.reshape(-1, theta.shape[-1]))
        return Belief(samples, belief.weights.repeat(REDRAWS) / REDRAWS, belief.info)

    def choose(
        self, key: AnyArray, knowledge: Knowledge, belief: Belief, offer: Offer, top: int
    ) -> Choice:
        def chosen() -> Choice:
            view = outlook(self.policy, knowledge.target, belief, offer, top)
            return self.steps.choose(self.policy, key, view, top)

        return self.steps.kernel(chosen, knowledge.target)()


def sampled_draws(sampler: Adapter, policy: Policy, target: Target) -> int:
    """How many of the draws behind a decision the sampler itself makes."""
    can_redraw = policy.is_search and sampler.has_frame and target.can_redraw
    fewer = policy.num_draws // REDRAWS
    return fewer if can_redraw and fewer > 1 else policy.num_draws


def outlook(policy: Policy, target: Target, belief: Belief, offer: Offer, top: int = 1) -> Outlook:
    """What a rule sees."""
    values = target.values(belief.samples, offer.options, only_order=policy.needs_only_order)
    earnings = target.model.family.sign * values
    times = offer.step, offer.steps_left
    return Outlook._make((earnings, belief.weights, offer.offered, *times, offer.trials, top))


def rule_key(key: AnyArray, step: int | Int[AnyArray, ""]) -> Array:
    """Apart from the sampler's keys, which count up from 0."""
    return random.fold_in(random.fold_in(key, 2**32 - 1), step)
