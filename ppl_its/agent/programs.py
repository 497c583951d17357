"""A learner's `Steps` for a live agent: each is a compiled program that takes and gives NumPy.

They are compiled one by one, so that another number of options, of arms to return or of draws never
compiles the sampler again. Each array that crosses into or out of a program takes time. So the news
of a call travel as one vector, the sampler's state as another, and the draws as one table.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from threading import Event
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int, PyTree

from ppl_its.errors import InputError
from ppl_its.inference.pool import Pool
from ppl_its.inference.target import Target
from ppl_its.learner import TRACED, Chain, Choice, Knowledge, P, Steps, T, rule_key
from ppl_its.model.spec import Sample
from ppl_its.policies.registry import Policy
from ppl_its.policies.rule import Outlook
from ppl_its.runtime.arrays import AnyArray, size_class
from ppl_its.runtime.compiling import compiled, compiled_all, float64
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.executables import Program
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.pytrees import pytree, static
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.samplers.chains import Drawn, no_draw_error
from ppl_its.samplers.contract import Adapter
from ppl_its.samplers.health import HEALTH

# Separate streams of random numbers, so that asking an agent never changes what it does. Each row
# of a batch has one of its own, from `ROWS` on.
START, DECIDE, ASK, ROWS = range(4)
_MOST_DRAWS = 50  # in one table
_MOST_CELLS = 8192
# A pool for Thompson sampling has this many draws of a small problem, and fewer of a dear one.
_LARGE_POOL = 1000
_SMALL_POOL = 256
_SMALLEST_POOL = 32
_POOL_CELLS = 4_000_000
# From so many draws a chain forks. The branches do not go by the cores, or the draws would too.
_MANY_DRAWS = 100
_BRANCHES = 4
_ROWS_AT_ONCE = 128  # of a batch, unless they would have more than `_POOL_CELLS` values


def key_of(seed: int, stream: int) -> Int[np.ndarray, " 3"]:
    """What `Programs` takes for a key: two words from a seed, and a stream."""
    return np.array([*seed_words(seed), stream], np.int64)


def stream_key(words: Int[Array, " 3"], number: int | Int[Array, ""]) -> Array:
    """The JAX key of `key_of`. `fold_in` counts to 2³², and a service may outlive that."""
    key = as_key(words[:2].astype(jnp.uint32))
    return random.fold_in(random.fold_in(key, words[2]), number >> 32)


class News(NamedTuple):
    """What changes between two calls of the sampler, beside its state."""

    key: Int[AnyArray, " 3"]
    first: int | Int[Array, ""]  # the number of the first draw to make
    num_draws: int | Int[Array, ""]
    choice_weight: Float[AnyArray, ""] | None
    last_theta: Float[AnyArray, " d"]
    rewards: list[AnyArray]  # the leaves of the target's store


@pytree
class Packed:
    """A sampler's state."""

    floats: Float[AnyArray, " cells"]  # the float64 leaves, one after another
    others: list[AnyArray]
    structure: PyTree = static()
    shapes: tuple[tuple[int, ...] | None, ...] = static()  # each leaf's, if it is among the floats

    @classmethod
    def of(cls, state: PyTree, xp: ModuleType = jnp) -> "Packed":
        leaves, structure = jax.tree.flatten(state)
        shapes = tuple(np.shape(x) if jax.typeof(x).dtype == np.float64 else None for x in leaves)
        floats = [xp.ravel(x) for x, shape in zip(leaves, shapes, strict=True) if shape is not None]
        others = [x for x, shape in zip(leaves, shapes, strict=True) if shape is None]
        return cls(xp.concatenate([xp.zeros(0), *floats]), others, structure, shapes)

    def tree(self) -> PyTree:
        others = iter(self.others)
        floats = iter(_cut(self.floats, [shape for shape in self.shapes if shape is not None]))
        leaves = [next(others if shape is None else floats) for shape in self.shapes]
        return jax.tree.unflatten(self.structure, leaves)


@pytree
class DrawTable:
    """The chain's new faults, and then a row for each draw with its columns one after another."""

    numbers: Float[Array, " cells"]
    names: tuple[str, ...] = static()  # the sites, and after a "/" the statistics and z
    shapes: tuple[tuple[int, ...], ...] = static()


class _Stretch(NamedTuple):
    """Some draws of one chain."""

    state: Packed  # after them
    rows: Float[np.ndarray, "n width"]
    faults: Int[np.ndarray, " 3"]


