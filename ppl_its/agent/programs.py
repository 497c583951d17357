"""An agent's compiled programs: one starts its chain, one advances it, and one revisits a pool.

Each array that crosses into or out of a program costs about as much as a small draw does. So what
changes between calls travels as one vector, and what comes back is one table.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.flatten_util import ravel_pytree

from ppl_its.agent.health import faults
from ppl_its.agent.knowledge import Knowledge
from ppl_its.agent.packing import Packed, pack, unpack
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.padding import trimmed
from ppl_its.inference.pool import revisit
from ppl_its.runtime.compiling import compiled, compiled_all, float64, fused
from ppl_its.runtime.linalg import pytree, static
from ppl_its.samplers.contract import Adapter, Info

# Separate streams of random numbers, so that looking at an agent never changes what it does.
START, DECIDE, LOOK = range(3)
_HEADER = 4  # the stream, the first draw's number, the count of draws, and the choices' weight
_MOST_DRAWS, _MOST_CELLS = 50, 8192  # in one table


@pytree
class Table:
    """A row for each draw, which holds its sites one after another."""

    rows: Array
    columns: tuple[tuple[str, tuple[int, ...]], ...] = static()  # each site's name and shape


class Programs:
    """For one shape of evidence. Between calls only its rewards and its choices' weight change."""

    @float64
    def __init__(
        self, sampler: Adapter, key: Array, evidence: Evidence, sized: Evidence, pool_size: int
    ) -> None:
        """`sized` is the evidence as the sampler is given it."""
        sampler.check(evidence)
        self.sampler, self.pool_size, self._key, self._real = sampler, pool_size, key, evidence
        self._evidence = jax.device_put(sized)
        self._blank, self._places = _layout(evidence, sized)
        news = self._blank

        def others(state: Any) -> list[tuple]:
            start, packed = (key, state, sized), jax.eval_shape(partial(pack, xp=jnp), state)
            found: list[tuple] = [(_advance, (start, packed, news))]
            if sampler.has_frame:
                z = np.zeros((pool_size, *sampler.position(state)[1].shape))
                found.append((_revisit, (start, packed, news, z)))
            return found

        self._init, self._advance, *rest = compiled_all(
            _init, sampler, (key, np.int64(0), sized), others
        )
        self._revisit = rest[0] if rest else None
        table = self._advance.out_info[1]
        self.piece, columns = table.rows.shape[0], dict(table.columns)
        # Where each site's real entries lie in a row of the table.
        sizes = list(map(math.prod, columns.values()))
        spans = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        pairs = zip(columns.items(), spans, strict=True)
        self.sites = trimmed({name: at.reshape(shape) for (name, shape), at in pairs}, evidence)

    @float64
    def begin(self, number: int) -> Any:
        """The sampler's first state, after `number` draws under other programs."""
        state = self._init(self._key, np.int64(number), self._evidence)
        self._start = (self._key, state, self._evidence)
        return state

    def news(
        self, knowledge: Knowledge, stream: int, number: int, count: int, last_theta: np.ndarray
    ) -> np.ndarray:
        news, rewards = self._blank.copy(), jax.tree.leaves(knowledge.evidence.rewards)
        header = (stream, number, count, knowledge.fade)
        news[self._places] = np.concatenate([header, last_theta, *rewards], axis=None)
        return news

    @float64
    def advance(self, packed: Packed, news: np.ndarray) -> tuple[Packed, np.ndarray]:
        """The next state, and a row for each draw, which `sites` indexes."""
        packed, table = self._advance(self._start, packed, news)
        return packed, np.asarray(table.rows)[: int(news[2])]

    @float64
    def revisit(self, packed: Packed, knowledge: Knowledge, z: np.ndarray) -> tuple:
        """As `pool.revisit`, in the frame of a state that has met this knowledge."""
        assert self._revisit is not None
        news = self.news(knowledge, 0, 0, 0, np.zeros(self._real.dim))
        samples, log_density = jax.tree.map(np.asarray, self._revisit(self._start, packed, news, z))
        return trimmed(samples, self._real), log_density

    @float64
    def reasons(self, packed: Packed, news: np.ndarray) -> Info:
        """A draw's statistics, which are worth their transfer only when it has failed."""
        arguments = (self._start, packed, news)
        return compiled(_reasons, self.sampler, *arguments)(*arguments)

    @float64
    def unpacked(self, packed: Packed) -> Any:
        return unpack((np.asarray(packed[0]), packed[1]), self._start[1])


