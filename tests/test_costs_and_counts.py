"""Costs, counted rows and totals, against the same log written as plain rewards, row by row."""

import functools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer.util import log_density
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import expit, log_expit, softmax
from scipy.stats import norm

import ppl_its as its
from ppl_its.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
KNOWN = its.Expert(beta=1.0, lam=1.0)
FEW = {"num_draws": 500, "num_chains": 2}


def latencies(size=60):
    rng = np.random.default_rng(0)
    arm = rng.choice(3, size, p=[0.15, 0.7, 0.15])
    table = pd.DataFrame({"arm": np.array(["a", "b", "c"])[arm], "load": rng.normal(size=size)})
    return table.assign(latency=rng.normal(np.array([12.0, 11.0, 13.0])[arm], 3))


def tally():
    rows = [("Ann", "red", 1, 5), ("Ann", "red", 0, 45), ("Ann", "blue", 1, 30)]
    rows += [("Ann", "blue", 0, 70), ("Bo", "red", None, 4), ("Bo", "blue", 0, 3)]
    return pd.DataFrame([*rows, ("Bo", "red", 1, 0)], columns=["expert", "arm", "reward", "n"])


def row_by_row(table):
    return table.loc[table.index.repeat(table.n)].drop(columns="n").reset_index(drop=True)


def views(scale=1):
    sizes = {"views": [1000 * scale, 100 * scale], "clicks": [50 * scale, 20 * scale]}
    return pd.DataFrame({"variant": ["red", "blue"]} | sizes)


def read_totals(table, **options):
    return its.read_log(table, reward_column="clicks", trials_column="views", **options)


def quick_fit(log):
    return its.fit(log.bandit(prior_mean=-1, prior_sd=1), log.demos(KNOWN), **FEW)


def agree(first, second, sd):
    """Two means of 1,000 draws, of which 200 are effective, within four standard errors."""
    assert (np.abs(np.asarray(first) - np.asarray(second)) <= 4 * sd * np.sqrt(2 / 200)).all()


@pytest.mark.parametrize("context", [None, "load"])
@pytest.mark.slow
def test_costs_are_the_mirror_image_of_rewards(context):
    table = latencies()
    costs = its.read_log(table, cost_column="latency", context=context)
    rewards = its.read_log(table.assign(reward=-table.latency), context=context)

    def fit(log, level):
        # The command line's test infers the level beside a context.
        bandit = log.bandit(noise_sd=3, prior_sd=2, prior_mean=level if context else None)
        return its.fit(bandit, log.demos(KNOWN), **FEW)

    ours, theirs = fit(costs, 12), fit(rewards, -12)
    options = costs.options({"load": 0.5}) if context else {}
    one, other = ours.summary(**options), theirs.summary(**options)
    agree(one["mean"], -other["mean"], other.sd.to_numpy())
    agree(one.prob_best, other.prob_best, 0.5)
    assert one.prob_best.idxmax() == "b"
    for column in ("gain", "prob_picks_best"):
        agree(ours.experts()[column], theirs.experts()[column], 0.3)
    if not context:
        held = ours.log_predictive(table.head(5))
        agree(held, theirs.log_predictive(table.assign(reward=-table.latency).head(5)), 0.3)


@pytest.mark.parametrize("sampler", ["nuts", "exact", "grid"])
@pytest.mark.slow
def test_experts_prefer_low_costs_under_every_exact_sampler(sampler):
    demos = its.Demonstrations([1] * 6, expert=KNOWN)
    found = its.fit(its.Bandit.independent(2, costs=True), demos, sampler=sampler, **FEW).summary()
    theta, error = np.random.default_rng(0).normal(size=(2, 200_000, 2))
    weights = softmax(6 * log_expit((theta + error) @ [1, -1]))
    assert found["mean"][1] < -0.3
    agree(found["mean"], weights @ theta, 1.0)
    agree(found.prob_best, np.bincount(theta.argmin(1), weights), 0.5)


