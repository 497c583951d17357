"""An agent's chain from one live decision to the next, in indices and arrays. It takes no lock."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax import random
from jaxtyping import Bool, Float, Int, PyTree

from ppl_its.agent.experience import Experience
from ppl_its.agent.memory import Memory, Snapshot
from ppl_its.agent.programs import ASK, DECIDE, START, Packed, Programs, key_of
from ppl_its.agent.watch import Watch
from ppl_its.errors import InferenceWarning
from ppl_its.inference.pool import Pool
from ppl_its.inference.rewards import Arrays
from ppl_its.inference.values import Values
from ppl_its.learner import Belief, Chain, Knowledge, Learner, Offer, outlook, sampled_draws
from ppl_its.model.spec import Sample
from ppl_its.policies.batches import Offers, thompson_chances, thompson_scores
from ppl_its.policies.registry import Policy, steps_left
from ppl_its.policies.rule import Outlook
from ppl_its.policies.thompson import Thompson
from ppl_its.posterior.fitting import sized_for
from ppl_its.posterior.tables import among_best
from ppl_its.problem import checks
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray, widened
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.fusing import is_key
from ppl_its.samplers.contract import Adapter
from ppl_its.samplers.describing import describe_sampler
from ppl_its.samplers.health import HEALTH, TOLERATED

_FAULTS = {"divergences": "diverged", "stuck": "did not move", "failed_solves": "did not converge"}
# It keeps a batch's random numbers apart from those of a caller who uses the same seed.
_BATCH_STREAM = 0x70706C5F
Trials: TypeAlias = Float[np.ndarray, " K"] | None  # of each arm; None unless the rule is a search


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
    leaves: list[PyTree]  # of the sampler's state
    last_theta: np.ndarray
    pool: Pool | None
    pool_is_current: bool


@dataclass(frozen=True)
class Record:
    """All that an agent's future decisions depend on, for a file, a pickle or a merge."""

    experience: Experience
    snapshot: Snapshot | None  # None to work the belief out from the experience
    chain: SavedChain | None
    counters: dict[str, int]
    sampler: dict[str, Any]  # See `describe_sampler`.
    policy: dict[str, Any]  # See `Policy.describe`.
    seed: int
    horizon: int | None


class _Place(NamedTuple):
    """A chain, and how many rewards there were at its last draw."""

    chain: Chain
    rewards_seen: int


class _Answer(NamedTuple):
    """Many draws, which serve again for as long as the knowledge is the same."""

    knowledge: Knowledge
    before: _Place
    after: _Place
    belief: Belief


class _Odds(NamedTuple):
    """A rule and a view by which to choose, and the chances that they give before any floor."""

    policy: Policy
    view: Outlook
    chances: Float[AnyArray, " K"]


