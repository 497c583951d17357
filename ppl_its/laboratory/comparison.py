"""Samplers against a reference on one problem."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InferenceWarning, InputError, SamplerError
from ppl_its.inference.fast.building import with_estimates
from ppl_its.inference.targets import target_of
from ppl_its.laboratory.compare_online import compare_along
from ppl_its.laboratory.distances import MIN_DRAWS
from ppl_its.laboratory.draws import Draws
from ppl_its.laboratory.judging import (
    COLUMNS,
    REFERENCE,
    Bench,
    Entry,
    Judge,
    candidate,
    distinct,
    labelled,
    name_of,
)
from ppl_its.posterior.fitting import check_draws
from ppl_its.posterior.medians import fix_at_medians, needs_fixed
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Demos, History, Problem, checks
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import CLASSES
from ppl_its.simulation.settings import Assume, Worlds

Compared = str | Sampler | Posterior | Draws


class _Posteriors(dict[str, Posterior]):
    """pandas copies `attrs` deeply at every operation, and these are large and never change."""

    def __deepcopy__(self, memo: dict) -> "_Posteriors":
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
        bandit: with its logs, one problem. A `Scenario` or a `Replay` instead follows runs.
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
    is_along = isinstance(bandit, Worlds)
    pairs = labelled(
        (("nuts", "bootstrap") if is_along else tuple(CLASSES)) if samplers is None else samplers
    )
    judge, *others = (candidate(x) for x in (reference, *(x for _, x in pairs)))
    labels = (
        name_of(x) if label is None else label for (label, _), x in zip(pairs, others, strict=True)
    )
    named: dict[str, Any] = dict(zip(distinct(labels), others, strict=True))
    all_run = all(isinstance(x, Adapter) for x in (judge, *others))
    if isinstance(bandit, Worlds):
        if any(x is not None for x in (demos, history, model)):
            raise InputError("a Scenario or a Replay has its own logs and model; leave those out")
        if not (all_run and isinstance(judge, Adapter)):
            raise InputError(
                "along runs, every step needs new draws; give samplers, not their draws"
            )
        checks.integer(num_draws, "along runs, num_draws", MIN_DRAWS)
        options: Any = {"steps": steps, "num_runs": num_runs, "assume": assume, "seed": seed}
        options |= {"num_draws": num_draws, "num_chains": num_chains}
        with reporting(progress, "Comparing along runs") as tick:
            return compare_along(bandit, named, judge, **options, tick=tick)
    if steps is not None or assume is not None:
        raise InputError("steps and assume are for a Scenario or a Replay, in place of the bandit")
    problem = with_estimates(Problem.of(bandit, demos, history))
    check_draws(problem, num_draws, num_chains)
    # Each run has its own seed, so that even the reference's own kind is independent of it.
    sequence = np.random.SeedSequence(checks.integer(seed, "seed", 0))
    seeds = sequence.generate_state(len(named) + 1).tolist()
    notes: list[str] = []
    results: dict[str, Entry | SamplerError] = {}
    with reporting(progress, "Comparing the samplers") as tick:
        given = (problem.bandit, problem.demos, history)
        # Draws that were given are of the problem as it stands.
        if model is None and all_run and any(needs_fixed(x, *given) for x in (judge, *others)):
            bandit, demos, notes = fix_at_medians(*given, seed=seed)
            problem = Problem.of(bandit, demos, history)
        bench = Bench(problem, target_of(problem, model), num_draws, num_chains)
        truth = bench.run(judge, seeds[0])
        for done, (name, sampler) in enumerate(named.items(), 1):
            try:
                results[name] = bench.costed(sampler, seeds[done])
            except SamplerError as error:
                results[name] = error
            tick(done, len(named))
    if all(isinstance(x, SamplerError) for x in results.values()):
        raise next(iter(results.values()))  # type: ignore[misc]
    return _table(problem, truth, results, notes, were_named=samplers is not None)


def _table(
    problem: Problem,
    truth: Entry,
    results: dict[str, Entry | SamplerError],
    notes: list[str],
    *,
    were_named: bool,
) -> pd.DataFrame:
    def report(note: str, *, warn: bool) -> None:
        notes.append(note)
        if warn:
            warnings.warn(note, InferenceWarning, stacklevel=4)

    judge, lead = Judge(problem, truth.posterior), f"The reference, {truth.posterior.sampler},"
    for conflict in truth.posterior.diagnostics.misfits:
        report(conflict, warn=True)
    if judge.doubts:
        doubt = f"{lead} has not converged, so every row is in doubt."
        report(" ".join([doubt, *judge.doubts]), warn=True)
    if truth.posterior.approximate:
        report(f"{lead} is itself an approximation.", warn=False)

    posteriors, rows = _Posteriors({REFERENCE: truth.posterior}), dict[str, dict[str, Any]]()
    for name, result in results.items():
        if isinstance(result, SamplerError):
            report(f"No draws from {name}: {result}", warn=were_named)
            rows |= {name: {"verdict": f"no draws: {result}"}} if were_named else {}
            continue
        posteriors[name], found = result.posterior, result.posterior.diagnostics
        rows[name] = judge.row(name, result)
        notes += [f"{name}: {x}" for x in found.problems if x not in found.misfits]
        if sites := judge.unjudged(result.posterior):
            notes.append(f"{name}: not judged on {', '.join(sites)}, which only one side has.")
    for name, posterior in posteriors.items():
        if not _has_the_data(posterior.problem, problem):
            report(f"{name} was fitted to other data than these.", warn=True)

    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="sampler"), COLUMNS)
    table["reference_ess_per_second"] = truth.ess_per_second
    table["reference_converged"] = not judge.doubts
    table.attrs = {"notes": notes, "posteriors": posteriors}
    return table


def _has_the_data(fitted: Problem, problem: Problem) -> bool:
    first, second = ([*x.chosen, x.rows.arms, x.rows.rewards] for x in (fitted, problem))
    return len(first) == len(second) and all(
        map(np.array_equal, map(np.sort, first), map(np.sort, second))
    )
