"""Simulation-based calibration: is the truth's rank among a sampler's draws uniform?"""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.laboratory.datasets import (
    Sites,
    Template,
    Where,
    WholeTemplate,
    condition,
    kept_numbers,
)
from ppl_its.laboratory.judging import coordinates_of
from ppl_its.laboratory.quantities import Quantities
from ppl_its.laboratory.ranks import Band, autocorrelation, band, count_below, rank_of_first
from ppl_its.problem import Bandit, Demos, History, Problem, checks, limits
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.runtime.seeds import seed_words
from ppl_its.samplers.chains import CompiledChain, no_draw_error
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import resolve

_PILOT_DATASETS = 30
_PILOT_DRAWS = 200
_MAX_THIN = 30
_THIN_ENOUGH = 0.06  # the autocorrelation to thin down to
_TOO_CORRELATED = 0.2  # and the one at which it starts to bend the ranks
_MAX_LISTED = 4
_COUNTED = {
    "diverging": "draws came by a divergent transition",
    "failed": "solves did not converge",
    "stuck": "transitions did not move",
}


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`.

    Attributes:
        sampler: the sampler's name.
        coordinates: those that it worked in, "model" or "whitened".
        ranks: for each data set and test quantity, how many draws lay below the truth.
        num_draws: the draws behind each rank.
        thin: one in this many of the sampler's draws was kept.
        level: the least chance that a correct sampler passes.
        divergences: the draws that came by a divergent transition, over all data sets.
        failed_solves: optimisations that did not converge.
        missing: data sets on which the sampler did not give every draw. They have no ranks.
        problems: what else was wrong with the sampler's runs, in sentences.
    """

    sampler: str
    ranks: pd.DataFrame
    num_draws: int
    thin: int
    level: float
    divergences: int
    failed_solves: int
    missing: int
    problems: tuple[str, ...]
    coordinates: str = "model"

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each quantity: `max_deviation`, `coverage`, `passed` and `miss`."""
        inside = (self._below >= self.band.low) & (self._below <= self.band.high)
        passed = inside.all(1)
        # Each rank stands for a stretch of quantiles, of which this much is in the central 90%.
        ends = np.array([self.ranks, self.ranks + 1]) / (self.num_draws + 1)
        coverage = np.diff(ends.clip(0.05, 0.95), axis=0)[0].mean(0) * (self.num_draws + 1)
        shift = self.gaps.sum(1)
        spread = self.gaps @ np.sign(0.5 - self.band.expected)
        miss = np.select(
            [passed, shift > abs(spread), -shift > abs(spread), spread > 0],
            ["", "too high", "too low", "too narrow"],
            "too wide",
        )
        columns = {"max_deviation": abs(self.gaps).max(1), "coverage": coverage}
        return pd.DataFrame(columns | {"passed": passed, "miss": miss}, self.ranks.columns)

    @property
    def passed(self) -> bool:
        """Whether every quantity stayed in its band, and no data set is missing."""
        return bool(self.table["passed"].all()) and not self.missing

    @property
    def verdict(self) -> str:
        """The result in sentences."""
        table = self.table.sort_values("max_deviation", ascending=False)
        failed = table[~table["passed"]]
        word = "passed" if self.passed else "failed"
        lead = f"{self.sampler} {word} calibration on {len(self.ranks) + self.missing} data sets:"
        if len(failed):
            listed = [f"{name} ({miss})" for name, miss in failed["miss"].items()]
            if len(listed) > _MAX_LISTED:
                listed[_MAX_LISTED:] = ["..."]
            found = (
                f"the ranks of {len(failed)} of {len(table)} quantities are not uniform: "
                f"{', '.join(listed)}. Their ECDFs are off by up to "
                f"{failed['max_deviation'].max():.3f}."
            )
        else:
            width = (self.band.high / len(self.ranks) - self.band.expected).max()
            found = (
                f"the ranks of all {len(table)} quantities stay in their bands, which allow an "
                f"ECDF to be off by up to {width:.3f}."
            )
        place = f"It worked in {self.coordinates} coordinates."
        return " ".join([lead, found, *self.problems, place])

    def __repr__(self) -> str:
        return f"Calibration({self.verdict})"

    @property
    def band(self) -> Band:
        """The counts of ranks, `low` and `high`, that may lie below each `expected` share."""
        return band(len(self.ranks), self.num_draws, (1 - self.level) / self.ranks.shape[1])

    @cached_property
    def gaps(self) -> Float[np.ndarray, "quantities points"]:
        """Each quantity's ECDF less the uniform one, at the points of the `band`."""
        return self._below / len(self.ranks) - self.band.expected

    @cached_property
    def _below(self) -> Int[np.ndarray, "quantities points"]:
        return count_below(self.ranks.to_numpy(), self.band.cuts)


def calibrate(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    sampler: str | Sampler = "nuts",
    num_datasets: int = 1000,
    num_draws: int = 99,
    thin: int | None = None,
    level: float = 0.99,
    seed: int = 0,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
    where: Where = None,
) -> Calibration:
    """Test a sampler on data sets drawn from the prior (Talts et al. 2018).

    The problem is a template, of one task or of several. Each data set keeps its experts, their
    options, the history's arms and which rewards are missing. The model redraws θ, all that is
    inferred, the choices and the rewards.

    Args:
        sampler: a name or an object, as for `fit`.
        num_datasets: data sets, each with one chain.
        num_draws: draws kept from each chain.
        thin: keep one draw in this many. By default a pilot run finds a number that is enough.
        level: the least chance that a correct sampler passes, over all quantities together.
        seed: the same seed gives the same result, and the same data sets for every sampler.
        model: a whole NumPyro model, as for `fit`. Its observed sites are redrawn, and whatever
            else it reads from the problem is kept.
        progress: as for `fit`, counting data sets.
        where: keep only one kind of data set. "sharp" is the tenth in which the experts' choices
            are least varied, and "diffuse" the tenth in which they are most. Or a function of the
            drawn `(demos, history)`, or with `model` of a dict of its observed sites. It sees only
            data, since a choice by the true parameters would fail a correct sampler.
    """
    adapter = resolve(sampler)
    problem = Problem.of(bandit, demos, history).written_out()
    count = checks.integer(num_datasets, "num_datasets", 10)
    num_draws = checks.integer(num_draws, "num_draws", 4)
    thin = None if thin is None else checks.integer(thin, "thin")
    if not 0.5 <= checks.number(level, "level") <= 0.9999:
        raise InputError(f"level must lie between 0.5 and 0.9999, not {level}")
    width = math.prod(problem.theta_shape) + bandit.dim * len(problem.demos)
    limits.within(count * width, limits.MAX_CELLS, "ranks", "use fewer data sets")
    limits.within(num_draws * width, limits.MAX_CELLS // 20, "numbers a chain", "take fewer draws")
    sequence = np.random.SeedSequence(checks.integer(seed, "seed", 0))
    where_seed, pilot_seed, data_seed, tie_seed = sequence.generate_state(4).tolist()

    with reporting(progress, "Calibrating") as report:
        template = Template(problem) if model is None else WholeTemplate(problem, model)
        runs = _Runs(adapter, template, where, where_seed)
        thin = thin or runs.thinning(pilot_seed)
        rng = np.random.default_rng(tie_seed)
        ranks = {}
        correlations = []
        totals = Counter[str]()
        warned: list[str] = []
        for number, chain in enumerate(runs.replications(data_seed, count, num_draws, thin)):
            totals.update({name: int(np.sum(chain.stats.get(name, 0))) for name in _COUNTED})
            warned += adapter.diagnose(chain.stats)[:1]
            if chain.complete:
                ranks[number] = rank_of_first(rng, chain.values)
                correlations.append(autocorrelation(chain.values[1:], 1))
            report(number + 1, count)
    if not ranks:
        raise no_draw_error(adapter, chain.stats)

    doubts = []
    if missing := count - len(ranks):
        doubts.append(
            f"{adapter.name} gave no draw on {missing} of {count} data sets, which have no ranks."
        )
    if (worst := np.mean(correlations, axis=0).max()) > _TOO_CORRELATED:
        doubts.append(
            f"Draws {thin} apart still have an autocorrelation of {worst:.2f}, which can fail a "
            "correct sampler. Raise thin."
        )
    for doubt in doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=2)
    table = pd.DataFrame.from_dict(ranks, "index", columns=chain.names)
    return Calibration(
        sampler=adapter.name,
        ranks=table.rename_axis(index="dataset", columns="quantity"),
        num_draws=num_draws,
        thin=thin,
        level=float(level),
        divergences=totals["diverging"],
        failed_solves=totals["failed"],
        missing=missing,
        problems=(*doubts, *_remarks(totals, count * num_draws * thin, warned)),
        coordinates=coordinates_of(adapter, runs.quantities.example.final()),
    )


class _Replication(NamedTuple):
    """One chain on one data set."""

    names: list[str]
    values: Float[np.ndarray, "1+draws q"]  # the test quantities at the truth, then at each draw
    stats: Sites  # of every draw, kept or not, with an axis for this one chain
    complete: bool  # whether the sampler gave every draw


class _Runs:
    """A sampler's chains on data sets of one shape."""

    def __init__(self, sampler: Adapter, template: Template, where: Where, seed: int) -> None:
        self._template = template
        self.quantities = Quantities(template)
        self._program = CompiledChain(sampler, self.quantities.example)
        self._keeps = condition(template, where, seed)

    def replications(
        self, seed: int, count: int, num_draws: int, thin: int
    ) -> Iterator[_Replication]:
        """`count` of them in order, each on its own data set from the prior, run on every core."""
        numbers = kept_numbers(self._template, self._keeps, seed, count)
        key = seed_words(seed)
        stop = threading.Event()

        def replicate(number: int) -> _Replication:
            data = self._template.draw(seed, number)
            target = self._template.target(data)
            is_finite = []

            def goes_on(samples: Sites) -> bool:
                is_finite.append(np.isfinite(samples["theta"]).all())
                return not stop.is_set()

            prepared = self._program.prepared(target)
            samples, stats = self._program.run(
                key, number, prepared, num_draws * thin, goes_on, thin
            )
            with np.errstate(all="ignore"):  # A chain without draws is counted as incomplete.
                found = self.quantities.of(data, target, target.trimmed(samples))
            values = np.stack(list(found.values()), axis=1)
            stats = {name: x[None] for name, x in stats.items()}
            complete = all(is_finite) and not np.isnan(values).any()
            return _Replication(list(found), values, stats, complete)

        return in_threads(replicate, numbers, on_exit=stop.set)

    def thinning(self, seed: int) -> int:
        """The first lag at which no quantity's draws are correlated, over pilot data sets."""
        if self._program.is_independent:
            return 1
        pilot = self.replications(seed, _PILOT_DATASETS, _PILOT_DRAWS, 1)
        found = [autocorrelation(chain.values[1:], _MAX_THIN) for chain in pilot if chain.complete]
        if not found:
            return 1
        low = np.abs(np.mean(found, axis=0)).max(1) < _THIN_ENOUGH
        return int(low.argmax()) + 1 if low.any() else _MAX_THIN


def _remarks(totals: Counter[str], num_steps: int, warned: list[str]) -> list[str]:
    """What went wrong in the sampler's runs."""
    found = [f"{totals[x]} of {num_steps} {what}." for x, what in _COUNTED.items() if totals[x]]
    if warned:
        found.append(f"The sampler warned on {len(warned)} data sets, first with: {warned[0]}")
    return found
