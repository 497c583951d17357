"""Fixing inferred competence, noise and prior, for the samplers that cannot infer them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_its.errors import InferenceWarning, SamplerError
from ppl_its.inference.fast.building import build_evidence, with_estimates
from ppl_its.model.assembly import follows_prior
from ppl_its.posterior.fitting import checked_posterior
from ppl_its.problem import Bandit, Demonstrations, Demos, Expert, History, Problem
from ppl_its.problem.checks import is_prior
from ppl_its.problem.expert import DEFAULT_TRUST
from ppl_its.runtime.progress import Report
from ppl_its.samplers.chains import run_chains
from ppl_its.samplers.registry import resolve

_OF_THE_BANDIT = ("noise_sd", "prior_mean", "prior_scale")
_MAX_LISTED = 8
_LEFT_OUT = (
    "The shared error and the lapses are left out, so the experts are taken to err independently, "
    "and their agreement counts for more than it may be worth."
)


def needs_fixed(
    sampler: Any, bandit: Bandit, demos: Demos = None, history: History | None = None
) -> bool:
    """Whether `sampler` refuses the problem as it is, but accepts it with its parameters fixed."""
    adapter, problem = resolve(sampler), Problem.of(bandit, demos, history)
    if not (_inferred(problem) or _unsure(problem)):
        return False

    def accepts(problem: Problem) -> bool:
        try:
            adapter.check(build_evidence(problem))
        except SamplerError:
            return False
        return True

    # A sampler's check looks at shapes, so any values will do.
    ones = dict.fromkeys(("beta", "lam"), np.ones(len(problem.demos)))
    return not accepts(problem) and accepts(
        _fixed(_independent(problem), ones | dict.fromkeys(_OF_THE_BANDIT, np.ones(())))
    )


def fix_at_medians(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    seed: int = 0,
    progress: Report | None = None,
) -> tuple[Bandit, list[Demonstrations], list[str]]:
    """The bandit and logs with all that was inferred fixed at its NUTS median, and notes on that.

    If the NUTS fit behind the medians is in doubt, a further note and an `InferenceWarning` say so.
    """
    problem = with_estimates(Problem.of(bandit, demos, history))
    notes = [_LEFT_OUT] * _unsure(problem)
    problem = _independent(problem)
    if not (inferred := _inferred(problem)):
        return bandit, list(problem.demos), notes
    nuts, evidence = resolve("nuts"), build_evidence(problem)
    samples, stats = run_chains(
        nuts, evidence, num_draws=1000, num_chains=4, seed=seed, progress=progress
    )
    medians = {name: np.median(samples[name], (0, 1)) for name in evidence.inferred}
    values = [
        f"{name} = {medians[name]:.3g}"
        if j is None
        else f"{name} of {problem.expert_names[j]!r} = {medians[name][j]:.3g}"
        for name, j in inferred[:_MAX_LISTED]
    ]
    values += [f"and {len(inferred) - _MAX_LISTED} more"] * (len(inferred) > _MAX_LISTED)
    notes += [
        f"Fixed at their NUTS medians, so their uncertainty is left out: {', '.join(values)}."
    ]
    checks = checked_posterior(problem, evidence, nuts, samples, stats, seed).diagnostics
    # A misfit to the data is no fault of these medians, and the fit that follows will name it.
    doubts = [text for text in checks.problems if text not in checks.misfits]
    if doubts:
        notes.append(" ".join(["The NUTS fit behind these medians is in doubt.", *doubts]))
        warnings.warn(notes[-1], InferenceWarning, stacklevel=2)
    fixed = _fixed(problem, medians)
    return fixed.bandit, list(fixed.demos), notes


def _inferred(problem: Problem) -> list[tuple[str, int | None]]:
    """Each inferred parameter's name, and its expert if it has one."""
    shared = [(name, None) for name in _OF_THE_BANDIT if is_prior(getattr(problem.bandit, name))]
    return shared + [
        (name, j)
        for j, expert in enumerate(problem.experts)
        for name in ("beta", "lam")
        if _is_inferred(getattr(expert, name)) and expert.belief is None
    ]


def _unsure(problem: Problem) -> bool:
    return any(_is_inferred(x.bias) or _is_inferred(x.lapse) for x in problem.experts)


def _independent(problem: Problem) -> Problem:
    """Without an inferred bias or lapse rate, which these samplers cannot serve even when fixed."""
    experts = []
    for expert in problem.experts:
        off: Any = {name: 0.0 for name in ("bias", "lapse") if _is_inferred(getattr(expert, name))}
        experts.append(replace(expert, **off))
    return problem.with_experts(experts)


def _is_inferred(value: Any) -> bool:
    return value is None or is_prior(value)


def _fixed(problem: Problem, values: Mapping[str, np.ndarray]) -> Problem:
    numbers = {name: float(values[name]) for name, j in _inferred(problem) if j is None}
    bandit = problem.bandit.replace(**numbers)

    def fixed(j: int, expert: Expert) -> Expert:
        changes: dict[str, Any] = {
            name: float(values[name][j])
            for name in ("beta", "lam")
            if _is_inferred(getattr(expert, name)) and expert.belief is None
        }
        if follows_prior(expert):
            # Once λ is a number the default would be I, which is another model.
            changes["belief_cov"] = bandit.prior_scale**2 * bandit.prior_cov
        return replace(expert, trust=DEFAULT_TRUST, **changes)

    experts = [fixed(j, expert) for j, expert in enumerate(problem.experts)]
    return replace(problem, bandit=bandit).with_experts(experts)
