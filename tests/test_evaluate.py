"""`evaluate`: its estimators on made-up draws, then its policies, warnings and command."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import ppl_its as its
from ppl_its.cli import main
from ppl_its.evaluation import target_policy
from ppl_its.evaluation.estimators import Scored, estimates

from cases import MAX_Z
from segmented import ARMS, EXPERT, KNOWN, QUICK, ROWS, VALUES, draw_table, fitted, read

WEIGHTED = ["ips", "snips", "dr"]


@pytest.fixture(scope="module")
def table():
    return draw_table(0)


@pytest.fixture(scope="module")
def posterior(table):
    return fitted(read(table))


def scored_with(chances, arm, propensities, rewards, means, noise, unsettled=0.0):
    """`means` are draws (S, K) of the arms' values."""
    weights = chances[range(len(arm)), arm] / propensities
    predicted = (means[:, arm], means @ chances.T, noise)
    return Scored(rewards, weights[None], *predicted, np.ones(len(arm)), unsettled)


@pytest.mark.parametrize("logging", [[0.25] * 4, [0.04, 0.06, 0.3, 0.6]])
def test_intervals_cover_rare_clicks_under_unequal_weights(logging):
    rng, runs, count = np.random.default_rng(0), 400, 1000
    rates, policy = np.array([0.12, 0.08, 0.05, 0.07]), np.array([0.7, 0.2, 0.1, 0.0])
    held = 0
    for _ in range(runs):
        arm = rng.choice(4, count, p=logging)
        clicks = 1.0 * (rng.random(count) < rates[arm])
        wins, pulls = np.bincount(arm, clicks), np.bincount(arm)
        means = rng.beta(1 + wins, 10 + pulls - wins, (50, 4))
        noise = (means * (1 - means)).mean(0)[arm]
        chances = np.tile(policy, (count, 1))
        scored = scored_with(chances, arm, np.array(logging)[arm], clicks, means, noise)
        for lift, truth in ((False, policy @ rates), (True, (policy - logging) @ rates)):
            found = estimates(scored, 0.95, lift=lift).drop("logged")
            held = held + ((found.low <= truth) & (truth <= found.high)) / (2 * runs)
    error = np.sqrt(0.9 * 0.1 / runs)
    assert (held > 0.9 - 3 * error).all() and (held < 0.9 + 4 * error).all(), held


def test_a_cross_fitted_policy_shows_no_lift_on_noise():
    rng, runs, count, arms = np.random.default_rng(0), 600, 500, 5
    fold, missed = np.arange(count) % 5, np.zeros(2)
    for _ in range(runs):
        arm, rewards = rng.integers(arms, size=count), rng.normal(size=count)
        chances = np.zeros((count, arms))
        for held in (fold == k for k in range(5)):
            pulls, sums = np.bincount(arm[~held]), np.bincount(arm[~held], rewards[~held])
            draws = rng.normal(sums / pulls, pulls**-0.5, (100, arms))
            chances[held] = np.bincount(draws.argmax(1), minlength=arms) / 100
        unsettled = target_policy.unsettled(chances, np.ones(chances.shape, bool))
        for at, share in enumerate((unsettled, 0.0)):
            known = np.zeros((1, arms)), np.ones(count)
            scored = scored_with(chances, arm, 1 / arms, rewards, *known, share)
            lift = estimates(scored, 0.95, lift=True).loc["dr"]
            missed[at] += not lift.low <= 0 <= lift.high
    error = np.sqrt(0.9 * 0.1 / runs)
    # Rows that are taken for independent give intervals that are too narrow.
    assert missed[0] / runs < 0.1 + 2 * error < missed[1] / runs, missed / runs


