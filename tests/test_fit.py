import math
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from given_draws import at_draws
from numpyro.infer import Predictive
from scipy.signal import lfilter
from scipy.special import expit, log_softmax
from scipy.stats import norm

import ppl_its as its

import cases


def five_arms(*, rewards=lambda r: r, bandit=None, **expert):
    """The reference case with another expert. All of these share one compiled program."""
    default, (log,), history = cases.problem("five_arms")
    demos = its.Demonstrations(log.arms, rewards(log.rewards), expert=its.Expert(**expert))
    return bandit or default, demos, its.History(history.arms, rewards(history.rewards))


@pytest.mark.parametrize("name", cases.slow(cases.REFERENCE, *set(cases.REFERENCE) - {"five_arms"}))
def test_nuts_matches_the_reference_posterior(name):
    bandit, demos, history = cases.problem(name)
    post = its.fit(bandit, demos, history, num_draws=5000)
    assert (post.theta.shape, post.theta.dtype) == ((4, 5000, bandit.dim), np.float64)
    cases.assert_matches(post.theta, bandit.actions, cases.REFERENCE[name]["posterior"])
    np.testing.assert_allclose(post.prob_best, post.summary()["prob_best"])
    assert not post.approximate


def test_the_reference_check_fails_when_the_likelihood_is_wrong():
    bandit, demos, history = five_arms(beta=1.5, lam=3.0)
    post = its.fit(bandit, demos, history, num_draws=5000)
    scores = cases.z_scores(post.theta, bandit.actions, cases.REFERENCE["five_arms"]["posterior"])
    assert np.abs(scores).max() > cases.MAX_Z


@pytest.mark.parametrize("expert", [{"beta": 0.0, "lam": 3.0}, {"beta": 5.0, "lam": 0.0}, None])
@pytest.mark.slow
def test_without_evidence_in_the_choices_the_posterior_is_conjugate(expert):
    bandit, log, history = five_arms(**(expert or {}))
    arms = np.concatenate([log.arms, history.arms]).astype(int)
    rewards = np.concatenate([log.rewards, history.rewards])
    data = (log, history) if expert else (None, its.History(arms, rewards))
    post = its.fit(bandit, *data)
    precision = 1 + np.bincount(arms)
    mean = np.bincount(arms, rewards) / precision
    exact = np.random.default_rng(0).normal(mean, precision**-0.5, size=(4, 20000, 5))
    cases.assert_same_distribution(post.theta, exact)
    np.testing.assert_allclose(post.mode, mean, atol=1e-9)


@pytest.mark.slow
def test_the_most_deliberate_expert_of_the_paper_causes_no_divergence():
    demos = its.Demonstrations([0] * 10, expert=its.Expert(beta=20, lam=10.0))
    post = its.fit(its.Bandit.independent(5), demos, num_draws=2000)
    assert post.diagnostics.divergences == 0


@pytest.mark.slow
def test_an_almost_greedy_expert_gets_a_warning_whose_advice_works():
    demos = its.Demonstrations([0] * 10, expert=its.Expert(beta=1e4, lam=10.0))
    bandit = its.Bandit.independent(5)
    with pytest.warns(its.InferenceWarning, match="sampler='elliptical'"):
        assert np.isfinite(its.fit(bandit, demos).theta).all()
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(400_000, 5))
    belief = theta + rng.normal(size=theta.shape) / 10
    reference = cases.weighted_reference(theta, 10 * log_softmax(1e4 * belief, 1)[:, 0], np.eye(5))
    cases.assert_matches(its.fit(bandit, demos, sampler="elliptical").theta, np.eye(5), reference)


def everything_inferred(scale=1.0, shift=0.0):
    bandit = its.Bandit.independent(
        3,
        prior_mean=dist.Normal(shift, scale),
        prior_scale=dist.LogNormal(math.log(scale), 0.5),
        noise_sd=dist.LogNormal(math.log(scale), 0.5),
    )
    rewards = shift + scale * np.array([0.9, 1.6, -0.4, np.nan, 1.1])
    return bandit, its.Demonstrations([0, 0, 1, 0, 0], rewards)


