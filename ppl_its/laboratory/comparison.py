"""Samplers against a reference on one problem."""

import warnings
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd

from ppl_its.errors import InferenceWarning, InputError, SamplerError
from ppl_its.inference.targets import target_of, with_estimates
from ppl_its.laboratory.compare_online import Along, compare_along
from ppl_its.laboratory.distances import MIN_DRAWS
from ppl_its.laboratory.draws import Draws
from ppl_its.laboratory.judging import (
    COLUMNS,
    REFERENCE,
    Bench,
    Candidate,
    Entry,
    Judge,
    Row,
    by_label,
)
from ppl_its.posterior.medians import fix_at_medians, needs_fixed
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demos, History, Problem, checks
from ppl_its.runtime.progress import Progress, Report, reporting
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import CLASSES, resolve
from ppl_its.simulation.settings import Assume, Worlds

Compared = str | Sampler | Posterior | Draws


class _Posteriors(dict[str, Posterior]):
    """pandas copies `attrs` deeply at every operation, and these are large and never change."""

    def __deepcopy__(self, memo: object) -> "_Posteriors":
        return self


def compare(
    bandit: Bandit | Worlds,
    demos: Demos = None,
    history: History | None = None,
    *,
    samplers: Iterable[Compared] | Mapping[str, Compared] | Compared | None = None,
    reference: Compared = "nuts",
    seed: int = 0,
    num_draws: int = 1000,
    num_chains: int = 4,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
    steps: int | Iterable[int] | None = None,
    num_runs: int = 20,
    assume: Assume = None,
) -> pd.DataFrame:
    """How far each sampler's draws lie from the reference's, beside the Monte Carlo noise.

    If a sampler cannot infer competence, noise or prior, they are fixed at their NUTS medians for
    all. A reference in doubt, or a requested sampler that fails, raises an `InferenceWarning`.

    Args:
        bandit: with its logs, one problem, of one task or of several. A `Scenario` or a `Replay`
            instead follows runs.
        samplers: names, samplers, a `Posterior` or `Draws`, or a dict of them by label. By default,
            every built-in sampler that can serve the problem; along runs, 'nuts' and 'bootstrap'.
        reference: one of the same, which is taken as the truth.
        progress: as for `fit`, counting samplers.
        steps: along runs, those to compare at, or how many. By default four, on a log scale.
        num_runs, assume: along runs, as for `simulate`.
        num_draws, num_chains, seed, model: as for `fit`.

    Returns:
        One row for each sampler; docs/comparing.md defines the columns. `attrs["notes"]` lists what
        was fixed, left out or doubted, and `attrs["posteriors"]` holds each row's `Posterior` and
        the `"reference"`. Along runs, one row for each sampler and step, with means over the runs.
    """
    total = checks.integer(num_draws, "num_draws") * checks.integer(num_chains, "num_chains")
    if total < MIN_DRAWS:
        raise InputError(f"a comparison needs at least {MIN_DRAWS} draws in all; take more draws")
    seed = checks.integer(seed, "seed", 0)
    usual = ("nuts", "bootstrap") if isinstance(bandit, Worlds) else tuple(CLASSES)
    judge = _candidate(reference)
    named = by_label(usual if samplers is None else samplers, _candidate, _name_of)
    runnable = {name: x for name, x in named.items() if isinstance(x, Adapter)}
    all_run = len(runnable) == len(named)

    if isinstance(bandit, Worlds):
        if demos is not None or history is not None:
            raise InputError("a Scenario or a Replay has its own logs; leave those out")
        if not (all_run and isinstance(judge, Adapter)):
            raise InputError(
                "along runs, every step needs new draws; give samplers, not their draws"
            )
        checks.integer(num_draws, "along runs, num_draws", MIN_DRAWS)
        along = Along(bandit, assume, model, steps, num_runs, num_draws, num_chains, seed)
        with reporting(progress, "Comparing along runs") as tick:
            return compare_along(along, runnable, judge, tick)
    if steps is not None or assume is not None:
        raise InputError("steps and assume are for a Scenario or a Replay, in place of the bandit")

    problem = with_estimates(Problem.of(bandit, demos, history))
    notes: list[str] = []
    with reporting(progress, "Comparing the samplers") as tick:
        # Draws that were given are of the problem as it stands.
        if model is None and all_run and isinstance(judge, Adapter):
            problem, notes = _as_all_can_serve(problem, [judge, *runnable.values()], seed)
        target = target_of(problem, model=model).sized_for(total)
        bench = Bench(problem, target, num_draws, num_chains)
        truth, results = _run_all(bench, judge, named, seed, tick)
    return _table(problem, truth, results, notes, were_named=samplers is not None)


