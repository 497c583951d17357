"""Eqs. 2.1 and 3.1 as a NumPyro model, one row at a time. Everything else is tested against it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppl_its.inference.build import with_estimates
from ppl_its.model import priors
from ppl_its.problem import Bandit, Demos, History, Problem
from ppl_its.problem.checks import is_prior


def numpyro_model(
    bandit: Bandit, demos: Demos = None, history: History | None = None, *, observed: bool = True
) -> None:
    """The joint distribution of θ, the beliefs, the choices and the rewards.

    Hand it to NumPyro's `MCMC`, or with `observed=False` to `Predictive`. Beside `theta`, and
    `prior_mean` and `prior_scale` where they are inferred, its sites are those of `likelihood`.
    """
    mean = _value("prior_mean", bandit.prior_mean) * jnp.ones(bandit.dim)
    scale = _value("prior_scale", bandit.prior_scale)
    root = scale * np.linalg.cholesky(bandit.prior_cov)
    theta = numpyro.sample("theta", dist.MultivariateNormal(mean, scale_tril=root))
    likelihood(theta, bandit, demos, history, prior_scale=scale, observed=observed)


def likelihood(
    theta: Any,
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    prior_scale: Any = 1.0,
    observed: bool = True,
) -> None:
    """All of `numpyro_model` that follows θ, for a model with a prior of its own.

    Expert j has the sites `error_j`, `choices_j` and, where inferred, `beta_j` and `lam_j`.
    `belief`, `beta` and `lam` stack them over the experts. `rewards` holds each expert's recorded
    rewards in turn and then the history's, and `noise_sd` is a site where it is inferred.
    """
    problem = with_estimates(Problem.of(bandit, demos, history))
    experts = [_expert(problem, j, theta, prior_scale, observed) for j in range(len(problem.demos))]
    for name, values in zip(("belief", "beta", "lam"), zip(*experts, strict=True), strict=False):
        numpyro.deterministic(name, jnp.stack(values))

    noise_sd = _value("noise_sd", bandit.noise_sd)
    if len(problem.rows.arms):
        means = problem.rows.means(bandit, theta)
        clicks = bandit.reward == "bernoulli"
        rewards = dist.Bernoulli(logits=means) if clicks else dist.Normal(means, noise_sd)
        with numpyro.plate("pull", len(means)):
            numpyro.sample("rewards", rewards, obs=problem.rows.rewards if observed else None)


def _expert(problem: Problem, j: int, theta: Any, prior_scale: Any, observed: bool) -> tuple:
    """Eq. 2.1 for expert j. Returns the belief, β and λ."""
    log, expert = problem.demos[j], problem.experts[j]
    lam = _value(f"lam_{j}", priors.TrustPrior(expert.trust) if expert.lam is None else expert.lam)
    # At λ = 0 the belief is free of θ, and so the choices drop out.
    ignorant = isinstance(lam, float) and lam == 0
    error_scale = 0.0 if ignorant else (prior_scale if priors.follows_prior(expert) else 1) / lam
    root = np.linalg.cholesky(priors.belief_cov(expert, problem.bandit))
    error = numpyro.sample(f"error_{j}", dist.Normal().expand([len(root)]).to_event(1))
    belief = theta + error_scale * (root @ error)

    beta = expert.beta
    if beta is None:
        sd = priors.believed_sd(row_option_variances(problem, j, root), prior_scale, error_scale)
        beta = priors.default_decisiveness(sd)
    beta = _value(f"beta_{j}", beta)

    if len(log):
        logits = (0.0 if ignorant else beta) * (problem.options(j) @ belief)
        if log.available is not None:
            logits = jnp.where(log.available, logits, -1e30)
        with numpyro.plate(f"decision_{j}", len(log)):
            chosen = problem.chosen[j] if observed else None
            numpyro.sample(f"choices_{j}", dist.Categorical(logits=logits), obs=chosen)
    return belief, jnp.asarray(beta), jnp.asarray(lam)


def row_option_variances(problem: Problem, j: int, belief_root: np.ndarray) -> np.ndarray:
    """The variance among expert j's options owed to the prior mean, to θ and to the error."""
    bandit, log, options = problem.bandit, problem.demos[j], problem.options(j)
    if not len(log):
        return np.zeros(3)
    options = options if options.ndim == 3 else options[None]
    offered = np.ones(options.shape[:2]) if log.available is None else log.available
    share = (offered / offered.sum(1, keepdims=True))[..., None]
    gaps = options - (share * options).sum(1, keepdims=True)
    mean = np.zeros(bandit.dim) if is_prior(bandit.prior_mean) else bandit.prior_mean
    roots = (mean[:, None], np.linalg.cholesky(bandit.prior_cov), belief_root)
    return np.array([(share * (gaps @ root) ** 2).sum((1, 2)).mean() for root in roots])


def _value(name: str, value: Any) -> Any:
    return numpyro.sample(name, value) if is_prior(value) else value
