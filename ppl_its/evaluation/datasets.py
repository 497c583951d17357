"""Data sets drawn from the prior in the shape of a given problem, and what calibration tests.

This is Eq. 2.1 again in NumPy. It shares no likelihood with the samplers, whose faults it is to
find.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array, random
from scipy.special import expit

from ppl_its.errors import InputError
from ppl_its.evaluation.distances import decisions
from ppl_its.inference.plain import row_option_variances
from ppl_its.model import priors
from ppl_its.posterior.tables import slices
from ppl_its.problem import Problem, Rows
from ppl_its.problem.bandit import theta_labels
from ppl_its.problem.checks import is_prior
from ppl_its.runtime.compiling import float64

Sites = dict[str, np.ndarray]
_SHARED = ("noise_sd", "prior_mean", "prior_scale")


class _Offers(NamedTuple):
    """One expert's distinct choice sets."""

    options: np.ndarray  # (K, d), or (S, K, d)
    penalty: np.ndarray  # (S, K): 0 where an option is on offer, else −∞
    set_of: np.ndarray  # (N,)

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """(n, S, K) from n values of β ϑ."""
        values = np.tensordot(weights, self.options, (1, -1))
        return values.reshape(len(weights), -1, self.penalty.shape[1]) + self.penalty


class Template:
    """Keeps a problem's experts, options, history's arms and missing rewards; redraws the rest."""

    def __init__(self, problem: Problem) -> None:
        self.problem, bandit = problem, problem.bandit
        for name, expert in zip(problem.expert_names, problem.experts, strict=True):
            if isinstance(expert.beta, str):
                raise InputError(
                    f"the beta of {name!r} is {expert.beta!r}, which has no prior to draw data "
                    "from; give a number or a distribution, or leave it out"
                )
        self._prior_root = np.linalg.cholesky(bandit.prior_cov)
        self._roots = [np.linalg.cholesky(priors.belief_cov(e, bandit)) for e in problem.experts]
        self._offers = {j: _offers(problem, j) for j, log in enumerate(problem.demos) if len(log)}
        self._recorded = [np.flatnonzero(~np.isnan(log.rewards)) for log in problem.demos]
        self._decisions = decisions(problem)[:1]

    @float64
    def parameters(self, key: Array, count: int) -> Sites:
        """`count` draws of competence, noise and prior; a fixed one is repeated."""
        problem = self.problem
        keys = iter(random.split(key, 3 + 2 * len(problem.demos)))

        def drawn(value: Any) -> np.ndarray:
            if is_prior(value):
                return np.array(value.sample(next(keys), (count,)), dtype=np.float64)
            return np.broadcast_to(value, (count, *np.shape(value)))

        sites = {name: drawn(getattr(problem.bandit, name)) for name in _SHARED}
        sites |= {name: np.zeros((count, len(problem.demos))) for name in ("beta", "lam", "spread")}
        for j, expert in enumerate(problem.experts):
            lam = drawn(priors.TrustPrior(expert.trust) if expert.lam is None else expert.lam)
            unit = sites["prior_scale"] if priors.follows_prior(expert) else np.ones(count)
            spread = np.divide(unit, lam, out=np.zeros(count), where=lam > 0)
            beta = drawn(priors.default_decisiveness() if expert.beta is None else expert.beta)
            if expert.beta is None:
                variances = row_option_variances(problem, j, self._roots[j])
                beta /= np.array(priors.believed_sd(variances, sites["prior_scale"], spread))
            sites["beta"][:, j], sites["lam"][:, j], sites["spread"][:, j] = beta, lam, spread
        return sites

    def draw(self, rng: np.random.Generator, parameters: Sites) -> tuple[Sites, Problem]:
        """The truth and its data, at one draw of the `parameters`.

        The data are the problem's `chosen` and `rows`; its logs keep only their options.
        """
        problem, bandit = self.problem, self.problem.bandit
        noise = rng.standard_normal((1 + len(problem.demos), bandit.dim))
        theta = parameters["prior_mean"] + parameters["prior_scale"] * self._prior_root @ noise[0]
        errors = np.reshape(
            [r @ z for r, z in zip(self._roots, noise[1:], strict=True)], noise[1:].shape
        )
        belief = theta + parameters["spread"][:, None] * errors

        chosen, arms = list(problem.chosen), problem.rows.arms.copy()
        features = None if problem.rows.features is None else problem.rows.features.copy()
        start = 0
        for j, offers in self._offers.items():
            weights = parameters["beta"][j] * (parameters["lam"][j] > 0) * belief[j]
            logits = offers.logits(weights[None])[0][offers.set_of]
            chosen[j] = (logits + rng.gumbel(size=logits.shape)).argmax(1)
            kept = self._recorded[j]
            rows, start = slice(start, start + len(kept)), start + len(kept)
            arms[rows] = pulled = chosen[j][kept]
            if features is not None:
                options = offers.options
                features[rows] = options[kept, pulled] if options.ndim == 3 else options[pulled]
        means = Rows(arms, problem.rows.rewards, features).means(bandit, theta)
        if bandit.reward == "bernoulli":
            rewards = 1.0 * (rng.random(len(means)) < expit(means))
        else:
            rewards = rng.normal(means, parameters["noise_sd"])
        data = replace(problem, chosen=tuple(chosen), rows=Rows(arms, rewards, features))
        return parameters | {"theta": theta, "belief": belief}, data

    def quantities(self, data: Problem, truth: Sites, draws: Mapping[str, np.ndarray]) -> Sites:
        """Each test quantity at the truth and then at each of a sampler's draws (n, ...)."""
        bandit, count = data.bandit, len(draws["theta"])

        def site(name: str, inferred: Any = True) -> np.ndarray:
            true = np.broadcast_to(truth[name], (count, *np.shape(truth[name])))
            values = np.where(inferred, draws[name], true) if np.any(inferred) else true
            return np.concatenate([true[:1], values])

        theta = site("theta")
        found = {f"theta[{x!r}]": theta[:, i] for i, x in enumerate(theta_labels(bandit))}
        found |= {name: site(name) for name in _SHARED if is_prior(getattr(bandit, name))}
        free = {}
        for name in ("beta", "lam"):
            free[name] = [not isinstance(getattr(e, name), float) for e in data.experts]
            for j in np.flatnonzero(free[name]):
                found[f"{name}[{data.expert_names[j]!r}]"] = site(name)[:, j]
        for options in self._decisions:
            values = np.partition(theta @ options.T, -2, axis=1)
            found["best arm's gap"] = values[:, -1] - values[:, -2]

        if self._offers:
            beta = site("beta", free["beta"]) * (truth["lam"] > 0)
            # At θ this sees a sampler that ignores the choices even if it gives no belief.
            found["log p(choices | theta)"] = self._choices(data, beta[..., None] * theta[:, None])
            # At λ = 0 or ∞ an expert's belief is not a site of its own.
            own = (truth["spread"] > 0)[:, None]
            if "belief" in draws and own.any():
                belief = np.where(own, site("belief"), theta[:, None])
                found["log p(choices | belief)"] = self._choices(data, beta[..., None] * belief)
        if len(data.rows.arms):
            noise_sd = site("noise_sd", is_prior(bandit.noise_sd))
            found["log p(rewards | theta)"] = _rewards(data, theta, noise_sd)
        return found

    def _choices(self, data: Problem, weights: np.ndarray) -> np.ndarray:
        total = np.zeros(len(weights))
        for j, offers in self._offers.items():
            for part in slices(len(weights), offers.penalty.size + len(offers.set_of)):
                logits = offers.logits(weights[part, j])
                logits -= logits.max(-1, keepdims=True)
                logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
                total[part] += logits[:, offers.set_of, data.chosen[j]].sum(1)
        return total


def _offers(problem: Problem, j: int) -> _Offers:
    log, options = problem.demos[j], problem.options(j)
    offered = np.ones((1, options.shape[-2]), bool) if log.available is None else log.available
    if options.ndim == 3:
        offered, set_of = np.broadcast_to(offered, options.shape[:2]), np.arange(len(log))
    else:
        offered, set_of = np.unique(offered, axis=0, return_inverse=True)
    return _Offers(options, np.where(offered, 0.0, -np.inf), np.broadcast_to(set_of, len(log)))


def _rewards(data: Problem, theta: np.ndarray, noise_sd: np.ndarray) -> np.ndarray:
    rewards, total = data.rows.rewards, np.zeros(len(theta))
    for part in slices(len(theta), len(rewards)):
        means, sd = data.rows.means(data.bandit, theta[part]), noise_sd[part, None]
        if data.bandit.reward == "bernoulli":
            terms = rewards * means - np.logaddexp(0, means)
        else:
            terms = -0.5 * ((rewards - means) / sd) ** 2 - np.log(sd * math.sqrt(2 * math.pi))
        total[part] = terms.sum(1)
    return total
