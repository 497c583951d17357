"""Arms that differ in noise: estimating that from a log, and every route's use of it."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from scipy import stats

import ppl_its as its
from ppl_its.agent.arms import AddedArm, Arms
from ppl_its.io.arm_noise import arm_noise
from ppl_its.model.rewards.family import Fitted
from ppl_its.problem import Rows

import cases
from cases import MAX_Z

ARMS, RATIOS = [*"abcd"], np.array([10.0, 1, 1, 0.5])
PULLED = np.arange(200) % 4
EXACT = {"sampler": "bootstrap", "num_chains": 1, "num_draws": 2000}  # where no expert chooses


def table_of(seed, ratios=RATIOS, slope=0.0):
    noise, x = np.random.default_rng(seed).normal(size=(2, len(PULLED)))
    rewards = 0.3 * PULLED + slope * PULLED * x + ratios[PULLED] * noise
    return pd.DataFrame({"arm": np.array(ARMS)[PULLED], "x": x, "reward": rewards})


def bandit_with(ratios):
    return its.Bandit.independent(ARMS, prior_cov=4.0, noise_ratios=ratios)


def assert_conjugate(draws, table, ratios):
    """Against the closed form, for the prior N(0, 4) and a noise sd of 1."""
    by_arm = table.groupby("arm").reward
    precision = by_arm.size().to_numpy() / ratios**2 + 1 / 4
    scores = (draws - by_arm.sum().to_numpy() / ratios**2 / precision) * np.sqrt(precision)
    assert np.abs(scores.mean(0)).max() < MAX_Z / np.sqrt(len(draws))
    assert np.abs(scores.var(0) - 1).max() < MAX_Z * np.sqrt(2 / len(draws))


def test_equal_gaussian_noise_leaves_next_to_no_room_for_missed_rewards():
    rng = np.random.default_rng(0)
    found = [arm_noise(Rows(PULLED, rng.normal(size=200), None), 4, 0.0, 1.0) for _ in range(400)]
    assert np.mean([x.missed**2 for x in found]) < 0.01 * 50  # of an arm's sum of squares
    assert np.mean([x.prior_variances for x in found]) == 1


def fitted(table, **settings):
    log = its.read_log(table, arms=ARMS)
    with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
        return its.fit(log.bandit(), log.demos(), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise",
    [
        lambda rng: rng.normal(0, 10, 50),
        lambda rng: rng.normal(6, 1, 50) - 100 * (rng.random(50) < 0.06),
        lambda rng: rng.gamma(0.3, 10, 50) - 3,
    ],
    ids=["noisy", "losses", "skewed"],
)
def test_the_odd_arms_average_lies_within_its_interval(noise):
    rng, runs, covered = np.random.default_rng(1), 120, 0
    for _ in range(runs):
        rewards = rng.normal(size=200)
        rewards[::4] = noise(rng)
        post = fitted(table_of(0).assign(reward=rewards), num_chains=1, num_draws=50)
        sd = np.sqrt(np.mean(post.draws["arm_noise"][:, 0] ** 2))
        covered += abs(rewards[::4].mean()) < 1.645 * sd / np.sqrt(50)
    assert abs(covered / runs - 0.9) < 3 * np.sqrt(0.09 / runs)


@pytest.mark.slow
def test_each_arms_mean_and_noise_match_the_closed_form():
    """Under a flat prior on the means, each variance is inverse Gamma and each mean Student's t."""
    table, missed = table_of(3)[:24], np.array([0.1, 3.0, 0.1, 0.1])
    bandit = its.Bandit.independent(ARMS, prior_cov=1e8, noise_spread=0.4, missed_rewards=missed)
    post = its.fit(bandit, None, its.History(table.arm, table.reward))
    by_arm, prior = table.groupby("arm").reward, 0.5 / 0.4**2
    freedom, squares = prior + 5, prior + missed**2 + 5 * by_arm.var().to_numpy()
    ranks = [
        stats.chi2.cdf(squares / post.samples["arm_noise"] ** 2, freedom),
        stats.t.cdf(post.theta, freedom, by_arm.mean(), np.sqrt(squares / freedom / 6)),
    ]
    scores = stats.norm.ppf(np.concatenate(ranks, -1))
    mean, error = cases.mean_and_error(np.concatenate([scores, scores**2 - 1], -1))
    assert (np.abs(mean) < MAX_Z * error).all()
    assert list(post.to_arviz().posterior["arm_noise"].coords["arm"]) == ARMS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The latest rewards contradict")
def test_an_agent_learns_a_noise_that_its_log_missed(tmp_path):
    rng, count = np.random.default_rng(4), 600
    agent = its.Agent.from_log(its.read_log(table_of(4, np.ones(4)), arms=ARMS), seed=0)
    agent.update(["a"] * count, rng.normal(size=count) - 100 * (rng.random(count) < 0.05))
    agent.add_arm("e")
    agent.save(tmp_path / "agent")
    sds = its.Agent.load(tmp_path / "agent").summary(num_draws=2000).sd
    assert sds["b":"d"].to_numpy() == pytest.approx(1 / np.sqrt(50), rel=0.3)
    assert sds["a"] == pytest.approx(100 * np.sqrt(0.05 * 0.95 / count), rel=0.3)


