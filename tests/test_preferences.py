"""Logs without rewards: what people prefer, how they are rated, and predicting unseen choices."""

import json
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from given_draws import at_draws
from scipy import stats
from scipy.special import expit, softmax

import ppl_its as its
from ppl_its.cli import main
from ppl_its.posterior.preferences import Crowd, ranks
from ppl_its.problem import Problem
from ppl_its.report.findings import Findings

from cases import LOGS, MAX_Z
from segmented import ARMS, EXPERT, KNOWN, QUICK, draw_table, fitted, read

TASTES = {"ann": [2, 1, 0], "bo": [2, 1, 0], "cy": [2, 1, 0], "<b>odd": [-1, 0, 1]}
VOTER = its.Expert(beta=1.0, lam=0.5)


def duels(tastes, seed, count=150):
    rng, rows = np.random.default_rng(seed), []
    for name, taste in tastes.items():
        for _ in range(count):
            a, b = rng.choice(3, 2, replace=False)
            won = rng.random() < expit(taste[a] - taste[b])
            rows.append((name, "xyz"[a], "xyz"[b], "a" if won else "b"))
    return pd.DataFrame(rows, columns=["expert", "a", "b", "winner"])


@pytest.fixture(scope="module")
def voted():
    log = its.read_log(duels(TASTES, 0))
    return log, its.fit(log.bandit(), log.demos(VOTER), sampler="laplace", num_chains=1)


@pytest.mark.slow
def test_the_summary_gives_the_crowds_favourite_and_its_ranks(voted):
    table = voted[1].summary()
    crowd = voted[1].samples["belief"][0].mean(1)
    assert table.prob_preferred.tolist() == pytest.approx(np.eye(3)[crowd.argmax(1)].mean(0))
    assert table.prob_best["x"] < 0.8 < 0.99 < table.prob_preferred["x"]
    assert table.rank_low.tolist() == table.rank_high.tolist() == [1, 2, 3]
    assert voted[1].summary(available=["y", "z"]).rank_high.to_dict() == {"y": 1, "z": 2}


def test_ranks_cover_their_share_and_ties_span_their_places():
    # The second is above the first in 8% of the draws, and the last two are equal.
    values = np.array([[3.0, 2, 1, 1]] * 92 + [[2.0, 3, 1, 1]] * 8)
    wide, narrow = ([x.tolist() for x in ranks(values, p).values()] for p in (0.9, 0.8))
    assert wide == [[1, 1, 3, 3], [2, 2, 4, 4]] and narrow == [[1, 2, 3, 3], [1, 2, 4, 4]]


def test_a_crowd_follows_what_people_choose_and_not_what_is_ignored():
    experts = [{"beta": -2.0}, {"beta": 1.0, "lapse": 0.5}, {"beta": 1.0, "lam": 0.0}]
    demos = [
        its.Demonstrations([0] * n, expert=its.Expert(**x))
        for n, x in zip((99, 2, 50), experts, strict=True)
    ]
    beliefs = np.array([[[1.0, 0], [4, 2], [np.nan, np.nan]]])
    crowd = Crowd.of(Problem.of(its.Bandit.independent(2), demos), {"belief": beliefs})
    assert crowd.values().theta.tolist() == [[0, 0.5]]
    assert crowd.values(without=0).theta.tolist() == [[2, 1]]
    assert [crowd.can_judge(j) for j in (0, 1)] == [False, True]


@pytest.mark.slow
def test_an_expert_is_rated_by_what_the_others_prefer(voted):
    table = voted[1].experts()
    # Ann takes the better of two with the chances 0.73, 0.73 and 0.88, for gaps of 1, 1 and 2.
    expected = (2 * expit([1, 1, 2]) - 1) @ [1, 1, 2] / 4
    error = (table.gain_high - table.gain_low)["ann"] / (2 * 1.645)
    assert abs(table.gain["ann"] - expected) < MAX_Z * error
    assert table.gain_high["<b>odd"] < 0 and table.guide["<b>odd"] == "poor"


