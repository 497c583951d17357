"""One chain on each of many data sets drawn from the prior, in one compiled program."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax, random

from ppl_its.laboratory.datasets import ModelTemplate, Sites, Template
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.cores import in_threads
from ppl_its.samplers.chains import (
    PIECE,
    compile_pieces,
    in_pieces,
    seed_key,
)
from ppl_its.samplers.contract import Adapter

_MAX_BATCH = 10
_BATCH_CELLS = 4_000_000


class Chain(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray  # (1 + draws, q): the test quantities at the truth, then at each draw kept
    stats: Sites  # each (draws × thin,)
    complete: bool  # whether the sampler gave every draw, kept or not


class Batches:
    """A sampler, compiled for data sets of a problem's shape."""

    @float64
    def __init__(self, sampler: Adapter, template: Template | ModelTemplate) -> None:
        self._template, example = template, template.example
        sampler.check(example)
        cells = sum(np.size(x) for x in jax.tree.leaves(example)) + len(template.problem.rows.arms)
        self._size = int(np.clip(_BATCH_CELLS // cells, 1, _MAX_BATCH))
        evidence = _stacked([example] * self._size)
        self._start, self._advance = compile_pieces(_start, _advance, sampler, evidence)
        self.is_stateless = not jax.tree.leaves(self._start.out_info)

    @float64
    def run(self, seed: int, count: int, num_draws: int, thin: int) -> Iterator[Chain]:
        """`count` chains in order, each on its own data set, run on every core."""
        batches, template, key = -(-count // self._size), self._template, seed_key(seed)
        truths = template.truths(np.random.default_rng(seed), batches * self._size)
        stop: list[bool] = []

        def batch(number: int) -> list[Chain]:
            rows = range(number * self._size, (number + 1) * self._size)
            worlds = [{name: x[row] for name, x in truths.items()} for row in rows]
            rngs = (np.random.default_rng([seed, 1 + row]) for row in rows)
            sets: list[Any] = list(map(template.data, rngs, worlds))
            evidence = jax.device_put(_stacked(list(map(template.evidence, sets))))
            complete = np.ones(self._size, bool)

            def advance(piece: int, state: Any) -> Any:
                return self._advance(key, np.int64(number), np.int64(piece), state, evidence)

            def goes_on(part: Any) -> bool:
                complete[~np.isfinite(part[0]["theta"]).all((0, 2))] = False
                return not stop

            state = self._start(key, np.int64(number), evidence)
            samples, stats = in_pieces(advance, state, num_draws * thin, goes_on, thin)
            chains = []
            for i in range(0 if stop else min(self._size, count - rows[0])):
                with np.errstate(all="ignore"):  # A chain without draws is counted, below.
                    found = template.quantities(sets[i], worlds[i], _column(samples, i))
                values = np.stack(list(found.values()), axis=1)
                whole = bool(complete[i]) and not np.isnan(values).any()
                chains.append(Chain(tuple(found), values, _column(stats, i), whole))
            return chains

        return chain.from_iterable(
            in_threads(batch, range(batches), on_exit=lambda: stop.append(True))
        )


def _stacked(evidence: list[Any]) -> Any:
    return jax.tree.map(lambda *xs: np.stack(xs), *evidence).final()


def _column(arrays: Sites, index: int) -> Sites:
    return {name: x[:, index] for name, x in arrays.items()}


def _keys(key: Array, batch: Array, step: Any, evidence: Any) -> Array:
    count = len(jax.tree.leaves(evidence)[0])
    return random.split(random.fold_in(random.fold_in(key, batch), step), count)


# `lax.map` and not `vmap`, under which every chain would wait for the batch's longest loop.
def _start(sampler: Adapter, key: Array, batch: Array, evidence: Any) -> Any:
    return lax.map(lambda x: sampler.init(*x), (_keys(key, batch, 0, evidence), evidence))


def _advance(
    sampler: Adapter, key: Array, batch: Array, piece: Array, state: Any, evidence: Any
) -> Any:
    inputs = (_keys(key, batch, piece + 1, evidence), state, evidence)
    state, draws = lax.map(lambda x: sampler.draws(x[0], x[1], x[2], PIECE), inputs)
    return state, jax.tree.map(lambda x: x.swapaxes(0, 1), draws)
