"""Samplers against a reference on one problem."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_its.errors import InferenceWarning, InputError, SamplerError
from ppl_its.inference.fast.building import build_evidence, with_estimates
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence, Whole
from ppl_its.laboratory.compare_online import compare_along
from ppl_its.laboratory.distances import MEASURES, MIN_DRAWS, Distances, Yardstick
from ppl_its.posterior.diagnostics import MAX_RHAT, MIN_ESS
from ppl_its.posterior.fitting import check_draws, checked_posterior
from ppl_its.posterior.medians import fix_at_medians, needs_fixed
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import decisions
from ppl_its.problem import Bandit, Demos, History, Problem, checks
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.chains import CompiledChain, run_chains
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import CLASSES, resolve
from ppl_its.simulation.settings import Assume, Worlds

REFERENCE = "reference"
_COLUMNS = [
    *(column for name in MEASURES for column in (name, f"{name}_floor")),
    "sd_ratio",
    "ess_per_second",
    "reference_ess_per_second",
    "seconds",
    "compile_seconds",
    "reference_converged",
    "verdict",
]


class _Posteriors(dict[str, Posterior]):
    """pandas copies `attrs` deeply at every operation, and these are large and never change."""

    def __deepcopy__(self, memo: dict) -> "_Posteriors":
        return self


class _Run(NamedTuple):
    posterior: Posterior
    seconds: float
    compile_seconds: float

    @property
    def ess_per_second(self) -> float:
        return self.posterior.diagnostics.min_ess / self.seconds


def compare(
    bandit: Bandit | Worlds,
    demos: Demos = None,
    history: History | None = None,
    *,
    samplers: Iterable[str | Sampler] | Mapping[str, str | Sampler] | str | Sampler | None = None,
    reference: str | Sampler = "nuts",
    seed: int = 0,
    num_draws: int = 1000,
    num_chains: int = 4,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
    steps: int | Iterable[int] | None = None,
    num_runs: int = 20,
    assume: Assume = None,
) -> pd.DataFrame:
    """How far each sampler's draws of θ lie from the reference's, beside the Monte Carlo noise.

    If a sampler cannot infer competence, noise or prior, they are fixed at their NUTS medians for
    all. A reference in doubt, or a requested sampler that fails, raises an `InferenceWarning`.

    Args:
        bandit: with its logs, one problem. A `Scenario` or a `Replay` instead follows runs.
        samplers: names or objects, or a dict of them by label. By default, every built-in one that
            can serve the problem; along runs, 'nuts' and 'bootstrap'.
        reference: the sampler that is taken as the truth.
        progress: as for `fit`, counting samplers.
        steps: along runs, those to compare at, or how many. By default four, on a log scale.
        num_runs, assume: along runs, as for `simulate`.
        The rest: as for `fit`.

    Returns:
        One row for each sampler; docs/comparing.md defines the columns. `attrs["notes"]` lists what
        was fixed, left out or doubted, and `attrs["posteriors"]` holds each row's `Posterior` and
        the `"reference"`. Along runs, one row for each sampler and step, with means over the runs.
    """
    total = checks.integer(num_draws, "num_draws") * checks.integer(num_chains, "num_chains")
    if total < MIN_DRAWS:
        raise InputError(f"a comparison needs at least {MIN_DRAWS} draws in all; take more draws")
    if isinstance(bandit, Worlds):
        if any(x is not None for x in (demos, history, model)):
            raise InputError("a Scenario or a Replay has its own logs and model; leave those out")
        checks.integer(num_draws, "along runs, num_draws", MIN_DRAWS)
        named = _named(("nuts", "bootstrap") if samplers is None else samplers)
        options: Any = {"steps": steps, "num_runs": num_runs, "assume": assume, "seed": seed}
        options |= {"num_draws": num_draws, "num_chains": num_chains}
        with reporting(progress, "Comparing along runs") as tick:
            return compare_along(bandit, named, resolve(reference), **options, tick=tick)
    if steps is not None or assume is not None:
        raise InputError("steps and assume are for a Scenario or a Replay, in place of the bandit")
    judge, adapters = resolve(reference), _named(samplers)
    problem = with_estimates(Problem.of(bandit, demos, history))
    check_draws(problem, num_draws, num_chains)
    # Each run has its own seed, so that even the reference's own kind is independent of it.
    sequence = np.random.SeedSequence(checks.integer(seed, "seed", 0))
    seeds = sequence.generate_state(len(adapters) + 1).tolist()
    notes: list[str] = []
    results: dict[str, _Run | SamplerError] = {}
    with reporting(progress, "Comparing the samplers") as tick:
        given = (problem.bandit, problem.demos, history)
        if model is None and any(needs_fixed(x, *given) for x in (judge, *adapters.values())):
            bandit, demos, notes = fix_at_medians(*given, seed=seed)
            problem = Problem.of(bandit, demos, history)
        evidence = build_evidence(problem) if model is None else Whole(model, problem).evidence()
        run = partial(_run, problem, evidence, num_draws, num_chains)
        truth = run(judge, seeds[0])
        for done, (name, sampler) in enumerate(adapters.items(), 1):
            try:
                results[name] = run(sampler, seeds[done])
            except SamplerError as error:
                results[name] = error
            tick(done, len(adapters))
    failures = {name: x for name, x in results.items() if isinstance(x, SamplerError)}
    if len(failures) == len(adapters):
        raise next(iter(failures.values()))

    def report(note: str, *, warn: bool) -> None:
        notes.append(note)
        if warn:
            warnings.warn(note, InferenceWarning, stacklevel=3)

    # A conflict between the model and the data is no fault of any sampler's.
    conflicts = truth.posterior.diagnostics.misfits
    doubts = [x for x in truth.posterior.diagnostics.problems if x not in conflicts]
    for conflict in conflicts:
        report(conflict, warn=True)
    if doubts:
        lead = f"The reference, {judge.name}, has not converged, so every row is in doubt."
        report(" ".join([lead, *doubts]), warn=True)
    if judge.approximate:
        report(f"The reference, {judge.name}, is itself an approximation.", warn=False)

    yardstick = Yardstick(truth.posterior.theta, decisions(problem), truth.posterior._values)
    posteriors, rows = _Posteriors({REFERENCE: truth.posterior}), {}
    for name, result in results.items():
        if isinstance(result, _Run):
            posterior = posteriors[name] = result.posterior
            distances = yardstick.measure(posterior.theta, posterior._values)
            rows[name], found = _row(result, distances, bool(doubts)), posterior.diagnostics
            notes += [f"{name}: {x}" for x in found.problems if x not in found.misfits]
        elif samplers is not None:
            rows[name] = {"verdict": f"no draws: {result}"}
    for name, reason in failures.items():
        report(f"No draws from {name}: {reason}", warn=samplers is not None)

    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="sampler"), _COLUMNS)
    table["reference_ess_per_second"] = truth.ess_per_second
    table["reference_converged"] = not doubts
    table.attrs = {"notes": notes, "posteriors": posteriors}
    return table


def _run(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    num_draws: int,
    num_chains: int,
    sampler: Adapter,
    seed: int,
) -> _Run:
    start = time.perf_counter()
    CompiledChain(sampler, evidence)
    ready = time.perf_counter()
    draws = run_chains(sampler, evidence, num_draws=num_draws, num_chains=num_chains, seed=seed)
    seconds = time.perf_counter() - ready
    return _Run(checked_posterior(problem, evidence, sampler, *draws, seed), seconds, ready - start)


def _named(samplers: Any) -> dict[str, Adapter]:
    if samplers is None:
        samplers = list(CLASSES)
    elif isinstance(samplers, str | Sampler) or not isinstance(samplers, Iterable):
        samplers = [samplers]
    named: dict[str, Adapter] = {}
    pairs = samplers.items() if isinstance(samplers, Mapping) else [(None, x) for x in samplers]
    for label, sampler in pairs:
        adapter = resolve(sampler)
        name, copy = (stem := adapter.name if label is None else str(label)), 1
        while name in named or name == REFERENCE:
            copy += 1
            name = f"{stem} ({copy})"
        named[name] = adapter
    if not named:
        raise InputError("samplers is empty; name at least one, or leave it out for all")
    return named


def _row(run: _Run, distances: Distances, doubtful_reference: bool) -> dict[str, Any]:
    diagnostics = run.posterior.diagnostics
    converged = diagnostics.max_rhat <= MAX_RHAT and diagnostics.min_ess >= MIN_ESS
    return {
        **distances.columns(),
        "ess_per_second": run.ess_per_second,
        "seconds": run.seconds,
        "compile_seconds": run.compile_seconds,
        "verdict": "reference not converged; " * doubtful_reference
        + "not converged; " * (not converged)
        + _verdict(distances),
    }


def _verdict(distances: Distances) -> str:
    for word, margin in (("differs", distances.margin), ("borderline", 1.0)):
        above = [
            about
            for name, about in MEASURES.items()
            if abs(distances.values[name]) > margin * distances.floors[name]
        ]
        if above:
            return f"{word}: {', '.join(above)}"
    return "within noise"