@pytest.mark.slow
def test_inferred_competence_noise_and_prior_match_importance_sampling():
    bandit, demos = everything_inferred()
    prior = jax.jit(
        lambda key: Predictive(its.numpyro_model, num_samples=500_000)(key, bandit, demos)
    )(jax.random.key(0))
    prior = {name: np.array(x, dtype=float) for name, x in prior.items()}
    seen = ~np.isnan(demos.rewards)
    arms = demos.arms.astype(int)
    log_weights = log_softmax(prior["beta"] * prior["belief"][:, 0], 1)[:, arms].sum(1)
    means = prior["theta"][:, arms[seen]]
    log_weights += norm.logpdf(demos.rewards[seen], means, prior["noise_sd"][:, None]).sum(1)

    def quantities(draws):
        logs = [np.log(draws[name][..., 0]) for name in ("beta", "lam")]
        rest = [draws[name] for name in ("noise_sd", "prior_mean", "prior_scale")]
        return np.concatenate([draws["theta"], np.stack([*logs, *rest], -1)], -1)

    reference = cases.weighted_reference(quantities(prior), log_weights, np.eye(3, 8))
    post = its.fit(bandit, demos, num_draws=4000)
    cases.assert_matches(quantities(post.samples), np.eye(3, 8), reference)


@pytest.mark.slow
def test_default_competence_is_free_of_the_rewards_units():
    plain, dollars = (its.fit(*everything_inferred(*units)) for units in ((1, 0), (1e4, 3e6)))
    cases.assert_same_distribution((dollars.theta - 3e6) / 1e4, plain.theta)
    competence = [
        np.log(np.concatenate([post.samples["beta"] * scale, post.samples["lam"]], -1))
        for post, scale in ((plain, 1), (dollars, 1e4))
    ]
    cases.assert_same_distribution(*competence)


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_and_arms_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    bandit, log, history = five_arms(beta=2.0, lam=3.0)
    rows, names = rng.permutation(len(log)), rng.permutation(5)
    shuffled = its.Demonstrations(log.arms[rows], log.rewards[rows], expert=log.expert)
    first = its.fit(bandit, log, history)
    second = its.fit(its.Bandit.independent(names), shuffled, history, seed=1)
    back = np.argsort(names)
    np.testing.assert_allclose(second.mode[back], first.mode, atol=1e-9)
    cases.assert_same_distribution(second.theta[..., back], first.theta)
    assert second.summary().index.tolist() == names.tolist()


def test_a_second_fit_of_the_same_shape_compiles_nothing(compilations):
    first = its.fit(*five_arms(beta=2.0, lam=3.0))
    compilations.clear()
    other = its.fit(*five_arms(beta=1.0, lam=math.inf, rewards=lambda r: r / 2), num_draws=1234)
    again = its.fit(*five_arms(beta=2.0, lam=3.0))
    assert not compilations
    assert other.theta.shape == (4, 1234, 5)
    np.testing.assert_array_equal(first.theta, again.theta)
    assert not jax.config.jax_enable_x64


def test_rewards_in_dollars_contradict_the_papers_prior_and_noise():
    with pytest.warns(its.InferenceWarning) as caught:
        post = its.fit(*five_arms(beta=2.0, lam=3.0, rewards=lambda r: 300 + 40 * r))
    text = " ".join(str(warning.message) for warning in caught)
    assert "contradict the prior" in text
    assert "contradict noise_sd = 1" in text
    assert not post.diagnostics.ok


def test_too_few_draws_warn_and_say_what_to_try():
    for draws in (1, 30):
        with pytest.warns(its.InferenceWarning, match="Take more draws"):
            its.fit(*five_arms(beta=2.0, lam=3.0), num_draws=draws, num_chains=1)


def wandering(rng, *shape):
    """Four chains of 1000 draws, each of which forgets its past only slowly."""
    return lfilter([0.1], [1, -0.995], rng.normal(size=(4, 1000, *shape)), axis=1)


@pytest.mark.parametrize("slow", ["belief", "theta", "gaps"])
def test_a_fit_that_has_not_converged_names_what_is_slow_and_what_that_affects(slow):
    rng = np.random.default_rng(0)
    samples = {"theta": rng.normal(size=(4, 1000, 3)), "belief": rng.normal(size=(4, 1000, 1, 3))}
    if slow == "theta":
        samples["theta"][..., 1] = wandering(rng)
    else:
        samples["belief"][..., 0, 1] = wandering(rng)
    if slow == "gaps":  # Each entry of θ looks well mixed, since a common level hides the gaps.
        samples["theta"] = 100 * samples["theta"][..., :1] + wandering(rng, 3)
    demos = its.Demonstrations(["a"], name="ann", expert=its.Expert(beta=2, lam=3))
    (text,) = at_draws(its.Bandit.independent([*"abc"]), demos, None, samples).diagnostics.problems
    name = "theta['b']" if slow == "theta" else "belief['ann', 'b']"
    assert text.count(name) == text.count("Take more draws") == 1
    assert ("do not seem affected" if slow == "belief" else "are affected") in text


