import math

import cvxpy as cp
import jax
import numpy as np
import pytest
from scipy import stats

import ppl_its as its

import cases


@pytest.mark.parametrize("name", cases.KNOWN_COMPETENCE)
@pytest.mark.slow
def test_it_matches_the_reference_bootstrap(name):
    bandit, demos, history = cases.problem(name)
    post = its.fit(bandit, demos, history, sampler="bootstrap", num_draws=5000)
    cases.assert_matches(post.theta, bandit.actions, cases.REFERENCE[name]["bootstrap"])
    assert post.approximate
    assert "approximate" in post.diagnostics.verdict


def test_the_weights_of_equal_rows_add_up_to_independent_gamma_draws():
    counts = [1, 2, 0, 7, 100_000]
    demos = its.Demonstrations(np.repeat(range(5), counts), expert=its.Expert(beta=1, lam=1))
    with jax.enable_x64(True):
        evidence = its.evidence(its.Bandit.independent(5), demos)
        keys = jax.random.split(jax.random.key(0), 50_000)
        perturbed = jax.vmap(lambda key: its.Bootstrap().perturb(key, evidence).choices.counts)
        weights = np.array(jax.jit(perturbed)(keys))[:, 0, 0]
    assert not weights[:, 2].any()
    for arm in np.flatnonzero(counts):
        assert stats.kstest(weights[:, arm], stats.gamma(counts[arm]).cdf).pvalue > 0.001
    correlations = np.corrcoef(weights[:, np.flatnonzero(counts)].T)[np.triu_indices(4, 1)]
    assert np.abs(correlations).max() < 4 / math.sqrt(len(weights))


def test_single_solves_agree_with_cvxpy():
    bandit, demos, history = cases.problem("two_experts_general_prior")
    pulled = [np.array(log.arms)[np.isfinite(log.rewards)] for log in [*demos, history]]
    design = bandit.actions[np.concatenate(pulled).astype(int)] / bandit.noise_sd
    sampler = its.Bootstrap()
    factor = np.linalg.cholesky(np.linalg.inv(bandit.prior_cov) + design.T @ design).T
    with jax.enable_x64(True):
        evidence = its.evidence(bandit, demos, history)
        both = jax.jit(
            lambda key: (sampler.perturb(key, evidence), sampler.draw(key, (), evidence)[0])
        )
        solves = [jax.tree.map(np.array, both(jax.random.key(seed))) for seed in range(3)]
    for perturbed, sample in solves:
        theta, belief = cp.Variable(3), cp.Variable((2, 3))
        loss = cp.sum_squares(factor @ (theta - perturbed.centre.theta))
        for j, log in enumerate(demos):
            weights, lam = perturbed.choices.counts[j, 0], log.expert.lam
            logits = log.expert.beta * bandit.actions @ belief[j]
            loss += lam**2 * cp.sum_squares(belief[j] - theta - perturbed.centre.error[j] / lam)
            loss -= 2 * (weights @ logits - weights.sum() * cp.log_sum_exp(logits))
        cp.Problem(cp.Minimize(loss)).solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
        np.testing.assert_allclose(sample["theta"], theta.value, atol=1e-4)
        np.testing.assert_allclose(sample["belief"], belief.value, atol=1e-4)


@pytest.mark.parametrize(("as_printed", "variance"), [(False, 1 / 16), (True, 1 / 4)])
def test_without_data_the_belief_has_its_perturbations_variance(as_printed, variance):
    demos = its.Demonstrations([0] * 10, expert=its.Expert(beta=0.0, lam=4.0))
    bandit = cases.problem("choices_only")[0]
    post = its.fit(bandit, demos, sampler=its.Bootstrap(as_printed=as_printed))
    error = post.samples["belief"][:, :, 0] - post.theta
    assert abs(error.var() / variance - 1) < cases.MAX_Z * math.sqrt(2 / error.size)


def test_an_almost_greedy_expert_is_solved():
    bandit, (log,), history = cases.problem("five_arms")
    demos = its.Demonstrations(log.arms, log.rewards, expert=its.Expert(beta=1e4, lam=3.0))
    post = its.fit(bandit, demos, history, sampler="bootstrap")
    # Four arms were chosen, which a greedy expert does only if it believes them equal.
    apart = np.ptp(post.samples["belief"][..., [0, 2, 3, 4]], axis=-1) > 0.01
    # An arm drops out where its Exp(1) weight is under λ² × its gap / β, at most 1e-3 of the time.
    assert apart.mean() < 4 * 1e-3
    assert post.diagnostics.failed_solves == 0


