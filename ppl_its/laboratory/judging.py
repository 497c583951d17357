"""One row of a comparison: a run of a sampler, and the judgement of its draws."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ppl_its.errors import InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence
from ppl_its.laboratory.costs import Cost, coordinates_of, cost_of
from ppl_its.laboratory.distances import MEASURES, MIN_DRAWS, Yardstick
from ppl_its.laboratory.draws import Draws
from ppl_its.model.arm_values import OwnArmMeans
from ppl_its.posterior.diagnostics import MAX_RHAT, MIN_ESS
from ppl_its.posterior.fitting import checked_posterior
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import decisions
from ppl_its.problem import Problem
from ppl_its.samplers.chains import CompiledChain, run_chains
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import resolve

REFERENCE = "reference"
COLUMNS = [
    "coordinates",
    *(column for name in MEASURES for column in (name, f"{name}_floor")),
    *("sd_ratio", "gradients", "densities", "ess_per_second", "reference_ess_per_second"),
    *("seconds", "compile_seconds", "reference_converged", "verdict"),
]
Candidate = Adapter | Posterior | Draws


class Entry(NamedTuple):
    """Draws, and what they cost. Of draws that were given, most of that is unknown."""

    posterior: Posterior
    seconds: float = math.nan
    compile_seconds: float = math.nan
    coordinates: str = "unknown"
    cost: Cost = Cost(math.nan, math.nan)

    @property
    def ess_per_second(self) -> float:
        return self.posterior.diagnostics.min_ess / self.seconds if self.seconds else math.nan


def candidate(given: Any) -> Candidate:
    return given if isinstance(given, Posterior | Draws) else resolve(given)


def name_of(given: Candidate) -> str:
    return given.sampler if isinstance(given, Posterior) else given.name


def labelled(samplers: Any) -> list[tuple[str | None, Any]]:
    """One sampler, several or a dict of them, as pairs of a label, if it has one, and a sampler."""
    if isinstance(samplers, Mapping):
        pairs: list[tuple[str | None, Any]] = [(str(label), x) for label, x in samplers.items()]
    elif isinstance(samplers, str | Sampler) or not isinstance(samplers, Iterable):
        pairs = [(None, samplers)]
    else:
        pairs = [(None, x) for x in samplers]
    if not pairs:
        raise InputError("samplers is empty; name at least one, or leave it out for all")
    return pairs


def distinct(stems: Iterable[str]) -> list[str]:
    names: list[str] = []
    for stem in stems:
        name, copy = stem, 1
        while name in names or name == REFERENCE:
            copy += 1
            name = f"{stem} ({copy})"
        names.append(name)
    return names


class Bench(NamedTuple):
    """A problem, and the size of each run on it."""

    problem: Problem
    evidence: Evidence | ModelEvidence
    num_draws: int
    num_chains: int

    def run(self, given: Candidate, seed: int) -> Entry:
        if not isinstance(given, Adapter):
            return self._given(given)
        start = time.perf_counter()
        CompiledChain(given, self.evidence)
        ready = time.perf_counter()
        draws = run_chains(
            given, self.evidence, num_draws=self.num_draws, num_chains=self.num_chains, seed=seed
        )
        seconds = time.perf_counter() - ready
        posterior = checked_posterior(self.problem, self.evidence, given, *draws, seed)
        return Entry(posterior, seconds, ready - start)

    def costed(self, given: Candidate, seed: int) -> Entry:
        """`run`, and then one chain again, slowly, to count its work."""
        entry = self.run(given, seed)
        if not isinstance(given, Adapter):
            return entry
        cost = cost_of(given.metered, self.evidence, self.num_draws, seed)
        return entry._replace(coordinates=coordinates_of(given, self.evidence), cost=cost)

    def _given(self, given: Posterior | Draws) -> Entry:
        chains, draws, dim = given.theta.shape
        if dim != self.evidence.dim:
            raise InputError(
                f"theta has {dim} entries in {given!r}, and {self.evidence.dim} in this problem; "
                "its axes must be (chain, draw, d)"
            )
        if chains * draws < MIN_DRAWS:
            raise InputError(f"a comparison needs at least {MIN_DRAWS} draws; {given!r} has fewer")
        if isinstance(given, Posterior):
            return Entry(given)
        seconds = math.nan if given.seconds is None else given.seconds
        return Entry(given.as_posterior(self.problem, self.evidence), seconds)


class Judge:
    """A reference, against which others are measured."""

    def __init__(self, problem: Problem, reference: Posterior) -> None:
        self.reference, found = reference, reference.diagnostics
        # A conflict between the model and the data is no fault of any sampler's.
        self.doubts = [x for x in found.problems if x not in found.misfits]
        values = reference.values
        options = [values.actions] if isinstance(values, OwnArmMeans) else decisions(problem)
        self._yardstick = Yardstick(reference.samples, options, values)

    def unjudged(self, posterior: Posterior) -> list[str]:
        """The sites that only one of the two has."""
        return sorted(self.reference.samples.keys() ^ posterior.samples.keys())

    def row(self, name: str, entry: Entry) -> dict[str, Any]:
        posterior, found = entry.posterior, entry.posterior.diagnostics
        for site in self.reference.samples.keys() & posterior.samples.keys():
            own, other = (x.samples[site].shape[2:] for x in (self.reference, posterior))
            if own != other:
                raise InputError(
                    f"each {site} has shape {other} in {name}, and {own} in the reference"
                )
        if type(posterior.values) is not type(self.reference.values):
            raise InputError(
                f"this model has its own arm_mean, so {name} and the reference both need it"
            )
        distances = self._yardstick.measure(posterior.samples, posterior.values)
        converged = found.max_rhat <= MAX_RHAT and found.min_ess >= MIN_ESS
        return {
            "coordinates": entry.coordinates,
            **distances.columns(),
            **entry.cost._asdict(),
            "ess_per_second": entry.ess_per_second,
            "seconds": entry.seconds,
            "compile_seconds": entry.compile_seconds,
            "verdict": "reference not converged; " * bool(self.doubts)
            + "not converged; " * (not converged)
            + distances.verdict(),
        }