def test_one_divergence_or_one_draw_of_nan_fails_the_checks():
    rng = np.random.default_rng(0)
    samples = {"theta": rng.normal(size=(4, 1000, 3)), "belief": rng.normal(size=(4, 1000, 1, 3))}
    demos = its.Demonstrations([0], expert=its.Expert(beta=2, lam=3))
    problem = (its.Bandit.independent(3), demos, None)
    assert at_draws(*problem, samples).diagnostics.ok
    stats = {"diverging": np.arange(4000).reshape(4, 1000) == 7}
    assert (
        "1 of 4000 draws diverged"
        in at_draws(*problem, samples, stats=stats).diagnostics.problems[0]
    )
    samples["belief"][0, 7] = np.nan
    assert "draws of belief are NaN" in at_draws(*problem, samples).diagnostics.problems[0]


def test_an_experts_chance_of_picking_the_best_arm():
    experts = [{"beta": 0.0, "lam": 3.0}, {"beta": 5.0, "lam": 0.0}]
    for expert in experts:
        table = its.fit(*five_arms(**expert)).experts()
        assert table.loc["expert 0", "prob_picks_best"] == pytest.approx(0.2)
    post = its.fit(*five_arms(beta=2.0, lam=math.inf))
    chances = np.exp(log_softmax(2 * post.theta, -1)).max(-1)
    assert post.experts().iloc[0]["prob_picks_best"] == pytest.approx(chances.mean())
    assert post.experts().iloc[0]["lam"] == math.inf


def test_an_experts_gain_is_what_the_choices_earn_over_random_ones():
    means, arms = np.array([2.0, 1.0, 0.0, -1.0, -2.0]), np.arange(50_000) % 5
    bandit, careless = its.Bandit.independent(5), its.Expert(beta=0.0, lam=3.0)
    history = its.History(arms, means[arms] + np.tile([-1, 1], 25_000))
    for chosen, gain, guide in [([0, 0, 0, 1], 0.875, "good"), ([1, 4], -0.25, "poor")]:
        demos = its.Demonstrations(chosen * 10_000, expert=careless)
        row = its.fit(bandit, demos, history).experts().iloc[0]
        assert (row["gain"], row["guide"]) == (pytest.approx(gain, abs=0.002), guide)
    # After n best choices and none other the gain is Beta(n + 1, 1), with the distribution xⁿ⁺¹.
    for count, guide in [(1, "unclear"), (5, "good")]:
        demos = its.Demonstrations([0] * count, expert=careless)
        row = its.fit(bandit, demos, history).experts(interval=0.5).iloc[0]
        levels = row[["gain_low", "gain", "gain_high"]].to_numpy(float) ** (count + 1)
        np.testing.assert_allclose(levels, [0.25, 0.5, 0.75], atol=cases.MAX_Z * 0.5 / 500**0.5)
        assert row["guide"] == guide
    for unjudged in ([demos], [its.Demonstrations([], expert=careless), history]):
        row = its.fit(bandit, *unjudged).experts().iloc[0]
        assert (math.isnan(row["gain"]), row["guide"]) == (True, "unclear")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.filterwarnings("ignore:Only .* has rewards")
def test_the_default_model_converges_on_a_short_log_of_similar_arms(seed):
    """The posterior then reaches down to a tiny prior scale, where a careless frame is a funnel."""
    rng = np.random.default_rng(seed)
    means = rng.normal(10, 0.3, 4)
    arms = (means / 0.15 + rng.gumbel(size=(8, 4))).argmax(1)
    table = pd.DataFrame({"expert": [*"aaaabbbb"], "arm": arms, "reward": rng.normal(means[arms])})
    log = its.read_log(table, arms=range(4))
    diagnostics = its.fit(log.bandit(), log.demos()).diagnostics
    # A log in which one arm has all the rewards must say so, and nothing else.
    assert (len(diagnostics.problems), diagnostics.divergences) == (np.ptp(arms) == 0, 0)


def test_progress_is_a_bar_or_a_function(capsys):
    problem, calls = five_arms(beta=2.0, lam=3.0), []
    quiet = its.fit(*problem, progress=False)
    assert capsys.readouterr() == ("", "")
    np.testing.assert_array_equal(its.fit(*problem, progress=True).theta, quiet.theta)
    its.fit(*problem, progress=lambda done, total: calls.append(done / total))
    assert 0 < min(calls) < max(calls) == 1
    with pytest.raises(its.InputError, match="progress must be"):
        its.fit(*problem, progress="yes")


