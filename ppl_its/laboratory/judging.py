"""One row of a comparison: a run of a sampler, its cost, and the judgement of its draws."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.laboratory.distances import MEASURES, MIN_DRAWS, Yardstick, win_shares
from ppl_its.laboratory.draws import Draws
from ppl_its.posterior.diagnostics import MAX_RHAT, MIN_ESS
from ppl_its.posterior.fitting import checked_posterior
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import Occasion, decisions
from ppl_its.problem import Problem
from ppl_its.runtime.compiling import float64, result_shapes
from ppl_its.runtime.metering import metering, reading
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.samplers.chains import PIECE, CompiledChain, run_chains
from ppl_its.samplers.contract import Adapter, Sampler

T = TypeVar("T")
Candidate = Adapter | Posterior | Draws
Row = dict[str, float | str]

REFERENCE = "reference"
COLUMNS = [
    "coordinates",
    *(column for name in MEASURES for column in (name, f"{name}_floor")),
    *("sd_ratio", "gradients", "densities", "ess_per_second", "reference_ess_per_second"),
    *("seconds", "compile_seconds", "reference_converged", "verdict"),
]
# Each report of an evaluation is a call into Python. After this many, the rest is extrapolated.
_MOST_REPORTS = 3000


def by_label(
    samplers: object, resolve: Callable[[object], T], name_of: Callable[[T], str]
) -> dict[str, T]:
    """One sampler, several or a dict of them, each resolved and under a label of its own."""
    if isinstance(samplers, Mapping):
        resolved = [resolve(given) for given in samplers.values()]
        stems = [str(label) for label in samplers]
    else:
        if isinstance(samplers, str | Sampler) or not isinstance(samplers, Iterable):
            samplers = [samplers]
        resolved = [resolve(given) for given in samplers]
        stems = [name_of(sampler) for sampler in resolved]
    if not resolved:
        raise InputError("samplers is empty; name at least one, or leave it out for all")
    found: dict[str, T] = {}
    for stem, sampler in zip(stems, resolved, strict=True):
        label = stem
        copy = 1
        while label in found or label == REFERENCE:
            copy += 1
            label = f"{stem} ({copy})"
        found[label] = sampler
    return found


class Cost(NamedTuple):
    """For each draw, with an equal share of the start and the warm-up."""

    gradients: float = math.nan
    densities: float = math.nan


class Entry(NamedTuple):
    """Draws, and what they cost. Of draws that were given, most of that is unknown."""

    posterior: Posterior
    seconds: float = math.nan
    compile_seconds: float = math.nan
    coordinates: str = "unknown"
    cost: Cost = Cost()

    @property
    def ess_per_second(self) -> float:
        return self.posterior.diagnostics.min_ess / self.seconds if self.seconds else math.nan


class Bench(NamedTuple):
    """A problem, and the size of each run on it."""

    problem: Problem
    target: Target
    num_draws: int
    num_chains: int

    def run(self, given: Candidate, seed: int) -> Entry:
        if not isinstance(given, Adapter):
            return self._given(given)
        start = time.perf_counter()
        CompiledChain(given, self.target)
        ready = time.perf_counter()
        samples, stats = run_chains(
            given, self.target, num_draws=self.num_draws, num_chains=self.num_chains, seed=seed
        )
        seconds = time.perf_counter() - ready
        posterior = checked_posterior(self.problem, self.target, given, samples, stats, seed)
        return Entry(posterior, seconds, compile_seconds=ready - start)

    def costed(self, given: Candidate, seed: int) -> Entry:
        """`run`, and then one chain again, slowly, to count its work."""
        entry = self.run(given, seed)
        if not isinstance(given, Adapter):
            return entry
        cost = _cost_of(given, self.target, self.num_draws, seed)
        return entry._replace(coordinates=coordinates_of(given, self.target.final()), cost=cost)

    def _given(self, given: Posterior | Draws) -> Entry:
        chains, draws, *shape = given.theta.shape
        wanted = self.problem.theta_shape
        if tuple(shape) != wanted:
            raise InputError(
                f"theta has {' × '.join(map(str, shape))} entries in {given!r}, and "
                f"{' × '.join(map(str, wanted))} in this problem; its axes must be "
                "(chain, draw, d), or for several tasks (chain, draw, task, d)"
            )
        if chains * draws < MIN_DRAWS:
            raise InputError(f"a comparison needs at least {MIN_DRAWS} draws; {given!r} has fewer")
        if isinstance(given, Posterior):
            return Entry(given)
        seconds = math.nan if given.seconds is None else given.seconds
        return Entry(given.as_posterior(self.problem, self.target), seconds)


class Judge:
    """A reference, against which others are measured."""

    def __init__(self, problem: Problem, reference: Posterior) -> None:
        self.reference = reference
        self.doubts = reference.diagnostics.doubts
        self._occasions = occasions_of(problem, reference.target)
        self._yardstick = Yardstick(reference.samples, self._wins(REFERENCE, reference))

    def unjudged(self, posterior: Posterior) -> list[str]:
        """The sites that only one of the two has."""
        return sorted(self.reference.samples.keys() ^ posterior.samples.keys())

    def row(self, name: str, entry: Entry) -> Row:
        posterior = entry.posterior
        for site in self.reference.samples.keys() & posterior.samples.keys():
            own = self.reference.samples[site].shape[2:]
            other = posterior.samples[site].shape[2:]
            if own != other:
                raise InputError(
                    f"each {site} has shape {other} in {name}, and {own} in the reference"
                )
        distances = self._yardstick.measure(posterior.samples, self._wins(name, posterior))
        verdict = distances.verdict()
        checks = posterior.diagnostics
        if not (checks.max_rhat <= MAX_RHAT and checks.min_ess >= MIN_ESS):
            verdict = f"not converged; {verdict}"
        if self.doubts:
            verdict = f"reference not converged; {verdict}"
        return {
            "coordinates": entry.coordinates,
            **distances.columns(),
            **entry.cost._asdict(),
            "ess_per_second": entry.ess_per_second,
            "seconds": entry.seconds,
            "compile_seconds": entry.compile_seconds,
            "verdict": verdict,
        }

    def _wins(self, name: str, posterior: Posterior) -> list[Float[np.ndarray, "B K"]]:
        for site in posterior.target.value_sites:
            if site not in posterior.samples:
                raise InputError(
                    f"the arms' values depend on the site {site}, which {name} lacks; a sampler's "
                    "draws and the reference's both need it"
                )
        values = posterior.values
        return [win_shares(values.of_tasks(task).scores(x)) for task, x in self._occasions]


def occasions_of(problem: Problem, target: Target) -> list[Occasion]:
    """The decisions in which the best option is looked for."""
    found = decisions(problem)
    if "arm_mean" not in target.value_sites or target.actions is None:
        return found
    # Arms with the same features need not be worth the same there.
    return [occasion._replace(options=target.actions) for occasion in found]


@float64
def _cost_of(sampler: Adapter, target: Target, num_draws: int, seed: int) -> Cost:
    """Of the first chain that `run_chains` would run."""
    program = CompiledChain(sampler.metered, target)
    totals: list[Counter[str]] = []  # after each piece of the chain
    with reading() as counts:

        def goes_on(_: object) -> bool:
            jax.effects_barrier()
            totals.append(counts.copy())
            return counts["reports"] - totals[0]["reports"] < _MOST_REPORTS

        # The first piece includes the warm-up, so it takes a second to tell a draw's own cost.
        count = max(num_draws, 2 * PIECE)
        prepared = program.prepared(target)
        program.run(seed_words(seed), 0, prepared, count, goes_on)
    num_later = num_draws - PIECE

    def per_draw(kind: str) -> float:
        first = totals[0][kind]
        each_later = (totals[-1][kind] - first) / (PIECE * (len(totals) - 1))
        return (first + each_later * num_later) / num_draws

    return Cost(per_draw("gradients"), per_draw("densities"))


@float64
def coordinates_of(sampler: Adapter, target: Target) -> str:
    """Whitened if the sampler ever asks for such a frame, and else the model's own."""
    asked = result_shapes(_frames_asked_for, sampler, seed_words(0), target)
    return "whitened" if "whitened" in asked else "model"


def _frames_asked_for(sampler: Adapter, words: Array, target: Target) -> dict[str, None]:
    with metering() as asked:
        sampler.draw(as_key(words), sampler.init(as_key(words), target), target)
    return dict.fromkeys(asked)