@pytest.mark.parametrize("sampler", ["laplace", "bootstrap"])
@pytest.mark.slow
def test_an_approximation_of_costs_mirrors_that_of_rewards(sampler):
    demos = its.Demonstrations([1] * 6, expert=KNOWN)
    cheap, paid = (
        its.fit(its.Bandit.independent(3, costs=x), demos, sampler=sampler, **FEW).summary()
        for x in (True, False)
    )
    assert cheap["mean"][1] < -0.3
    agree(cheap["mean"], -paid["mean"], 1.0)
    agree(cheap.prob_best, paid.prob_best, 0.5)


@pytest.mark.slow
def test_beta_is_estimated_from_a_liking_for_low_costs():
    table = latencies()
    expert = its.Expert(beta="mle", lam=1)
    demos = its.Demonstrations(table.arm, table.latency - 12, expert=expert)
    found = its.evidence(its.Bandit.independent(["a", "b", "c"], costs=True), demos).fixed.beta[0]
    # Section 5.2: the likeliest β, if the expert believed the ridge estimate of the costs.
    by_arm = (table.latency - 12).groupby(table.arm)
    counts = by_arm.size().to_numpy()
    ridge = by_arm.sum().to_numpy() / (1 + counts)
    beta = brentq(lambda beta: (counts - len(table) * softmax(-beta * ridge)) @ ridge, 0, 10)
    assert found > 0.1 and found == pytest.approx(beta, rel=1e-6)


@pytest.mark.parametrize(
    ("outcome", "reward", "means"),
    [
        (lambda rng, x: 1.0 * (rng.random(len(x)) < x), None, [0.4, 0.1]),
        (lambda rng, x: -1.0 * (rng.random(len(x)) < -x), None, [-0.1, -0.4]),
        (lambda rng, x: rng.poisson(x), "poisson", [3.0, 2.0]),
    ],
)
@pytest.mark.slow
def test_other_families_of_costs(outcome, reward, means):
    arm = np.arange(600) % 2
    table = pd.DataFrame({"arm": arm, "y": outcome(np.random.default_rng(1), np.array(means)[arm])})
    log = its.read_log(table, cost_column="y", reward=reward)
    assert log.reward != "gaussian"
    post = its.fit(log.bandit(prior_mean=0, prior_sd=2), log.demos(KNOWN), **FEW)
    by_arm = table.groupby("arm").y
    assert (abs(post.summary()["mean"].to_numpy() - by_arm.mean()) < by_arm.sem()).all()
    assert post.prob_best[1] > 0.99
    if means[1] < 0:
        assert set(np.unique(post.to_arviz()["posterior_predictive"]["rewards"])) == {-1, 0}
    value = its.evaluate(log, 1, posterior=post).loc["dr"]
    assert value.low < by_arm.mean()[1] < value.high


@pytest.mark.parametrize(("policy", "context"), [("thompson", "load"), ("ucb", None)])
@pytest.mark.slow
def test_an_agent_plays_the_cheapest_arm_and_keeps_costs(policy, context, tmp_path):
    table = latencies()
    log = its.read_log(table, cost_column="latency", context=context)
    known = {"noise_sd": 3, "prior_mean": 12, "prior_sd": 3, "sampler": "laplace"}
    agent = its.Agent.from_log(log, expert=KNOWN, seed=0, policy=policy, **known)
    agent.add_demos(table.assign(arm="c", latency=2.0), expert=KNOWN)
    agent.save(tmp_path / "agent")
    agent = its.Agent.merge([its.Agent.load(tmp_path / "agent"), agent], seed=1)
    made = agent.decide(pd.DataFrame({"load": np.zeros(20)}))
    assert (made.arm == "c").all() and (made.propensity > 0.9).all()
    agent.observe(made.decision_id[:19], 2.5)
    agent.expire(0, reward=30.0)
    options = log.options({"load": 0.0}) if context else {}
    assert 2 < agent.summary(**options)["mean"]["c"] < 5 and agent.select(**options) == "c"
    journal = agent.journal()
    assert "reward" not in journal and journal.cost.tolist() == [2.5] * 19 + [30.0]
    for again in (
        its.read_log(journal),
        its.read_log(journal, cost_column="latency"),
        its.read_log(pd.concat([table, journal]), cost_column="latency"),
    ):
        assert again.costs and again.history().rewards[-20:].tolist() == journal.cost.tolist()


