"""From a problem to a checked posterior."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl_its.errors import InferenceWarning
from ppl_its.inference.rewards_alone import RewardsAlone, fit_rewards
from ppl_its.inference.target import Target
from ppl_its.inference.targets import choose_route, with_estimates
from ppl_its.inference.values import Values
from ppl_its.model.spec import Sample
from ppl_its.posterior import misfits
from ppl_its.posterior.choice_share import weigh_sources
from ppl_its.posterior.conflicts import NO_NOISE, find_conflicts, residual_conflicts
from ppl_its.posterior.diagnostics import MAX_RHAT, MIN_ESS, Diagnostics, diagnose
from ppl_its.posterior.result import Posterior, flattened, medians_of, posterior_of
from ppl_its.problem import Bandit, Demos, History, Problem, checks, limits
from ppl_its.runtime.mapping import computed
from ppl_its.runtime.progress import Progress, reporting
from ppl_its.runtime.text import worded
from ppl_its.samplers.chains import Chains
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import resolve

FIRST_DRAWS, MOST_DRAWS = 1000, 8000  # of a chain, where the user gives no number
_SPARE = 1.3  # times the draws that seem to be needed
_HOPELESS = 2  # budgets


def fit(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    sampler: str | Sampler = "nuts",
    num_draws: int | None = None,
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
        num_draws: draws in each chain. By default 1000, and up to 8000 while the chains have not
            converged.
        num_chains: chains, which run in parallel.
        seed: the same seed gives the same draws.
        model: a NumPyro model of your own, called as `model(bandit, demos, history)`, with a
            site `theta`.
        progress: True for a bar, False for silence, or a function of (done, total), which any
            thread may call. By default a terminal gets the bar, and anything else a line on
            standard error now and then in a long wait.
        fast: with False, the sampler gets the model itself, row by row, and no sufficient
            statistics or structured frames. The posterior is the same.
    """
    posterior = fit_quietly(
        bandit,
        demos,
        history,
        sampler=sampler,
        num_draws=num_draws,
        num_chains=num_chains,
        seed=seed,
        model=model,
        progress=progress,
        fast=fast,
    )
    return warned(posterior)


def fit_quietly(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    sampler: str | Sampler = "nuts",
    num_draws: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    model: Callable[..., None] | None = None,
    progress: Progress = None,
    fast: bool = True,
    is_record: bool = False,
    keeps_errors: bool = False,
) -> Posterior:
    """`fit`, for a caller who passes on its `diagnostics.problems` in its own words.

    Args:
        is_record: whether even logs of one task get the hierarchy over tasks, to be carried over.
        keeps_errors: whether the draws have the errors of the beliefs in each task, however many.
    """
    adapter = resolve(sampler)
    problem = with_estimates(Problem.of(bandit, demos, history, is_record=is_record))
    route = choose_route(problem, model=model)
    target = route.of(problem)
    # The checks read the rewards' sums, so only the sampler gets the model row by row.
    given = target if fast else route._replace(is_fast=False).of(problem)
    sized = sized_for(given, num_draws, num_chains)
    if not keeps_errors:
        given = sized
        target = sized_for(target, num_draws, num_chains)
    return sampled(
        problem,
        target,
        adapter,
        num_draws=num_draws,
        num_chains=num_chains,
        seed=seed,
        progress=progress,
        given=given,
    )


def sized_for(target: Target, num_draws: int | None, num_chains: int) -> Target:
    """The target from which to keep so many draws. Bad numbers, and too many, are refused."""
    num_draws = FIRST_DRAWS if num_draws is None else num_draws
    total = checks.integer(num_draws, "num_draws") * checks.integer(num_chains, "num_chains")
    return target.sized_for(total)


def sampled(
    problem: Problem,
    target: Target,
    sampler: Adapter,
    *,
    num_draws: int | None,
    num_chains: int,
    seed: int,
    progress: Progress,
    given: Target | None = None,
) -> Posterior:
    """Run the chains and check their draws. This does not warn.

    The sampler may be `given` another target that has the same posterior.
    """
    with reporting(progress, "Sampling") as report:
        chains = Chains(sampler, given or target, num_chains=num_chains, seed=seed, progress=report)
        count = FIRST_DRAWS if num_draws is None else num_draws
        while True:
            posterior = checked_posterior(problem, target, sampler, *chains.drawn(count), seed)
            more = None if num_draws is not None else _draws_to_converge(posterior)
            if more is None:
                return posterior
            count = more


