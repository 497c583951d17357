"""From a checked problem to the evidence that samplers take."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.errors import InferenceWarning
from ppl_its.inference.choices import Choices, count_choices
from ppl_its.inference.evidence import Evidence
from ppl_its.inference.rewards import Rewards, no_rewards, with_rows
from ppl_its.model import priors
from ppl_its.problem import Bandit, Expert, Problem
from ppl_its.problem.checks import is_prior
from ppl_its.runtime.compiling import compiled, float64, tracing
from ppl_its.runtime.linalg import SMALL


@float64
def build_evidence(problem: Problem) -> Evidence:
    """The evidence of a problem, in NumPy arrays. Estimate β first, by `with_estimates`."""
    rewards = with_rows(no_rewards(problem.bandit), problem.bandit, problem.rows)
    evidence = assemble(problem.bandit, problem.experts, rewards, count_choices(problem))
    if not problem.demos:
        return evidence
    variances: Any = np.array(compiled(_variances, None, evidence)(evidence))
    return replace(evidence, option_variances=variances)


def assemble(
    bandit: Bandit, experts: Sequence[Expert], rewards: Rewards, choices: Choices
) -> Evidence:
    """Evidence from its statistics, with `option_variances` still to be filled in."""
    with tracing:
        fixed, unknowns = priors.split_parameters(bandit, experts)
    shapes = [priors.belief_cov(expert, bandit) for expert in experts]
    prior_root = np.linalg.cholesky(bandit.prior_cov)
    belief_root = np.linalg.cholesky(np.reshape(shapes, (len(experts), bandit.dim, bandit.dim)))
    arrays: dict[str, Any] = {
        "prior_mean": np.zeros(bandit.dim) if is_prior(bandit.prior_mean) else bandit.prior_mean,
        "prior_root": prior_root,
        "prior_whitener": np.linalg.inv(prior_root),
        "belief_root": belief_root,
        "belief_whitener": np.linalg.inv(belief_root),
        "follows_prior": np.array([priors.follows_prior(e) for e in experts], dtype=bool),
        "relative_beta": np.array([expert.beta is None for expert in experts], dtype=bool),
        "option_variances": np.zeros((len(experts), 3)),
        "is_diagonal": bandit.dim > SMALL
        and not any(np.tril(root, -1).any() for root in (prior_root, *belief_root)),
    }
    return Evidence(rewards=rewards, choices=choices, fixed=fixed, unknowns=unknowns, **arrays)


def option_variances(evidence: Evidence) -> Array:
    """(J, 3): see `priors.believed_sd`."""
    spread = evidence.choices.option_covariance()
    roots = (evidence.prior_mean[None, :, None], evidence.prior_root[None], evidence.belief_root)
    return jnp.stack([((spread @ root) * root).sum((1, 2)) for root in roots], -1)


def estimator_masks(experts: Sequence[Expert]) -> tuple[np.ndarray, ...]:
    """The arguments of `Evidence.with_estimated_beta`."""
    names = [expert.beta if isinstance(expert.beta, str) else "" for expert in experts]
    scales = np.array([expert.entropy_scale for expert in experts])
    return np.array(names, str) == "mle", np.array(names, str) == "entropy", scales


@float64
def with_estimates(problem: Problem) -> Problem:
    """The problem with each "mle" and "entropy" replaced by its number. Warns at a bound."""
    if not any(isinstance(expert.beta, str) for expert in problem.experts):
        return problem
    # Section 5.2 estimates from the demonstrations alone.
    offline = Problem.of(problem.bandit, problem.demos)
    with jax.ensure_compile_time_eval():
        arguments = (build_evidence(offline), *estimator_masks(problem.experts))
    betas, uppers = map(np.array, compiled(_estimates, None, *arguments)(*arguments))
    experts = []
    for name, expert, beta, upper in zip(
        problem.expert_names, problem.experts, betas, uppers, strict=True
    ):
        if isinstance(expert.beta, str):
            if beta in (0, upper):
                cause = (
                    "the choices do not follow the rewards" if beta == 0 else "the log looks greedy"
                )
                warnings.warn(
                    f"The {expert.beta} estimate of beta for {name!r} stopped at its bound, "
                    f"{beta:.3g}: {cause}. Leave beta out to infer it under a prior.",
                    InferenceWarning,
                    stacklevel=5,
                )
            expert = replace(expert, beta=float(beta))
        experts.append(expert)
    return problem.with_experts(experts)


def _variances(_: None, evidence: Evidence) -> Array:
    return option_variances(evidence)


def _estimates(_: None, evidence: Evidence, *masks: Array) -> tuple[Array, Array]:
    return evidence.with_estimated_beta(*masks).fixed.beta, evidence.largest_estimate()