@pytest.mark.slow
def test_counted_rows_have_the_density_of_the_rows_written_out():
    logs = its.read_log(tally(), count_column="n"), its.read_log(row_by_row(tally()))
    assert repr(logs[0]) == repr(logs[1]) and logs[0].assumptions() == logs[1].assumptions()
    sites = {"theta": np.array([-1.0, -2.0]), "prior_mean": -1.0, "prior_scale": 0.7}
    errors = {"error_0": np.array([0.3, -0.2]), "error_1": np.array([-0.1, 0.4])}
    beliefs = {"belief": sites["theta"] + np.stack(list(errors.values()))}
    found = []
    for log in logs:
        arguments = log.bandit(), log.demos(KNOWN)
        by_numpyro = functools.partial(log_density, its.numpyro_model, arguments, {})
        found.append(jax.jit(lambda x, f=by_numpyro: f(x)[0])(sites | errors))
        found.append(jax.jit(its.evidence(*arguments).log_density)(sites | beliefs))
    assert np.array(found) == pytest.approx(float(found[-1]), rel=1e-5)


@pytest.mark.slow
def test_counted_rows_are_checked_scored_and_exported_as_if_written_out():
    logs = its.read_log(tally(), count_column="n"), its.read_log(row_by_row(tally()))
    ours, theirs = map(quick_fit, logs)
    agree(ours.summary()["mean"], theirs.summary()["mean"], theirs.summary().sd.to_numpy())
    assert ours.experts().decisions.tolist() == [150, 7]
    agree(ours.experts().gain, theirs.experts().gain, 0.3)
    sums = (ours.log_predictive(x)[["choice", "reward"]].sum() for x in (tally(), logs[1]))
    assert next(sums).to_numpy() == pytest.approx(next(sums).to_numpy())
    for site in ("choices", "rewards"):
        one, other = (x.to_arviz()["observed_data"][site] for x in (ours, theirs))
        assert np.array_equal(one, other)
    with pytest.warns(its.InferenceWarning, match="learned from this log"):
        its.evaluate(logs[0], theirs, posterior=ours)


@pytest.mark.slow
def test_evaluate_weighs_counted_rows():
    table = tally().dropna().assign(p=lambda x: np.where(x.arm == "red", 1 / 3, 2 / 3))
    logs = [
        its.read_log(table, count_column="n", propensity_column="p"),
        its.read_log(row_by_row(table), propensity_column="p"),
    ]
    ours, theirs = (its.evaluate(x, "blue", posterior=quick_fit(x)) for x in logs)
    for name in ("logged", "ips", "snips"):
        assert ours.value[name] == pytest.approx(theirs.value[name])
    assert ours.ess.to_numpy() == pytest.approx(theirs.ess.to_numpy())
    agree(ours[["value", "low", "high"]], theirs[["value", "low", "high"]], 0.045)
    assert (
        its.evaluate(logs[0], "informed", folds=2, posterior=quick_fit(logs[0]), **FEW).value[
            "snips"
        ]
        > 0.25
    )


def test_counted_pairs_and_contexts():
    pairs = pd.DataFrame({"winner": ["a", "b"], "loser": ["b", "a"], "n": [30, 10]})
    (demos,) = its.read_log(pairs, count_column="n").demos()
    assert dict(zip(demos.arms, demos.counts, strict=True)) == {"a": 30, "b": 10}
    table = tally().assign(age=[20, 30, 40, 50, 60, 70, 80])
    ours = its.read_log(table, count_column="n", context="age")
    theirs = its.read_log(row_by_row(table), context="age")
    assert ours.bandit().prior_cov == pytest.approx(theirs.bandit().prior_cov)


