"""The learner for a live agent: its methods that need JAX, as compiled programs.

Each array that crosses into or out of a program costs about as much as a small draw does. So what
changes between calls travels as one vector, and what comes back is one table.
"""

import math
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.flatten_util import ravel_pytree

from ppl_its.agent.packing import Packed, pack
from ppl_its.errors import InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.padding import trimmed
from ppl_its.inference.pool import Pool, revisit
from ppl_its.learner import Belief, Chain, Knowledge, Learner, Offer, outlook, rule_key
from ppl_its.model.arm_values import linear_values
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import Sample
from ppl_its.policies.registry import Policy, resolve
from ppl_its.runtime.compiling import compiled, compiled_all, float64
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.executables import Program
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import pytree, static
from ppl_its.runtime.seeds import as_key
from ppl_its.runtime.size_classes import size_class
from ppl_its.samplers.chains import Drawn, no_draw_error
from ppl_its.samplers.contract import Adapter, Info

# Separate streams of random numbers, so that asking an agent never changes what it does.
START, DECIDE, ASK = range(3)
_HEADER = 6  # a key's three words, the first draw's number, the count, and the choices' weight
_MOST_DRAWS, _MOST_CELLS = 50, 8192  # in one table
# A pool for Thompson sampling: this many draws of a small problem, and fewer where they are dear.
_LARGE_POOL, _SMALL_POOL, _SMALLEST_POOL, _POOL_CELLS = 1000, 256, 32, 4_000_000
# From so many draws a chain forks. The branches do not go by the cores, or the draws would too.
_MANY_DRAWS, _BRANCHES = 100, 4

Key = tuple[int, int, int]  # two words from a seed, and a stream


class Carried(NamedTuple):
    """An agent's `Chain.state`."""

    packed: Packed  # the sampler's
    observed: int  # the rewards that it has met


@pytree
class DrawTable:
    """The chain's new faults, and then a row for each draw with its sites one after another."""

    numbers: Array
    columns: tuple[tuple[str, tuple[int, ...]], ...] = static()  # each site's name and shape