class Decider:
    """A decision depends only on the seed, and on the knowledge at each decision so far."""

    def __init__(
        self,
        settings: Settings,
        memory: Memory,
        counters: dict[str, int],
        saved: SavedChain | None = None,
        *,
        seed_for_questions: int | None = None,
    ) -> None:
        self.settings = settings
        self.policy = settings.policy
        self.watch = Watch()
        self.decisions = counters.get("decisions", 0)
        self._has_checked_certainty = False
        other = settings.seed if seed_for_questions is None else seed_for_questions
        self._keys = {stream: key_of(other, stream) for stream in (START, ASK)}
        self._keys[DECIDE] = key_of(settings.seed, DECIDE)
        self._start(memory, counters, saved)

    @property
    def counters(self) -> dict[str, int]:
        chain, rewards_seen = self._place
        counts = {"draws": int(chain.draws), "decisions": self.decisions}
        counts["rewards_seen"] = rewards_seen
        return counts | dict(zip(HEALTH, chain.health.tolist(), strict=True))

    def prepare(self, memory: Memory) -> Programs:
        """Compile, if this size of problem is new. That changes nothing."""
        sampler = self.settings.sampler.online()
        target = memory.knowledge.target
        return Programs(sampler, target, sampled_draws(sampler, self.policy, target))

    def adopt(self, memory: Memory) -> None:
        """Take on data of a new shape. If the sampler refuses them, nothing changes."""
        self._start(memory, self.counters, None)

    @float64
    def fill_pool(self) -> None:
        """Now, so that the first batch or question does not wait for it."""
        if self._place.chain.pool is not None:
            self._commit(*self._next_belief(), decisions=0)

    @float64
    def record(self) -> Record:
        is_current = self._has_current_pool(self._knowledge())
        saved = _saved(self._place.chain, pool_is_current=is_current)
        return Record(
            self.memory.experience.replica(),
            self.memory.snapshot(),
            saved,
            self.counters,
            describe_sampler(self.settings.sampler),
            self.policy.describe(),
            self.settings.seed,
            self.settings.horizon,
        )

    @float64
    def choose(self, options: Options, offered: Bool[np.ndarray, " K"], top: int) -> list[int]:
        """The best `top` arms of one decision."""
        knowledge = self._knowledge()
        key = self._keys[DECIDE]
        offer = self._offer(options, offered, self._trials(len(offered)))
        if self.policy.num_draws == 1:
            chain = self._caught_up(DECIDE, self._place)
            chain, decision = self._learner.decide(key, chain, knowledge, offer, top)
            self._commit(_Place(chain, self.memory.observed), decision.belief, decisions=1)
            return decision.arms.tolist()
        # Such a rule's draws may be there already, if its chances have been asked for.
        place, belief = self._next_belief()
        choice = self._learner.choose(key, knowledge, belief, offer, top)
        self._commit(place, belief, decisions=1)
        return choice.arms.tolist()

    @float64
    def choose_many(
        self, options: Offers, offered: Bool[np.ndarray, "N K"], top: int
    ) -> tuple[Int[np.ndarray, "N top"], Float[np.ndarray, "N top"]]:
        """The best `top` arms of each decision, and the chance that each of them had."""
        place, belief = self._next_belief()
        key = self._keys[DECIDE]
        if self.policy.is_thompson:
            chances = self._chances(belief, options, offered, top)
            view = self._one_draw_each(
                self._scores_of_picks(belief, options, len(offered)), offered
            )
            arms = self._programs.choose_each(self.policy, key, np.arange(len(offered)), view, top)
        else:
            chances = np.empty(offered.shape)
            arms = np.empty((len(offered), top), int)
            trials = self._trials(offered.shape[1])
            for rows, offer in self._alike(options, offered, trials):
                odds = self._odds(belief, offer, top)
                chances[rows] = odds.chances
                arms[rows] = self._programs.choose_each(odds.policy, key, rows, odds.view, top)
                if trials is not None:  # To the next row of a search, these are pending.
                    trials[arms[rows]] += 1
        self._commit(place, belief, decisions=len(offered))
        chances = self.policy.floored(chances, offered, top)
        return arms, np.take_along_axis(chances, arms, 1).clip(0, 1)

    @float64
    def chances(
        self,
        options: Offers,
        offered: Bool[np.ndarray, "N K"],
        top: int = 1,
        num_draws: int | None = None,
    ) -> Float[np.ndarray, "N K"]:
        """Of being among the `top` arms of each decision. This changes no decision."""
        if self.policy.num_draws > 1:
            _, belief = self._next_belief()
            return self.policy.floored(self._chances(belief, options, offered, top), offered, top)
        if num_draws is None:
            belief = self._belief_for_questions()
        else:
            weights = np.full(checks.integer(num_draws, "num_draws"), 1 / num_draws)
            belief = Belief(cast(Sample, self.fresh_draws(num_draws)), weights, {})
        # `choose` may play an arm that wins in none of these draws, so one more is spread evenly.
        found = self._chances(belief, options, offered, top)
        return self.policy.floored(found, offered, top, 1 / (len(belief.weights) + 1))

    @float64
    def certainty(self, options: Offers, offered: Bool[np.ndarray, "N K"]) -> list[str]:
        """A warning, the first time that the chances of a deterministic rule are asked for."""
        policy = self.policy
        if (
            self._has_checked_certainty
            or policy.floor
            or policy.is_search  # Nobody runs one for its log.
            or policy.num_draws == 1
            or offered[0].sum() < 2
        ):
            return []
        self._has_checked_certainty = True
        is_certain = getattr(policy.rule, "is_deterministic", None)
        if is_certain is None:
            _, belief = self._next_belief()
            _, first = next(self._alike(options, offered[:1]))
            view = self._view(belief, first)
            scores = self._programs.tries(policy, self._keys[DECIDE], view).values
            is_certain = (scores == scores[:1]).all()
        if not is_certain:
            return []
        return [
            f"The rule {policy.name} is deterministic, so its propensities are 0 or 1, and "
            "its log cannot evaluate another policy. Give it a floor, as in Gittins(floor=0.05)."
        ]

    @float64
    def fresh_draws(self, count: int) -> Arrays:
        """Of every site, from a copy of the chain. They serve every question until an update."""
        sized_for(self._programs.target, count, 1)  # It refuses too many.
        knowledge = self._knowledge()
        if knowledge is not self._fresh_knowledge or len(self._fresh["theta"]) != count:
            chain = self._caught_up(ASK, self._place)
            sampler = self._learner.sampler
            _, drawn = self._programs.advance(sampler, self._keys[ASK], chain, knowledge, count)
            self._fresh: Arrays = cast(Arrays, drawn.samples)
            self._fresh_knowledge: Knowledge | None = knowledge
        return self._fresh

    def values(self, samples: Sample | Arrays) -> Values:
        return Values(self._programs.target, cast(Arrays, samples))

    @float64
    def _start(self, memory: Memory, counters: dict[str, int], saved: SavedChain | None) -> None:
        programs = self.prepare(memory)
        learner = Learner(self.settings.sampler.online(), self.policy, programs)
        knowledge = memory.knowledge
        chain = learner.init(self._keys[START], knowledge, programs.pool_size)
        health = np.array([counters.get(name, 0) for name in HEALTH])
        place = _Place(
            chain._replace(draws=counters.get("draws", 0), health=health), memory.observed
        )
        answers: dict[int, _Answer] = {}  # each stream's last
        if saved is not None and saved.layout == _layout(_on_host(chain.state)):
            place = _Place(_resumed(place.chain, saved), counters["rewards_seen"])
            pool = place.chain.pool
            if saved.pool_is_current and pool is not None and pool is saved.pool:
                samples, _ = programs.revisit(learner.sampler, place.chain, knowledge, pool.z)
                belief = Belief(samples, pool.shares, {})
                belief = learner.multiplied(self._keys[DECIDE], place.chain, knowledge, belief)
                answers[DECIDE] = _Answer(knowledge, place, place, belief)
        self._try_rule(learner, place.chain, memory)
        self.memory = memory
        self._programs = programs
        self._learner = learner
        self._place = place
        self._answers = answers
        self._fresh_knowledge = None
        self.watch.forget()

    def _try_rule(self, learner: Learner, chain: Chain, memory: Memory) -> None:
        """Compile the rule now, and show a fault in it before any decision."""
        bandit = memory.problem.bandit
        if bandit.options is None or (self.policy.is_search and self.policy.is_built_in):
            return  # Our search has no fault to show, and its draws can be dear.
        offered = np.ones(len(bandit.options), bool)
        if not self.policy.is_thompson:
            trials = np.zeros(len(offered)) if self.policy.is_search else None
            left = steps_left(self.decisions, self.settings.horizon or 0)
            offer = Offer(bandit.options, offered, self.decisions, left, trials)
            learner.decide(self._keys[DECIDE], chain, memory.knowledge, offer)
        elif self.policy.floor or not bandit.is_independent:  # Or it may never meet a tie.
            view = self._one_draw_each(np.zeros(len(offered)), offered)
            learner.steps.choose(self.policy, self._keys[DECIDE], view, 1)

    def _knowledge(self) -> Knowledge:
        self.memory.keep_time()
        knowledge = self.memory.knowledge
        if self._programs.suits(knowledge.target):
            return knowledge
        # A frame's z has no units, so where a warm-up is dear the chain outlives a change of them.
        goes_on = self._learner.sampler.has_frame and not knowledge.target.is_light
        saved = _saved(self._place.chain, pool_is_current=False) if goes_on else None
        self._start(self.memory, self.counters, saved)
        return knowledge

    def _caught_up(self, stream: int, place: _Place) -> Chain:
        """A batch of rewards may be a surprise, so two draws are discarded for each doubling."""
        news = abs(self.memory.observed - place.rewards_seen)
        if news < 2:
            return place.chain
        count = 2 * (news.bit_length() - 1)
        sampler = self._learner.sampler
        key = self._keys[stream]
        return self._programs.advance(sampler, key, place.chain, self.memory.knowledge, count)[0]

    def _believe(self, stream: int, place: _Place) -> _Answer:
        knowledge = self.memory.knowledge
        last = self._answers.get(stream)
        if last is None or last.knowledge is not knowledge or last.before is not place:
            chain = self._caught_up(stream, place)
            count = self._programs.pool_size
            chain, belief = self._learner.believe(self._keys[stream], chain, knowledge, count)
            last = _Answer(knowledge, place, _Place(chain, self.memory.observed), belief)
            self._answers[stream] = last
        return last

    def _has_current_pool(self, knowledge: Knowledge) -> bool:
        last = self._answers.get(DECIDE)
        pool = self._place.chain.pool
        if last is None or pool is None:
            return False
        return last.knowledge is knowledge and last.after.chain.pool is pool

    def _next_belief(self) -> tuple[_Place, Belief]:
        """The chain after the draws for the next decisions, and those draws."""
        if self._has_current_pool(self._knowledge()):
            return self._place, self._answers[DECIDE].belief
        answer = self._believe(DECIDE, self._place)
        return answer.after, answer.belief

    def _belief_for_questions(self) -> Belief:
        """From a copy of the chain, which then goes its own way with a pool of its own."""
        knowledge = self._knowledge()
        last = self._answers.get(ASK)
        if last is not None and last.knowledge is knowledge:
            return last.belief
        return self._believe(ASK, self._place if last is None else last.after).belief

    def _commit(self, place: _Place, belief: Belief, *, decisions: int) -> None:
        before = self._place.chain.health.tolist()
        after = place.chain.health.tolist()
        self._place = place
        self.decisions += decisions
        if self.memory.knows_units:
            self.watch.expect(belief.samples, self.memory, was_played=len(belief.weights) == 1)
        if after == before:
            return
        draws = place.chain.draws
        for name, count, earlier in zip(HEALTH, after, before, strict=True):
            # The next slice step mends a rare divergence.
            is_many = name != "divergences" or count >= max(32, TOLERATED[name] * draws)
            if is_many and count.bit_length() > earlier.bit_length():
                warnings.warn(
                    f"'{self.settings.sampler.name}' {_FAULTS[name]} at {count} of {draws} "
                    "draws so far, so those may not follow its target. Check the prior against "
                    "the rewards, or try another sampler.",
                    InferenceWarning,
                    stacklevel=5,
                )

    def _trials(self, count: int) -> Trials:
        """Each arm's logged rewards, updates and decisions, if the rule is a search."""
        if not self.policy.is_search:
            return None
        logged = self.memory.problem.rows
        trials = np.zeros(count)
        trials += np.bincount(logged.arms, logged.weights, count)[:count]
        if (archived := self.memory.experience.archive.tally) is not None:
            trials += archived.counts
        for book in self.memory.experience.books:
            trials += np.bincount(book["played"], minlength=count)[:count]
        return trials

    def _offer(self, options: Options, offered: Bool[np.ndarray, " K"], trials: Trials) -> Offer:
        left = steps_left(self.decisions, self.settings.horizon or 0)
        if trials is not None and self.memory.problem.bandit.options is None:
            trials = trials * offered  # An option that is not on offer has no features now.
        return Offer(options, offered, self.decisions, left, trials)

    def _view(self, belief: Belief, offer: Offer, top: int = 1) -> Outlook:
        return outlook(self.policy, self._programs.target, belief, offer, top)

    def _one_draw_each(self, scores: np.ndarray, offered: np.ndarray) -> Outlook:
        left = steps_left(self.decisions, self.settings.horizon or 0)
        values = scores[..., None, :]
        return Outlook._make((values, np.ones(1), offered, self.decisions, left, None, 1))

    def _scores_of_picks(self, belief: Belief, options: Offers, count: int) -> np.ndarray:
        """Each decision takes its own draw from the pool, and needs the values under no other."""
        spawn_key = _BATCH_STREAM, self.decisions
        rng = np.random.default_rng(np.random.SeedSequence(self.settings.seed, spawn_key=spawn_key))
        picks = rng.choice(len(belief.weights), count, p=belief.weights)
        return thompson_scores(self.values(belief.samples)[picks], options)

    def _alike(
        self, options: Offers, offered: np.ndarray, trials: Trials = None
    ) -> Iterator[tuple[np.ndarray, Offer]]:
        """The decisions that have the same offer, and that offer. A search takes them singly."""
        if options.ndim == 3 or trials is not None:
            for row, own in enumerate(offered):
                features = options[row] if options.ndim == 3 else cast(Options, options)
                yield np.array([row]), self._offer(features, own, trials)
            return
        options = cast(Options, options)
        if (offered == offered[:1]).all():
            yield np.arange(len(offered)), self._offer(options, offered[0], None)
        else:
            offers, kind = np.unique(offered, axis=0, return_inverse=True)
            ends = np.bincount(kind.ravel()).cumsum()
            for rows, own in zip(np.split(kind.ravel().argsort(), ends[:-1]), offers, strict=True):
                yield rows, self._offer(options, own, None)

    def _chances(
        self, belief: Belief, options: Offers, offered: Bool[np.ndarray, "N K"], top: int
    ) -> Float[np.ndarray, "N K"]:
        is_one_pass = options.ndim == 3 or len(offered) == 1
        if self.policy.is_thompson and is_one_pass:  # That is far quicker.
            values = self.values(belief.samples)
            return thompson_chances(values, np.asarray(belief.weights), options, offered, top)
        chances = np.empty(offered.shape)
        for rows, offer in self._alike(options, offered, self._trials(offered.shape[1])):
            chances[rows] = self._odds(belief, offer, top).chances
        return chances

    def _odds(self, belief: Belief, offer: Offer, top: int) -> _Odds:
        """A rule whose chances have no formula is tried many times, and one try is then played."""
        policy = self.policy
        view = self._view(belief, offer, top)
        if top == 1 and policy.is_built_in and policy.num_draws > 1:
            return _Odds(policy, view, self._programs.chances(policy, self._keys[DECIDE], view))
        if not policy.is_thompson:  # Its tries are the draws themselves.
            view = self._programs.tries(policy, self._keys[DECIDE], view)
            policy = Policy(Thompson(floor=policy.floor))
        scores = np.where(offer.offered, view.values.clip(-1e308), -np.inf)
        return _Odds(policy, view, view.weights @ among_best(scores, top))


