"""The built-in rewards, against SciPy's densities and against their own calibration."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit

import ppl_its as its

import cases

OWN = {"df": 2.5, "dispersion": 0.4, "conversion": 0.2, "amount_cv": 0.8}
THETA = np.array([0.3, -1.0, 1.2])


def sale_rate(value):
    """The one at which rate × amount is exp(value), if the amount grows as the odds to cv²."""
    return brentq(lambda p: p * 5 * (p / (1 - p) / 0.25) ** 0.64 - np.exp(value), 1e-9, 1 - 1e-9)


def revenue_density(rewards, value):
    shape = 0.8**-2
    rate = np.vectorize(sale_rate)(value)
    amount = stats.gamma.logpdf(rewards.clip(1e-9), shape, scale=np.exp(value) / rate / shape)
    return np.where(rewards > 0, np.log(rate) + amount, np.log1p(-rate))


DENSITIES = {
    "gaussian": lambda r, v: stats.norm.logpdf(r, v),
    "bernoulli": lambda r, v: stats.bernoulli.logpmf(r, expit(v)),
    "student_t": lambda r, v: stats.t.logpdf(r, 2.5, v),
    "poisson": lambda r, v: stats.poisson.logpmf(r, np.exp(v)),
    "negative_binomial": lambda r, v: stats.nbinom.logpmf(r, 2.5, 2.5 / (2.5 + np.exp(v))),
    "revenue": revenue_density,
}


@pytest.mark.parametrize("changing", [False, True])
@pytest.mark.parametrize("name", DENSITIES)
@pytest.mark.slow
def test_the_statistics_and_the_distribution_are_scipys(name, changing):
    rng = np.random.default_rng(0)
    arms = rng.integers(3, size=400)
    rewards = rng.poisson(1.0, 400).clip(0, 1 if name == "bernoulli" else 9)
    history = its.History(arms, rewards, features=np.eye(3)[arms] if changing else None)
    evidence = its.evidence(its.Bandit.independent(3, reward=name), None, history)
    parameters = evidence.fixed._replace(own=OWN)

    @cases.jit_once
    def found(evidence):
        fn = evidence.model.family.distribution(jax.numpy.asarray(THETA)[arms], parameters)
        slope = jax.grad(evidence.rewards.log_likelihood)(THETA, parameters)
        sums = evidence.rewards.log_likelihood(THETA, parameters)
        return (
            sums,
            fn.log_prob(rewards),
            fn.mean,
            slope,
            evidence.rewards.expand(THETA, parameters)[0],
        )

    with jax.enable_x64(True):
        sums, rows, mean, slope, ours = map(np.array, found(evidence))
    expected = DENSITIES[name](rewards, THETA[arms])
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    assert sums == pytest.approx(expected.sum(), rel=1e-10)
    np.testing.assert_allclose(evidence.model.family.mean(THETA[arms]), mean)
    np.testing.assert_allclose(ours, slope)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "revenue"])
@pytest.mark.slow
def test_draws_have_the_stated_mean_and_sd(name):
    model = its.evidence(its.Bandit.independent(3, reward=name)).model

    @cases.jit_once
    def sample(theta):
        fn = model.family.distribution(theta, model.fixed._replace(own=OWN))
        return fn.sample(jax.random.key(0), (40_000,))

    with jax.enable_x64(True):
        draws = np.array(sample(THETA))
    mean, _, sd = model.family.moments(THETA, OWN | {"level": 0.0})
    for values, expected in ((draws, mean), ((draws - mean) ** 2, sd**2)):
        assert np.abs((values.mean(0) - expected) / values.std(0) * 200).max() < cases.MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("name", ["student_t", "poisson", "negative_binomial", "revenue"])
def test_each_family_passes_calibration(name):
    noise = {"noise_sd": dist.LogNormal(0.0, 0.5)} if name == "student_t" else {}
    bandit = its.Bandit.independent(3, reward=name, **noise)
    demos = its.Demonstrations([0] * 6, [0] * 6, expert=its.Expert(beta=1.5, lam=2.0))
    history = its.History([0, 1, 2] * 8, [0] * 24)
    result = its.calibrate(bandit, demos, history, **cases.QUICK_CALIBRATION)
    assert result.passed, result.verdict


@pytest.mark.slow
def test_exact_draws_of_counts_match_quadrature_and_the_bootstrap_says_why_not():
    bandit, history = its.Bandit.independent(2, reward="poisson"), its.History([0, 0, 1], [3, 5, 0])
    grid, rng = np.linspace(-6, 4, 20001), np.random.default_rng(0)
    columns = []
    for total, trials in ((8, 2), (0, 1)):
        weight = np.exp(-(grid**2) / 2 + total * grid - trials * np.exp(grid))
        columns.append(rng.choice(grid, size=(4, 20000), p=weight / weight.sum()))
    post = its.fit(bandit, history=history, sampler="exact")
    cases.assert_same_distribution(post.theta, np.stack(columns, -1))
    np.testing.assert_allclose(post.summary()["mean"], np.exp(post.theta).mean((0, 1)))
    with pytest.raises(its.SamplerError, match="kept only as sums; use 'nuts', 'exact'"):
        its.fit(bandit, history=history, sampler="bootstrap")


def sales(unit=1.0):
    """92% zeros. The offer that sells most often is not the one that earns most."""
    rng = np.random.default_rng(0)
    rates, baskets = np.array([0.14, 0.08, 0.04, 0.06]), np.array([10.0, 20.0, 120.0, 25.0])
    arms = rng.integers(4, size=4000)
    amounts = baskets[arms] * rng.lognormal(-0.32, 0.8, 4000) * (rng.random(4000) < rates[arms])
    table = pd.DataFrame({"arm": arms, "reward": unit * amounts})
    return its.read_log(table, reward="revenue"), unit * rates * baskets


@pytest.mark.slow
def test_revenue_is_positive_covers_the_truth_and_is_free_of_units():
    fits = []
    for unit in (1.0, 1e4):
        log, truth = sales(unit)
        fits.append(its.fit(log.bandit(), None, log.history()))
        table = fits[-1].summary(interval=0.999)
        assert ((table.low > 0) & (table.low < truth) & (truth < table.high)).all()
        assert table.prob_best.idxmax() == "2"
    cases.assert_same_distribution(fits[1].theta - np.log(1e4), fits[0].theta)


@pytest.mark.parametrize(
    ("name", "reward", "message"),
    [
        ("poisson", 1.5, "row 1: a count must be a whole number of at least 0, not 1.5"),
        ("negative_binomial", -1, "row 1: a count must be"),
        ("revenue", -3, "row 1: revenue must be at least 0, not -3"),
    ],
)
def test_an_impossible_reward_is_named(name, reward, message):
    with pytest.raises(its.InputError, match=message):
        its.read_log(pd.DataFrame({"arm": ["a", "b"], "reward": [2, reward]}), reward=name)
    with pytest.raises(its.InputError, match=message):
        its.fit(its.Bandit.independent(2, reward=name), history=its.History([0, 1], [2, reward]))