class CompiledLearner(Learner):
    """For one model and one shape of rewards. Call it in `float64`, with `observed` up to date."""

    @float64
    def __init__(self, sampler: Adapter, policy: Policy, evidence: Evidence) -> None:
        super().__init__(sampler, policy)
        sampler.check(evidence)
        self.evidence, sized = evidence, sampler.sized(evidence, spare_arms=1)
        self.observed, self._sized = 0, jax.device_put(sized)
        self._constants = jax.tree.leaves(self._sized)  # Flattening them each time is slow.
        self._has_own_reward = evidence.model.family.part is not None
        self._blank, self._places = _layout(evidence, sized)
        self._rules: dict[tuple, Program] = {}
        self.beliefs: dict[int, tuple[Chain, Knowledge, Chain, Belief]] = {}  # each stream's last
        self.pool_size = policy.num_draws
        if policy.num_draws == 1:
            cells = sized.dim * (1 + sized.model.num_experts + sized.model.num_groups)
            size = _LARGE_POOL if sized.is_small or not sampler.has_frame else _SMALL_POOL
            self.pool_size = max(_SMALLEST_POOL, min(size, _POOL_CELLS // cells))

        def others(packed: Packed) -> list[tuple]:
            found: list[tuple] = [(_advance, (sized, packed, self._blank))]
            if sampler.has_frame:
                z = np.zeros((self.pool_size, *sampler.position(packed.shapes())[1].shape))
                found.append((_revisit, (sized, packed, self._blank, z)))
            return found

        self._init, self._advance, *self._revisit = compiled_all(
            _init, sampler, (sized, self._blank), others
        )
        table = self._advance.out_info[1]
        sizes = [math.prod(shape) for _, shape in table.columns]
        self._width, spans = sum(sizes), np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        self._piece = (table.numbers.size - 3) // self._width
        # Where each site's entries lie in a row, with and without the padding.
        places = {k: at.reshape(shape) for (k, shape), at in zip(table.columns, spans, strict=True)}
        sites = trimmed({name: at for name, at in places.items() if "/" not in name}, evidence)
        self._columns, self._sites = (jax.tree.map(_quick_index, x) for x in (places, sites))
        self._frame_size = places["chain/z"].size if sampler.has_frame else 0

    def init(self, key: Key, knowledge: Knowledge, pool_size: int = 0) -> Chain:
        nowhere = np.full(self._sized.dim, np.nan)
        packed = self._init(self._sized, self._news(key, knowledge, 0, 0, nowhere))
        pool = None
        if self.sampler.has_frame:
            pool = Pool.empty(self.pool_size, self._frame_size, np)
        return Chain(Carried(packed, self.observed), 0, nowhere, np.zeros(3, int), pool)

    def believe(
        self, key: Key, chain: Chain, knowledge: Knowledge, count: int
    ) -> tuple[Chain, Belief]:
        """A pool that is up to date is used again, and so is the answer to a repeated question."""
        if count > 1 and (last := self.beliefs.get(key[2])) and last[1] is knowledge:
            if chain is last[0]:
                return last[2:]
            if chain.pool is not None and chain.pool is last[2].pool:
                return chain, last[3]
        found = super().believe(key, chain, knowledge, count)
        if count > 1:
            self.beliefs[key[2]] = (chain, knowledge, *found)
        return found

    def advance(
        self, key: Key, chain: Chain, knowledge: Knowledge, count: Any, most: int | None = None
    ) -> tuple[Chain, Drawn]:
        (packed, observed), number, last, health, pool = chain
        # A batch of rewards may be a surprise, so some draws after one are discarded.
        discarded = 2 * (max(abs(self.observed - observed), 1).bit_length() - 1)
        numbers = range(number, number + discarded + int(count))
        # A rule's own draws stay one chain's, as they are in `simulate`.
        may_fork = self.sampler.has_frame and (key[2] == ASK or self.policy.num_draws == 1)
        if may_fork and count >= _MANY_DRAWS:
            packed, rows, faults = self._forked(key, knowledge, packed, last, numbers, discarded)
        else:
            packed, rows, faults = self._run(key, knowledge, packed, last, numbers)
        rows = rows[discarded:]
        z = rows[:, self._columns["chain/z"]] if most else None
        samples: Any = {name: rows[:, at] for name, at in self._sites.items()}
        state, last = Carried(packed, self.observed), rows[-1, self._columns["theta"]]
        return Chain(state, numbers.stop, last, health + faults, pool), Drawn(samples, {}, z)

    def reweigh(
        self, state: Carried, knowledge: Knowledge, pool: Pool, z: Any, fresh: Any
    ) -> tuple[Pool, Sample]:
        def evaluate(z: np.ndarray) -> tuple[Sample, np.ndarray]:
            news = self._news((0, 0, 0), knowledge, 0, 0, np.zeros(self._sized.dim))
            found = self._revisit[0](self._constants, state.packed, news, z)
            samples, log_density = jax.tree.map(np.asarray, found)
            return trimmed(samples, self.evidence), log_density

        return pool.refreshed(z, fresh, evaluate)

    def choose(
        self, key: Key, knowledge: Knowledge, belief: Belief, offer: Offer, top: int
    ) -> tuple[Any, Any, Info]:
        rule: Any = self.policy.rule
        if top == 1 and self.policy.is_thompson and not (rule.floor or self._has_own_reward):
            # A program would take a fifth of the step, and only a tie needs its random numbers.
            linear = linear_values(belief.samples["theta"], offer.options)[0]
            scores = rule.scores_of_each(self.evidence.model.family.sign * linear)
            scores = np.where(offer.offered, scores, -np.inf)
            if len(best := (scores == scores.max()).nonzero()[0]) == 1:
                return best, True, {}
        found = self.rule("choose" if top == 1 else "rank", key, belief, offer)
        if not found[0]:
            raise InputError(f"the rule {self.policy.name} gave NaN for an arm that is on offer")
        return found[1 : 1 + top], True, {}

    def rule(self, task: str, key: Key, belief: Belief, offer: Offer) -> np.ndarray:
        """What `_rule` gives, for any number of options."""
        family, count = self.evidence.model.family, len(offer.offered)
        # A user's rule may count the arms, and so sees no padding.
        width = size_class(count + 1) if self.policy.is_built_in else count
        table = np.zeros((len(belief.weights) + 1, width + 1))
        table[0, :count], table[1:, width] = offer.offered, belief.weights
        table[1:, :count] = linear_values(belief.samples["theta"], offer.options)
        news = np.concatenate([(*key, offer.step, offer.steps_left), table], axis=None)
        own = {} if family.part is None else {k: belief.samples[k] for k in family.part.names}
        if (program := self._rules.get((task, table.shape))) is None:
            program = compiled(_rule, (self.policy, family, task, table.shape), news, own)
            self._rules[task, table.shape] = program
        return np.asarray(program(news, own))

    def _run(
        self,
        key: Key,
        knowledge: Knowledge,
        packed: Packed,
        last: np.ndarray,
        numbers: range,
        stop: Event | None = None,
    ) -> tuple[Packed, np.ndarray, np.ndarray]:
        """The state after the draws with these numbers, a row for each, and their faults."""
        tables, faults = [], np.zeros(3, int)
        for first in numbers[:: self._piece]:
            size = min(self._piece, numbers.stop - first)
            news = self._news(key, knowledge, first, size, last)
            packed, table = self._advance(self._constants, packed, news)
            flat = np.asarray(table.numbers)
            tables.append(flat[3 : 3 + size * self._width].reshape(size, -1))
            thetas = tables[-1][:, self._columns["theta"]]
            if not np.isfinite(thetas).all():
                stats = {k: tables[-1][None, :, at] for k, at in self._columns.items() if "/" in k}
                raise no_draw_error(
                    self.sampler, {k.removeprefix("info/"): x for k, x in stats.items()}
                )
            last, faults = thetas[-1], faults + flat[:3].astype(int)
            if stop is not None and stop.is_set():  # Another branch has failed, or Ctrl-C came.
                break
        return packed, tables[0] if len(tables) == 1 else np.concatenate(tables), faults

    def _forked(
        self,
        key: Key,
        knowledge: Knowledge,
        packed: Packed,
        last: np.ndarray,
        numbers: range,
        discarded: int,
    ) -> tuple[Packed, np.ndarray, np.ndarray]:
        """As `_run`, but after its first kept draw the chain forks, so as to use several cores."""
        stem = self._run(key, knowledge, packed, last, numbers[: discarded + 1])
        rest, last = numbers[discarded + 1 :], stem[1][-1, self._columns["theta"]]
        size = -(-len(rest) // _BRANCHES)
        parts = [rest[at : at + size] for at in range(0, len(rest), size)]
        branch = partial(self._run, key, knowledge, stem[0], last, stop=(stop := Event()))
        branches = in_threads(branch, parts, on_exit=stop.set)
        states, rows, faults = zip(stem, *branches, strict=True)
        return states[-1], np.concatenate(rows), np.sum(faults, 0)

    def _news(
        self, key: Key, knowledge: Knowledge, number: int, count: int, last_theta: np.ndarray
    ) -> np.ndarray:
        news, rewards = self._blank.copy(), jax.tree.leaves(knowledge.evidence.rewards)
        header = (*key, number, count, knowledge.choice_weight)
        news[self._places] = np.concatenate([header, last_theta, *rewards], axis=None)
        return news


def _quick_index(places: np.ndarray) -> Any:
    """A number or a slice for these places if there is one, since those copy nothing."""
    if places.ndim == 1 and len(places) and (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return places if places.ndim else int(places)


def _layout(real: Evidence, sized: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The news at the padded sizes, and the places in it of the real entries."""
    header = np.zeros(_HEADER + sized.dim)
    wholes, parts = ([header, *jax.tree.leaves(x.rewards)] for x in (sized, real))
    places, start = [], 0
    for whole, part in zip(wholes, parts, strict=True):
        index = start + np.arange(np.size(whole)).reshape(np.shape(whole))
        places.append(index[tuple(map(slice, np.shape(part)))])
        start += np.size(whole)
    return np.concatenate(wholes, axis=None), np.concatenate(places, axis=None)


def stream_key(words: Array, number: Any) -> Array:
    """The JAX key for a `Key`. `fold_in` counts to 2³², and a service may outlive that."""
    key = as_key(words[:2].astype(jnp.uint32))
    return random.fold_in(random.fold_in(key, words[2].astype(int)), number >> 32)


def _opened(evidence: Evidence, packed: Packed | None, news: Array) -> tuple:
    """The key, the chain, the count of draws and the knowledge."""

    def unpacked() -> tuple:
        header, last, sums = jnp.split(news, [_HEADER, _HEADER + evidence.dim])
        number, count = header[3:5].astype(int)
        chain = Chain(packed and packed.tree(), number, last, jnp.zeros(3, int))
        rewards = ravel_pytree(evidence.rewards)[1](sums)
        return (
            stream_key(header, number),
            chain,
            count,
            rewards,
            header[5] * evidence.choices.counts,
        )

    # Unless they are fused, the dozens of slices take a quarter of a small problem's step.
    *rest, rewards, counts = fused(unpacked, evidence.is_small)()
    choices = replace(evidence.choices, counts=counts)
    return *rest, Knowledge(replace(evidence, rewards=rewards, choices=choices))


def _init(sampler: Adapter, evidence: Evidence, news: Array) -> Packed:
    key, _, _, knowledge = _opened(evidence, None, news)
    return pack(Learner(sampler, resolve("thompson")).init(random.fold_in(key, 0), knowledge).state)


def _advance(sampler: Adapter, evidence: Evidence, packed: Packed, news: Array) -> tuple:
    key, chain, count, knowledge = _opened(evidence, packed, news)
    cells = 2 * evidence.dim * (1 + evidence.model.num_experts + evidence.model.num_groups)
    most = min(_MOST_DRAWS, max(1, _MOST_CELLS // cells))
    chain, drawn = Learner(sampler, resolve("thompson")).advance(key, chain, knowledge, count, most)
    columns = drawn.samples | {f"info/{name}": x for name, x in drawn.info.items()}
    columns |= {} if drawn.z is None else {"chain/z": drawn.z}

    def results() -> tuple[Packed, Array]:
        rows = [x.reshape(most, math.prod(x.shape[1:])) for x in columns.values()]
        numbers = jnp.concatenate([chain.health, jnp.concatenate(rows, 1, float).ravel()])
        return pack(chain.state), numbers

    packed, numbers = fused(results, evidence.is_small)()
    return packed, DrawTable(numbers, tuple((name, x.shape[1:]) for name, x in columns.items()))


def _revisit(sampler: Adapter, evidence: Evidence, packed: Packed, news: Array, z: Array) -> tuple:
    _, chain, _, knowledge = _opened(evidence, packed, news)
    return revisit(sampler.position(chain.state)[0], z, knowledge.evidence)


def _rule(static: tuple[Policy, Family, str, tuple[int, int]], news: Array, own: Sample) -> Array:
    """A flag and the arms, to "choose" or "rank"; the arms' "chances"; or "tries" and weights."""
    policy, family, task, shape = static

    def run() -> Array:
        table, step = news[5:].reshape(shape), news[3].astype(int)
        offer = Offer(None, table[0, :-1] > 0, step, news[4])
        view = outlook(policy, family, table[1:, :-1], Belief(own, table[1:, -1], {}), offer)
        key = rule_key(stream_key(news, step), step)
        if task == "chances":
            return policy.chances(key, view)
        if task == "tries":
            return jnp.column_stack(policy.tries(key, view))
        arms, is_sound, _ = policy.choose(key, view, 1 if task == "choose" else shape[1] - 1)
        return jnp.concatenate([is_sound[None], arms], dtype=int)

    return fused(run, task == "choose" and shape[0] == 2 and shape[1] < 1000)()
