"""Laplace's method, the variational sampler, Pareto k, and a user's own model."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats

import ppl_its as its
from ppl_its.samplers.pareto import pareto_k

import brute_force
import cases
from brute_force import DEGENERATE, assert_is_the_posterior, plane

pytestmark = pytest.mark.slow

# The best Gaussian's fit is itself only this close, in sds; see `Variational`.
FIT_ERROR = 0.04


def quiet_fit(*problem, **options):
    """For tests that judge an approximation by something other than its own diagnostics."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", its.InferenceWarning)
        return its.fit(*problem, **options)


def log_density(problem, log_prior=None):
    """Of θ and the standardised errors, on the first axis of x."""
    bandit, demos, _ = problem
    log_prior = (
        log_prior or scipy.stats.multivariate_normal(bandit.prior_mean, bandit.prior_cov).logpdf
    )

    def density(x):
        theta, *errors = np.split(x.reshape(len(x), -1).T, 1 + len(demos), axis=1)
        experts = [log.expert for log in demos]
        sds = [np.sqrt(1 if e.belief_cov is None else e.belief_cov) / e.lam for e in experts]
        beliefs = [theta + sd * error for sd, error in zip(sds, errors, strict=True)]
        value = log_prior(theta) + brute_force.log_likelihood(theta, beliefs, *problem)
        return (value - 0.5 * (np.hstack(errors) ** 2).sum(1)).reshape(x.shape[1:])

    return density


def scipy_laplace(density, size):
    mode = scipy.optimize.minimize(lambda x: -density(x), np.zeros(size)).x

    def curvature(a, b):
        ahead = density(mode + a + b) - density(mode + a - b)
        return (ahead - density(mode - a + b) + density(mode - a - b)) / 4e-6

    steps = 1e-3 * np.eye(size)
    return mode, np.linalg.inv([[-curvature(a, b) for a in steps] for b in steps])


def scipy_variational(density, size):
    """The Gaussian of the highest ELBO, on a fixed quasi-random sample."""
    noise = scipy.stats.qmc.MultivariateNormalQMC(np.zeros(size), seed=0).random(1024).T
    lower = np.tril_indices(size)

    def unpack(values):
        root = np.zeros((size, size))
        root[lower] = values[size:]
        return values[:size], root

    def loss(values):
        mean, root = unpack(values)
        return -density(mean[:, None] + root @ noise).mean() - np.linalg.slogdet(root)[1]

    mode, covariance = scipy_laplace(density, size)
    start = np.concatenate([mode, np.linalg.cholesky(covariance)[lower]])
    mean, root = unpack(scipy.optimize.minimize(loss, start, tol=1e-3).x)
    return mean, root @ root.T


def assert_is_gaussian(theta, mean, covariance, fit_error=0.0):
    draws = theta.reshape(-1, 2)
    white = np.linalg.solve(np.linalg.cholesky(covariance[:2, :2]), (draws - mean[:2]).T)
    allowed = cases.MAX_Z / np.sqrt(len(draws))
    assert np.abs(white.mean(1)).max() < allowed + fit_error
    assert np.abs(np.cov(white) - np.eye(2)).max() < np.sqrt(2) * allowed + 2 * fit_error


@pytest.mark.parametrize(
    "problem", [plane(beta=3.0, lam=5.0), plane(**DEGENERATE["omniscient"]), brute_force.clicks()]
)
def test_laplace_has_the_mode_and_hessian_that_scipy_finds(problem):
    post = quiet_fit(*problem, sampler="laplace", num_draws=5000)
    assert_is_gaussian(post.theta, *scipy_laplace(log_density(problem), 2 + 2 * len(problem[1])))
    assert post.approximate
    assert post.diagnostics.failed_solves == 0


def test_variational_finds_the_best_gaussian_where_that_is_not_laplaces():
    expert = its.Expert(beta=6.0, lam=5.0)
    problem = plane()[0], [its.Demonstrations([2] * 10, expert=expert)], None
    post = quiet_fit(*problem, sampler="variational", num_draws=5000)
    assert post.diagnostics.failed_solves == 0
    assert_is_gaussian(post.theta, *scipy_variational(log_density(problem), 4), FIT_ERROR)
    with pytest.raises(AssertionError):
        assert_is_gaussian(post.theta, *scipy_laplace(log_density(problem), 4), FIT_ERROR)


