"""Every density that was derived by hand, against the plain NumPyro model."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import entropy, multivariate_normal, norm

import ppl_its as its
from ppl_its import Point
from ppl_its.inference.targets import target_of, with_estimates
from ppl_its.problem import Problem
from ppl_its.runtime import linalg

import cases
import parts


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def mixed_problem(kind):
    """Three arms and experts of every sort, with gaps in the rewards."""
    rng = np.random.default_rng(0)
    clicks, inferred = "clicks" in kind, "inferred" in kind
    options = {"prior_cov": [[2.0, 0.5], [0.5, 1.0]], "prior_mean": [0.3, -0.2]}
    options |= {"reward": "bernoulli"} if clicks else {"noise_sd": 0.7}
    experts = [
        its.Expert(beta=2.0, lam=3.0, belief_cov=[1.0, 4.0]),
        its.Expert(beta=-1.0, lam=math.inf),
        its.Expert(beta=4.0, lam=0.0),
    ]
    if inferred:
        options |= {"prior_mean": dist.Normal(1.0, 2.0), "prior_scale": dist.HalfNormal(2.0)}
        options |= {} if clicks else {"noise_sd": dist.LogNormal(0.0, 1.0)}
        experts += [its.Expert(), its.Expert(beta=dist.Normal(1.0, 2.0), trust=0.5)]
    contextual = "contextual" in kind
    actions = rng.normal(size=(3, 2))
    bandit = its.Bandit.contextual(2, **options) if contextual else its.Bandit(actions, **options)

    def log(rows):
        rewards = 1.0 * (rng.random(rows) < 0.4) if clicks else rng.normal(size=rows)
        rewards[::3] = np.nan
        features = rng.normal(size=(rows, 3, 2)) if contextual else None
        return rng.integers(3, size=rows), rewards, features

    demos = []
    # One long log among short ones is split into blocks.
    for rows, expert in zip((150, 4, 3, 5, 6), experts, strict=False):
        arms, rewards, features = log(rows)
        available = (rng.random((rows, 3)) < 0.7) | (arms[:, None] == np.arange(3))
        demos.append(
            its.Demonstrations(arms, rewards, expert=expert, available=available, features=features)
        )
    arms, rewards, features = log(7)
    return bandit, demos, its.History(arms, rewards, features=features)


@pytest.mark.parametrize(
    "kind", ["fixed", "inferred", "contextual clicks", "contextual inferred clicks"]
)
@pytest.mark.slow
def test_the_frames_density_is_the_plain_models(kind):
    problem = mixed_problem(kind)
    evidence = its.evidence(*problem)

    def plain_sites(z, frame):
        if not evidence.inferred:
            point, sites = frame.point(z), {}
        else:
            point, drawn, _ = frame.constrain(z, evidence)
            sites = {name: getattr(drawn, name) for name in evidence.inferred[2:]}
            sites |= {
                f"{name}_{j}": getattr(drawn, name)[j] for name in ("beta", "lam") for j in (3, 4)
            }
        return sites | {"theta": point.theta} | {f"error_{j}": e for j, e in enumerate(point.error)}

    @jax.jit
    def both(z, frame):
        jacobian = jax.jacfwd(lambda z: ravel_pytree(plain_sites(z, frame))[0])(z)
        plain, sites = log_density(its.numpyro_model, problem, {}, plain_sites(z, frame))
        # The third expert has λ = 0, and in a fit a constant stands for their choices.
        plain -= sites["choices_2"]["fn"].log_prob(sites["choices_2"]["value"]).sum()
        plain -= np.log(problem[1][2].available.sum(1)).sum()
        return frame.log_density(z, evidence), plain + jnp.linalg.slogdet(jacobian)[1]

    frame = jax.jit(lambda evidence: evidence.frame())(evidence)
    for z in np.random.default_rng(1).normal(size=(3, frame.size)):
        ours, plain = both(z, frame)
        assert float(ours) == pytest.approx(float(plain), rel=1e-10)


@pytest.mark.parametrize("kind", ["inferred", "contextual clicks", "counts"])
def test_the_collapsed_route_is_the_general_one(kind):
    bandit, demos, history = mixed_problem("clicks" if kind == "counts" else kind)
    bandit = bandit.replace(reward="poisson") if kind == "counts" else bandit
    evidence = its.evidence(bandit, demos, history)
    rng = np.random.default_rng(1)
    point = Point(rng.normal(size=2), rng.normal(size=(len(demos), 2)))
    general = target_of(Problem.of(bandit, demos, history), fast=False)

    @jax.jit
    def both(evidence, general):
        sample = evidence.sample(point, evidence.typical)
        closed_form = evidence.log_joint(point, evidence.typical)
        closed_form -= evidence.log_prior_at(point, evidence.typical)
        densities = evidence.log_density(sample), general.log_density(sample)
        return closed_form, general.log_likelihood(sample), *densities

    closed_form, rows, fast_density, general_density = map(float, both(evidence, general))
    # For the expert at λ = 0, only the closed form has a constant.
    assert closed_form == pytest.approx(rows - np.log(demos[2].available.sum(1)).sum(), rel=1e-12)
    assert fast_density == pytest.approx(general_density, rel=1e-12)


@pytest.mark.parametrize("kind", ["crowd", "contextual parts"])
@pytest.mark.slow
def test_the_general_frames_density_is_the_plain_models(kind):
    bandit, demos, history = mixed_problem(f"inferred {kind}")
    crowd = its.Expert(bias=None, lapse=None)
    experts = [
        crowd,
        its.Expert(beta=2.0, lam=3.0, bias=0.4, group="b"),
        crowd,
        its.Expert(lapse=0.1),
        crowd,
    ]
    bandit = bandit.replace(reward="student_t")
    if "parts" in kind:
        bandit = bandit.replace(prior=parts.sparse, reward=parts.heavy)
        experts[1:4] = [
            its.Expert(choice=parts.careless),
            its.Expert(belief=parts.hazy),
            its.Expert(choice=parts.careless),
        ]
    demos = [replace(log, expert=expert) for log, expert in zip(demos, experts, strict=True)]
    evidence = its.evidence(bandit, demos, history)
    model = evidence.model

    def plain_sites(z, frame):
        point, parameters, _ = frame.constrain(z, evidence)
        sample = evidence.sample(point, parameters)
        sites = {name: sample[name] for name in ("theta", "shared_error", *model.shared.centres)}
        for cohort in (*model.experts, *model.groups):
            sites |= {f"{k}_{j}": sample[k][j] for k in cohort.centres for j in cohort.members}
        for j, expert in enumerate(experts):
            sites |= (
                {f"belief_{j}": sample["belief"][j]}
                if expert.belief
                else {f"error_{j}": point.error[j]}
            )
        return sites

    @jax.jit
    def both(z, frame):
        jacobian = jax.jacfwd(lambda z: ravel_pytree(plain_sites(z, frame))[0])(z)
        plain = log_density(its.numpyro_model, (bandit, demos, history), {}, plain_sites(z, frame))
        return frame.log_density(z, evidence), plain[0] + jnp.linalg.slogdet(jacobian)[1]

    frame = jax.jit(lambda evidence: evidence.frame())(evidence)
    for z in np.random.default_rng(1).normal(size=(3, frame.size)):
        ours, plain = both(z, frame)
        assert float(ours) == pytest.approx(float(plain), rel=1e-9)


@pytest.mark.parametrize("dim", [1, 2, 5, 8, 9])
def test_eigen_diagonalises_matrices_of_any_rank_and_scale(dim):
    factor = np.random.default_rng(5).normal(size=(3, dim, max(1, dim - 2)))
    scales = np.array([1e-12, 1.0, 1e12])[:, None, None]
    matrices = np.concatenate(
        [
            factor @ factor.transpose(0, 2, 1),
            [np.eye(dim), np.zeros((dim, dim)), np.ones((dim, dim))],
        ]
    )
    scales = np.concatenate([scales, scales])
    values, vectors = map(np.array, jax.jit(linalg.eigen)(scales * matrices))
    values = values / scales[..., 0]
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrices), atol=1e-9)
    np.testing.assert_allclose(matrices @ vectors, vectors * values[:, None], atol=1e-8)
    np.testing.assert_allclose(vectors @ vectors.transpose(0, 2, 1) - np.eye(dim), 0, atol=1e-12)


def test_the_density_of_a_sample_is_equation_3_1():
    bandit, (demos,), history = cases.problem("plane")
    theta, belief = np.array([0.4, -0.3]), np.array([0.6, 0.1])
    arms = np.concatenate([demos.arms, history.arms]).astype(int)
    rewards = np.concatenate([demos.rewards, history.rewards])
    expected = (
        multivariate_normal.logpdf(theta, np.zeros(2))
        + multivariate_normal.logpdf(belief, theta, 1 / 5**2)
        + log_softmax(3 * bandit.actions @ belief)[demos.arms.astype(int)].sum()
        + norm.logpdf(rewards, bandit.actions[arms] @ theta).sum()
    )
    evidence = its.evidence(bandit, demos, history)
    found = jax.jit(its.Evidence.log_density)(evidence, {"theta": theta, "belief": belief[None]})
    assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("kind", ["fixed", "contextual clicks"])
def test_the_newton_step_uses_the_true_gradient_and_hessian(kind):
    evidence = its.evidence(*mixed_problem(kind))
    rng = np.random.default_rng(2)
    flat, unravel = ravel_pytree(Point(rng.normal(size=2), rng.normal(size=(3, 2))))

    @jax.jit
    def both(evidence):
        def density(x):
            return evidence.log_joint(unravel(x), evidence.fixed)

        gradient, curvature = evidence.conditional().expand(unravel(flat))
        root = jax.jacfwd(lambda x: ravel_pytree(curvature.spread(unravel(x)))[0])(flat)
        covariance, slope = jnp.linalg.inv(-jax.hessian(density)(flat)), jax.grad(density)(flat)
        step = ravel_pytree(curvature.solve(gradient))[0]
        return (root @ root.T, covariance), (step, covariance @ slope)

    for ours, automatic in both(evidence):
        np.testing.assert_allclose(ours, automatic, atol=1e-10)


@pytest.mark.parametrize("dim", [1, 5, linalg.SMALL + 1])
def test_covariance_root_inverts_the_precision(dim):
    factor = np.random.default_rng(3).normal(size=(2, dim, dim + 3))
    precision = factor @ factor.transpose(0, 2, 1)
    root = np.array(jax.jit(linalg.covariance_root)(precision))
    np.testing.assert_allclose(root @ root.transpose(0, 2, 1), np.linalg.inv(precision), atol=1e-10)


def test_rewards_far_from_zero_lose_no_precision():
    rng = np.random.default_rng(4)
    arms, noise = rng.integers(2, size=1000), rng.normal(size=1000)
    history = its.History(arms, 1e9 + noise)
    rewards = its.evidence(its.Bandit.independent(2), None, history).rewards
    assert rewards.residual_squares(np.full(2, 1e9)) == pytest.approx(noise @ noise, rel=1e-6)


@pytest.mark.slow
def test_the_plain_model_serves_a_users_own_mcmc():
    bandit, demos, history = cases.problem("plane")
    mcmc = MCMC(NUTS(its.numpyro_model), num_warmup=500, num_samples=8000, progress_bar=False)
    mcmc.run(jax.random.key(0), bandit, demos, history)
    theta = np.array(mcmc.get_samples(group_by_chain=True)["theta"])
    cases.assert_matches(theta, bandit.actions, cases.REFERENCE["plane"]["posterior"])


def test_the_plain_model_serves_predictive_and_trust_is_the_chance_of_a_large_lam():
    demos = its.Demonstrations([0, 1, 1], [0.1, np.nan, 0.3], expert=its.Expert(trust=0.7))
    predictive = Predictive(its.numpyro_model, num_samples=4000)
    draws = predictive(jax.random.key(0), its.Bandit.independent(2), demos, observed=False)
    assert (draws["choices_0"].shape, draws["rewards"].shape) == ((4000, 3), (4000, 2))
    assert abs((draws["lam"] > math.sqrt(20 * 0.4)).mean() - 0.7) < cases.MAX_Z * math.sqrt(
        0.7 * 0.3 / 4000
    )


def estimate(arms, rewards, **expert):
    demos = its.Demonstrations(arms, rewards, expert=its.Expert(lam=10.0, **expert))
    return with_estimates(Problem.of(its.Bandit.independent(3), demos)).experts[0].beta


ARMS, REWARDS = [0, 0, 0, 1, 0, 2], [1.0, 1.4, 0.7, 0.2, 0.9, -0.3]


def test_the_mle_of_beta_is_that_of_section_5_2():
    ridge = np.bincount(ARMS, REWARDS) / (1 + np.bincount(ARMS))
    best = minimize_scalar(lambda beta: -log_softmax(beta * ridge)[ARMS].sum(), (0, 5)).x
    assert estimate(ARMS, REWARDS, beta="mle") == pytest.approx(best, rel=1e-6)


def test_the_entropy_estimate_of_beta_is_that_of_section_5_2():
    found = estimate(ARMS, REWARDS, beta="entropy", entropy_scale=2.0)
    assert found == pytest.approx(2.0 / entropy(np.bincount(ARMS)))


@pytest.mark.parametrize(
    ("method", "arms", "rewards", "upper"),
    [
        ("entropy", [0] * 6, REWARDS, True),
        ("mle", [0] * 6, REWARDS, True),
        ("mle", ARMS, [-r for r in REWARDS], False),
        ("mle", ARMS, None, False),
    ],
)
def test_an_estimate_at_a_bound_says_so(method, arms, rewards, upper):
    with pytest.warns(its.InferenceWarning, match="stopped at its bound"):
        beta = estimate(arms, rewards, beta=method)
    assert beta == pytest.approx(50 / math.sqrt(2 / 3) if upper else 0)


@pytest.mark.parametrize("method", ["conditional", "mode_frame"])
def test_an_inferred_competence_is_never_held_at_its_placeholder(method):
    evidence = its.evidence(its.Bandit.independent(3), its.Demonstrations([0, 1]))
    with pytest.raises(its.SamplerError, match="cannot infer beta, lam"):
        getattr(evidence, method)()
