"""One chain on each of many data sets drawn from the prior, in one compiled program."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax, random

from ppl_its.evaluation.datasets import Sites, Template
from ppl_its.inference.build import build_evidence
from ppl_its.inference.choices import count_choices
from ppl_its.inference.evidence import Evidence
from ppl_its.inference.rewards import no_rewards, with_rows
from ppl_its.inference.samplers.contract import Adapter
from ppl_its.inference.samplers.running import PIECE, compile_pieces, scan_draws, seed_key
from ppl_its.problem import Problem
from ppl_its.runtime.compiling import float64, to_numpy
from ppl_its.runtime.cores import in_threads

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
    def __init__(self, sampler: Adapter, problem: Problem) -> None:
        self._template, self._evidence = Template(problem), build_evidence(problem)
        sampler.check(self._evidence)
        cells = sum(np.size(x) for x in jax.tree.leaves(self._evidence)) + len(problem.rows.arms)
        self._size = int(np.clip(_BATCH_CELLS // cells, 1, _MAX_BATCH))
        evidence = self._stacked([problem] * self._size)
        self._start, self._advance = compile_pieces(_start, _advance, sampler, evidence)
        self.is_stateless = not jax.tree.leaves(self._start.out_info)

    def run(self, seed: int, count: int, num_draws: int, thin: int) -> Iterator[Chain]:
        """`count` chains in order, each on its own data set, run on every core."""
        batches = -(-count // self._size)
        stop: list[bool] = []
        prior_key, key = random.split(seed_key(seed))
        parameters = self._template.parameters(prior_key, batches * self._size)

        def batch(number: int) -> list[Chain]:
            rows = range(number * self._size, (number + 1) * self._size)
            worlds = [
                self._template.draw(
                    np.random.default_rng([seed, row]), {k: x[row] for k, x in parameters.items()}
                )
                for row in rows
            ]
            evidence = jax.device_put(self._stacked([data for _, data in worlds]))
            state, parts = self._start(key, np.int64(number), evidence), []
            complete = np.ones(self._size, bool)
            for start in range(0, num_draws * thin, PIECE):
                if stop:
                    return []
                state, part = self._advance(key, np.int64(number), np.int64(start), state, evidence)
                samples, stats = to_numpy(part)
                steps = np.arange(start, min(start + PIECE, num_draws * thin))
                complete &= np.isfinite(samples["theta"][:, : len(steps)]).all((1, 2))
                kept = np.flatnonzero((steps + 1) % thin == 0)
                parts.append(
                    (
                        {name: x[:, kept] for name, x in samples.items()},
                        {name: x[:, : len(steps)] for name, x in stats.items()},
                    )
                )
            samples, stats = jax.tree.map(lambda *xs: np.concatenate(xs, axis=1), *parts)
            chains = []
            for i, (truth, data) in enumerate(worlds[: count - rows[0]]):
                with np.errstate(all="ignore"):  # A chain without draws is counted, below.
                    found = self._template.quantities(
                        data, truth, {name: x[i] for name, x in samples.items()}
                    )
                values = np.stack(list(found.values()), axis=1)
                whole = bool(complete[i]) and not np.isnan(values).any()
                chains.append(
                    Chain(tuple(found), values, {name: x[i] for name, x in stats.items()}, whole)
                )
            return chains

        for chains in in_threads(batch, range(batches), on_exit=lambda: stop.append(True)):
            yield from chains

    def _stacked(self, problems: list[Problem]) -> Evidence:
        def evidence(data: Problem) -> Evidence:
            rewards = with_rows(no_rewards(data.bandit), data.bandit, data.rows)
            return replace(self._evidence, rewards=rewards, choices=count_choices(data))

        return jax.tree.map(lambda *xs: np.stack(xs), *map(evidence, problems))


def _keys(key: Array, batch: Array, step: Any, evidence: Evidence) -> Array:
    return random.split(random.fold_in(random.fold_in(key, batch), step), len(evidence.prior_mean))


# `lax.map` and not `vmap`, under which every chain would wait for the batch's longest loop.
def _start(sampler: Adapter, key: Array, batch: Array, evidence: Evidence) -> Any:
    return lax.map(lambda x: sampler.init(*x), (_keys(key, batch, 0, evidence), evidence))


def _advance(
    sampler: Adapter, key: Array, batch: Array, start: Array, state: Any, evidence: Evidence
) -> Any:
    inputs = (_keys(key, batch, start + 1, evidence), state, evidence)
    return lax.map(lambda x: scan_draws(sampler, x[0], x[1], x[2], PIECE), inputs)