def _draws_to_converge(posterior: Posterior) -> int | None:
    """For each chain. None if it has converged, or if the budget is spent or would not do."""
    found, count = posterior.diagnostics, posterior.theta.shape[1]
    # The effective draws grow in proportion to the draws, and R-hat's excess shrinks likewise.
    shortfall = max(MIN_ESS / found.min_ess, (found.max_rhat - 1) / (MAX_RHAT - 1))
    per_draw = sum(x[:, 0].size for x in posterior.samples.values())
    budget = min(MOST_DRAWS, FIRST_DRAWS * (limits.MAX_CELLS // (FIRST_DRAWS * per_draw)))
    if not shortfall > 1 or count >= budget:
        return None
    if shortfall * count >= _HOPELESS * budget:
        # One chain's long excursion can make the first draws look hopeless, so they are doubled.
        return 2 * count if count == FIRST_DRAWS else None
    return min(budget, FIRST_DRAWS * math.ceil(_SPARE * shortfall * count / FIRST_DRAWS))


def checked_posterior(
    problem: Problem,
    target: Target,
    sampler: Adapter,
    samples: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
    seed: int,
) -> Posterior:
    """Draws with their diagnostics. This does not warn."""
    samples = {name: x for name, x in samples.items() if x.size}
    if target.is_whole:  # The checks on the data are those of the package's model.
        diagnostics = diagnose(sampler, samples, stats, problem)
    else:
        _blank_stand_ins(problem, target, samples)
        diagnostics = _with_the_data(problem, target, sampler, samples, stats)
    return posterior_of(samples, stats, sampler.name, diagnostics, problem, target, seed)


def _blank_stand_ins(problem: Problem, target: Target, samples: dict[str, np.ndarray]) -> None:
    """The beliefs at λ = 0, and the λ of a user's belief, are no posterior draws, and get NaN."""
    model = target.model
    if "belief" in samples:
        is_blind = np.asarray(model.fixed.lam) == 0
        samples["belief"][:, :, is_blind[model.beliefs.expert]] = np.nan
    if "lam" in samples:
        samples["lam"][:, :, [expert.belief is not None for expert in problem.experts]] = np.nan


class _AboutRewards(NamedTuple):
    faults: list[str]
    checked: list[str]  # what was looked for


def _with_the_data(
    problem: Problem,
    target: Target,
    sampler: Adapter,
    samples: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
) -> Diagnostics:
    """The checks on the sampler, and those on how the model suits the data."""
    draws = flattened(samples)
    shared = medians_of(draws, target.model.shared.centres)
    alone = fit_rewards(target, shared)
    faults, checked = _check_rewards(problem, Values(target, draws), shared, alone)
    sources = weigh_sources(problem, target, draws, alone)
    if sources.overrule:
        faults.append(sources.sentence)

    @functools.cache
    def remedy() -> str | None:
        if "noise_sd" in draws and any(text.startswith(NO_NOISE) for text in faults):
            return "That follows from the rewards' lack of noise, so more draws will not help."
        if sampler.name != "elliptical" and _is_greedy(target, draws):
            return "An expert is almost greedy, which suits sampler='elliptical'."
        return None

    found = diagnose(sampler, samples, stats, problem, remedy)
    in_words = tuple(worded(fault, problem.bandit.costs) for fault in faults)
    return replace(
        found,
        problems=(*in_words, *found.problems),
        misfits=in_words,
        choice_share=sources.choice_share,
        evidence=worded(sources.sentence, problem.bandit.costs),
        rewards_disagree=sources.disagree,
        checked=tuple(checked),
    )


def _check_rewards(
    problem: Problem, values: Values, shared: Mapping[str, np.ndarray], alone: RewardsAlone | None
) -> _AboutRewards:
    """`shared` has the medians of the parameters that belong to no expert."""
    target = values.target
    model = target.model
    conflicts = [] if alone is None else find_conflicts(target, alone)
    checked = ["suit the prior"] if alone is not None and model.prior is None else []
    if not len(problem.rows.arms):
        return _AboutRewards(conflicts, checked)

    written = problem.written_out(or_sample=True)
    of_family = None
    if model.family.part is None and not (model.prior is not None and model.prior.is_bounded):
        if alone is not None:
            fitted = misfits.fitted_alone(written, model.family, alone)
        else:
            fitted = misfits.fitted_by_draws(written, values, shared)
            conflicts = residual_conflicts(model, fitted)
        of_family = misfits.find_misfits(written, model.family, fitted)
    if of_family is not None:
        checked.append("show no sign of another family or of an outlier")
    # A conflict with the prior is the cause of any with the arms' averages. And an agent has
    # further rewards that it keeps only as sums.
    if not conflicts and abs(float(target.rewards.count) - problem.rows.size) <= 0.5:
        conflicts = misfits.about_arms(written, values)
    return _AboutRewards([*(of_family or ()), *conflicts], checked)


def _is_greedy(target: Target, draws: Mapping[str, np.ndarray]) -> bool:
    if not target.model.num_experts:
        return False
    medians = medians_of(draws, target.model.parameter_sites)
    return bool((computed(_greediness, None, target, medians) > 0.5).any())


def _greediness(_: None, target: Target, sample: Sample) -> Array:
    return target.greediness(target.parameters(sample))


def warned(posterior: Posterior) -> Posterior:
    """Warn the caller's caller of each problem with `posterior`."""
    for problem in posterior.diagnostics.problems:
        warnings.warn(problem, InferenceWarning, stacklevel=3)
    return posterior
