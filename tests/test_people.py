"""The default model and its checks, on logs like real people's. The files are synthetic."""

import math
import warnings
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from given_draws import at_draws
from scipy.special import log_softmax

import ppl_its as its
from ppl_its.inference.rewards_alone import fit_rewards
from ppl_its.inference.targets import target_of
from ppl_its.posterior.conflicts import find_conflicts
from ppl_its.posterior.misfits import find_misfits, fitted_alone
from ppl_its.problem import Problem

import cases
from cases import LOGS


def fit(name, **options):
    log = its.read_log(LOGS / f"{name}.csv", **options)
    return log, its.fit(log.bandit(), log.demos(), seed=1)


@pytest.mark.slow
def test_shared_errors_and_lapses_match_importance_sampling():
    chosen = [[0, 0, 0, 1, 0], [0, 0, 2, 0], [1, 1, 0]]
    bias = dist.LogNormal(0.0, 0.5)
    experts = [{"bias": bias, "lapse": dist.Beta(2, 6)}, {"bias": bias, "lapse": 0.2}]
    experts.append({"bias": 0.7, "group": "abroad"})
    demos = [
        its.Demonstrations(arms, expert=its.Expert(beta=2.0, lam=3.0, **expert))
        for arms, expert in zip(chosen, experts, strict=True)
    ]
    bandit = its.Bandit.independent(3, prior_scale=1.5)
    post = its.fit(bandit, demos, its.History([0, 1, 2], [-0.5, 1.0, 0.0]), num_draws=2000)

    rng, count = np.random.default_rng(0), 1_000_000
    variance = 1 / (1 + 1.5**-2)
    theta = rng.normal(variance * np.array([-0.5, 1.0, 0.0]), variance**0.5, (count, 3))
    size, lapse = rng.lognormal(0, 0.5, (count, 1)), rng.beta(2, 6, (count, 1))
    home, abroad = 1.5 * rng.normal(size=(2, count, 3))
    weights = np.zeros(count)
    for arms, shared, slip in zip(
        chosen, (size * home, size * home, 0.7 * abroad), (lapse, 0.2, 0), strict=True
    ):
        aim = np.exp(log_softmax(2 * (theta + shared + rng.normal(size=theta.shape) / 3), 1))
        weights += np.log((1 - slip) * aim + slip / 3)[:, arms].sum(1)
    reference = cases.weighted_reference(np.hstack([theta, size, lapse]), weights, np.eye(3, 5))
    draws = [post.theta, post.samples["bias"][..., :1], post.samples["lapse"][..., :1]]
    cases.assert_matches(np.concatenate(draws, -1), np.eye(3, 5), reference)
    assert post.experts()[["bias", "lapse"]].iloc[2].tolist() == [0.7, 0.0]
    assert post.to_arviz().posterior["bias_group"].values.tolist() == ["(none)"]


@pytest.mark.slow
def test_the_default_model_of_a_crowd_passes_calibration():
    expert = its.Expert(bias=None, lapse=None)
    demos = [its.Demonstrations([0] * rows, [0.0] * rows, expert=expert) for rows in (30, 4)]
    result = its.calibrate(
        its.Bandit.independent(3, noise_sd=3.0), demos, **cases.QUICK_CALIBRATION
    )
    assert result.passed, result.verdict


@pytest.mark.slow
# The lapses have a second mode here (docs/crowds.md). The arms' values must pass the checks.
@pytest.mark.filterwarnings("ignore:The chains have not converged. lapse.* do not seem affected")
def test_agreement_is_no_proof_where_many_rewards_are_equal():
    # An arm that is never on offer changes nothing, and gives this fit the example's program.
    table = pd.read_csv(LOGS / "tied_arms.csv")
    log = its.read_log(table, arms=[*"abcde"])
    demos = [replace(x, available=np.tile(np.arange(5) < 4, (len(x), 1))) for x in log.demos()]
    table = its.fit(log.bandit(), demos, seed=1, num_draws=1000).summary(available=[*"abcd"])
    assert table.prob_best.max() < 0.85
    assert ((table.low < 25) & (table.high > 25))[["c", "d"]].all()


