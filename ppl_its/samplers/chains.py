"""Running any sampler's chains: the one loop over draws, and the programs of a fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax, random

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.padding import trimmed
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

Arrays = dict[str, np.ndarray]


class Drawn(NamedTuple):
    """Each array has a row for each draw."""

    samples: Sample
    info: Info
    z: Any = None  # the chain's positions, if the sampler has a frame


def draws(
    sampler: Adapter,
    key: Array,
    state: Any,
    evidence: Target,
    count: Any,
    *,
    first: Any = 0,
    rows: int | None = None,
) -> tuple[Any, Drawn]:
    """The state after `count` draws, and those draws. Draw n takes the key `fold_in(key, n)`.

    Where `count` is traced, the result has `rows` rows, and those after the draws are zeros.
    """
    if rows is None and count > 1:
        many = sampler.draw_many(random.fold_in(key, first), state, evidence, count)
        if many is not None:
            return many[0], Drawn(*many[1])

    def draw(state: Any, at: Any) -> tuple[Any, Drawn]:
        own_key = fused(random.fold_in, evidence.is_small)(key, first + at)
        sample, state, info = sampler.draw(own_key, state, evidence)
        return state, Drawn(sample, info, sampler.position(state)[1] if sampler.has_frame else None)

    if rows is None and count == 1:
        state, drawn = draw(state, 0)
        return state, jax.tree.map(lambda x: x[None], drawn)
    replay, (_, zeros) = traced_once(draw, state, np.int64(0))

    def step(at: Array, carry: tuple[Any, Drawn]) -> tuple[Any, Drawn]:
        state, drawn = replay(carry[0], at.astype(int))
        rows = jax.tree.map(
            lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, at, 0), carry[1], drawn
        )
        return state, rows

    table = jax.tree.map(lambda x: lax.broadcast(x, (rows or count,)), zeros)
    return lax.fori_loop(0, count, step, (state, table))


class CompiledChain:
    """A sampler's two programs for evidence of one shape. Making it again compiles nothing."""

    @float64
    def __init__(self, sampler: Adapter, evidence: Target) -> None:
        sampler.check(evidence)
        self.sampler, key, index = sampler, seed_words(0), np.int64(0)
        sized = sampler.sized(evidence.final())
        self._start, self._advance = compiled_all(
            _start,
            sampler,
            (key, index, sized),
            lambda state: [(_advance, (key, index, index, state, sized))],
        )
        self._is_weighted = LOG_WEIGHT in self._advance.out_info[1][1]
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

        It stops early once `goes_on` is false for the samples of a piece. Weighted samples are
        resampled, while the statistics stay those of the draws as they were made.
        """
        state, parts = self._start(key, np.int64(chain), evidence), []
        thin, thin_later = (1, thin) if self._is_weighted else (thin, 1)
        for piece, first in enumerate(range(0, count, PIECE)):
            state, part = self._advance(key, np.int64(chain), np.int64(piece), state, evidence)
            samples, stats = jax.tree.map(lambda x, end=count - first: x[:end], to_numpy(part))
            kept = slice((thin - 1 - first) % thin, None, thin)
            parts.append(({name: x[kept] for name, x in samples.items()}, stats))
            if not goes_on(samples):
                break
        samples, stats = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        if not self._is_weighted:
            return samples, stats
        if not np.isfinite(stats[LOG_WEIGHT].max()):
            raise SamplerError(f"'{self.sampler.name}' gave a log_weight of NaN or ∞, or only −∞")
        picked = resampled(stats[LOG_WEIGHT], np.random.default_rng([*key, chain]))
        return {name: x[picked[thin_later - 1 :: thin_later]] for name, x in samples.items()}, stats


def remembers(sampler: Adapter, state: Any) -> bool:
    """Whether a draw may depend on those before it."""
    return bool(jax.tree.leaves(state)) and not getattr(sampler.sampler, "independent", False)


@float64
def run_chains(
    sampler: Adapter,
    evidence: Target,
    *,
    num_draws: int,
    num_chains: int,
    seed: int,
    progress: Report | None = None,
) -> tuple[Arrays, Arrays]:
    """The samples and the sampler's statistics, each with leading axes (chain, draw)."""
    program = CompiledChain(sampler, evidence)
    key, prepared = seed_words(checks.integer(seed, "seed", 0)), program.prepared(evidence)
    finished: list[bool] = []
    stop: list[bool] = []

    def goes_on(samples: Arrays) -> bool:
        finished.append(True)
        if progress is not None:
            progress(len(finished), -(-num_draws // PIECE) * num_chains)
        if not np.isfinite(samples["theta"]).all():
            stop.append(True)
        return not stop

    def chain(number: int) -> tuple[Arrays, Arrays]:
        return program.run(key, number, prepared, num_draws, goes_on)

    chains = list(in_threads(chain, range(num_chains), on_exit=lambda: stop.append(True)))
    for samples, stats in chains:
        if not np.isfinite(samples["theta"]).all():
            raise no_draw_error(sampler, {name: x[None] for name, x in stats.items()})
    chains = [(trimmed(samples, evidence), stats) for samples, stats in chains]
    return jax.tree.map(lambda *xs: np.stack(xs), *chains)


def no_draw_error(sampler: Adapter, stats: Arrays) -> SamplerError:
    """The error for a sampler that returned NaN, in its own words if it has any."""
    other = "elliptical" if sampler.name == "nuts" else "nuts"
    fallback = f"Check the prior and the noise sd against the data, or use sampler='{other}'."
    reasons = " ".join(sampler.diagnose(stats)) or fallback
    return SamplerError(f"'{sampler.name}' could not give a draw. {reasons}")


def _start(sampler: Adapter, key: Array, chain: Array, evidence: Target) -> Any:
    return sampler.init(random.fold_in(random.fold_in(as_key(key), chain), 0), evidence)


def _advance(
    sampler: Adapter, key: Array, chain: Array, piece: Array, state: Any, evidence: Target
) -> Any:
    key = random.fold_in(random.fold_in(as_key(key), chain), piece + 1)
    state, drawn = draws(sampler, key, state, evidence, PIECE)
    return state, (drawn.samples, drawn.info)
