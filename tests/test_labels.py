"""Whatever has labels is matched by label, and a label that matches nothing is refused."""

import numpy as np
import pandas as pd
import pytest

from ppl_its.errors import InputError
from ppl_its.problem import Bandit, Demonstrations, Expert, History, Problem
from ppl_its.problem.aligning import aligned
from ppl_its.problem.options import decision

NAMED = Bandit.independent(["a", "b", "c"])
CONTEXTUAL = Bandit.contextual(2, names=["a", "b"], feature_names=["x", "y"])


@pytest.mark.parametrize("arms", [[1, 2, 3], ["1", "2", "3"]])
@pytest.mark.parametrize(
    "means",
    [
        pd.Series({3: 30, 2: 20, 1: 10}),
        pd.Series([30, 20, 10], pd.RangeIndex(3, 0, -1)),
        pd.Series({3.0: 30, 1.0: 10, 2.0: 20}),
        {3: 30, "2": 20, 1: 10},
    ],
)
def test_keys_that_look_like_a_range_are_labels(arms, means):
    assert Bandit.independent(arms, prior_mean=means).prior_mean.tolist() == [10, 20, 30]


def test_a_policys_columns_are_labels():
    policy = pd.DataFrame([[1.0, 0.0]], columns=pd.RangeIndex(10, 1, -8))
    assert aligned(policy, "policy", None, ("2", "10")).to_numpy().tolist() == [[0, 1]]


def test_arms_without_names_have_their_indices_as_labels():
    means = pd.Series({2: 30, 1: 20, 0: 10})
    assert Bandit.independent(3, prior_mean=means).prior_mean.tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("arms", "means", "message"),
    [
        (["a", "b"], pd.Series({"x": 1, "y": 2}), "include 'x', which is not among 'a', 'b'"),
        (["a", "b"], pd.Series({10: 1, 2: 2}), "include '10'"),
        (["a", "b"], {0: 1, 1: 2}, "include '0'"),
        ([1, 2], pd.Series([1, 2]), "include '0'"),
        (2, pd.Series({"a": 1, "b": 2}), "include 'a'"),
        (["a", "b"], {"a": 1}, "lack 'b'"),
        (["a", "b"], pd.Series([1, 2, 3], list("aba")), "repeat"),
    ],
)
def test_labels_that_do_not_match_are_refused(arms, means, message):
    with pytest.raises(InputError, match=f"prior_mean is read by its labels, which {message}"):
        Bandit.independent(arms, prior_mean=means)


def test_the_columns_of_actions_name_the_features():
    actions = pd.DataFrame({"y": [1, 2, 3], "x": [4, 5, 6]})
    bandit = Bandit(actions, prior_mean={"x": 1, "y": 2})
    assert (bandit.feature_names, bandit.prior_mean.tolist()) == (("y", "x"), [2, 1])


@pytest.mark.parametrize("kind", [Demonstrations, History])
def test_rewards_follow_the_labels_of_the_arms(kind):
    arms = pd.Series(list("abc"), [7, 8, 9])
    for rewards in (pd.Series([3, 2, 1], [9, 8, 7]), {9: 3, 7: 1, 8: 2}, pd.Series([1, 2, 3])):
        assert kind(arms, rewards).rewards.tolist() == [1, 2, 3]
    repeated = pd.DataFrame({"arm": list("abc"), "reward": [1, 2, 3]}, [0, 0, 1])
    assert kind(repeated.arm, repeated.reward).rewards.tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="rewards is read by its labels, which include '6'"):
        kind(arms, pd.Series([1, 2, 3], [6, 7, 8]))


def test_what_was_on_offer_is_matched_by_decision_and_by_arm():
    offers = pd.DataFrame({"c": [True, False], "b": [False, True], "a": True}, ["late", "early"])
    demos = Demonstrations(pd.Series({"early": "b", "late": "c"}), available=offers)
    (found,) = Problem.of(NAMED, demos).demos
    assert found.available.tolist() == [[True, True, False], [True, False, True]]
    for offer in ({"c": True, "a": False, "b": True}, {"c": 1, "a": 0, "b": 1}):
        assert decision(NAMED, None, offer)[1].tolist() == [False, True, True]


@pytest.mark.parametrize("kind", ["demos", "history"])
def test_each_decisions_features_are_matched(kind):
    frame = pd.DataFrame({"y": [4, 2], "x": [3, 1]}, ["b", "a"])
    features = [frame, frame.iloc[::-1], frame.to_dict("index")]
    log = {"demos": Demonstrations, "history": History}[kind](
        list("aba"), [0, 1, 0], features=features
    )
    assert Problem.of(CONTEXTUAL, **{kind: log}).rows.features.tolist() == [[1, 2], [3, 4], [1, 2]]


@pytest.mark.parametrize(
    "cov",
    [
        pd.Series({"c": 3, "a": 1, "b": 2}),
        {"c": 3, "a": 1, "b": 2},
        pd.DataFrame(np.diag([3, 1, 2]), list("cab"), list("cab")),
    ],
)
def test_an_experts_belief_cov_is_matched(cov):
    demos = Demonstrations(["a"], expert=Expert(lam=1, belief_cov=cov))
    found = Problem.of(NAMED, demos).experts[0].belief_cov
    assert (found.diagonal() if found.ndim == 2 else found).tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="belief_cov is read by its labels"):
        Problem.of(Bandit.independent(["a", "b", "d"]), demos)