@pytest.mark.slow
def test_the_report_says_how_preferred_differs_from_best(voted, tmp_path):
    its.write_report(voted[0], tmp_path / "page.html", posterior=voted[1], **QUICK)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for words in ("most likely prefer is &#39;x&#39;", "people are mistaken", "against the crowd"):
        assert words in page
    assert "&lt;b&gt;odd" in page and "<b>" not in page


@pytest.mark.slow
def test_known_and_new_experts_are_predicted_as_the_model_says(voted):
    other = duels({"new": [0, 0, 0], "bo": [0, 0, 0]}, 1, 20).sample(frac=1, random_state=0)
    found = voted[1].log_predictive(other)
    assert found.index.equals(other.index) and found.reward.isna().all()
    draws = {"bo": voted[1].samples["belief"][0, :, voted[0].experts.index("bo")]}
    draws["new"] = voted[1].theta[0]
    # A newcomer's own errors have the sd 2, so that of a gap between two arms is √8.
    errors = {"bo": np.zeros(1), "new": np.sqrt(8) * stats.norm.ppf(np.arange(0.0025, 1, 0.005))}
    for row, chance in zip(other.itertuples(), np.exp(found.choice), strict=True):
        won, lost = map("xyz".index, (row.a, row.b) if row.winner == "a" else (row.b, row.a))
        gaps = draws[row.expert][:, won] - draws[row.expert][:, lost]
        each = expit(gaps[:, None] + errors[row.expert])
        assert abs(chance - each.mean()) < 1e-9 + MAX_Z * np.sqrt(each.var(1).mean() / len(each))


@pytest.mark.slow
def test_another_log_is_matched_by_its_arms_names(voted):
    chances = softmax(voted[1].samples["belief"][0, :, voted[0].experts.index("bo")], 1).mean(0)
    # Nobody chose x here, but it was on offer.
    table = pd.DataFrame({"expert": "bo", "arm": ["z", "y"]})
    found = voted[1].log_predictive(its.read_log(table, arms=["z", "y"]))
    np.testing.assert_allclose(np.exp(found.choice), chances[[2, 1]])
    with pytest.raises(its.InputError, match="the fit has no arm 'w'"):
        voted[1].log_predictive(table.assign(arm=["z", "w"]))
    by_hand = replace(voted[1].problem, bandit=its.Bandit.independent([*"xyz"]))
    with pytest.raises(its.InputError, match="give what read_log returns"):
        replace(voted[1], problem=by_hand).log_predictive(table)


@pytest.mark.slow
def test_a_raw_table_is_read_with_the_keywords_of_the_fitted_log(voted):
    table = duels(TASTES, 0).rename(columns={"expert": "judge"})
    log = its.read_log(table, expert_column="judge")
    post = its.fit(log.bandit(), log.demos(VOTER), sampler="laplace", num_chains=1)
    expected = voted[1].log_predictive(duels(TASTES, 0))
    np.testing.assert_allclose(post.log_predictive(table).choice, expected.choice)


@pytest.mark.slow
def test_another_logs_contexts_and_rewards_are_scored_in_the_fits_coding():
    log = read(draw_table(0))
    post, other = fitted(log), draw_table(1, share_new=0.1)[:30]
    assert "prob_preferred" not in post.summary(log.options({"segment": "new"})["features"])
    other.loc[3, "reward"] = np.nan
    expected = []
    for row in other.itertuples():
        options, arm = log.options({"segment": row.segment})["features"], ARMS.index(row.arm)
        belief = post.samples["belief"][0, :, log.experts.index(row.expert)]
        density = stats.norm.pdf(row.reward, post.theta[0] @ options[arm])
        expected.append([softmax(belief @ options.T, axis=1)[:, arm].mean(), density.mean()])
    for source in (other, read(other, arms=ARMS[::-1])):
        np.testing.assert_allclose(np.exp(post.log_predictive(source)), expected)


