"""A sampler's state, carried from one live decision to the next."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import random

from ppl_its.agent.health import HEALTH, TOLERATED
from ppl_its.agent.knowledge import Knowledge
from ppl_its.agent.packing import Packed, pack
from ppl_its.agent.programs import DECIDE, LOOK, Programs
from ppl_its.errors import InferenceWarning
from ppl_its.inference.pool import Pool
from ppl_its.runtime.compiling import float64, is_key
from ppl_its.samplers.chains import no_draw_error, seed_key
from ppl_its.samplers.contract import Adapter

Arrays = dict[str, np.ndarray]
_FAULTS = {"divergences": "diverged", "stuck": "did not move", "failed_solves": "did not converge"}
# A pool for Thompson sampling: this many draws of a small problem, and fewer where they are dear.
_MOST_DRAWS, _FEWER_DRAWS, _FEWEST_DRAWS, _POOL_CELLS = 1000, 256, 32, 4_000_000


class Place(NamedTuple):
    """Where a chain stands. It is immutable, so a question can go on from it unnoticed."""

    packed: Packed
    last_theta: np.ndarray
    counters: dict[str, int]
    pool: Pool | None = None


class Draws(NamedTuple):
    samples: Arrays  # (n, ...): θ, and the sites that belong to no expert
    weights: np.ndarray  # (n,), summing to 1
    place: Place  # after them
    knowledge: Knowledge


class Saved(NamedTuple):
    layout: str  # the names, shapes and types of the leaves
    leaves: list[np.ndarray]  # of the sampler's state
    last_theta: np.ndarray
    pool: Pool | None


class Chain:
    """Draw n depends only on the seed, on n, and on the knowledge at each draw so far.

    Between two calls of `start`, the knowledge keeps its shapes. The chain's owner holds a lock
    around every call but `prepare`.

    Args:
        pool_size: the draws that the decision rule needs; None for Thompson sampling.
    """

    place: Place

    def __init__(self, sampler: Adapter, seed: int, pool_size: int | None) -> None:
        self.sampler, self.seed, self._wanted = sampler, seed, pool_size

    @float64
    def prepare(self, knowledge: Knowledge) -> Programs:
        """Compile, if this size of problem is new. That changes nothing."""
        evidence = self.sampler.sized(knowledge.evidence, spare_arms=1)
        cells = evidence.dim * (1 + evidence.model.num_experts + evidence.model.num_groups)
        size = _MOST_DRAWS if evidence.is_small or not self.sampler.has_frame else _FEWER_DRAWS
        size = self._wanted or max(_FEWEST_DRAWS, min(size, _POOL_CELLS // cells))
        return Programs(self.sampler, seed_key(self.seed), knowledge.evidence, evidence, size)

    @float64
    def start(self, knowledge: Knowledge, counters: dict[str, int], saved: Saved | None) -> None:
        """Begin afresh, or from a `saved` state if its layout still fits."""
        programs = self.prepare(knowledge)
        state = programs.begin(counters["draws"])
        if saved is not None and saved.layout == _layout(state):
            leaves = map(_restored, saved.leaves, jax.tree.leaves(state))
            pool = saved.pool if saved.pool and len(saved.pool.z) == programs.pool_size else None
            place = Place(pack(list(leaves), np), saved.last_theta, counters, pool)
        else:
            counters = counters | {"rewards_seen": knowledge.observed}
            place = Place(pack(state, np), np.full(knowledge.evidence.dim, np.nan), counters)
        self.place, self._programs = place, programs
        self._next: Draws | None = None
        self._glance: Draws | None = None
        names = ("theta", *knowledge.evidence.model.shared.centres)
        self._shared = {name: programs.sites[name] for name in names}

    @float64
    def saved(self) -> Saved:
        state = self._programs.unpacked(self.place.packed)
        leaves = [random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state)]
        arrays = list(map(np.asarray, leaves))
        return Saved(_layout(state), arrays, self.place.last_theta, self.place.pool)

    def draw(self, knowledge: Knowledge) -> Arrays:
        """One fresh draw, with a leading axis of length 1."""
        place, table = self._advance(self.place, knowledge, 1, DECIDE)
        self._commit(place)
        return {name: table[:, at] for name, at in self._shared.items()}

    def draws(self, knowledge: Knowledge) -> Draws:
        """Many weighted draws, for a decision."""
        found = self.preview(knowledge)
        self._commit(found.place)
        self._next = found if found.place.pool else None
        return found

    def preview(self, knowledge: Knowledge) -> Draws:
        """What `draws` would give next."""
        if self._next is None or self._next.knowledge is not knowledge:
            self._next = self._refreshed(self.place, knowledge, DECIDE)
        return self._next

    def glance(self, knowledge: Knowledge) -> Draws:
        """Many weighted draws for a question, from a copy of the chain that only questions move."""
        if self._glance is None or self._glance.knowledge is not knowledge:
            place = self.place if self._glance is None else self._glance.place
            self._glance = self._refreshed(place, knowledge, LOOK)
        return self._glance

    def look(self, knowledge: Knowledge, count: int) -> Arrays:
        """`count` fresh draws of every site, from a copy of the chain."""
        table = self._advance(self.place, knowledge, count, LOOK)[1]
        return {k: table[:, at] for k, at in self._programs.sites.items() if k[0] != "_"}

    def _refreshed(self, place: Place, knowledge: Knowledge, stream: int) -> Draws:
        """`inference.pool.refresh`, with its loops outside the programs so as to share them."""
        programs, count = self._programs, self._programs.pool_size
        if not self.sampler.has_frame:
            place, table = self._advance(place, knowledge, count, stream)
            samples = {name: table[:, at] for name, at in self._shared.items()}
            return Draws(samples, np.full(count, 1 / count), place, knowledge)
        pool = place.pool or Pool.empty(count, len(programs.sites["_z"]), np)
        fresh = int(place.counters.get("pool_seen") != knowledge.observed) if place.pool else count
        if not fresh:  # Nothing has been learned since the pool was weighted.
            samples = programs.revisit(place.packed, knowledge, pool.z)[0]
        while fresh:
            place, table = self._advance(place, knowledge, fresh, stream)
            z = pool.z.copy()
            z[(pool.drawn + np.arange(fresh)) % count] = table[:, programs.sites["_z"]]
            samples, log_density = programs.revisit(place.packed, knowledge, z)
            pool = pool._replace(z=z, drawn=pool.drawn + fresh).reweighted(log_density, fresh, np)
            fresh = int(pool.shortfall(np))
        place = place._replace(
            pool=pool, counters=place.counters | {"pool_seen": knowledge.observed}
        )
        return Draws(samples, pool.weights / pool.weights.sum(), place, knowledge)

    def _advance(
        self, place: Place, knowledge: Knowledge, count: int, stream: int
    ) -> tuple[Place, np.ndarray]:
        """The place after `count` draws, and a row for each."""
        programs, (packed, theta, counters, pool), tables = self._programs, place, []
        # A batch of rewards may be a surprise, so some draws after one are discarded.
        total = count + 2 * (max(knowledge.observed - counters["rewards_seen"], 1).bit_length() - 1)
        for done in range(0, total, programs.piece):
            size = min(programs.piece, total - done)
            news = programs.news(knowledge, stream, counters["draws"] + done, size, theta)
            moved, table = programs.advance(packed, news)
            thetas = table[:, self._shared["theta"]]
            if not np.isfinite(thetas).all():
                stats = {
                    k: np.reshape(x, (1, -1)) for k, x in programs.reasons(packed, news).items()
                }
                raise no_draw_error(self.sampler, stats)
            packed, theta = moved, thetas[-1]
            tables.append(table)
        table = tables[0] if len(tables) == 1 else np.concatenate(tables)
        counters = counters | {
            "draws": counters["draws"] + total,
            "rewards_seen": knowledge.observed,
        }
        if (faults := table[:, programs.sites["_health"]]).any():
            counters |= {
                k: counters[k] + int(n) for k, n in zip(HEALTH, faults.sum(0), strict=True)
            }
        return Place(packed, theta, counters, pool), table[total - count :]

    def _commit(self, place: Place) -> None:
        before, self.place, self._next = self.place.counters, place, None
        for name, fault in _FAULTS.items():
            count, draws = place.counters[name], place.counters["draws"]
            if count.bit_length() == before[name].bit_length():
                continue
            # The next slice step mends a rare divergence.
            if name != "divergences" or count >= max(32, TOLERATED[name] * draws):
                warnings.warn(
                    f"'{self.sampler.name}' {fault} at {count} of {draws} draws so far, so those "
                    "may not follow its target. Check the prior against the rewards, or try "
                    "another sampler.",
                    InferenceWarning,
                    stacklevel=5,
                )


def _layout(state: Any) -> str:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return ";".join(f"{jax.tree_util.keystr(path)}:{x.dtype}{x.shape}" for path, x in leaves)


def _restored(leaf: Any, like: Any) -> Any:
    return random.wrap_key_data(leaf) if is_key(like) else jax.device_put(leaf)