def _candidate(given: object) -> Candidate:
    return given if isinstance(given, Posterior | Draws) else resolve(given)


def _name_of(given: Candidate) -> str:
    return given.sampler if isinstance(given, Posterior) else given.name


def _as_all_can_serve(
    problem: Problem, samplers: list[Adapter], seed: int
) -> tuple[Problem, list[str]]:
    """With its parameters fixed if any sampler needs that, and notes that say so."""
    given = (problem.bandit, problem.demos, problem.history)
    if not any(needs_fixed(sampler, *given) for sampler in samplers):
        return problem, []
    bandit, demos, notes = fix_at_medians(*given, seed=seed)
    return Problem.of(bandit, demos, problem.history), notes


def _run_all(
    bench: Bench, judge: Candidate, named: dict[str, Candidate], seed: int, tick: Report
) -> tuple[Entry, dict[str, Entry | SamplerError]]:
    # Each run has its own seed, so that even the reference's own kind is independent of it.
    seeds = np.random.SeedSequence(seed).generate_state(len(named) + 1).tolist()
    truth = bench.run(judge, seeds[0])
    results: dict[str, Entry | SamplerError] = {}
    for done, (name, sampler) in enumerate(named.items(), 1):
        try:
            results[name] = bench.costed(sampler, seeds[done])
        except SamplerError as error:
            results[name] = error
        tick(done, len(named))
    errors = [result for result in results.values() if isinstance(result, SamplerError)]
    if len(errors) == len(results):
        raise errors[0]
    return truth, results


def _table(
    problem: Problem,
    truth: Entry,
    results: dict[str, Entry | SamplerError],
    notes: list[str],
    *,
    were_named: bool,
) -> pd.DataFrame:
    def warn(note: str) -> None:
        notes.append(note)
        warnings.warn(note, InferenceWarning, stacklevel=4)

    judge = Judge(problem, truth.posterior)
    lead = f"The reference, {truth.posterior.sampler},"
    for conflict in truth.posterior.diagnostics.misfits:
        warn(conflict)
    if judge.doubts:
        warn(" ".join([f"{lead} has not converged, so every row is in doubt.", *judge.doubts]))
    if truth.posterior.approximate:
        notes.append(f"{lead} is itself an approximation.")

    posteriors = _Posteriors({REFERENCE: truth.posterior})
    rows: dict[str, Row] = {}
    for name, result in results.items():
        if isinstance(result, Entry):
            posteriors[name] = result.posterior
            rows[name] = judge.row(name, result)
            notes += [f"{name}: {doubt}" for doubt in result.posterior.diagnostics.doubts]
            if sites := judge.unjudged(result.posterior):
                notes.append(f"{name}: not judged on {', '.join(sites)}, which only one side has.")
        elif were_named:
            rows[name] = {"verdict": f"no draws: {result}"}
            warn(f"No draws from {name}: {result}")
        else:
            notes.append(f"No draws from {name}: {result}")
    for name, posterior in posteriors.items():
        if _data_of(posterior.problem) != _data_of(problem):
            warn(f"{name} was fitted to other data than these.")

    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="sampler"), COLUMNS)
    table["reference_ess_per_second"] = truth.ess_per_second
    table["reference_converged"] = not judge.doubts
    table.attrs = {"notes": notes, "posteriors": posteriors}
    return table


def _data_of(problem: Problem) -> list[bytes]:
    """Each expert's choices, the arms pulled and the rewards, whatever their order."""
    columns = [*problem.chosen, problem.rows.arms, problem.rows.rewards]
    return [np.sort(column).tobytes() for column in columns]
