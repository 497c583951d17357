"""An agent's chain from one live decision to the next, in indices and arrays. It takes no lock."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import random

from ppl_its.agent.memory import Memory
from ppl_its.agent.packing import pack
from ppl_its.agent.programs import ASK, DECIDE, START, Carried, CompiledLearner, Key
from ppl_its.agent.watch import Watch
from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.pool import Pool
from ppl_its.learner import Belief, Chain, Knowledge, Offer
from ppl_its.model.arm_values import Values
from ppl_its.policies.batches import best_first, thompson_chances, thompson_scores
from ppl_its.policies.registry import Policy, steps_left
from ppl_its.posterior.fitting import check_draws
from ppl_its.posterior.tables import among_best
from ppl_its.problem import checks
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.fusing import is_key
from ppl_its.runtime.size_classes import widened
from ppl_its.samplers.contract import Adapter
from ppl_its.samplers.health import HEALTH, TOLERATED

_FAULTS = {"divergences": "diverged", "stuck": "did not move", "failed_solves": "did not converge"}
# It keeps a batch's random numbers apart from those of a caller who uses the same seed.
_BATCH_STREAM = 0x70706C5F


@dataclass(frozen=True)
class Settings:
    sampler: Adapter
    policy: Policy
    seed: int
    horizon: int | None

    def __post_init__(self) -> None:
        checks.integer(self.seed, "seed", 0)
        if self.horizon is not None:
            checks.integer(self.horizon, "horizon")


class SavedChain(NamedTuple):
    layout: str  # the names, shapes and types of the leaves
    leaves: list[Any]  # of the sampler's state
    last_theta: np.ndarray
    pool: Pool | None
    pool_is_current: bool


class Decider:
    """A decision depends only on the seed, and on the knowledge at each decision so far."""

    _drawn: tuple[Knowledge, int, dict[str, Any]] | None  # the last answer of `fresh_draws`

    def __init__(
        self,
        settings: Settings,
        memory: Memory,
        counters: dict[str, int],
        saved: SavedChain | None = None,
        *,
        seed_for_questions: int | None = None,
    ) -> None:
        self.settings, self.policy, self.watch = settings, settings.policy, Watch()
        self.decisions, self._has_checked = counters.get("decisions", 0), False
        other = settings.seed if seed_for_questions is None else seed_for_questions
        self._keys = {x: _key(settings.seed if x == DECIDE else other, x) for x in range(3)}
        self._start(memory, counters, saved)

    @property
    def counters(self) -> dict[str, int]:
        chain = self._chain
        counts = {"draws": chain.draws, "decisions": self.decisions}
        counts["rewards_seen"] = chain.state.observed
        return counts | dict(zip(HEALTH, chain.health.tolist(), strict=True))

    def prepare(self, memory: Memory) -> CompiledLearner:
        """Compile, if this size of problem is new. That changes nothing."""
        sampler = self.settings.sampler.online()
        return CompiledLearner(sampler, self.policy, memory.knowledge.evidence)

    def adopt(self, memory: Memory) -> None:
        """Take on data of a new shape. If the sampler refuses them, nothing changes."""
        self._start(memory, self.counters, None)

    @float64
    def fill_pool(self) -> None:
        """Now, so that the first batch or question does not wait for it."""
        if self._chain.pool is not None:
            self._commit(*self._next_belief(), 0)

    @float64
    def saved(self) -> SavedChain:
        knowledge, chain = self._knowledge(), self._chain
        packed = chain.state.packed
        state = replace(packed, floats=np.asarray(packed.floats)).tree()
        leaves = [
            np.asarray(random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(state)
        ]
        last = self._learner.beliefs.get(DECIDE)
        is_current = last is not None and last[1] is knowledge and last[2].pool is chain.pool
        pool = chain.pool if chain.pool and chain.pool.drawn else None
        return SavedChain(_layout(state), leaves, chain.last_theta, pool, is_current)

    @float64
    def choose(self, options: Any, offered: np.ndarray, top: int) -> np.ndarray:
        """The best `top` arms of one decision."""
        knowledge, offer = self._knowledge(), self._offer(options, offered)
        chain, decision = self._learner.decide(
            self._keys[DECIDE], self._chain, knowledge, offer, top
        )
        self._commit(chain, decision.belief, 1)
        return decision.arms

    @float64
    def choose_many(
        self, options: Any, offered: np.ndarray, top: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best `top` arms for each row of `offered` (N, K), and the chance that each had."""
        chain, belief = self._next_belief()
        chances = self.policy.floored(self._chances(belief, options, offered, top), offered, top)
        seeds = np.random.SeedSequence(
            self.settings.seed, spawn_key=(_BATCH_STREAM, self.decisions)
        )
        rng, rows = np.random.default_rng(seeds), np.arange(len(offered))
        if top == 1:
            sums = chances.cumsum(1)
            arms = (sums > rng.random((len(rows), 1)) * sums[:, -1:]).argmax(1)[:, None]
        else:
            scores = self._random_scores(belief, options, offered, rng)
            scores[rng.random(len(rows)) < self.policy.floor] = 0.0
            arms = best_first(scores, offered, rng)[:, :top]
        self._commit(chain, belief, len(rows))
        return arms, chances[rows[:, None], arms].clip(0, 1)

    @float64
    def chances(
        self, options: Any, offered: np.ndarray, top: int = 1, num_draws: int | None = None
    ) -> np.ndarray:
        """(N, K): of being among the `top` arms of each decision. This changes no decision."""
        if self.policy.num_draws > 1:
            found = self._chances(self._next_belief()[1], options, offered, top)
            return self.policy.floored(found, offered, top)
        if num_draws is None:
            knowledge, learner = self._knowledge(), self._learner
            last = learner.beliefs.get(ASK)
            chain = self._chain if last is None else last[0] if last[1] is knowledge else last[2]
            belief = learner.believe(self._keys[ASK], chain, knowledge, learner.pool_size)[1]
        else:
            weights = np.full(checks.integer(num_draws, "num_draws"), 1 / num_draws)
            belief = Belief(self.fresh_draws(num_draws), weights, {})
        # `choose` may play an arm that wins in none of these draws, so one more is spread evenly.
        found = self._chances(belief, options, offered, top)
        return self.policy.floored(found, offered, top, 1 / (len(belief.weights) + 1))

    @float64
    def certainty(self, options: Any, offered: np.ndarray) -> list[str]:
        """A warning, the first time that the chances of a deterministic rule are asked for."""
        policy = self.policy
        if self._has_checked or policy.floor or policy.num_draws == 1 or offered.sum() < 2:
            return []
        self._has_checked = True
        certain = getattr(policy.rule, "is_deterministic", None)
        if certain is None:
            tries = self._tries(self._next_belief()[1], options, offered)[0]
            certain = (tries == tries[:1]).all()
        return [
            f"The rule {policy.name} is deterministic, so its propensities are 0 or 1, and "
            "its log cannot evaluate another policy. Give it a floor, as in Gittins(floor=0.05)."
        ] * bool(certain)

    @float64
    def fresh_draws(self, count: int) -> dict[str, Any]:
        """Of every site, from a copy of the chain. They serve every question until an update."""
        check_draws(self.memory.problem, count, 1)
        knowledge = self._knowledge()
        if self._drawn is None or self._drawn[0] is not knowledge or self._drawn[1] != count:
            drawn = self._learner.advance(self._keys[ASK], self._chain, knowledge, count)[1]
            self._drawn = (knowledge, count, drawn.samples)
        return self._drawn[2]

    def values(self, samples: dict[str, Any]) -> Values:
        return Values.of(self._learner.evidence.model.family, samples)

    @float64
    def _start(self, memory: Memory, counters: dict[str, int], saved: SavedChain | None) -> None:
        learner, knowledge = self.prepare(memory), memory.knowledge
        learner.observed = memory.observed
        health = np.array([counters.get(name, 0) for name in HEALTH])
        chain = learner.init(self._keys[START], knowledge)
        chain = chain._replace(draws=counters.get("draws", 0), health=health)
        if saved is not None and saved.layout == _layout(like := chain.state.packed.shapes()):
            chain = _resumed(learner, knowledge, chain, saved, like, counters["rewards_seen"])
        options = memory.problem.bandit.options
        if options is not None:  # Compile the rule now, and show a fault in it before any decision.
            # Thompson sampling needs its program only for a tie, which independent arms never have.
            theta: Any = np.arange(options.shape[1])[None] * float(isinstance(options, Diagonal))
            belief = Belief({"theta": theta}, np.ones(1), {})
            if not self.policy.is_thompson or knowledge.evidence.model.family.part:
                belief = learner.believe(
                    self._keys[DECIDE], chain, knowledge, self.policy.num_draws
                )[1]
            offer = self._offer(options, np.ones(len(options), bool))
            learner.choose(self._keys[DECIDE], knowledge, belief, offer, 1)
        self.memory, self._learner, self._chain = memory, learner, chain
        self._drawn = None
        self.watch.forget()

    def _knowledge(self) -> Knowledge:
        knowledge, compiled_for = self.memory.knowledge, self._learner.evidence.rewards
        rewards = knowledge.evidence.rewards
        if (rewards.is_separable, rewards.num_rows) != (
            compiled_for.is_separable,
            compiled_for.num_rows,
        ):
            self.adopt(self.memory)  # Fixed arms have come with features of their own.
        self._learner.observed = self.memory.observed
        return knowledge

    def _next_belief(self) -> tuple[Chain, Belief]:
        """The draws for the next decisions, and the chain after them."""
        knowledge, learner = self._knowledge(), self._learner
        return learner.believe(self._keys[DECIDE], self._chain, knowledge, learner.pool_size)

    def _offer(self, options: Any, offered: np.ndarray) -> Offer:
        left = steps_left(self.decisions, self.settings.horizon or 0)
        return Offer(options, offered, self.decisions, left)

    def _commit(self, chain: Chain, belief: Belief, decisions: int) -> None:
        before, self._chain = self._chain.health.tolist(), chain
        self.decisions += decisions
        self.watch.expect(belief.samples, self.memory, was_played=len(belief.weights) == 1)
        if (after := chain.health.tolist()) == before:
            return
        for name, count, earlier in zip(HEALTH, after, before, strict=True):
            # The next slice step mends a rare divergence.
            is_many = name != "divergences" or count >= max(32, TOLERATED[name] * chain.draws)
            if is_many and count.bit_length() > earlier.bit_length():
                warnings.warn(
                    f"'{self.settings.sampler.name}' {_FAULTS[name]} at {count} of {chain.draws} "
                    "draws so far, so those may not follow its target. Check the prior against "
                    "the rewards, or try another sampler.",
                    InferenceWarning,
                    stacklevel=5,
                )

    def _chances(self, belief: Belief, options: Any, offered: np.ndarray, top: int) -> np.ndarray:
        if options.ndim == 2 and len(offered) > 1:  # Decisions with the same offer are alike.
            offers, copy_of = np.unique(offered, axis=0, return_inverse=True)
            found = [self._chances(belief, options, x[None], top) for x in offers]
            return np.concatenate(found)[copy_of]
        if self.policy.is_thompson:
            values = self.values(belief.samples)
            return thompson_chances(values, belief.weights, options, offered, top)
        chances = np.empty(offered.shape)
        for at, offer in enumerate(offered):
            own = options[at] if options.ndim == 3 else options
            if top == 1:
                chances[at] = self._rule("chances", belief, own, offer)[: len(offer)]
            else:
                tries, weights = self._tries(belief, own, offer)
                chances[at] = weights @ among_best(
                    np.where(offer, tries.clip(-1e308), -np.inf), top
                )
        if np.isnan(chances).any():
            raise InputError(f"the rule {self.policy.name} gave NaN for an arm that is on offer")
        return chances

    def _random_scores(
        self, belief: Belief, options: Any, offered: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """(N, K): for each decision, one of the scores that `_chances` averages over."""
        if self.policy.is_thompson:
            draws = rng.choice(len(belief.weights), len(offered), p=belief.weights)
            return thompson_scores(self.values(belief.samples)[draws], options)
        scores = np.empty(offered.shape)
        for at, offer in enumerate(offered):
            tries, weights = self._tries(
                belief, options[at] if options.ndim == 3 else options, offer
            )
            scores[at] = rng.choice(tries, p=weights)
        return scores

    def _tries(self, belief: Belief, options: Any, offered: np.ndarray) -> tuple[Any, Any]:
        table = self._rule("tries", belief, options, offered)
        return table[:, : len(offered)], table[:, -1]

    def _rule(self, task: str, belief: Belief, options: Any, offered: np.ndarray) -> np.ndarray:
        return self._learner.rule(task, self._keys[DECIDE], belief, self._offer(options, offered))


def _key(seed: int, stream: int) -> Key:
    first, second = np.random.SeedSequence(seed).generate_state(2).tolist()
    return first, second, stream


def _layout(state: Any) -> str:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return ";".join(f"{jax.tree_util.keystr(path)}:{x.dtype}{x.shape}" for path, x in leaves)


def _resumed(
    learner: CompiledLearner,
    knowledge: Knowledge,
    chain: Chain,
    saved: SavedChain,
    like: Any,
    observed: int,
) -> Chain:
    shapes, structure = jax.tree.flatten(like)
    pairs = zip(saved.leaves, shapes, strict=True)
    leaves = [random.wrap_key_data(leaf) if is_key(shape) else leaf for leaf, shape in pairs]
    state = Carried(pack(jax.tree.unflatten(structure, leaves), np), observed)
    chain = chain._replace(state=state, last_theta=widened(saved.last_theta, len(chain.last_theta)))
    if (pool := saved.pool) is None or chain.pool is None or pool.z.shape != chain.pool.z.shape:
        return chain
    chain = chain._replace(pool=pool)
    if saved.pool_is_current:
        samples = learner.reweigh(state, knowledge, pool, pool.z, 0)[1]
        belief = Belief(samples, pool.weights / pool.weights.sum(), {})
        learner.beliefs[DECIDE] = (chain, knowledge, chain, belief)
    return chain
