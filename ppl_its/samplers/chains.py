"""Running any sampler's chains: the one loop over draws, and the programs of a fit."""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array, lax, random
from jaxtyping import Float, PyTree

from ppl_its.errors import SamplerError
from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.compiling import compiled_all, float64, to_numpy
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.loops import traced_once
from ppl_its.runtime.progress import Report
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.samplers.contract import Adapter, Info
from ppl_its.samplers.weighted import LOG_WEIGHT, resampled

# Chains advance in pieces, so that any number of draws runs the same program and can be stopped.
PIECE = 50

Arrays: TypeAlias = dict[str, np.ndarray]


class Drawn(NamedTuple):
    """Each array has a row for each draw."""

    samples: Sample
    info: Info
    z: Float[Array, "n size"] | None = None  # the chain's positions, if the sampler has a frame


def draws(
    sampler: Adapter,
    key: Array,
    state: PyTree,
    evidence: Target,
    count: int | Array,
    *,
    first: int | Array = 0,
    rows: int | None = None,
) -> tuple[PyTree, Drawn]:
    """The state after `count` draws, and those draws. Draw n takes the key `fold_in(key, n)`.

    Where `count` is traced, the result has `rows` rows, and those after the draws are zeros.
    """

    def draw(state: PyTree, at: int | Array) -> tuple[PyTree, Drawn]:
        own_key = fused(random.fold_in, evidence.is_small)(key, first + at)
        sample, state, info = sampler.draw(own_key, state, evidence)
        if not sampler.has_frame:
            return state, Drawn(sample, info)
        _, z = sampler.position(state)
        return state, Drawn(sample, info, z)

    if rows is None:
        rows = int(count)
        if rows == 1:
            state, drawn = draw(state, 0)
            return state, jax.tree.map(lambda x: x[None], drawn)
        if many := sampler.draw_many(random.fold_in(key, first), state, evidence, rows):
            state, samples, info = many
            return state, Drawn(samples, info)

    replay, (_, zeros) = traced_once(draw, state, np.int64(0))

    def step(at: Array, carry: tuple[PyTree, Drawn]) -> tuple[PyTree, Drawn]:
        state, table = carry
        state, drawn = replay(state, at.astype(int))
        table = jax.tree.map(
            lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, at, 0), table, drawn
        )
        return state, table

    table = jax.tree.map(lambda x: lax.broadcast(x, (rows,)), zeros)
    return lax.fori_loop(0, count, step, (state, table))


class CompiledChain:
    """A sampler's two programs for evidence of one shape. Making it again compiles nothing."""

    @float64
    def __init__(self, sampler: Adapter, evidence: Target) -> None:
        sampler.check(evidence)
        self.sampler = sampler
        key = seed_words(0)
        index = np.int64(0)
        sized = sampler.sized(evidence.final())
        self._start, self._advance = compiled_all(
            _start,
            sampler,
            (key, index, sized),
            lambda state: [(_advance, (key, index, index, state, sized))],
            is_quick=sampler.starts_quickly,
        )
        _, _, info = self._advance.out_info
        self._is_weighted = LOG_WEIGHT in info
        self.is_independent = not (self._is_weighted or remembers(sampler, self._start.out_info))

    def prepared(self, evidence: Target) -> Target:
        """As `run` takes it."""
        return jax.device_put(self.sampler.sized(evidence.final()))

    def run(
        self,
        key: np.ndarray,
        chain: int,
        evidence: Target,
        count: int,
        goes_on: Callable[[Arrays], bool],
        thin: int = 1,
    ) -> tuple[Arrays, Arrays]:
        """One sample in `thin` of `count` draws, and every draw's statistics.

        It stops early once `goes_on` is false for the samples of a piece.
        """
        running = self.started(key, chain, evidence, thin)
        return self.continued(running, evidence, count, goes_on)

    def started(self, key: np.ndarray, chain: int, evidence: Target, thin: int = 1) -> "_Running":
        state = self._start(key, np.int64(chain), evidence)
        return _Running(key, chain, thin, state)

    def continued(
        self,
        running: "_Running",
        evidence: Target,
        count: int,
        goes_on: Callable[[Arrays], bool],
    ) -> tuple[Arrays, Arrays]:
        """As `run`, until the chain has `count` draws with those that it had."""
        key, chain = running.key, np.int64(running.number)
        while running.size < count:
            number = np.int64(len(running.stats))
            running.state, *piece = self._advance(key, chain, number, running.state, evidence)
            samples, stats = _first_rows(piece, count - running.size)
            running.add(samples, stats, 1 if self._is_weighted else running.thin)
            if not goes_on(samples):
                break

        samples = _joined(running.samples)
        stats = _joined(running.stats)
        if self._is_weighted:
            stats["source_draw"] = self._resampled(stats[LOG_WEIGHT], [*key, running.number])
            kept = stats["source_draw"][running.thin - 1 :: running.thin]
            samples = {name: x[kept] for name, x in samples.items()}
        return samples, stats

    def _resampled(self, log_weights: np.ndarray, seed: list[int]) -> np.ndarray:
        """The samples are resampled, while the statistics stay those of the draws as made."""
        if not np.isfinite(log_weights.max()):
            raise SamplerError(f"'{self.sampler.name}' gave a log_weight of NaN or ∞, or only −∞")
        return resampled(log_weights, np.random.default_rng(seed))


