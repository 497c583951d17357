import math
import pickle

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit, log_softmax

import ppl_its as its

import brute_force
import cases

EXPERT = its.Expert(beta=2.0, lam=1.5)
ARMS = its.Bandit.independent(
    3, prior_mean=[1.0, 0.0, 0.5], prior_cov=0.5 + np.eye(3), noise_sd=1.5
)
THETAS = np.array([[0.0, 2.0, 1.0], [1.0, -1.0, 0.0]])
NAN = math.nan
# Two episodes, each with two experts' arms and rewards.
LOGS = [
    [([1, 1, 2, 1], [2.5, NAN, 0.5, NAN]), ([], [])],
    [([2], [-1.0]), ([0, 0, 2], [NAN, 1.5, NAN])],
]


def demos(logs=LOGS, expert=EXPERT):
    return [[its.Demonstrations(*log, expert=expert) for log in episode] for episode in logs]


def replay(bandit=ARMS, thetas=THETAS, logs=LOGS, horizon=30):
    return its.Replay(bandit, thetas, demos(logs), horizon=horizon)


def assert_first_step_is_thompson_sampling(world, method, learned_from):
    """The first regret is each arm's gap, times its chance of being best by importance sampling."""
    result = its.simulate(world, method=method, num_runs=4000, record_steps=[1])
    for episode, regret in result["regret"].sel(step=1).groupby("episode"):
        draws, weights = brute_force.posterior(world.bandit, learned_from[episode], None)
        means = world.bandit.actions @ world.thetas[episode]
        means = expit(means) if world.bandit.reward == "bernoulli" else means
        arms = (draws[:, : world.bandit.dim] @ world.bandit.actions.T).argmax(1)
        gaps = means.max() - means[arms]
        expected = weights @ gaps
        variance = regret.var() / len(regret) + weights**2 @ (gaps - expected) ** 2
        assert abs(regret.mean() - expected) < cases.MAX_Z * math.sqrt(variance)


@pytest.mark.parametrize(
    ("method", "learned_from"),
    [
        ("uninformed", [[], []]),
        ("partial", demos(expert=its.Expert(beta=1, lam=0))),
        ("exact", demos()),
    ],
)
@pytest.mark.slow
def test_each_run_starts_from_its_episodes_logs(method, learned_from):
    assert_first_step_is_thompson_sampling(replay(), method, learned_from)


@pytest.mark.slow
def test_clicks_on_arms_with_features():
    bandit = its.Bandit([[2.0, 0.0], [0.0, 2.0], [-1.0, -1.0]], reward="bernoulli")
    logs = [[([1, 1, 0, 2], [1, NAN, 0, 1])], [([2, 0], [0, NAN])]]
    world = replay(bandit, THETAS[:, :2], logs, horizon=1)
    assert_first_step_is_thompson_sampling(world, "exact", demos(logs))


@pytest.mark.slow
def test_regret_is_that_of_conjugate_thompson_sampling_in_numpy():
    count, rng, variance = 2000, np.random.default_rng(0), ARMS.noise_sd**2
    result = its.simulate(replay(), method="uninformed", num_runs=2 * count)
    for episode, found in result["regret"].sel(step=30).groupby("episode"):
        truth, rows, regret = THETAS[episode], np.arange(count), np.zeros(count)
        precision = np.tile(np.linalg.inv(ARMS.prior_cov), (count, 1, 1))
        pull = precision @ ARMS.prior_mean
        for _ in range(30):
            covariance = np.linalg.inv(precision)
            noise = np.linalg.cholesky(covariance) @ rng.normal(size=(count, 3, 1))
            arm = (covariance @ pull[..., None] + noise)[..., 0].argmax(1)
            precision[rows, arm, arm] += 1 / variance
            pull[rows, arm] += rng.normal(truth[arm], ARMS.noise_sd) / variance
            regret += truth.max() - truth[arm]
        error = math.sqrt((found.var() + regret.var()) / count)
        assert abs(found.mean() - regret.mean()) < cases.MAX_Z * error


@pytest.mark.slow
def test_a_baseline_infers_the_priors_mean():
    bandit = its.Bandit.independent(3, prior_mean=dist.Normal(0.0, 2.0), noise_sd=1.5)
    inferred, integrated = (
        its.simulate(replay(x), method="partial", num_runs=2000)["regret"].sel(step=30)
        for x in (bandit, bandit.replace(prior_mean=0.0, prior_cov=4 + np.eye(3)))
    )
    gaps = inferred - integrated
    assert abs(gaps.mean()) < cases.MAX_Z * gaps.std() / math.sqrt(len(gaps))