def test_the_estimates_are_those_of_the_textbook(table, posterior):
    log = read(table, propensity_column="p")
    chances = np.random.default_rng(1).dirichlet(np.ones(3), ROWS)
    found = its.evaluate(log, chances, posterior=posterior)
    model = {
        name: posterior.summary(log.options({"segment": name})["features"])["mean"]
        for name in VALUES
    }
    weights, direct, corrections = [], [], []
    for policy, row in zip(chances, table.itertuples(), strict=True):
        weights.append(policy[ARMS.index(row.arm)] / row.p)
        direct.append(sum(policy * model[row.segment]))
        corrections.append(weights[-1] * (row.reward - model[row.segment][row.arm]))
    total = sum(weights * table.reward)
    expected = {
        "logged": table.reward.mean(),
        "model": sum(direct) / ROWS,
        "ips": total / ROWS,
        "snips": total / sum(weights),
        "dr": (sum(direct) + sum(corrections)) / ROWS,
    }
    assert found.value.to_dict() == pytest.approx(expected)
    assert (list(found.index), list(found)) == (list(expected), ["value", "low", "high", "ess"])
    assert found.ess["dr"] == pytest.approx(sum(weights) ** 2 / np.square(weights).sum())
    lifts = its.evaluate(log, chances, posterior=posterior, lift=True)
    np.testing.assert_allclose(lifts.value[WEIGHTED], found.value[WEIGHTED] - expected["logged"])


def test_the_expert_model_supplies_each_experts_propensities(table, posterior):
    log = read(table)
    found = its.evaluate(log, "a", posterior=posterior)
    weights = np.zeros(ROWS)
    for j, demos in enumerate(log.demos()):
        chances = softmax(demos.features @ posterior.samples["belief"][0, :, j].T, axis=1)
        weights[demos.rows] = (demos.arms == "a") * (1 / chances[:, 0]).mean(1)
    assert found.value["ips"] == pytest.approx(np.mean(weights * table.reward))
    errors = (found.high - found.low) / (2 * 1.645)
    assert ((found.value - 0.5).abs() < MAX_Z * errors).drop("logged").all()
    assert "knew more than the log's columns show" in " ".join(found.attrs["notes"])
    # With the same weights taken as known, the interval lacks their uncertainty.
    known = table.assign(p=np.where(weights > 0, 1 / weights.clip(1), 0.5))
    fixed = its.evaluate(read(known, propensity_column="p"), "a", posterior=posterior)
    assert fixed.value["ips"] == pytest.approx(found.value["ips"])
    assert fixed.high["ips"] < found.high["ips"] - 1e-3


@pytest.mark.slow
def test_a_posterior_of_another_log_keeps_its_own_centring(table, posterior):
    older = read(draw_table(1, share_new=0.1), arms=ARMS[::-1])
    policy, log = fitted(older), read(table)
    rows = {x: policy.predict(older.options({"segment": x})["features"])[::-1] for x in VALUES}
    expected = its.evaluate(log, [rows[name] for name in table.segment], posterior=posterior)
    pd.testing.assert_frame_equal(its.evaluate(log, policy, posterior=posterior), expected)
    assert expected.low["dr"] > expected.high["logged"]
    with pytest.raises(its.InputError, match="the policy needs 'segment'"):
        its.evaluate(its.read_log(table), policy)
    bandit = its.Bandit.contextual(policy.theta.shape[-1], names=older.arms)
    with pytest.raises(its.InputError, match="does not come from a log's bandit"):
        its.evaluate(log, its.fit(bandit, older.demos(EXPERT), **QUICK))


def test_a_policy_that_has_seen_the_log_is_named(table, posterior):
    with pytest.warns(its.InferenceWarning, match="has learned from this log"):
        its.evaluate(read(table), posterior, posterior=posterior)


@pytest.mark.slow
def test_an_agent_is_worth_what_its_posterior_is(table, posterior):
    older = read(draw_table(1, share_new=0.1))
    agent = its.Agent(older.bandit(**KNOWN), older.demos(EXPERT), sampler="bootstrap", seed=0)
    found = its.evaluate(read(table), agent, posterior=posterior)
    expected = its.evaluate(read(table), fitted(older), posterior=posterior)
    assert ((found.value - expected.value).abs() <= (expected.high - expected.low) / 4).all()


@pytest.mark.slow
def test_an_agents_journal_is_evaluated_as_it_is(table):
    agent = its.Agent.from_log(read(table), expert=EXPERT, sampler="bootstrap", seed=0, **KNOWN)
    rows = draw_table(2)[["segment"]]
    made = agent.decide(rows)
    means = [VALUES[x][ARMS.index(arm)] for x, arm in zip(rows.segment, made.arm, strict=True)]
    agent.observe(made.decision_id, np.random.default_rng(0).normal(means))
    log = its.read_log(agent.journal(), context="segment", arms=ARMS)
    with pytest.warns(its.InferenceWarning, match="has learned from this log"):
        found = its.evaluate(log, agent, posterior=fitted(log))
    assert found.ess["ips"] > 0.9 * ROWS and abs(found.value["dr"] - 1) < MAX_Z / ROWS**0.5
    assert "300 decisions are logged" in " ".join(found.attrs["notes"])