def calls_likelihood(bandit, demos, history):
    theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
    its.likelihood(theta, bandit, demos, history)


def reads_the_logs(bandit, demos, history):
    theta = numpyro.sample("theta", dist.Normal().expand([3]).to_event(1))
    for j, log in enumerate(demos):
        error = numpyro.sample(f"error_{j}", dist.Normal().expand([3]).to_event(1))
        rule = dist.Categorical(logits=2 * (theta + error / 3))
        numpyro.sample(f"choices_{j}", rule, obs=log.arms.astype(int))
    arms = np.concatenate([log.arms for log in demos]).astype(int)
    rewards = np.concatenate([log.rewards for log in demos])
    numpyro.sample("rewards", dist.Normal(theta[arms]), obs=rewards)


@pytest.mark.slow
@pytest.mark.parametrize("model", [calls_likelihood, reads_the_logs])
def test_a_whole_model_predicts_a_known_expert_and_a_newcomer(model):
    rng, expert = np.random.default_rng(0), its.Expert(beta=2, lam=3)
    theta, error = rng.normal([1, 0, -1], 0.5, (2, 4000, 3))
    seen = its.Demonstrations([0, 1], [0.3, 0.1], name="ann", expert=expert)
    samples = {"theta": theta[None], "error_0": error[None]}
    post = at_draws(its.Bandit.independent(3), seen, None, samples, model=model)
    new = [its.Demonstrations([2, 0], [0.5, 2.0], name=x, expert=expert) for x in ("bo", "ann")]
    found = np.exp(post.log_predictive(new))
    densities = stats.norm.pdf([0.5, 2.0], theta[:, [2, 0]]).mean(0)
    np.testing.assert_allclose(found.reward, np.tile(densities, 2))
    np.testing.assert_allclose(
        found.choice[2:], softmax(2 * (theta + error / 3), 1).mean(0)[[2, 0]]
    )
    fresh = softmax(2 * (theta + rng.normal(size=(100, 4000, 3)) / 3), 2)[..., [2, 0]]
    errors = np.sqrt(fresh.var(0).mean(0) / 4000)
    assert (np.abs(found.choice[:2] - fresh.mean((0, 1))) < MAX_Z * errors).all()


@pytest.mark.slow
def test_preferences_that_depend_on_the_context_are_shares_of_the_decisions():
    table = draw_table(0).drop(columns="reward")
    log = read(table)
    arms = Findings.of(log, its.fit(log.bandit(**KNOWN), log.demos(EXPERT), **QUICK)).arms
    assert arms.prob_preferred["a"] == pytest.approx(table.segment.eq("new").mean(), abs=0.02)
    assert arms.rank_high["c"] == 3


@pytest.mark.slow
def test_a_clear_leader_is_surely_preferred_though_not_surely_best(capsys):
    assert main(["fit", str(LOGS / "arena_clear_leader.csv"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    leader = max(found["arms"], key=lambda row: row["mean"])
    assert leader["prob_preferred"] > 0.99 > 0.8 > leader["prob_best"]
    assert (leader["rank_low"], leader["rank_high"], found["experts"][0]["gain"]) == (1, 1, None)


@pytest.mark.slow
def test_a_pooled_newcomer_is_like_their_peers_and_a_stranger_is_not():
    table = duels(dict.fromkeys(["ann", "bo", "cy", "di"], (2, 1, 0)), 0).assign(team="home")
    log = its.read_log(table, group_column="team")
    post = its.fit(log.bandit(), log.demos(), num_draws=2000)
    names = {"expert": [*log.experts, "peer", "stranger"], "team": ["home"] * 5 + ["away"]}
    other = pd.DataFrame(names | {"a": "x", "b": "z", "winner": "a"})
    found = post.log_predictive(its.read_log(other, group_column="team"))
    *known, peer, stranger = np.exp(found.choice)
    # One part in five is the population's, which lies between a toss and certainty.
    assert 0.5 < stranger < 5 * peer - sum(known) < 1