def test_solves_that_did_not_converge_are_reported():
    with pytest.warns(its.InferenceWarning, match="solves did not converge"):
        post = its.fit(*cases.problem("plane"), sampler=its.Bootstrap(max_steps=1))
    assert post.diagnostics.failed_solves > 3000


@pytest.mark.slow
def test_each_click_gets_an_exponential_weight():
    # Under a flat prior the solution is the weighted click rate, which is Beta(clicks, misses).
    bandit = its.Bandit.independent(1, reward="bernoulli", prior_cov=1e8)
    history = its.History([0] * 20, [1] * 5 + [0] * 15)
    theta = its.fit(bandit, history=history, sampler="bootstrap").theta
    beta_draws = np.random.default_rng(0).beta(5, 15, size=(4, 20000, 1))
    cases.assert_same_distribution(1 / (1 + np.exp(-theta)), beta_draws)


def test_it_refuses_inferred_competence_and_names_nuts():
    with pytest.raises(its.SamplerError, match=r"cannot infer beta.*'nuts'"):
        its.fit(*cases.problem("inferred_beta"), sampler="bootstrap")


@pytest.mark.parametrize(
    ("weights", "variances"),
    [("dirichlet", [16 / 11, 16 / 11]), ("poisson", [2, 8]), (lambda _, counts: counts, [0, 0])],
)
@pytest.mark.slow
def test_other_weights_have_their_known_moments(weights, variances):
    demos = its.Demonstrations([0] * 2 + [2] * 8, expert=its.Expert(beta=1, lam=1))
    with jax.enable_x64(True):
        evidence = its.evidence(its.Bandit.independent(3), demos)
        perturb = jax.vmap(its.Bootstrap(weights=weights).perturb, (0, None))
        keys = jax.random.split(jax.random.key(0), 20_000)
        found = np.array(jax.jit(perturb)(keys, evidence).choices.counts)[:, 0, 0]
    assert not found[:, 1].any()
    gaps = found[:, [0, 2]] - [2, 8]
    for x in (gaps, gaps**2 - variances):
        assert (abs(x.mean(0)) <= cases.MAX_Z * x.std(0) / len(x) ** 0.5).all()


def test_bad_weights_and_steps():
    with pytest.raises(its.InputError, match="weights must be one of"):
        its.Bootstrap(weights="gamma")
    with pytest.raises(its.InputError, match="one sum of weights for each count"):
        its.fit(*cases.problem("plane"), sampler=its.Bootstrap(weights=lambda key, counts: 1.0))
    with pytest.raises(its.InputError, match="steps must be"):
        its.Polished(steps=0)


@pytest.mark.slow
def test_polishing_takes_the_bootstrap_to_the_posterior():
    bandit, demos, history = cases.problem("five_arms")
    scores = [
        cases.z_scores(
            its.fit(bandit, demos, history, sampler=sampler, num_draws=5000).theta,
            bandit.actions,
            cases.REFERENCE["five_arms"]["posterior"],
        )
        for sampler in (its.Polished(), "bootstrap")
    ]
    assert abs(scores[0]).max() < cases.MAX_Z < abs(scores[1]).max()


def test_polishing_hides_no_doubt_about_a_sampler_that_claims_to_be_exact():
    stats = {"edge_mass": np.array([[0.0, 0.02]]), "unresolved_mass": np.zeros((1, 2))}
    (warning,) = its.Polished("grid").diagnose(stats)
    assert "2.0% of the mass lies at the grid's edge" in warning
    assert its.Polished("grid").summarise(stats)["edge_mass"] == 0.02


@pytest.mark.slow
def test_a_polished_sampler_conforms_and_is_saved_with_its_agent(tmp_path):
    sampler = its.Polished(its.Bootstrap(weights="poisson"), steps=2)
    its.check_sampler(sampler, num_draws=100)
    agent = its.Agent(*cases.problem("plane"), sampler=sampler, seed=0)
    agent.save(tmp_path / "agent.its")
    loaded = its.Agent.load(tmp_path / "agent.its", resume=True)
    assert [loaded.select() for _ in range(30)] == [agent.select() for _ in range(30)]