@pytest.mark.slow
def test_informed_is_judged_on_rows_that_it_has_not_seen(table, posterior):
    log = read(table)
    found = its.evaluate(log, "informed", posterior=posterior, folds=2, **QUICK)
    assert abs(found.value["dr"] - 1) < MAX_Z * (found.high - found.low)["dr"] / (2 * 1.645)
    seen = []

    def fit(bandit, demos, num_chains):
        seen.append(np.concatenate([x.rows for x in demos]))
        return posterior

    target_policy.cross_fitted(log, log.bandit(), log.demos(), 3, fit, 0)
    assert np.bincount(np.concatenate(seen)).tolist() == [2] * ROWS


@pytest.mark.parametrize(
    ("rare", "policy", "message"),
    [
        (0, "c", "100% of its choices are 'c', with no logged reward"),
        (4, "c", "equivalent of only 4.0 of the"),
    ],
)
def test_a_policy_that_plays_what_the_log_did_not_warns(rare, policy, message):
    arms = np.array(["c"] * rare + ["a", "b"] * 100)[:200]
    rewards = np.random.default_rng(0).normal(size=200)
    table = pd.DataFrame({"arm": arms, "reward": rewards, "p": np.where(arms == "c", 0.02, 0.49)})
    log = its.read_log(table, arms=ARMS, propensity_column="p")
    post = its.fit(log.bandit(**KNOWN), log.demos(its.Expert(beta=0, lam=0)), **QUICK)
    with pytest.warns(its.InferenceWarning, match=f"cannot tell.*{message}"):
        found = its.evaluate(log, policy, posterior=post)
    assert found.ess["ips"] == pytest.approx(rare)
    assert (found.high - found.low)["ips"] > 1


def test_rewards_that_are_missing_for_one_arm_warn(table):
    log = read(table.assign(reward=table.reward.mask(table.arm.eq("c") & (table.index > 100))))
    with pytest.warns(its.InferenceWarning, match="missing more often for some arms, such as 'c'"):
        its.evaluate(log, "a", posterior=fitted(log))


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ("d", {}, "neither 'informed' nor an arm"),
        (np.ones((5, 3)) / 3, {}, r"shape \(5, 3\), but the log needs \(300, 3\)"),
        ([0.5, 0.5, 0.5], {}, "row 0: the chances must be at least 0, and add up to 1"),
        ("a", {"folds": 1}, "folds"),
        ("a", {"interval": 90}, "interval"),
    ],
)
def test_bad_input_is_refused_before_any_fit(table, policy, options, message):
    with pytest.raises(its.InputError, match=message):
        its.evaluate(read(table), policy, **options)


def test_the_model_must_be_of_this_log(table, posterior):
    with pytest.raises(its.InputError, match="a fit to this log"):
        its.evaluate(read(draw_table(1)), "a", posterior=posterior)
    with pytest.raises(its.InputError, match="at least two rewards"):
        its.evaluate(table[["arm"]], "a")


@pytest.mark.slow
def test_the_command_reads_a_journal_of_clicks(tmp_path, capsys):
    rng = np.random.default_rng(0)
    arm = rng.choice(3, 600, p=[0.5, 0.3, 0.2])
    clicks, chances = rng.random(600) < expit(2.0 * arm - 1), np.array([0.5, 0.3, 0.2])[arm]
    encoding = its.read_log(pd.DataFrame({"arm": [0, 1, 2]})).encoding
    encoding.journal(None, range(600), arm, chances, clicks).to_csv(tmp_path / "journal.csv")
    flags = ["evaluate", str(tmp_path / "journal.csv"), "--draws", "2000"]
    with warnings.catch_warnings(action="error"):
        assert main([*flags, "--policy", "1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    values = {row["estimator"]: row["value"] for row in found["estimates"]}
    assert found["ok"] and values["snips"] == pytest.approx(clicks[arm == 1].mean())
    assert main([*flags, "--policy", "0"]) == 0
    assert "the policy earns less than the log did" in capsys.readouterr().out
    assert main([*flags, "--policy", "3"]) == 2
