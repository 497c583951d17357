import math

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_its as its
from ppl_its.problem import Problem, serialising
from ppl_its.problem.options import decision

NAMED = its.Bandit.independent(["a", "b", "c"])
CLICKS = its.Bandit.independent(2, reward="bernoulli")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: its.Bandit([1.0, 2.0]), "Bandit.independent"),
        (lambda: its.Bandit([[1.0, math.nan]]), r"actions\[0, 1\] is nan"),
        (lambda: its.Bandit.independent(0), "at least 1"),
        (lambda: its.Bandit.independent(10**9), "past the limit"),
        (lambda: its.Bandit.independent(["a", "a"]), "'a' twice"),
        (lambda: its.Bandit.independent("abc"), "list of names"),
        (lambda: its.Bandit.independent(2, prior_cov=[[1, 2], [2, 1]]), "definite: row 1"),
        (lambda: its.Bandit.independent(2, prior_cov=[[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda: its.Bandit.independent(2, prior_cov=[1, -1]), "variance 1 is -1"),
        (lambda: its.Bandit.independent(2, prior_mean=[1, 2, 3]), "one number or 2"),
        (lambda: its.Bandit.independent(2, noise_sd=0), "above 0"),
        (lambda: its.Bandit.independent(2, noise_sd=dist.Normal()), "positive numbers"),
        (lambda: its.Bandit.independent(2, reward="clicks"), "'bernoulli'"),
        (lambda: its.Expert(lam=-1), "at least 0"),
        (lambda: its.Expert(beta=math.inf), "finite"),
        (lambda: its.Expert(beta="map"), "'mle'"),
        (lambda: its.Expert(lam=dist.Poisson(3.0)), "continuous"),
        (lambda: its.Expert(trust=1), "between 0 and 1"),
        (lambda: its.Expert(lam=3, trust=0.5), "not both"),
        (lambda: its.Demonstrations([0, 1], [1.0]), "each of the 2 decisions"),
        (lambda: its.Demonstrations([0, 1], [1.0, math.inf]), r"rewards\[1\] is inf"),
        (lambda: its.Demonstrations([0], ["good"]), "numbers"),
        (lambda: Problem.of(NAMED, its.Demonstrations(["a", "z"])), "row 1: unknown arm 'z'"),
        (lambda: Problem.of(NAMED, its.Demonstrations([0])), "unknown arm 0"),
        (lambda: Problem.of(CLICKS, its.Demonstrations([-1])), "from 0 to 1"),
        (lambda: Problem.of(CLICKS, its.Demonstrations([0.5])), "unknown arm 0.5"),
        (lambda: Problem.of(CLICKS, its.Demonstrations([0, 1], [1, 2])), "row 1: a click"),
        (lambda: Problem.of(NAMED, its.History(["a"], [1])), "history="),
        (lambda: Problem.of(its.Bandit.contextual(2), its.Demonstrations([0])), "features="),
        (
            lambda: Problem.of(NAMED, its.Demonstrations(["b"], available=[[True, False, True]])),
            "row 0: the chosen arm 'b' was not on offer",
        ),
        (lambda: Problem.of(NAMED, [its.Demonstrations(["a"], name="x")] * 2), "'x' twice"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(its.InputError, match=message):
        make()


def test_pandas_columns_with_missing_rewards_are_read_by_position():
    frame = pd.DataFrame(
        {"arm": pd.Categorical(["c", "a", "c"]), "reward": pd.array([1, None, 3], "Int64")},
        index=[7, 3, 5],
    )
    problem = Problem.of(NAMED, its.Demonstrations(frame.arm, frame.reward))
    assert problem.chosen[0].tolist() == [2, 0, 2]
    assert (problem.rows.arms.tolist(), problem.rows.rewards.tolist()) == ([2, 2], [1, 3])


def test_numbers_as_names_are_names_and_not_indices():
    problem = Problem.of(its.Bandit.independent([2, 0, 1]), its.Demonstrations(np.array([0, 2])))
    assert problem.chosen[0].tolist() == [1, 0]


def test_later_changes_to_the_callers_arrays_do_not_reach_the_problem():
    rewards = np.array([1.0, 2.0])
    demos = its.Demonstrations(["a", "b"], rewards)
    rewards[0] = 99
    assert demos.rewards[0] == 1


def test_per_arm_features_give_each_arm_its_own_block():
    features = its.per_arm_features([[5.0, 7.0]], 2)
    assert features.tolist() == [[[1, 5, 7, 0, 0, 0], [0, 0, 0, 1, 5, 7]]]
    assert its.per_arm_features([5.0], 2, intercept=False).tolist() == [[5, 0], [0, 5]]


@pytest.mark.parametrize(
    "prior",
    [
        dist.LogNormal(0.3, 2.0),
        dist.HalfCauchy(0.1),
        dist.InverseGamma(2.0, 3.0),
        dist.Uniform(0.1, 4.0),
        dist.TruncatedNormal(1.0, 2.0, low=0.0),
    ],
)
def test_a_prior_survives_encoding(prior):
    again = serialising.decode(serialising.encode(prior))
    assert type(again) is type(prior)
    assert again.log_prob(0.7) == pytest.approx(prior.log_prob(0.7))


def test_only_listed_families_are_built_from_data():
    with pytest.raises(its.InputError, match="not a known family"):
        serialising.decode({"family": "Delta", "v": 1.0})


def test_a_bandits_pandas_arguments_are_read_by_their_labels():
    cov = pd.DataFrame([[4.0, 0.5], [0.5, 1.0]], ["b", "a"], ["b", "a"])
    prior = {"prior_mean": pd.Series({"b": 5.0, "a": 0.0}), "prior_cov": cov}
    actions = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], [2, 1], ["b", "a"])
    linear = its.Bandit(actions, names=["1", "2"], feature_names=["a", "b"], **prior)
    assert linear.actions.tolist() == [[4, 3], [2, 1]]
    for bandit in (
        linear,
        its.Bandit.independent(["a", "b"], **prior),
        its.Bandit.contextual(2, feature_names=["a", "b"], **prior),
    ):
        assert bandit.prior_mean.tolist() == [0, 5]
        assert bandit.prior_cov.tolist() == [[1, 0.5], [0.5, 4]]
    numbered = pd.Series([5.0, 0.0])
    assert its.Bandit.independent(["b", "a"], prior_mean=numbered).prior_mean.tolist() == [5, 0]
    assert its.Bandit.independent([1, 0], prior_mean=numbered).prior_mean.tolist() == [0, 5]
    with pytest.raises(its.InputError, match="prior_mean is read by its labels, which include 'd'"):
        NAMED.replace(prior_mean=pd.Series({"a": 0.0, "b": 1.0, "d": 2.0}))


def test_offers_and_features_are_read_by_their_labels():
    offers = pd.DataFrame({"c": [True], "a": [True], "b": [False]})
    (log,) = Problem.of(NAMED, its.Demonstrations(["c"], available=offers)).demos
    assert log.available.tolist() == [[True, False, True]]
    bandit = its.Bandit.contextual(2, names=["a", "b", "c"], feature_names=["x", "y"])
    table = pd.DataFrame({"y": [1.0, 2.0, 3.0], "x": [4.0, 5.0, 6.0]}, ["c", "a", "b"])
    options, offered = decision(bandit, table, offers.iloc[0])
    assert (options.tolist(), offered.tolist()) == ([[5, 2], [0, 0], [4, 1]], [True, False, True])
    history = its.History(["c"], [1.0], features=table.loc[["c"]])
    assert Problem.of(bandit, None, history).rows.features.tolist() == [[4, 1]]