@pytest.mark.slow
def test_a_shared_mistake_is_named_beside_an_outlier():
    log = its.read_log(LOGS / "shared_mistake.csv")
    # With a noise for each arm, these few rewards would be too vague to disagree with anything.
    one_noise = log.bandit(noise_sd=1.0).replace(noise_sd=dist.LogNormal(math.log(5), 1.5))
    # Greedy experts who lapse would be a second mode, which chains enter and leave slowly.
    demos = log.demos({name: replace(x, lapse=0.0) for name, x in log.default_experts.items()})
    with pytest.warns(its.InferenceWarning, match="-58.43 in row 82 is an outlier"):
        checks = its.fit(one_noise, demos, seed=1).diagnostics
    assert checks.rewards_disagree
    assert "rests on the choices, and the rewards disagree: 'b' is" in checks.verdict
    assert "passed" not in checks.verdict


@pytest.mark.slow
def test_a_random_logger_is_recognised_and_an_unequal_one_converges():
    log, post = fit("random_logger")
    assert post.experts().lapse_low.item() > 0.99
    cases.assert_same_distribution(post.theta, its.fit(log.bandit(), None, log.history()).theta)
    assert "the rewards do not bear them out" in fit("unequal_logger")[1].diagnostics.verdict


@pytest.mark.slow
def test_student_t_rewards_see_through_an_outlier():
    log = its.read_log(LOGS / "outlier.csv", reward="student_t")
    with pytest.warns(its.InferenceWarning, match="discounts rare, large ones"):
        table = its.fit(log.bandit(), None, log.history(), seed=1).summary(interval=0.999)
    assert ((table.low < [1, 1.5, 2]) & (table.high > [1, 1.5, 2]) & (table.sd < 0.3)).all()


def misfits(log):
    bandit = log.bandit(noise_sd=None if log.reward == "poisson" else 1.0)
    problem = Problem.of(bandit, log.demos(its.Expert(beta=2, lam=3)))
    alone = fit_rewards(target_of(problem))
    return find_misfits(problem, bandit.family, fitted_alone(problem, bandit.family, alone))


def table_of(rewards, **options):
    return its.read_log(
        pd.DataFrame({"arm": np.arange(len(rewards)) % 3, "reward": rewards}), **options
    )


@pytest.mark.slow
def test_an_outlier_is_named_by_its_row_in_the_file():
    rows = (LOGS / "outlier.csv").read_text().splitlines()
    (row,) = (number for number, line in enumerate(rows[1:], 2) if float(line.split(",")[1]) > 1e5)
    (text,) = misfits(its.read_log(LOGS / "outlier.csv"))
    assert f"The reward 1e+06 in row {row} is an outlier" in text


@pytest.mark.parametrize(
    ("draw", "reward", "advice"),
    [
        (lambda rng: rng.laplace(size=600), None, "heavy tails.*still follows its average"),
        (lambda rng: 9.99 * (rng.random(600) < 0.08), None, "'revenue'"),
        (lambda rng: rng.lognormal(3, 1, 600) * (rng.random(600) < 0.08), None, "'revenue'"),
        (lambda rng: rng.poisson(0.8, 600), None, "look like counts"),
        (lambda rng: rng.negative_binomial(2, 0.3, 600), "poisson", "'negative_binomial'"),
    ],
)
@pytest.mark.slow
def test_the_wrong_family_is_named_with_the_right_one(draw, reward, advice):
    (text,) = misfits(table_of(draw(np.random.default_rng(0)), reward=reward))
    assert pd.Series([text]).str.contains(advice).item()


@pytest.mark.parametrize("reward", ["gaussian", "poisson"])
@pytest.mark.slow
def test_the_right_family_seldom_raises_an_alarm(reward):
    rng, runs = np.random.default_rng(0), 150
    draw = rng.normal if reward == "gaussian" else rng.poisson
    means = np.tile([1.0, 2.0, 4.0], 15)
    alarms = sum(bool(misfits(table_of(draw(means), reward=reward))) for _ in range(runs))
    assert alarms <= runs / 20


