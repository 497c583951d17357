"""Line 2 of Algorithm 1: putting a number in the place of each β that is "mle" or "entropy"."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.fast.beta_estimates import Estimates, Estimators, estimate
from ppl_its.inference.fast.building import evidence_of
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.model.layout import spec_of
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Decisions, Expert, Problem, Rows, Table
from ppl_its.problem.table import Options
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.mapping import computed


def estimators_of(experts: Sequence[Expert]) -> Estimators:
    names = np.array([x.beta if isinstance(x.beta, str) else "" for x in experts], str)
    scales = np.array([expert.entropy_scale for expert in experts])
    return Estimators(names == "mle", names == "entropy", scales)


def estimate_betas(
    spec: ModelSpec,
    decisions: Decisions,
    pulls: Rows,
    actions: Options | None,
    estimators: Estimators,
) -> Estimates:
    """Of a simulated log, while JAX traces. `spec` has its `option_variances`."""
    return estimate(evidence_of(spec, Table(actions, decisions, pulls)), estimators)


@float64
def with_estimates(problem: Problem) -> Problem:
    """The problem with each "mle" and "entropy" replaced by its number. Warns at a bound."""
    if not any(isinstance(expert.beta, str) for expert in problem.experts):
        return problem
    if not problem.bandit.is_linear:
        raise InputError("beta's estimates need choices that follow a·θ; leave beta out")
    # Section 5.2 estimates from the demonstrations alone.
    offline = Problem.of(problem.bandit, problem.demos)
    table = Table(offline.bandit.options, offline.decisions, offline.rows)
    evidence = evidence_of(spec_of(offline, offline.decisions), table, merges=True)
    arguments = (evidence, estimators_of(problem.experts))
    found = computed(_estimates, None, *arguments)
    experts = problem.experts
    for j, expert in enumerate(problem.experts):
        if not isinstance(expert.beta, str):
            continue
        beta = float(found.beta[j])
        experts[j] = replace(expert, beta=beta)
        if found.at_bound[j]:
            cause = "the choices do not follow the rewards" if beta == 0 else "the log looks greedy"
            warnings.warn(
                f"The {expert.beta} estimate of beta for {problem.expert_names[j]!r} stopped at "
                f"its bound, {beta:.3g}: {cause}. Leave beta out to infer it under a prior.",
                InferenceWarning,
                stacklevel=5,
            )
    return problem.with_experts(experts)


def _estimates(_: None, evidence: Statistics, estimators: Estimators) -> Estimates:
    return estimate(evidence, estimators)
