"""The mean is what a bandit maximises: rare losses, untried arms, and rewards that tie."""

import warnings

import numpy as np
import pandas as pd
import pytest

import ppl_its as its
from ppl_its.inference.targets import target_of
from ppl_its.inference.values import Values
from ppl_its.posterior.misfits import about_arms
from ppl_its.problem import Problem

from cases import LOGS


def doubted(log, **settings):
    with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
        return its.fit(log.bandit(), log.demos(), **settings)


def about_means(log, means):
    problem = Problem.of(log.bandit(), None, log.history())
    return about_arms(problem, Values(target_of(problem), {"theta": np.array([means], float)}))


@pytest.mark.parametrize("reward", ["student_t", "gaussian"])
def test_a_mean_that_contradicts_the_arms_average_is_named(reward):
    log = its.read_log(LOGS / "rare_losses.csv", reward=reward)
    (text,) = about_means(log, [0, 60.1, 30])
    assert "mean of 'lend' at 60.1, but its 352 rewards average -43.55" in text
    assert about_means(log, [-0.2, -43, 18.6]) == []


def test_one_loss_that_student_t_discounts_is_enough():
    rewards = np.random.default_rng(0).normal(np.tile([60, 55], 100), 2)
    rewards[0] = -900
    log = its.read_log(pd.DataFrame({"arm": [*"ab"] * 100, "reward": rewards}), reward="student_t")
    assert "discounts rare, large ones" in about_means(log, [60, 55])[0]


@pytest.mark.parametrize(
    ("reward", "means", "draw"),
    [
        ("gaussian", [0, 0, 0], lambda rng: rng.normal(size=90)),
        ("student_t", [0, 0, 0], lambda rng: rng.standard_t(3, 90)),
        ("bernoulli", [-3] * 3, lambda rng: 1 * (rng.random(90) < 1 / (1 + np.exp(3)))),
        ("revenue", [0, 0, 0], lambda rng: rng.exponential(5, 90) * (rng.random(90) < 0.2)),
    ],
)
def test_the_true_means_seldom_contradict_the_averages(reward, means, draw):
    rng, runs = np.random.default_rng(0), 40
    tables = (pd.DataFrame({"arm": [*"abc"] * 30, "reward": draw(rng)}) for _ in range(runs))
    assert sum(bool(about_means(its.read_log(x, reward=reward), means)) for x in tables) <= 1


@pytest.mark.slow
def test_rare_losses_count_and_nothing_advises_discounting_them():
    post = doubted(its.read_log(LOGS / "rare_losses.csv"))
    assert post.summary().prob_best["secure"] > 0.95
    assert post.summary().low["lend"] < -43.55 < post.summary().high["lend"] < 0
    assert "student" not in post.diagnostics.verdict.lower()


@pytest.mark.slow
def test_a_log_of_one_arm_says_that_it_cannot_show_the_spread():
    log = its.read_log(LOGS / "one_arm.csv", arms=["usual", "new"])
    assert "cannot show how far arms differ" in " ".join(log.assumptions())
    assert "cannot show" not in " ".join(log.assumptions(prior_sd=3))
    post = doubted(log)
    assert "cannot show how far the arms differ" in post.diagnostics.misfits[0]
    usual, new = (post.summary().loc[name] for name in log.arms)
    noise = log.history().rewards.std()
    assert new.low < usual["mean"] - 15 * noise and usual.sd < noise / 2


@pytest.mark.slow
@pytest.mark.parametrize(("tried", "spread"), [(1, 1 / 3), (1, 10), (3, 10)])
def test_an_untried_arm_is_covered_whatever_the_spread(tried, spread):
    rng, runs, covered = np.random.default_rng(7), 30, 0
    arms = np.arange(min(12 * tried, 27)) % tried  # A log of 30 rows would need another program.
    for _ in range(runs):
        means = rng.normal(40, spread, tried + 1)
        table = pd.DataFrame({"arm": arms, "reward": rng.normal(means[arms])})
        log = its.read_log(table, arms=[*map(str, range(tried)), "new"])
        new = doubted(log, num_chains=1, num_draws=400).summary().loc["new"]
        covered += new.low < means[-1] < new.high
    assert covered >= 0.8 * runs


def assert_serves(log, pay, best):
    """An agent keeps doubting, and moves to the arm that turns out to pay best."""
    agent, played = its.Agent.from_log(log, seed=0), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The latest rewards contradict")
        for _ in range(300):
            played.append(agent.select())
            agent.update(played[-1], pay(played[-1]))
    assert played[-100:].count(best) > 60
    assert agent.health["stuck"] + agent.health["divergences"] < 0.05 * agent.health["draws"]


@pytest.mark.slow
def test_revenue_at_one_price_is_that_price_times_each_arms_rate():
    table = pd.read_csv(LOGS / "one_price.csv")
    log = its.read_log(table, reward="revenue")
    found = its.fit(log.bandit(), None, log.history()).summary()
    clicks = table.reward.gt(0).groupby(table.arm)
    errors = 9.99 * clicks.sem()
    assert ((found["mean"] - 9.99 * clicks.mean()).abs() < errors).all()
    assert ((found.sd / errors - 1).abs() < 1 / 3).all()
    rng, rates = np.random.default_rng(0), {"a": 0.1, "b": 0.1, "c": 0.24}
    assert_serves(log, lambda arm: 9.99 * (rng.random() < rates[arm]), "c")


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["gaussian", "student_t"])
def test_tied_grades_leave_doubt(reward):
    table = pd.DataFrame({"arm": [*"aaaaaabbbccc"], "reward": [4] * 9 + [3] * 3})
    log = its.read_log(table, reward=reward)
    post = its.fit(log.bandit(), None, log.history())
    assert post.summary().sd.min() > 0.02
    rng, grades = np.random.default_rng(0), {"a": [3, 4], "b": [4, 4, 5], "c": [3]}
    assert_serves(log, lambda arm: rng.choice(grades[arm]), "b")


@pytest.mark.parametrize(
    ("rewards", "floor"),
    [([1, 2, 3, 4, 5] * 4, 12**-0.5), ([7.0] * 20, 3.5), ([0, 10] * 10, np.sqrt(500 / 19) / 4)],
)
def test_ties_keep_the_noise_above_their_rounding(rewards, floor):
    table = pd.DataFrame({"arm": [*"ab"] * 10, "reward": rewards})
    log = its.read_log(table, reward_column="reward")
    assert log.bandit().noise_sd.support.lower_bound == pytest.approx(floor, rel=1e-6)