@pytest.mark.slow
def test_rewards_without_noise_get_advice_that_works():
    log = table_of(np.tile([1.0, 2.0, 4.0], 5))

    def conflicts(**options):
        bandit = log.bandit().replace(**options)
        return find_conflicts(target_of(Problem.of(bandit, None, log.history())))

    assert conflicts() == []
    (text,) = conflicts(noise_sd=dist.LogNormal())
    assert text.startswith("The rewards have no noise")
    assert conflicts(noise_sd=float(text.partition("noise_sd=")[2].rstrip("."))) == []


@pytest.mark.slow
def test_chains_that_fail_for_want_of_noise_keep_their_figures():
    history = its.History([0, 1, 2] * 5, [1.0, 2.0, 4.0] * 5)
    bandit = its.Bandit.independent(3, prior_cov=9.0, noise_sd=dist.LogNormal())
    stuck = 1e-6 * (np.arange(1, 5)[:, None] + np.random.default_rng(0).random((4, 100)))
    samples = {"theta": [1.0, 2.0, 4.0] + stuck[..., None], "noise_sd": stuck}
    cause, effect = at_draws(bandit, None, history, samples).diagnostics.problems
    assert cause.startswith("The rewards have no noise")
    assert "R-hat of" in effect and "more draws will not help" in effect


def gain_of_the_first(logs):
    """Where the arms are known to pay 0, 1 and 2."""
    demos = [its.Demonstrations(arms, expert=its.Expert(beta=2, lam=3)) for arms in logs]
    history = its.History([0, 1, 2], [0.0, 1.0, 2.0])
    known = {"theta": np.tile([0.0, 1.0, 2.0], (1, 500, 1))}
    return at_draws(its.Bandit.independent(3), demos, history, known).experts().gain.iloc[0]


@pytest.mark.slow
def test_a_short_log_borrows_its_gain_from_a_crowd_of_alike_experts_only():
    rng, newcomer = np.random.default_rng(0), [0, 1, 0]
    alike = [rng.choice(3, 40, p=[0.1, 0.2, 0.7]) for _ in range(30)]
    unlike = [rng.choice(3, 40, p=rng.dirichlet([0.3] * 3)) for _ in range(30)]
    alone, among_alike, among_unlike = (
        gain_of_the_first([newcomer, *others]) for others in ([], alike, unlike)
    )
    assert max(alone, among_unlike) < 0 < 0.45 < among_alike < 0.7


@pytest.mark.slow
def test_two_rows_each_are_too_few_for_a_label_and_the_fit_converges():
    assert set(fit("two_rows_each")[1].experts().guide) == {"unclear"}


@pytest.mark.slow
def test_an_expert_who_gains_42_percent_is_fair_and_not_poor():
    demos = its.Demonstrations([2] * 71 + [0] * 29, expert=its.Expert(beta=0.0, lam=3.0))
    demos = its.Demonstrations(np.tile(demos.arms, 20), expert=demos.expert)
    history = its.History(np.tile([0, 1, 2], 2000), np.tile([-1, 0, 1, 1, 2, 3], 1000))
    row = its.fit(its.Bandit.independent(3), demos, history, sampler="exact").experts().iloc[0]
    assert (row.gain, row.guide) == (pytest.approx(0.42, abs=0.01), "fair")


