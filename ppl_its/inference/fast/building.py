"""From a checked problem to the evidence that samplers take."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from ppl_its.errors import InferenceWarning
from ppl_its.inference.fast.choice_counts import Choices, count_choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import statistics_of
from ppl_its.model.assembly import build_model
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Expert, Problem
from ppl_its.runtime.compiling import compiled, float64


@float64
def build_evidence(problem: Problem, weights: Sequence[np.ndarray] | None = None) -> Evidence:
    """The evidence of a problem, in NumPy arrays. Estimate β first, by `with_estimates`.

    `weights` are those of each expert's choices.
    """
    bandit, choices = problem.bandit, count_choices(problem, weights).choices
    withheld = choices.available is not None and not choices.available.all()
    sizes = [log.size for log in problem.demos], choices.counts.shape[-1]
    model = build_model(bandit, problem.experts, *sizes, some_withheld=withheld)
    model = with_option_variances(model, choices, np)
    rewards = statistics_of(bandit, model.family, problem.rows)
    return Evidence(rewards, choices, model)


def with_option_variances(model: ModelSpec, choices: Choices, xp: Any) -> ModelSpec:
    """See `priors.believed_sd`. `xp` is NumPy, or JAX's NumPy for choices that are being traced."""
    if not model.num_experts:
        return model
    roots = (model.prior_mean[:, None], model.prior_root, model.belief_root)
    return replace(model, option_variances=xp.stack([choices.variances(x, xp) for x in roots], -1))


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


def _estimates(_: None, evidence: Evidence, *masks: Array) -> tuple[Array, Array]:
    return evidence.with_estimated_beta(*masks).fixed.beta, evidence.largest_estimate()
