"""From a problem to a checked posterior."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.fast.building import with_estimates
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence, Whole
from ppl_its.inference.numpyro_api import data_of, run_model
from ppl_its.inference.targets import target_of
from ppl_its.posterior.averages import about_arms
from ppl_its.posterior.choice_share import weigh_sources
from ppl_its.posterior.conflicts import NO_NOISE, find_conflicts, summarise
from ppl_its.posterior.diagnostics import Diagnostics, diagnose
from ppl_its.posterior.misfits import find_misfits
from ppl_its.posterior.mode import medians
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.task_fitting import fit_tasks
from ppl_its.problem import Bandit, Demos, History, Problem, checks, limits
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.runtime.text import worded
from ppl_its.samplers.chains import run_chains
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import resolve


def fit(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    sampler: str | Sampler = "nuts",
    num_draws: int = 1000,
    num_chains: int = 4,
    seed: int = 0,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
    fast: bool = True,
) -> Posterior:
    """Sample the posterior of Eq. 3.1. Every reason to doubt it raises an `InferenceWarning`.

    Args:
        bandit: the arms and the prior.
        demos: one expert's `Demonstrations`, or a list with one for each expert. If they name
            several tasks, the result is a `TaskPosterior`.
        history: the learner's own pulls.
        sampler: "nuts", "bootstrap", "grid", "exact", "laplace", "variational", "elliptical", or
            an object that keeps the `Sampler` contract.
        num_draws: draws in each chain.
        num_chains: chains, which run in parallel.
        seed: the same seed gives the same draws.
        model: a NumPyro model of your own, called as `model(bandit, demos, history)`, with a
            site `theta`.
        progress: True for a bar, False for silence, or a function of (done, total), which any
            thread may call. By default a terminal gets the bar, and anything else a line on
            standard error now and then in a long wait.
        fast: with False, the sampler gets `numpyro_model` itself, row by row, and no sufficient
            statistics or structured frames. The posterior is the same.
    """
    settings: Any = {"num_draws": num_draws, "num_chains": num_chains, "seed": seed}
    settings |= {"sampler": sampler, "model": model, "progress": progress, "fast": fast}
    return warned(fit_quietly(bandit, demos, history, **settings))


def fit_quietly(
    bandit: Bandit,
    demos: Demos,
    history: History | None = None,
    *,
    sampler: str | Sampler = "nuts",
    model: Callable[..., None] | None = None,
    **settings: Any,
) -> Posterior:
    """`fit`, for a caller who passes on its `diagnostics.problems` in its own words."""
    adapter, problem = resolve(sampler), Problem.of(bandit, demos, history, across_tasks=True)
    if problem.tasks is not None:
        if model is not None:
            raise InputError("a whole model of your own takes the logs of one task")
        return fit_tasks(problem, adapter, **settings)
    problem = with_estimates(problem)
    check_draws(problem, settings["num_draws"], settings["num_chains"])
    return sampled(problem, target_of(problem, model), adapter, **settings)


def sampled(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    sampler: Adapter,
    *,
    num_draws: int,
    num_chains: int,
    seed: int,
    progress: Progress,
    fast: bool = True,
) -> Posterior:
    """Run the chains and check their draws. This does not warn."""
    with reporting(progress, "Sampling") as report:
        target = evidence
        if isinstance(evidence, Evidence) and not fast:
            spec, data = evidence.model, data_of(problem)
            target = Whole(lambda: run_model(spec, data), problem).evidence()
        samples, stats = run_chains(
            sampler,
            target,
            num_draws=num_draws,
            num_chains=num_chains,
            seed=seed,
            progress=report,
        )
    if target is not evidence:  # Its sites for single experts are also in their stacks.
        samples = {k: x for k, x in samples.items() if k in ("theta", "belief", *evidence.inferred)}
    return checked_posterior(problem, evidence, sampler, samples, stats, seed)


def check_draws(problem: Problem, num_draws: int, num_chains: int) -> None:
    total = checks.integer(num_draws, "num_draws") * checks.integer(num_chains, "num_chains")
    cells = total * problem.bandit.dim * (1 + len(problem.demos))
    limits.within(cells, 2 * limits.MAX_CELLS, "numbers in the draws", "take fewer draws")


def checked_posterior(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    sampler: Adapter,
    samples: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
    seed: int,
) -> Posterior:
    """Draws with their diagnostics. This does not warn."""
    samples = {name: x for name, x in samples.items() if x.size}
    if isinstance(evidence, Evidence):
        if "belief" in samples:
            samples["belief"][:, :, np.asarray(evidence.fixed.lam) == 0] = np.nan
        if "lam" in samples:  # The frame's stand-in for a belief part is no draw of the model's.
            samples["lam"][:, :, [x.belief is not None for x in problem.experts]] = np.nan
        diagnostics = _with_the_data(problem, evidence, sampler, samples, stats)
    else:
        diagnostics = diagnose(sampler, samples, stats)
    return Posterior(samples, stats, sampler.name, diagnostics, problem, evidence, seed)


def _with_the_data(
    problem: Problem,
    evidence: Evidence,
    sampler: Adapter,
    samples: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
) -> Diagnostics:
    """The checks on the sampler, and those on how the model suits the data."""
    flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in samples.items()}
    summary = summarise(evidence, medians(evidence, flat))
    conflicts = find_conflicts(evidence, summary)
    misfits = find_misfits(problem.written_out(or_sample=True), evidence, summary)
    sources = weigh_sources(problem, evidence, flat, summary)
    noiseless = "noise_sd" in flat and any(text.startswith(NO_NOISE) for text in conflicts)
    greedy = bool((summary.greediness > 0.5).any())
    found = diagnose(sampler, samples, stats, greedy=greedy, explained=noiseless)
    # A conflict with the prior is the cause of any with the arms' averages.
    conflicts = conflicts or tuple(about_arms(problem, evidence, flat))
    faults = (*(misfits or ()), *conflicts, *[sources.sentence] * sources.overrule)
    faults = tuple(worded(fault, problem.bandit.costs) for fault in faults)
    checked = ["suit the prior"] * bool(evidence.rewards.count and evidence.model.prior is None)
    checked += ["show no sign of another family or of an outlier"] * (misfits is not None)
    return replace(
        found,
        problems=(*faults, *found.problems),
        misfits=faults,
        choice_share=sources.choice_share,
        evidence=worded(sources.sentence, problem.bandit.costs),
        rewards_disagree=sources.disagree,
        checked=tuple(checked),
    )


def warned(posterior: Posterior) -> Posterior:
    """Warn the caller's caller of each problem with `posterior`."""
    for problem in posterior.diagnostics.problems:
        warnings.warn(problem, InferenceWarning, stacklevel=3)
    return posterior