def _on_host(state: Packed) -> PyTree:
    return replace(state, floats=np.asarray(state.floats)).tree()


def _layout(state: PyTree) -> str:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return ";".join(f"{jax.tree_util.keystr(path)}:{x.dtype}{x.shape}" for path, x in leaves)


def _saved(chain: Chain, *, pool_is_current: bool) -> SavedChain:
    state = _on_host(chain.state)
    leaves = [random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state)]
    return SavedChain(
        _layout(state),
        list(map(np.asarray, leaves)),
        np.asarray(chain.last_theta),
        chain.pool if chain.pool and chain.pool.drawn else None,
        pool_is_current,
    )


def _resumed(chain: Chain, saved: SavedChain) -> Chain:
    fresh, structure = jax.tree.flatten(_on_host(chain.state))
    pairs = zip(saved.leaves, fresh, strict=True)
    leaves = [random.wrap_key_data(leaf) if is_key(like) else leaf for leaf, like in pairs]
    pool = chain.pool
    if pool is not None and saved.pool is not None and saved.pool.z.shape == pool.z.shape:
        pool = saved.pool
    last_theta = widened(saved.last_theta, len(chain.last_theta))
    state = Packed.of(jax.tree.unflatten(structure, leaves), np)
    return chain._replace(state=state, last_theta=last_theta, pool=pool)