def test_a_counted_row_is_so_many_rows():
    rng = np.random.default_rng(0)
    rows = Rows(PULLED, table_of(0).reward.to_numpy(), rng.normal(size=(200, 2)))
    counts = rng.integers(1, 4, 200)
    written = Rows(*(x.repeat(counts, axis=0) for x in rows[:3]))
    found = (arm_noise(x, 4, 0.0, 1.0) for x in (written, rows._replace(weights=1.0 * counts)))
    np.testing.assert_allclose(*map(np.hstack, found))


@pytest.mark.slow
@pytest.mark.parametrize("context", [None, "x"])
def test_a_logs_model_has_each_arms_noise_unless_one_is_given(context):
    log = its.read_log(table_of(0, np.array([4.0, 1, 1, 1]), 5.0 * bool(context)), context=context)
    sds = np.median(its.fit(log.bandit(), log.demos()).draws["arm_noise"], 0)
    assert np.abs(np.log(sds / [4, 1, 1, 1])).max() < MAX_Z / np.sqrt(2 * 49)
    assert "each arm's own" in log.assumptions()[-1]
    assert log.bandit(noise_sd=2.0).noise_spread == 0
    with pytest.raises(its.InputError, match=r"^`noise_sd` must be above 0"):
        log.bandit(noise_sd=-1)


def test_ratios_are_matched_by_name_and_checked():
    assert bandit_with({"d": 4, "c": 3, "b": 2, "a": 1}).noise_ratios.tolist() == [1, 2, 3, 4]
    for bad in ([1, 2], [1, 1, 1, 0], 2.0):
        with pytest.raises(its.InputError, match="above 0 for each of the 4 arms"):
            bandit_with(bad)


@pytest.mark.slow
def test_a_fit_its_predictions_and_the_numpyro_model_use_the_ratios():
    table, bandit = table_of(1), bandit_with(RATIOS)
    history = its.History(table.arm, table.reward)
    post = its.fit(bandit, None, history, **EXACT)
    assert_conjugate(post.theta[0], table, RATIOS)
    scatter = np.asarray(post.to_arviz().posterior_predictive["rewards"])[0].std(0)
    np.testing.assert_allclose(scatter, RATIOS[PULLED], rtol=0.01 + MAX_Z / np.sqrt(4000))
    sites = handlers.trace(handlers.seed(its.numpyro_model, 0)).get_trace(bandit, None, history)
    np.testing.assert_allclose(sites["rewards"]["fn"].variance, RATIOS[PULLED] ** 2)


@pytest.mark.slow
def test_an_agent_keeps_the_ratios_through_its_archive_a_new_arm_and_a_file(tmp_path):
    table, rng = table_of(2), np.random.default_rng(2)
    first = its.History(table.arm[:40], table.reward[:40])
    agent = its.Agent(bandit_with(RATIOS), None, first, sampler="bootstrap", max_decisions=20)
    agent.update(table.arm[40:], table.reward[40:])
    for _ in range(3):
        made = agent.decide(20).assign(reward=rng.normal(0.8, 0.5, 20))
        agent.observe(made.decision_id, made.reward)
        table = pd.concat([table, made])
    agent.add_arm("e")
    agent.save(tmp_path / "agent")
    agent = its.Agent.load(tmp_path / "agent")
    agent.update("e", 3.0)
    table = pd.concat([table, pd.DataFrame({"arm": ["e"], "reward": 3.0})])
    draws = agent.posterior(num_chains=1, num_draws=2000).theta[0]
    assert_conjugate(draws, table, np.append(RATIOS, np.sqrt(np.mean(RATIOS**2))))


def test_a_new_arm_shares_the_level_of_a_log_with_contexts_and_a_noisy_arm():
    log = its.read_log(table_of(0), context="x")
    arms = Arms.of(log.bandit(), log.bandit().encoding).with_arm(AddedArm(0.0, "e"))
    cov = pd.DataFrame(arms.bandit.prior_cov, *[arms.bandit.feature_names] * 2)
    old = list(log.bandit().feature_names)
    np.testing.assert_allclose(cov.loc[old, old], log.bandit().prior_cov)
    assert cov.loc["constant[e]", "constant[a]"] == cov.loc["constant[b]", "constant[a]"] > 0


def misfits(table, ratios, noise_sd=1.0):
    bandit = bandit_with(ratios).replace(noise_sd=noise_sd)
    with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
        post = its.fit(bandit, None, its.History(table.arm, table.reward), **EXACT)
    return " ".join(post.diagnostics.misfits)


@pytest.mark.slow
def test_a_noisy_arm_is_not_taken_for_an_outlier_nor_an_outlier_for_that():
    for seed in range(10):
        assert misfits(table_of(seed), None, 5.0).startswith("The rewards of 'a' scatter")
        assert not misfits(table_of(seed), RATIOS)
    table = table_of(0)
    table.loc[5, "reward"] = 1000.0
    assert "row 5 is an outlier" in " ".join(fitted(table).diagnostics.misfits)


def test_rewards_without_noise_are_not_judged_by_the_fits_own_errors():
    target = its.evidence(its.Bandit.independent(4))
    means = np.array([-7.3, 1.1, 2.6, 9.4])[PULLED]
    heavy = np.random.default_rng(0).standard_t(2, len(PULLED))

    def misfits(errors):
        fitted = Fitted(means + errors, means, 0 * means, target.model.fixed, PULLED, None)
        return target.model.family.misfits(fitted)

    assert misfits(heavy)
    assert misfits(heavy / 1000) is None