def _layout(real: Evidence, sized: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The news at the padded sizes, and the places in it of the real entries."""
    wholes = [np.zeros(_HEADER), np.full(sized.dim, np.nan), *jax.tree.leaves(sized.rewards)]
    parts = [np.zeros(_HEADER), np.zeros(real.dim), *jax.tree.leaves(real.rewards)]
    places, start = [], 0
    for whole, part in zip(wholes, parts, strict=True):
        index = start + np.arange(np.size(whole)).reshape(np.shape(whole))
        places.append(index[tuple(map(slice, np.shape(part)))])
        start += np.size(whole)
    return np.concatenate(wholes, axis=None), np.concatenate(places, axis=None)


def _stream(key: Array, stream: Any, number: Array) -> Array:
    # fold_in takes 32 bits, and a service may outlive them.
    return random.fold_in(random.fold_in(random.fold_in(key, stream), number >> 32), number)


def _init(sampler: Adapter, key: Array, number: Array, evidence: Evidence) -> Any:
    return sampler.init(_stream(key, START, number), evidence)


def _opened(start: tuple, packed: Packed, news: Array) -> tuple:
    """The state, the rewards, the choices' counts, and the last θ."""
    _, like, evidence = start
    header, last, sums = jnp.split(news, [_HEADER, _HEADER + evidence.dim])
    rewards = ravel_pytree(evidence.rewards)[1](sums)
    return unpack(packed, like), rewards, header[3] * evidence.choices.counts, last


def _now(start: tuple, packed: Packed, news: Array) -> tuple[Any, Evidence, Array]:
    evidence = start[-1]
    # Unless they are fused, the dozens of slices take a quarter of a small problem's step.
    state, rewards, counts, last = fused(_opened, evidence.is_small)(start, packed, news)
    return (
        state,
        replace(evidence, rewards=rewards, choices=replace(evidence.choices, counts=counts)),
        last,
    )


def _advance(sampler: Adapter, start: tuple, packed: Packed, news: Array) -> tuple:
    (state, evidence, last), (stream, number, count) = (
        _now(start, packed, news),
        news[:3].astype(int),
    )
    small = evidence.is_small

    def draw(state: Any, last: Array, at: Array) -> tuple[Any, dict[str, Array]]:
        key = fused(_stream, small)(start[0], stream, number + at)
        sample, state, info = sampler.draw(key, state, evidence)
        sample["_health"] = faults(info, sample["theta"], last)
        return state, sample | ({"_z": sampler.position(state)[1]} if sampler.has_frame else {})

    # Traced once, since the loop below needs the shapes of what it gives.
    traced, shapes = jax.make_jaxpr(draw, return_shape=True)(state, last, count)
    width = sum(x.size for x in shapes[1].values())

    def step(at: Array, carry: tuple) -> tuple:
        flat = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves((*carry[:2], at)))
        state, sample = jax.tree.unflatten(jax.tree.structure(shapes), flat)
        row = jnp.concatenate([sample[name].astype(float).ravel() for name in sorted(sample)])
        return state, sample["theta"], lax.dynamic_update_index_in_dim(carry[2], row, at, 0)

    table = jnp.zeros((min(_MOST_DRAWS, max(1, _MOST_CELLS // width)), width))
    state, _, table = lax.fori_loop(0, count, step, (state, last, table))
    columns = tuple((name, x.shape) for name, x in sorted(shapes[1].items()))
    return fused(pack, small)(state, jnp), Table(table, columns)


def _revisit(sampler: Adapter, start: tuple, packed: Packed, news: Array, z: Array) -> tuple:
    state, evidence, _ = _now(start, packed, news)
    names = ("theta", *(x for x in evidence.inferred if x in evidence.model.shared.centres))
    return revisit(sampler.position(state)[0], z, evidence, names)


def _reasons(sampler: Adapter, start: tuple, packed: Packed, news: Array) -> Info:
    state, evidence, _ = _now(start, packed, news)
    return sampler.draw(_stream(start[0], *news[:2].astype(int)), state, evidence)[2]
