"""`Bandit(value=)`, and a `reward=` whose mean has a peak: experts prefer what the learner does."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import norm

import ppl_its as its
from ppl_its.errors import InputError

import cases

DOSES = np.linspace(-1.5, 1.5, 5)[:, None]
CHOSEN = np.repeat([1, 2, 3, 4], [1, 4, 13, 2])
PULLED, PAID = [0, 4], [-1.6, 0.4]
GRID = np.stack(np.meshgrid(*[np.linspace(-5, 5, 301)] * 2), -1).reshape(-1, 2)


def peak(theta, options):
    return theta[0] - (options[..., 0] - theta[1]) ** 2 / 2


BANDIT = its.Bandit(DOSES, value=peak, dim=2)
DEMOS = its.Demonstrations(CHOSEN, expert=its.Expert(beta=2, lam=np.inf))


def by_quadrature(values, pulled, paid):
    """The arms' posterior means, from their `values` at each point of the grid."""
    density = norm.logpdf(GRID).sum(1) + norm.logpdf(paid, values[:, pulled]).sum(1)
    density += log_softmax(2 * values, 1)[:, CHOSEN].sum(1)
    return softmax(density) @ values


def assert_means(draws, expected):
    mean, error = cases.mean_and_error(draws)
    assert (np.abs(mean - expected) < 4 * error).all()


def peaks():
    return GRID[:, :1] - (DOSES[:, 0] - GRID[:, 1:]) ** 2 / 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda theta, options: options * theta[0], r"must return an array of shape \(5,\)"),
        (lambda theta, options: 1.0, "must return an array"),
        (lambda theta, options: options[:, 0] * theta[0], "one value for each option"),
        (lambda theta, options: options @ theta, "failed when called as value"),
        (lambda theta, options: options[..., 0] * jnp.log(theta[0]), "is not finite"),
        (lambda theta, options: theta[0] / options[..., 0], "is not finite"),
        (lambda theta, options: options[..., 0] + numpyro.sample("x", dist.Normal()), "site 'x'"),
    ],
)
def test_a_faulty_value_is_refused_with_its_cause(function, cause):
    with pytest.raises(InputError, match=cause):
        its.fit(its.Bandit(DOSES, value=function, dim=2))


def test_dim_needs_a_value_and_outlives_a_change():
    with pytest.raises(InputError, match="give a value function too"):
        its.Bandit(DOSES, dim=2)
    changed = BANDIT.replace(noise_sd=2.0)
    assert (changed.dim, changed.num_features, changed.value) == (2, 1, peak)
    with pytest.raises(InputError, match="leave beta out"):
        its.fit(BANDIT, its.Demonstrations([0], [1.0], expert=its.Expert(beta="mle")))


@pytest.mark.slow
def test_rewards_and_choices_both_follow_the_value():
    posterior = its.fit(BANDIT, DEMOS, its.History(PULLED, PAID))
    means = np.asarray(posterior.to_arviz().posterior["arm_mean"])
    assert_means(means, by_quadrature(peaks(), PULLED, PAID))
    assert posterior.summary()["mean"].to_numpy() == pytest.approx(means.mean((0, 1)))
    assert posterior.experts()["guide"].tolist() == ["good"]


@pytest.mark.slow
def test_options_that_change_may_be_padded_where_the_value_is_undefined():
    def of_logs(theta, options):
        return peak(theta, jnp.log(options))

    features = np.tile(np.vstack([np.exp(DOSES), [0.0]]), (len(CHOSEN), 1, 1))
    offered = np.tile(np.arange(6) < 5, (len(CHOSEN), 1))
    bandit = its.Bandit.contextual(2, value=of_logs, num_features=1)
    demos = its.Demonstrations(CHOSEN, features=features, available=offered, expert=DEMOS.expert)
    posterior = its.fit(bandit, demos, its.History(PULLED, PAID, features=np.exp(DOSES)[PULLED]))
    theta = posterior.theta
    means = theta[..., :1] - (DOSES[:, 0] - theta[..., 1:]) ** 2 / 2
    assert_means(means, by_quadrature(peaks(), PULLED, PAID))
    assert posterior.predict(np.exp(DOSES)).argmax() == 3


@pytest.mark.slow
def test_under_a_reward_with_a_peak_experts_want_the_peak():
    def reward(score):
        return dist.Normal(-((score - 1) ** 2) / 2, 1.0)

    # The prior rules out the mirror image, in which the score falls with the dose.
    actions = np.c_[np.ones(5), DOSES]
    bandit = its.Bandit(actions, reward=reward, prior_mean=[0.0, 1.0], prior_cov=[1.0, 0.04])
    posterior = its.fit(bandit, DEMOS, its.History(PULLED, PAID))
    assert posterior.prob_best.argmax() == 3
    means = np.asarray(posterior.to_arviz(pointwise=False).posterior["arm_mean"])
    scores = ([0.0, 1.0] + GRID * [1.0, 0.2]) @ actions.T
    assert_means(means, by_quadrature(-((scores - 1) ** 2) / 2, PULLED, PAID))