@pytest.mark.slow
def test_totals_give_the_binomial_posterior_and_no_choices():
    log = read_totals(views())
    assert log.experts == () and log.reward == "bernoulli"
    post = its.fit(log.bandit(prior_mean=-2, prior_sd=1), log.demos(), **FEW)
    for arm, size, clicks in views().to_numpy():

        def density(x, power, size=size, clicks=clicks):
            odds = clicks * np.log(expit(x) * size / clicks)
            odds += (size - clicks) * np.log(expit(-x) * size / (size - clicks))
            return expit(x) ** power * np.exp(odds) * norm.pdf(x, -2)

        total, first, second = (quad(density, -5, 1, (power,))[0] for power in range(3))
        sd = np.sqrt(second / total - (first / total) ** 2)
        agree(post.summary()["mean"][arm], first / total, sd)
        agree(post.summary().sd[arm], sd, sd)


@pytest.mark.slow
def test_totals_of_billions_stay_as_few_rows(tmp_path):
    log = read_totals(views(10**7))
    assert len(log.demos()[0]) == 4
    post = its.write_report(log, tmp_path / "page.html", **FEW)
    assert post.diagnostics.ok and "11,000,000,000 rewards" in (tmp_path / "page.html").read_text()
    agree(post.summary()["mean"], [0.2, 0.05], post.summary().sd.to_numpy())
    assert post.to_arviz()["constant_data"]["pull_count"].sum() == 11 * 10**9
    values = its.evaluate(log, "blue", posterior=post).value
    assert values["logged"] == pytest.approx(70 / 1100) and values["ips"] == pytest.approx(0.2)


@pytest.mark.slow
def test_an_agent_learns_from_further_totals(tmp_path):
    agent = its.Agent.from_log(read_totals(views(100)), seed=0)
    agent.add_demos(views(100).assign(clicks=[55_000, 2_000]))
    agent.save(tmp_path / "agent")
    agent = its.Agent.load(tmp_path / "agent", seed=0)
    summary = agent.summary()
    assert "220000 rewards" in repr(agent)
    assert (abs(summary["mean"] - [0.2, 0.3]) < summary.sd).all()
    agent.observe(agent.decide(3).decision_id, 1)
    assert read_totals(agent.journal()).history().rewards.tolist() == [1, 1, 1]


def test_poisson_totals_keep_their_sums():
    history = read_totals(views().assign(clicks=[2500, 20]), reward="poisson").history()
    sums = pd.Series(history.rewards * history.counts).groupby(history.arms).sum()
    assert sums.to_dict() == {"blue": 20, "red": 2500} and history.size == 1100


@pytest.mark.slow
def test_the_command_line_speaks_of_costs(tmp_path, capsys):
    latencies().to_csv(path := tmp_path / "log.csv", index=False)
    assert main(["fit", str(path)]) == 2
    assert "--cost-column latency" in capsys.readouterr().err
    flags = ["--cost-column", "latency", "--context", "load", "--draws", "500", "--chains", "2"]
    assert main(["fit", str(path), *flags, "--json", "--out", str(tmp_path / "out")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["costs"] and found["lift"]["mean"] < 0
    assert {x["best"] for x in found["segments"]} == {"b"}
    assert pd.read_csv(tmp_path / "out" / "arms.csv").arm[0] == "b"
    page = (tmp_path / "out" / "report.html").read_text()
    assert "lowest mean cost" in page and "average reward" not in page


def ordinary(**columns):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"arm": rng.choice(["a", "b"], 200), "user": np.arange(200)})
    return table.assign(**{k: x(rng) if callable(x) else x for k, x in columns.items()})


def clicks(rng):
    return rng.integers(0, 2, 200)


def sizes(rng):
    return rng.integers(1, 40, 200)


