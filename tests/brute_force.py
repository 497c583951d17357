"""Problems in the plane, and their posteriors by importance sampling from the model's rows."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import log_expit, log_softmax, softmax

import ppl_its as its

import cases

DEGENERATE = {
    "ignorant": {"beta": 3.0, "lam": 0.0},
    "vague": {"beta": 3.0, "lam": 0.05},
    "nearly_omniscient": {"beta": 3.0, "lam": 100.0},
    "omniscient": {"beta": 3.0, "lam": math.inf},
    "careless": {"beta": 0.0, "lam": 5.0},
    "contrary": {"beta": -0.5, "lam": 2.0},
}


def plane(**expert):
    """The reference case `plane` with another expert. All such problems share their programs."""
    bandit, (demos,), history = cases.problem("plane")
    return bandit, [replace(demos, expert=its.Expert(**expert))], history


def greedy():
    """A wall on each side of the one arm chosen, in the shapes of `plane`."""
    expert = its.Expert(beta=1e4, lam=5.0)
    return plane()[0], [its.Demonstrations([2] * 10, expert=expert)], None


def clicks(lams=(2.0, math.inf), belief_covs=([1.0, 4.0], [0.5, 2.0])):
    """Clicks, changing features and offers, and two experts."""
    rng, demos = np.random.default_rng(0), []
    for lam, belief_cov in zip(lams, belief_covs, strict=True):
        features, available = rng.normal(size=(6, 3, 2)), rng.random((6, 3)) < 0.8
        available[:, 0] = True
        arms = np.where(available, features @ [1.0, -0.5] + rng.gumbel(size=(6, 3)), -np.inf)
        demos.append(
            its.Demonstrations(
                arms.argmax(1),
                rng.integers(2, size=6),
                expert=its.Expert(beta=1.5, lam=lam, belief_cov=belief_cov),
                features=features,
                available=available,
            )
        )
    return its.Bandit.contextual(2, reward="bernoulli", prior_cov=[1.0, 2.0]), demos, None


def log_likelihood(theta, beliefs, bandit, demos, history):
    """(n,), from θ (n, d) and one (n, d) belief for each expert."""
    total = np.zeros(len(theta))
    for log, belief in zip([*demos, history], [*beliefs, None], strict=True):
        for row, arm in enumerate([] if log is None else log.arms):
            options = bandit.actions if log.features is None else log.features[row]
            mean, reward = theta @ options[arm], log.rewards[row]
            if bandit.reward == "bernoulli" and not np.isnan(reward):
                total += log_expit((2 * reward - 1) * mean)
            elif not np.isnan(reward):
                total -= 0.5 * ((reward - mean) / bandit.noise_sd) ** 2
            if belief is not None and log.expert.lam > 0:
                logits = log.expert.beta * options @ belief.T
                if log.available is not None:
                    logits[~log.available[row]] = -np.inf
                total += log_softmax(logits, axis=0)[arm]
    return total


def posterior(bandit, demos, history, theta=None):
    """Draws of θ and then each belief, side by side, from the prior, and their weights."""
    rng = np.random.default_rng(1)
    if theta is None:
        theta = rng.multivariate_normal(bandit.prior_mean, bandit.prior_cov, 200_000)
    beliefs = []
    for log in demos:
        variances = 1.0 if log.expert.belief_cov is None else log.expert.belief_cov
        error = np.sqrt(variances) * rng.standard_normal(theta.shape)
        beliefs.append(theta + error / (log.expert.lam or math.inf))
    weights = softmax(log_likelihood(theta, beliefs, bandit, demos, history))
    used = [b for b, log in zip(beliefs, demos, strict=True) if log.expert.lam > 0]
    return np.concatenate([theta, *used], axis=1), weights


def largest_z(post, draws, weights):
    """How far a fit's means and covariances of θ and the beliefs lie from weighted draws'."""
    found = post.theta
    if draws.shape[1] > found.shape[2]:
        beliefs = post.samples["belief"].reshape(*found.shape[:2], -1)
        found = np.concatenate([found, beliefs[..., np.isfinite(beliefs[0, 0])]], axis=2)
    centre, (rows, columns) = weights @ draws, np.triu_indices(draws.shape[1])

    def moments(values):
        gap = values - centre
        return np.concatenate([gap, gap[..., rows] * gap[..., columns]], axis=-1)

    mean, error = cases.mean_and_error(moments(found))
    reference = moments(draws)
    expected = weights @ reference
    return np.abs(
        (mean - expected) / np.sqrt(error**2 + weights**2 @ (reference - expected) ** 2)
    ).max()


def assert_is_the_posterior(sampler, problem, **options):
    post = its.fit(*problem, sampler=sampler, **options)
    assert largest_z(post, *posterior(*problem)) < cases.MAX_Z
    return post