class Programs(Steps):
    """For one sampler, one model and one shape of rewards. Call it in `float64`."""

    @float64
    def __init__(self, sampler: Adapter, target: Target, num_draws: int) -> None:
        """`num_draws` are those that the sampler makes for a decision."""
        sampler.check(target)
        self.target = target
        self._shapes = _shapes_of_rewards(target)
        self._sampler = sampler
        # A rule's own draws stay one chain's, as they are in `simulate`.
        self._forking_streams = (ASK, DECIDE) if num_draws == 1 else (ASK,)
        sized = sampler.sized(target, spare_arms=1)
        self.pool_size = _pool_size(sampler, sized) if num_draws == 1 else num_draws
        self._sized = sized
        self._redraw: Program | None = None  # Only a search needs it.
        self._nowhere = np.full(sized.dim, np.nan)
        self._constants = jax.device_put(jax.tree.leaves(sized))  # Flattening them again is slow.
        self._blank, self._places = _layout(target, sized)
        self._rules: dict[tuple[object, ...], Program] = {}

        def others(state: Packed) -> list[tuple]:
            found: list[tuple] = [(_advance, (sized, state, self._blank))]
            if sampler.has_frame:
                _, z = sampler.position(jax.eval_shape(Packed.tree, state))
                points = np.zeros((self.pool_size, *z.shape))
                found.append((_revisit, (sized, state, self._blank, points)))
            return found

        programs = compiled_all(
            _start, sampler, (sized, self._blank), others, is_quick=sampler.starts_quickly
        )
        self._start, self._advance, *self._revisit = programs
        _, table = self._advance.out_info
        self._width = sum(map(math.prod, table.shapes))
        # Where each column's entries lie in a row; and where those of each site do, unpadded.
        self._columns = dict(
            zip(table.names, _cut(np.arange(self._width), table.shapes), strict=True)
        )
        sites = target.trimmed({name: at for name, at in self._columns.items() if "/" not in name})
        self._sites = {name: _quick_index(at) for name, at in sites.items()}
        self._theta = _quick_index(self._columns["theta"])
        self._piece = (table.numbers.size - len(HEALTH)) // self._width

    def suits(self, target: Target) -> bool:
        """Rewards change their shape if they outgrow it, or if fixed arms come with features.

        The model changes with the units of a cold start.
        """
        return target.model is self.target.model and _shapes_of_rewards(target) == self._shapes

    def start(self, sampler: Adapter, key: AnyArray, knowledge: Knowledge, pooled: int) -> Chain:
        state = self._start(self._constants, self._news(key, knowledge, range(0), self._nowhere))
        pool = Pool.empty(pooled, self._columns["/z"].size, np) if pooled else None
        return Chain(state, 0, self._nowhere, np.zeros(len(HEALTH), int), pool)

    def advance(
        self,
        sampler: Adapter,
        key: AnyArray,
        chain: Chain,
        knowledge: Knowledge,
        count: int | Int[Array, ""],
        most: int | None = None,
    ) -> tuple[Chain, Drawn]:
        numbers = range(chain.draws, int(chain.draws + count))
        forks = count >= _MANY_DRAWS and sampler.has_frame and key[2] in self._forking_streams
        run = self._forked if forks else self._run
        state, rows, faults = run(key, knowledge, chain.state, chain.last_theta, numbers)
        samples = {name: rows[:, at] for name, at in self._sites.items()}
        z = None if most is None else rows[:, self._columns["/z"]]
        after = Chain(state, numbers.stop, rows[-1, self._theta], chain.health + faults, chain.pool)
        return after, Drawn._make((samples, {}, z))

    def revisit(
        self, sampler: Adapter, chain: Chain, knowledge: Knowledge, z: Float[AnyArray, "n size"]
    ) -> tuple[Sample, Float[np.ndarray, " n"]]:
        news = self._news(np.zeros(3), knowledge, range(0), self._nowhere)
        found = self._revisit[0](self._constants, chain.state, news, z)
        samples, log_density = jax.tree.map(np.asarray, found)
        return self.target.trimmed(samples), log_density

    def redraw(
        self, sampler: Adapter, key: AnyArray, chain: Chain, knowledge: Knowledge, z: AnyArray
    ) -> Float[np.ndarray, "n redraws d"]:
        news = self._news(key, knowledge, range(chain.draws, chain.draws), self._nowhere)
        if self._redraw is None:
            self._redraw = compiled(_redraw, sampler, self._sized, chain.state, news, z)
        theta = np.asarray(self._redraw(self._constants, chain.state, news, z))
        return self.target.trimmed({"theta": theta})["theta"]

    def choose(self, policy: Policy, key: AnyArray, view: Outlook, top: int) -> Choice:
        if (best := _certain_choice(policy, view, top)) is not None:
            return Choice(best, True, {})
        arms = self._rule(_choose if top == 1 else _rank, policy, key, view)
        _require_sound(policy, arms.min() >= 0)
        return Choice(arms[..., :top], True, {})

    def kernel(self, function: Callable[P, T], target: Target) -> Callable[P, T]:
        return function

    def choose_each(
        self, policy: Policy, key: np.ndarray, rows: Int[np.ndarray, " N"], view: Outlook, top: int
    ) -> Int[np.ndarray, "N top"]:
        """`choose` for some rows of a batch, each with its own key.

        They share one view, unless its values and what is offered have a first axis over them.
        """
        if view.offered.ndim == 2 and (best := _certain_choice(policy, view, top)) is not None:
            return best
        keys = np.tile(key, (len(rows), 1))
        keys[:, 2] = ROWS + rows
        is_shared = view.offered.ndim == 1
        if is_shared and len(rows) == 1:
            return np.asarray(self.choose(policy, keys[0], view, top).arms)[None]
        cells = len(view.weights) * size_class(view.offered.shape[-1] + 1)
        size = min(_ROWS_AT_ONCE, max(1, _POOL_CELLS // (4 * cells)))
        found = []
        for start in range(0, len(rows), size):
            at = np.arange(start, start + size).clip(max=len(rows) - 1)
            own = (
                view
                if is_shared
                else view._replace(values=view.values[at], offered=view.offered[at])
            )
            found.append(self.choose(policy, keys[at], own, top).arms)
        return np.concatenate(found)[: len(rows)]

    def chances(self, policy: Policy, key: np.ndarray, view: Outlook) -> Float[np.ndarray, " K"]:
        """`Policy.chances`."""
        chances = self._rule(_chances, policy, key, view)[: len(view.offered)]
        _require_sound(policy, not np.isnan(chances).any())
        return chances

    def tries(self, policy: Policy, key: np.ndarray, view: Outlook) -> Outlook:
        """`Policy.tries`, as a view whose values are the scores."""
        table = self._rule(_tries, policy, key, view)
        scores = table[:, : len(view.offered)]
        _require_sound(policy, not np.isnan(scores[:, view.offered]).any())
        return Outlook._make(
            (scores, table[:, -1], view.offered, view.step, view.steps_left, None, 1)
        )

    def _rule(
        self, function: Callable[..., Array], policy: Policy, key: AnyArray, view: Outlook
    ) -> np.ndarray:
        count = view.offered.shape[-1]
        # A user's rule may count the arms, and so sees no padding.
        width = size_class(count + 1) if policy.is_built_in else count
        values = _with_columns(view.values, width)
        offered = _with_columns(view.offered, width)
        times = np.int64(view.step), np.float64(view.steps_left)
        search: tuple = None, None  # Each argument takes time, and other rules need neither.
        if view.trials is not None:
            search = _with_columns(view.trials, width), np.int64(view.top)
        padded = Outlook._make((values, view.weights, offered, *times, *search))
        kind = function, policy, key.shape, values.shape
        if kind not in self._rules:
            self._rules[kind] = compiled(function, policy, key, padded)
        return np.asarray(self._rules[kind](key, padded))

    def _run(
        self,
        key: AnyArray,
        knowledge: Knowledge,
        state: Packed,
        last_theta: AnyArray,
        numbers: range,
        stop: Event | None = None,
    ) -> _Stretch:
        """The draws with these numbers."""
        pieces = []
        faults = np.zeros(len(HEALTH), int)
        for at in range(0, len(numbers), self._piece):
            piece = numbers[at : at + self._piece]
            news = self._news(key, knowledge, piece, last_theta)
            state, table = self._advance(self._constants, state, news)
            cells = np.asarray(table.numbers)
            faults += cells[: len(HEALTH)].astype(int)
            rows = cells[len(HEALTH) :].reshape(-1, self._width)[: len(piece)]
            if not np.isfinite(rows[:, self._theta]).all():
                columns = self._columns.items()
                stats = {k[len("info/") :]: rows[None, :, at] for k, at in columns if "info/" in k}
                raise no_draw_error(self._sampler, stats)
            pieces.append(rows)
            last_theta = rows[-1, self._theta]
            if stop is not None and stop.is_set():  # Another branch has failed, or Ctrl-C came.
                break
        return _Stretch(state, pieces[0] if len(pieces) == 1 else np.concatenate(pieces), faults)

    def _forked(
        self,
        key: AnyArray,
        knowledge: Knowledge,
        state: Packed,
        last_theta: AnyArray,
        numbers: range,
    ) -> _Stretch:
        """As `_run`, but after its first draw the chain forks, so as to use several cores."""
        stem = self._run(key, knowledge, state, last_theta, numbers[:1])
        size = math.ceil((len(numbers) - 1) / _BRANCHES)
        parts = [numbers[at : at + size] for at in range(1, len(numbers), size)]
        stop = Event()
        branch = partial(
            self._run, key, knowledge, stem.state, stem.rows[0, self._theta], stop=stop
        )
        stretches = [stem, *in_threads(branch, parts, on_exit=stop.set)]
        rows = np.concatenate([x.rows for x in stretches])
        return _Stretch(stretches[-1].state, rows, np.sum([x.faults for x in stretches], 0))

    def _news(
        self, key: AnyArray, knowledge: Knowledge, numbers: range, last_theta: AnyArray
    ) -> Float[np.ndarray, " news"]:
        rewards = jax.tree.leaves(knowledge.target.rewards)
        news = News(key, numbers.start, len(numbers), knowledge.choice_weight, last_theta, rewards)
        vector = self._blank.copy()
        vector[self._places] = np.concatenate([*news[:-1], *rewards], axis=None)
        return vector


def _certain_choice(policy: Policy, view: Outlook, top: int) -> Int[np.ndarray, "*N 1"] | None:
    """What `_choose` would give, where that takes no random number: the best arm of a lone draw.

    Calling the program would add a fifth to a small problem's step.
    """
    if not policy.is_thompson or policy.floor or top > 1 or len(view.weights) > 1:
        return None
    scores = np.where(view.offered, view.values[..., 0, :], -np.inf)
    is_best = scores == scores.max(-1, keepdims=True)
    # In a tie an offer has more than one best arm, and with a NaN it has none.
    has_one_each = np.count_nonzero(is_best) == scores.size // scores.shape[-1]
    is_certain = has_one_each and (scores.ndim == 1 or is_best.any(-1).all())
    return is_best.argmax(-1)[..., None] if is_certain else None


def _require_sound(policy: Policy, is_sound: bool) -> None:
    if not is_sound:
        raise InputError(f"the rule {policy.name} gave NaN for an arm that is on offer")


def _cut(vector: AnyArray, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    spans = pairwise([0, *accumulate(map(math.prod, shapes))])
    return [vector[slice(*span)].reshape(shape) for span, shape in zip(spans, shapes, strict=True)]


def _quick_index(places: np.ndarray) -> np.ndarray | slice | int:
    """A number or a slice for these places if there is one, since those copy nothing."""
    if places.ndim == 1 and len(places) and (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return places if places.ndim else int(places)


def _shapes_of_rewards(target: Target) -> list[tuple[int, ...]]:
    return [x.shape for x in jax.tree.leaves(target.rewards)]


def _cells(target: Target) -> int:
    """About how many numbers a draw has."""
    return target.dim * (1 + target.model.num_experts + target.model.num_groups)


def _pool_size(sampler: Adapter, target: Target) -> int:
    size = _LARGE_POOL if target.is_small or not sampler.has_frame else _SMALL_POOL
    return max(_SMALLEST_POOL, min(size, _POOL_CELLS // _cells(target)))


def _with_columns(array: AnyArray, width: int) -> np.ndarray:
    """Padded with zeros. `np.pad` would take a tenth of a small problem's step."""
    padded = np.zeros((*array.shape[:-1], width), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def _no_news(target: Target, dim: int) -> News:
    rewards = jax.tree.leaves(target.rewards)
    return News(np.zeros(3, int), 0, 0, np.zeros(()), np.zeros(dim), rewards)


def _layout(real: Target, sized: Target) -> tuple[np.ndarray, np.ndarray]:
    """The news as a vector at the padded sizes, and the places in it of the real entries."""
    wholes = jax.tree.leaves(_no_news(sized, sized.dim))
    parts = jax.tree.leaves(_no_news(real, sized.dim))
    places = []
    start = 0
    for whole, part in zip(wholes, parts, strict=True):
        index = start + np.arange(np.size(whole)).reshape(np.shape(whole))
        places.append(index[tuple(map(slice, np.shape(part)))])
        start += np.size(whole)
    return np.concatenate(wholes, axis=None, dtype=float), np.concatenate(places, axis=None)


def _opened(target: Target, state: Packed | None, vector: Array) -> tuple[News, Chain, Knowledge]:
    """The news, with a key of JAX's in it, and the chain and the knowledge that they make."""

    def opened() -> tuple[News, PyTree]:
        _, unravel = ravel_pytree(_no_news(target, target.dim))
        news = unravel(vector)
        return news._replace(key=stream_key(news.key, news.first)), state and state.tree()

    # Unless they are fused, the dozens of slices take a quarter of a small problem's step.
    news, tree = fused(opened, target.is_small)()
    chain = Chain(tree, news.first, news.last_theta, jnp.zeros(len(HEALTH), int))
    rewards = jax.tree.unflatten(jax.tree.structure(target.rewards), news.rewards)
    return news, chain, Knowledge(target.with_rewards(rewards), news.choice_weight)


def _start(sampler: Adapter, target: Target, vector: Array) -> Packed:
    news, _, knowledge = _opened(target, None, vector)
    return Packed.of(TRACED.start(sampler, random.fold_in(news.key, 0), knowledge, 0).state)


def _advance(sampler: Adapter, target: Target, state: Packed, vector: Array) -> tuple:
    news, chain, knowledge = _opened(target, state, vector)
    most = min(_MOST_DRAWS, max(1, _MOST_CELLS // (2 * _cells(target))))
    chain, drawn = TRACED.advance(sampler, news.key, chain, knowledge, news.num_draws, most)
    columns = drawn.samples | {f"info/{name}": x for name, x in drawn.info.items()}
    if drawn.z is not None:
        columns["/z"] = drawn.z

    def packed() -> tuple[Packed, Array]:
        rows = [x.reshape(most, math.prod(x.shape[1:])) for x in columns.values()]
        numbers = jnp.concatenate([chain.health, jnp.concatenate(rows, 1, float).ravel()])
        return Packed.of(chain.state), numbers

    state, numbers = fused(packed, target.is_small)()
    return state, DrawTable(numbers, tuple(columns), tuple(x.shape[1:] for x in columns.values()))


def _revisit(sampler: Adapter, target: Target, state: Packed, vector: Array, z: Array) -> tuple:
    _, chain, knowledge = _opened(target, state, vector)
    return TRACED.revisit(sampler, chain, knowledge, z)


def _redraw(sampler: Adapter, target: Target, state: Packed, vector: Array, z: Array) -> AnyArray:
    news, chain, knowledge = _opened(target, state, vector)
    return TRACED.redraw(sampler, news.key, chain, knowledge, z)


def _choose(policy: Policy, words: Array, view: Outlook, top: int = 1) -> Int[Array, "*N top"]:
    """The arms for one key, or for each of N. They are −1 where a score was NaN."""

    def one(words: Array, values: Array, offered: Array) -> Array:
        own = view._replace(values=values, offered=offered)
        choice = TRACED.choose(policy, stream_key(words, view.step), own, top)
        return jnp.where(choice.is_sound, choice.arms, -1)

    if words.ndim == 1:
        is_tiny = len(view.values) == 1 and len(view.offered) < 1000
        return fused(one, is_tiny)(words, view.values, view.offered)
    axis = None if view.offered.ndim == 1 else 0
    return jax.vmap(one, (0, axis, axis))(words, view.values, view.offered)


def _rank(policy: Policy, words: Array, view: Outlook) -> Int[Array, "*N K"]:
    return _choose(policy, words, view, view.offered.shape[-1])


def _chances(policy: Policy, words: Array, view: Outlook) -> Float[Array, " K"]:
    return policy.chances(rule_key(stream_key(words, view.step), view.step), view)


def _tries(policy: Policy, words: Array, view: Outlook) -> Float[Array, "n K+1"]:
    return jnp.column_stack(policy.tries(rule_key(stream_key(words, view.step), view.step), view))