def test_predict_restricts_to_the_arms_on_offer_and_splits_ties():
    post = its.fit(*five_arms(beta=2.0, lam=3.0))
    wins = (post.theta[..., 0] > post.theta[..., 2]).mean()
    np.testing.assert_allclose(post.predict(available=[0, 2]), [wins, 0, 1 - wins, 0, 0])
    twins = np.eye(5)[[0, 0, 2, 2, 2]]
    np.testing.assert_allclose(post.predict(twins), [wins / 2] * 2 + [(1 - wins) / 3] * 3)


@pytest.mark.slow
def test_rare_clicks_with_arms_never_clicked_match_quadrature():
    clicks, trials = np.array([0, 0, 1, 3, 6]), 400
    rewards = (np.arange(trials) < clicks[:, None]).ravel()
    history = its.History(np.repeat(np.arange(5), trials), rewards)
    bandit = its.Bandit.independent(5, reward="bernoulli", prior_mean=-4.0, prior_cov=9.0)
    post = its.fit(bandit, history=history, num_draws=4000)
    grid, rng = np.linspace(-25, 0, 20001), np.random.default_rng(0)
    columns = []
    for count in clicks:
        weight = norm.pdf(grid, -4, 3) * expit(grid) ** count * expit(-grid) ** (trials - count)
        columns.append(rng.choice(grid, size=(4, 20000), p=weight / weight.sum()))
    cases.assert_same_distribution(post.theta, np.stack(columns, -1))
    np.testing.assert_allclose(post.summary()["mean"], expit(post.theta).mean((0, 1)))


@pytest.mark.slow
def test_greenes_conditional_logit_is_reproduced_from_unscaled_features():
    table = pd.read_csv(cases.shared("modechoice.csv"), sep=";")
    modes = [1.0 * (table["mode"] == mode) for mode in (1, 2, 3)]
    features = np.stack([*modes, table.gc, table.ttme, table.hinc * modes[0]], -1).reshape(-1, 4, 6)
    chosen = table.choice.to_numpy().reshape(-1, 4).argmax(1)
    demos = its.Demonstrations(chosen, features=features, expert=its.Expert(beta=1, lam=math.inf))
    post = its.fit(its.Bandit.contextual(6, prior_cov=1e8), demos)
    published = [5.2074, 3.8690, 3.1632, -0.015501, -0.096125, 0.013287]
    np.testing.assert_allclose(post.mode, published, rtol=1e-4)
    likelihood = log_softmax(features @ post.mode, 1)[np.arange(210), chosen].sum()
    assert likelihood == pytest.approx(-199.128, abs=1e-3)
    assert post.predict(features[:3]).shape == (3, 4)
    with pytest.raises(its.InputError, match="predict"):
        post.prob_best  # noqa: B018


def test_diagnostics_agree_with_arviz():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz as az
    from ppl_its.posterior.convergence import convergence

    rng = np.random.default_rng(0)
    draws = rng.normal(size=(4, 2000)) + np.array([0, 0, 0, 0.1])[:, None]
    for t in range(1, 2000):
        draws[:, t] += 0.5 * draws[:, t - 1]
    rhat, bulk, _ = convergence(draws[..., None])[:, 0]
    assert rhat == pytest.approx(float(az.rhat(draws)), abs=1e-4)
    assert bulk == pytest.approx(float(az.ess(draws)), rel=0.05)


class Sticky:
    """Draws from N(0, I), each with a correlation of `memory` with the one before."""

    name, approximate = "sticky", False

    def __init__(self, memory):
        self.memory = memory

    def init(self, key, evidence):
        return jax.random.normal(key, (evidence.dim,))

    def draw(self, key, state, evidence):
        fresh = jax.random.normal(key, state.shape)
        state = self.memory * state + (1 - self.memory**2) ** 0.5 * fresh
        return {"theta": state}, state, {}


def test_a_fit_goes_on_until_it_has_converged_unless_it_was_given_a_number():
    bandit = its.Bandit.independent(2)
    post = its.fit(bandit, sampler=Sticky(0.92))
    assert post.diagnostics.ok and 1000 < post.theta.shape[1] <= 8000
    with pytest.warns(its.InferenceWarning, match="not converged"):
        given = its.fit(bandit, sampler=Sticky(0.92), num_draws=1000)
    np.testing.assert_array_equal(post.theta[:, :1000], given.theta)


def test_a_fit_that_its_budget_cannot_save_warns_after_a_second_look():
    with pytest.warns(its.InferenceWarning, match="not converged"):
        post = its.fit(its.Bandit.independent(2), sampler=Sticky(0.9999))
    assert post.theta.shape[1] == 2000