@pytest.mark.slow
def test_trusting_choices_against_the_rewards_warns_and_gives_both_chances():
    demos = its.Demonstrations([0] * 30, expert=its.Expert(beta=5.0, lam=10.0))
    history = its.History([0, 1], [-0.5, 1.5])
    with pytest.warns(its.InferenceWarning, match="rests on the choices, and the rewards disagree"):
        post = its.fit(its.Bandit.independent(2), demos, history, sampler="exact")
    # On the rewards alone the gap is N(−1, 1), which is positive 16% of the time.
    alone = float(post.diagnostics.evidence.partition("about ")[2].partition("%")[0]) / 100
    assert abs(alone - 0.159) < cases.MAX_Z * (0.159 * 0.841 / 2000) ** 0.5
    share = 1 - np.diff(post.theta).var()
    assert post.diagnostics.choice_share == pytest.approx(
        share, abs=cases.MAX_Z * (1 - share) * 0.04
    )


@pytest.mark.slow
def test_the_examples_rewards_leave_it_open_and_the_verdict_knows_by_how_much():
    log = its.read_log(its.example_log())
    post, alone = its.fit(log.bandit(), log.demos()), its.fit(log.bandit(), None, log.history())
    best = log.arms.index("free shipping")
    assert alone.prob_best.max() < 0.6 and post.prob_best[best] > 0.9
    # The choices move the prior's mean here, so keeping the full fit's would be 15 points off.
    said = float(post.diagnostics.evidence.partition("about ")[2].partition("%")[0]) / 100
    error = 0.5 * (1 / 2000 + 1 / alone.diagnostics.min_ess) ** 0.5
    assert abs(said - alone.prob_best[best]) < cases.MAX_Z * error


def test_a_log_gives_its_experts_their_groups_and_infers_what_they_share():
    table = pd.DataFrame({"arm": [*"abab"], "expert": [*"wxyz"], "team": ["n", "n", "s", None]})
    log = its.read_log(table, group_column="team")
    found = [
        (x.expert.group, x.expert.bias, x.expert.lapse) for x in log.demos({"x": its.Expert()})
    ]
    assert found == [("n", None, None), ("n", 0, 0), ("s", None, None), (None, None, None)]
    assert target_of(Problem.of(log.bandit(), log.demos())).model.loading.tolist() == [
        [1, 1, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 0, 1],
    ]
    with pytest.raises(its.InputError, match="the group 'n' share one error"):
        its.fit(log.bandit(), log.demos({"x": its.Expert(bias=1.0)}))


def rewards_until_warned(agent, pay, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            arm = agent.select()
            agent.update(arm, pay(arm))
            if any("latest rewards contradict" in str(x.message) for x in caught):
                return step + 1
    return None


@pytest.mark.parametrize(
    ("reward", "before", "after"),
    [
        ("gaussian", lambda rng, v: rng.normal(v), lambda rng, v: 100 * rng.normal(v)),
        ("gaussian", lambda rng, v: rng.normal(v), lambda rng, v: rng.normal(v - 4)),
        ("bernoulli", lambda rng, v: rng.random() < v / 20, lambda rng, v: rng.random() < 0.9),
    ],
)
@pytest.mark.slow
def test_an_agent_is_quiet_until_its_rewards_change_and_then_warns(reward, before, after):
    bandit = its.Bandit.independent(3, reward=reward, prior_cov=4.0)
    agent, rng = its.Agent(bandit, sampler="bootstrap", seed=0), np.random.default_rng(0)
    assert rewards_until_warned(agent, lambda arm: before(rng, 0.5 * arm), 1100) is None
    assert rewards_until_warned(agent, lambda arm: after(rng, 0.5 * arm), 50)


@pytest.mark.slow
def test_the_default_agent_seldom_diverges_and_notices_a_change_of_unit():
    log = its.read_log(its.example_log())
    means = dict(zip(log.arms, [7.0, 11.0, 13.0, -2.0, -1.0], strict=True))
    for seed in range(3):
        agent, rng = its.Agent(log.bandit(), log.demos(), seed=seed), np.random.default_rng(seed)
        assert (
            rewards_until_warned(agent, lambda arm, rng=rng: rng.normal(means[arm], 4), 1000)
            is None
        )
        assert agent.health["divergences"] < 5
        assert rewards_until_warned(agent, lambda arm, rng=rng: 100 * rng.normal(means[arm], 4), 50)