@pytest.mark.parametrize("sampler", ["laplace", "variational"])
@pytest.mark.parametrize("name", ["ignorant", "careless"])
def test_a_gaussian_posterior_is_met_exactly_and_without_a_warning(sampler, name):
    post = assert_is_the_posterior(sampler, plane(**DEGENERATE[name]))
    assert post.diagnostics.extra["pareto_k"] == 0


@pytest.mark.parametrize("sampler", ["laplace", "variational"])
def test_a_greedy_expert_gives_finite_draws_and_a_warning(sampler):
    with pytest.warns(its.InferenceWarning, match="sampler='nuts'"):
        post = its.fit(*brute_force.greedy(), sampler=sampler)
    assert np.isfinite(post.theta).all()


def test_variational_infers_competence_and_reports_a_fit_cut_short():
    with pytest.warns(its.InferenceWarning) as caught:
        post = its.fit(*plane(lam=5.0), sampler=its.Variational(max_steps=150))
    assert any("did not converge" in str(warning.message) for warning in caught)
    assert post.samples["beta"].min() > 0
    assert post.samples["beta"].std() > 0


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.2])
def test_pareto_k_agrees_with_arviz_and_warns_above_its_limit(shape):
    import arviz as az

    log_ratios = shape * np.random.default_rng(0).exponential(size=4000)
    if hasattr(az, "psislw"):
        expected = az.psislw(log_ratios.copy())[1]
    else:
        from arviz_stats.base import array_stats

        expected = array_stats.psislw(-log_ratios)[1]
    assert pareto_k(log_ratios) == pytest.approx(float(expected), abs=0.02)
    warned = its.Laplace().diagnose({"log_ratio": log_ratios})
    assert any("Pareto k" in sentence for sentence in warned) == (expected > 0.7)


def test_draws_beyond_a_wall_are_reported_though_pareto_k_cannot_see_them():
    stats = {"log_ratio": np.where(np.arange(1000) < 300, -1e4, 0.0)}
    assert its.Laplace().summarise(stats) == {"pareto_k": 0}
    assert "30% of" in its.Laplace().diagnose(stats)[0]


def heavy_tailed(bandit, demos, history):
    theta = numpyro.sample("theta", dist.StudentT(3.0, 0.0, 0.3).expand([2]).to_event(1))
    its.likelihood(theta, bandit, demos, history)


def test_nuts_serves_a_users_model():
    problem = plane(beta=3.0, lam=5.0)
    post = its.fit(*problem, model=heavy_tailed)
    prior = 0.3 * np.random.default_rng(2).standard_t(3, (400_000, 2))
    assert brute_force.largest_z(post, *brute_force.posterior(*problem, prior)) < cases.MAX_Z
    assert brute_force.largest_z(post, *brute_force.posterior(*problem)) > cases.MAX_Z


@pytest.mark.parametrize(
    ("sampler", "method", "fit_error"),
    [("laplace", scipy_laplace, 0.0), ("variational", scipy_variational, FIT_ERROR)],
)
def test_the_gaussian_approximations_serve_a_users_model(sampler, method, fit_error):
    problem = plane(beta=3.0, lam=5.0)
    post = quiet_fit(*problem, model=heavy_tailed, sampler=sampler, num_draws=5000)
    density = log_density(problem, lambda theta: scipy.stats.t.logpdf(theta, 3, 0, 0.3).sum(1))
    assert_is_gaussian(post.theta, *method(density, 4), fit_error)
    assert post.diagnostics.failed_solves == 0


def test_laplace_follows_new_rewards_in_a_users_model():
    bandit, demos, _ = plane(beta=3.0, lam=5.0)
    agent = its.Agent(bandit, demos, model=heavy_tailed, sampler="laplace", seed=0)
    values = bandit.actions @ [-1.5, 1.0]
    for arm in np.arange(300) % len(values):
        agent.update(arm, values[arm])
    # The standard error of θ is now about 0.1.
    assert np.mean([values[agent.select()] for _ in range(20)]) > values.max() - 0.2
    assert agent.health["failed_solves"] == 0


def funnel():
    scale = numpyro.sample("scale", dist.HalfNormal())
    numpyro.sample("theta", dist.Normal(0.0, scale).expand([2]).to_event(1))


@pytest.mark.parametrize("sampler", ["exact", "grid", "bootstrap", "laplace"])
def test_a_model_that_a_sampler_cannot_serve_is_refused_by_name(sampler):
    with pytest.raises(its.SamplerError, match=f"'{sampler}'.*use 'nuts'"):
        its.fit(plane()[0], model=funnel, sampler=sampler)