@pytest.mark.slow
def test_stored_runs_serve_only_the_same_replay(tmp_path):
    def played(world):
        calls = []
        result = its.sweep(
            world,
            methods=["partial"],
            num_runs=4,
            out=tmp_path,
            progress=lambda done, total: calls.append(total - done),
        )
        return result, calls[0]

    first, count = played(replay())
    assert count == 4
    assert first["episode"].values.tolist() == [0, 1, 0, 1]
    alone = its.simulate(replay(), method="partial", num_runs=4)
    np.testing.assert_array_equal(first["regret"][0], alone["regret"])
    again, count = played(pickle.loads(pickle.dumps(replay())))
    assert count == 0
    xr.testing.assert_identical(again, first)
    others = [
        replay(thetas=THETAS + 1),
        replay(ARMS.replace(noise_sd=1.0)),
        replay(ARMS.replace(prior_cov=1.0)),
        replay(logs=LOGS[::-1]),
        replay(logs=[LOGS[0], [([2], [NAN]), LOGS[1][1]]]),
    ]
    assert [played(world)[1] for world in others] == [4] * len(others)
    with pytest.raises(its.InputError, match="do not pair"):
        its.regret_table({"a": first, "b": played(others[0])[0]}, baseline="a")


def test_arms_and_experts_are_matched_by_name():
    bandit, truth = its.Bandit.independent(["a", "b"]), pd.DataFrame({"b": [1, 2], "a": [0, -1]})
    ana, ben = (its.Demonstrations(["a"], name=name) for name in ("ana", "ben"))
    for thetas in (truth, [row for _, row in truth.iterrows()]):
        world = its.Replay(bandit, thetas, [[ana, ben], [ben, ana]])
        assert world.thetas.tolist() == [[0, 1], [-1, 2]]
        assert world.demos == ((ana, ben), (ana, ben))


def test_a_truth_in_the_wrong_units_warns():
    with pytest.warns(its.InferenceWarning, match="contradict the prior"):
        replay(thetas=THETAS + 100)
    with pytest.warns(its.InferenceWarning, match="look like click rates"):
        replay(ARMS.replace(reward="bernoulli"), [[0.02, 0.05, 0.1]], [[([0], [1])]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replay(its.Bandit.contextual(3)), "a contextual bandit needs features="),
        (lambda: replay(ARMS.replace(noise_sd=dist.HalfNormal())), "noise_sd must be a number"),
        (lambda: replay(thetas=THETAS[0]), "a row of 3 for each episode"),
        (lambda: replay(logs=LOGS[:1]), r"each row of thetas \(2\)"),
        (lambda: replay(logs=[LOGS[0], [([3], [0])]]), "episode 1: .*unknown arm 3"),
        (lambda: replay(logs=[LOGS[0], []]), "episode 1: there is no log"),
        (lambda: replay(logs=[LOGS[0], LOGS[1][:1]]), "episode 1 has 1 logs"),
        (
            lambda: its.Replay(ARMS, THETAS, [demos()[0], demos(expert=its.Expert())[1]]),
            "episodes 0 and 1 differ",
        ),
        (
            lambda: its.Replay(its.Bandit.contextual(3), THETAS[:1], [its.Demonstrations([])]),
            "no decision to face",
        ),
        (lambda: its.simulate(replay(), num_runs=3), "multiple of the replay's 2 episodes"),
        (lambda: its.sweep(replay(), num_runs=3), "multiple of the replay's 2 episodes"),
        (lambda: its.sweep(replay(), over={"beta": [1]}), "cannot sweep 'beta'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(its.InputError, match=message):
        make()


@pytest.mark.slow
def test_a_learner_faces_the_offers_and_contexts_that_the_experts_did():
    """Before its first pull it knows only the choices, which the reference weighs by hand."""
    rng, theta = np.random.default_rng(0), np.array([1.0, -0.5])
    features, chosen = rng.normal(size=(3, 3, 2)), np.array([0, 2, 1])
    offered = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]], bool)
    expert = its.Expert(beta=2.0, lam=math.inf)
    log = its.Demonstrations(chosen, features=features, available=offered, expert=expert)
    world = its.Replay(its.Bandit.contextual(2), [theta], [log], horizon=1)
    regret = its.simulate(world, method="exact", num_runs=3000).regret.values.ravel()

    values = np.where(
        offered, np.einsum("nkd,sd->snk", features, rng.normal(size=(200_000, 2))), -np.inf
    )
    weights = np.exp(log_softmax(2 * values, 2)[:, np.arange(3), chosen].sum(1))
    true = np.where(offered, features @ theta, -np.inf)
    gaps = (true.max(1) - true[np.arange(3), values.argmax(2)]).mean(1)
    error = regret.std() / math.sqrt(len(regret))
    assert abs(regret.mean() - np.average(gaps, weights=weights)) < cases.MAX_Z * error


@pytest.mark.slow
def test_an_arm_that_the_experts_were_never_offered_is_never_played():
    log = its.Demonstrations([0, 2], available=[[1, 0, 1]] * 2, expert=EXPERT)
    world = its.Replay(ARMS, THETAS[:1], [log], horizon=30)
    result = its.simulate(world, method="partial", num_runs=20, record=["arm"])
    assert set(result.arm.values.ravel()) == {0, 2}
    np.testing.assert_array_equal(result.regret, (result.arm == 0).cumsum("step"))
