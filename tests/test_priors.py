"""The default priors are those that the manual states."""

import math

import jax
import numpy as np
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy.special import logit
from scipy.stats import multivariate_normal

import ppl_its as its

import cases

COUNT = 20_000


def prior_draws(expert, tasks=(None, None), rewards=None):
    demos = [
        its.Demonstrations([0, 1], rewards, expert=expert, name=name, tasks=task)
        for name, task in zip("ab", tasks, strict=True)
    ]
    predictive = cases.jit_once(
        lambda key: Predictive(its.numpyro_model, num_samples=COUNT)(
            key, its.Bandit.independent(3), demos, observed=False
        )
    )
    return jax.tree.map(np.asarray, predictive(jax.random.key(0)))


def assert_mean(values, expected):
    assert abs(values.mean() - expected) < cases.MAX_Z * values.std() / math.sqrt(COUNT)


def test_a_crowd_has_the_stated_priors_and_shares_half_of_their_variance():
    draws = prior_draws(its.Expert(bias=None, lapse=None, trust=0.2))
    lam, bias = draws["lam"], draws["bias"]
    assert_mean(lam[:, 0] > 3.2, 0.2)
    assert_mean(np.log(bias) ** 2, 0.6**2)
    believed_sd = np.sqrt(2 / 3 * (1 + bias**2 + lam**-2))
    for scores in (
        np.log(draws["beta"] * believed_sd / 3) / 0.6,
        (logit(draws["lapse"]) + 3.9) / 1.1,
    ):
        assert_mean(scores[:, 0], 0.0)
        assert_mean(scores[:, 0] ** 2, 1.0)
        assert_mean(scores.prod(1), 0.5)


@pytest.mark.slow
def test_learning_is_bounded_and_so_is_a_mistake_that_is_never_seen_to_be_shared():
    draws = prior_draws(its.Expert(bias=None, learning=None), ("x", "y"), [0.0, 1.0])
    assert_mean(logit(draws["bias"] / 0.4) ** 2, 1.0)
    assert 25 < draws["learning"].max() < 30


def test_an_ignorant_expert_is_decisive_about_something_unrelated():
    draws = prior_draws(its.Expert(beta=2.0, lam=0.0))
    assert_mean((2.0 * draws["belief"][:, 0]).var(1), 10.0**2)
    assert_mean(draws["belief"][:, 0, 0] * draws["theta"][:, 0], 0.0)


def test_the_density_of_theta_is_the_gaussians_at_any_scale():
    cov, theta = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([0.4, -1.0])
    bandit = its.Bandit(np.eye(2), prior_mean=[0.3, -0.2], prior_cov=cov, prior_scale=3.0)
    density, _ = log_density(its.numpyro_model, (bandit,), {}, {"theta": theta})
    expected = multivariate_normal([0.3, -0.2], 9 * cov).logpdf(theta)
    assert float(density) == pytest.approx(expected, rel=1e-5)