@dataclass
class _Running:
    """A chain that can go on, with its pieces so far."""

    key: np.ndarray
    number: int
    thin: int
    state: PyTree
    size: int = 0  # its draws
    samples: list[Arrays] = field(default_factory=list)
    stats: list[Arrays] = field(default_factory=list)

    def add(self, samples: Arrays, stats: Arrays, thin: int) -> None:
        """Keep one sample in `thin`, and all the statistics."""
        first_kept = (thin - 1 - self.size) % thin
        self.samples.append({name: x[first_kept::thin] for name, x in samples.items()})
        self.stats.append(stats)
        self.size += len(samples["theta"])


def _first_rows(tables: list[Sample], count: int) -> list[Arrays]:
    return jax.tree.map(lambda x: x[:count], to_numpy(tables))


def _joined(pieces: list[Arrays]) -> Arrays:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def remembers(sampler: Adapter, state: PyTree) -> bool:
    """Whether a draw may depend on those before it."""
    return bool(jax.tree.leaves(state)) and not sampler.independent


class Chains:
    """A fit's chains, which can be asked for more draws."""

    @float64
    def __init__(
        self,
        sampler: Adapter,
        evidence: Target,
        *,
        num_chains: int,
        seed: int,
        progress: Report | None = None,
    ) -> None:
        self._key = seed_words(checks.integer(seed, "seed", 0))
        self._evidence = evidence
        final = evidence.final()
        self._program = CompiledChain(sampler, final)
        self._prepared = self._program.prepared(final)
        self._num_chains = num_chains
        self._running: dict[int, _Running] = {}
        self._progress = progress
        self._finished = itertools.count(1)

    @float64
    def drawn(self, num_draws: int) -> tuple[Arrays, Arrays]:
        """The samples and the sampler's statistics, each with leading axes (chain, draw)."""
        program, stop = self._program, threading.Event()
        pieces = math.ceil(num_draws / PIECE) * self._num_chains

        def goes_on(samples: Arrays) -> bool:
            if self._progress is not None:
                self._progress(next(self._finished), pieces)
            if not np.isfinite(samples["theta"]).all():
                stop.set()
            return not stop.is_set()

        def chain(number: int) -> tuple[Arrays, Arrays]:
            if number not in self._running:
                self._running[number] = program.started(self._key, number, self._prepared)
            running = self._running[number]
            return program.continued(running, self._prepared, num_draws, goes_on)

        chains = list(in_threads(chain, range(self._num_chains), on_exit=stop.set))
        for samples, stats in chains:
            if not np.isfinite(samples["theta"]).all():
                raise no_draw_error(program.sampler, {name: x[None] for name, x in stats.items()})
        chains = [(self._evidence.trimmed(samples), stats) for samples, stats in chains]
        return jax.tree.map(lambda *xs: np.stack(xs), *chains)


def run_chains(
    sampler: Adapter,
    evidence: Target,
    *,
    num_draws: int,
    num_chains: int,
    seed: int,
    progress: Report | None = None,
) -> tuple[Arrays, Arrays]:
    """See `Chains.drawn`."""
    chains = Chains(sampler, evidence, num_chains=num_chains, seed=seed, progress=progress)
    return chains.drawn(num_draws)


def no_draw_error(sampler: Adapter, stats: Arrays) -> SamplerError:
    """The error for a sampler that returned NaN, in its own words if it has any."""
    other = "elliptical" if sampler.name == "nuts" else "nuts"
    fallback = f"Check the prior and the noise sd against the data, or use sampler='{other}'."
    reasons = " ".join(sampler.diagnose(stats)) or fallback
    return SamplerError(f"'{sampler.name}' could not give a draw. {reasons}")


def _start(sampler: Adapter, key: Array, chain: Array, evidence: Target) -> PyTree:
    chain_key = random.fold_in(as_key(key), chain)
    return sampler.init(random.fold_in(chain_key, 0), evidence)


def _advance(
    sampler: Adapter, key: Array, chain: Array, piece: Array, state: PyTree, evidence: Target
) -> tuple[PyTree, Sample, Info]:
    chain_key = random.fold_in(as_key(key), chain)
    state, drawn = draws(sampler, random.fold_in(chain_key, piece + 1), state, evidence, PIECE)
    return state, drawn.samples, drawn.info
