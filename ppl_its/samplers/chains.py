"""Running any sampler's chains on fixed evidence."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, random

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.padding import trimmed
from ppl_its.problem import checks
from ppl_its.runtime.compiling import compiled_all, float64, to_numpy
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.progress import Report
from ppl_its.samplers.contract import Adapter

# Chains advance in pieces, so that any number of draws runs the same program and can be stopped.
PIECE = 50

Arrays = dict[str, np.ndarray]


def seed_key(seed: int) -> Array:
    """A key from any whole number of at least 0."""
    words: Any = np.random.SeedSequence(checks.integer(seed, "seed", 0)).generate_state(2)
    return random.wrap_key_data(words, impl="threefry2x32")


@float64
def compile_chain(sampler: Adapter, evidence: Any) -> list[Any]:
    """The programs that start and advance a chain. Later calls for the same shapes are free."""
    sampler.check(evidence)
    return compile_pieces(_start, _advance, sampler, sampler.sized(evidence).final())


def compile_pieces(
    start: Callable[..., Any], advance: Callable[..., Any], sampler: Adapter, evidence: Any
) -> list[Any]:
    """`start(key, chain, evidence)` and `advance(key, chain, piece, state, evidence)`, compiled."""
    key, index = seed_key(0), np.int64(0)
    return compiled_all(
        start,
        sampler,
        (key, index, evidence),
        lambda state: [(advance, (key, index, index, state, evidence))],
    )


@float64
def run_chains(
    sampler: Adapter,
    evidence: Any,
    *,
    num_draws: int,
    num_chains: int,
    seed: int,
    progress: Report | None = None,
) -> tuple[Arrays, Arrays]:
    """The samples and the sampler's statistics, each with leading axes (chain, draw)."""
    start, advance = compile_chain(sampler, evidence)
    key, sized = seed_key(seed), jax.device_put(sampler.sized(evidence).final())
    finished: list[int] = []
    stop: list[bool] = []

    def chain(number: int) -> tuple[Arrays, Arrays]:
        def step(piece: int, state: Any) -> Any:
            return advance(key, np.int64(number), np.int64(piece), state, sized)

        def goes_on(part: Any) -> bool:
            finished.append(number)
            if progress is not None:
                progress(len(finished), -(-num_draws // PIECE) * num_chains)
            if not np.isfinite(part[0]["theta"]).all():
                stop.append(True)
            return not stop

        return in_pieces(step, start(key, np.int64(number), sized), num_draws, goes_on)

    chains = list(in_threads(chain, range(num_chains), on_exit=lambda: stop.append(True)))
    for samples, stats in chains:
        if not np.isfinite(samples["theta"]).all():
            raise no_draw_error(sampler, {name: x[None] for name, x in stats.items()})
    chains = [(trimmed(samples, evidence), stats) for samples, stats in chains]
    return jax.tree.map(lambda *xs: np.stack(xs), *chains)


def in_pieces(
    advance: Callable[[int, Any], Any],
    state: Any,
    count: int,
    goes_on: Callable[[Any], bool],
    every: int = 1,
) -> tuple[Arrays, Arrays]:
    """`count` draws and their statistics. Each `advance(piece, state)` gives `PIECE` of them.

    Only the last of `every` samples is kept. It stops early once `goes_on(piece)` is false.
    """
    parts = []
    for piece, first in enumerate(range(0, count, PIECE)):
        state, part = advance(piece, state)
        samples, stats = jax.tree.map(lambda x, end=count - first: x[:end], to_numpy(part))
        kept = slice((every - 1 - first) % every, None, every)
        parts.append(({name: x[kept] for name, x in samples.items()}, stats))
        if not goes_on((samples, stats)):
            break
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def no_draw_error(sampler: Adapter, stats: Arrays) -> SamplerError:
    """The error for a sampler that returned NaN, in its own words if it has any."""
    other = "elliptical" if sampler.name == "nuts" else "nuts"
    fallback = f"Check the prior and the noise sd against the data, or use sampler='{other}'."
    reasons = " ".join(sampler.diagnose(stats)) or fallback
    return SamplerError(f"'{sampler.name}' could not give a draw. {reasons}")


def _start(sampler: Adapter, key: Array, chain: Array, evidence: Any) -> Any:
    return sampler.init(random.fold_in(random.fold_in(key, chain), 0), evidence)


def _advance(
    sampler: Adapter, key: Array, chain: Array, piece: Array, state: Any, evidence: Any
) -> Any:
    key = random.fold_in(random.fold_in(key, chain), piece + 1)
    return sampler.draws(key, state, evidence, PIECE)