@pytest.mark.parametrize(
    ("table", "options", "option"),
    [
        (tally(), {}, "count_column"),
        (tally().head(4).rename(columns={"n": "Users"}), {}, "count_column"),
        (pd.DataFrame({"winner": ["a"], "loser": ["b"], "count": [7]}), {}, "count_column"),
        (views(), {"reward_column": "clicks"}, "trials_column"),
        (views(), {}, "trials_column"),
        (views().assign(views=["1,500", None]), {"reward_column": "clicks"}, "trials_column"),
        (views().assign(reward=[0.05, 0.2]), {}, "trials_column"),
        (ordinary(reward=sizes, pageViews=100), {}, "trials_column"),
        (ordinary(_label_cost=clicks), {"reward_column": "_label_cost"}, "cost_column"),
        (ordinary(latencyMs=sizes), {}, "cost_column"),
    ],
)
def test_what_the_columns_suggest_must_be_said(table, options, option):
    with pytest.raises(its.InputError, match=rf"{option}='\w+'.*{option}=''"):
        its.read_log(table, **options)
    log = its.read_log(table, **options, **{option: ""})
    assert len(log) == len(table) and not log.costs


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (ordinary(reward=clicks, cost=sizes, page_views=sizes, frequency=sizes), {}),
        (ordinary(reward=clicks, n=np.arange(200) % 20 + 1), {}),
        (ordinary(reward=clicks, count=1), {}),
        (pd.DataFrame({"winner": "a", "loser": "b", "n": range(200)}), {}),
        (ordinary(reward=clicks, count=sizes), {"context": "count"}),
        (ordinary(weight_loss=sizes), {"reward_column": "weight_loss"}),
        (ordinary(cost_saved=sizes), {"reward_column": "cost_saved"}),
        (ordinary(cost_a=sizes, cost_b=sizes), {}),
    ],
)
def test_ordinary_logs_are_not_refused(table, options):
    assert len(its.read_log(table, **options)) == 200


def test_a_cost_that_need_not_be_the_outcome_only_warns():
    with pytest.warns(its.InferenceWarning, match="cost_column='shipping_cost'"):
        assert not its.read_log(ordinary(shipping_cost=sizes)).costs


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"clicks": [50, 101]}, {}, "row 1: the total does not lie between 0 and its trials"),
        ({"clicks": [0.05, 0.2]}, {}, "row 0: .* not their rate"),
        ({"views": [1000, -1]}, {}, "row 1: 'views' is -1"),
        ({"views": [1000, None]}, {}, "row 1: 'views' has no value"),
        ({"views": 0, "clicks": 0}, {}, "every row stands for 0"),
        ({}, {"reward": "revenue"}, "do not show how rewards scatter"),
        ({}, {"cost_column": "clicks"}, "not both"),
    ],
)
def test_faulty_totals_are_refused(changes, options, message):
    with pytest.raises(its.InputError, match=message):
        read_totals(views().assign(**changes), **options)


def test_each_arms_noise_weighs_counted_rows():
    table = pd.DataFrame(
        {"arm": list("aaabbb"), "reward": [1, 2, 3, -20, 4, 30], "n": [9, 20, 7] * 2}
    )
    ours, theirs = its.read_log(table, count_column="n"), its.read_log(row_by_row(table))
    variances = theirs.bandit().prior_cov.diagonal()
    assert variances[1] > 25 * variances[0]
    assert ours.bandit().prior_cov.diagonal() == pytest.approx(variances)
    assert ours.bandit().missed_rewards == pytest.approx(theirs.bandit().missed_rewards)


def test_an_unchosen_arms_prior_weighs_counted_rows():
    arms = ["red", "blue", "new"]
    ours = its.read_log(tally(), count_column="n", arms=arms).bandit()
    theirs = its.read_log(row_by_row(tally()), arms=arms).bandit()
    assert np.diagonal(ours.prior_cov) == pytest.approx(np.diagonal(theirs.prior_cov))
