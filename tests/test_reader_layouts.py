"""Options, features and contexts, and the default model's freedom from units and order."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax

from ppl_its.errors import InputError
from ppl_its.io import read_log
from ppl_its.problem import Expert, Problem

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=15)
LONG = pd.DataFrame(
    [
        (1, "a10", 0, 4.0, 30, None),
        (1, "a2", 1, 2.0, 30, 5.0),
        (1, "b", 0, 3.0, 30, None),
        (2, "b", 1, 1.0, 50, 7.0),
        (2, "a2", 0, 5.0, 50, None),
    ],
    columns=["decision", "arm", "chosen", "price", "age", "reward"],
)
WIDE = pd.DataFrame(
    {
        "arm": ["a2", "b"],
        "reward": [5.0, 7.0],
        "available": ["b | a2|a10", ["a2", "b"]],
        "price_a2": [2, 5],
        "price.a10": [4, None],
        "b price": [3, 1],
        "age": [30, 50],
    }
)
BOTH = {"features": "price", "context": ["age"]}


def changed(column, values):
    return LONG.assign(**{column: values})


def test_absent_options_are_unavailable():
    log = read_log(LONG)
    (demos,) = log.demos()
    assert log.arms == ("a2", "a10", "b") and log.bandit().is_independent
    assert demos.available.tolist() == [[True, True, True], [True, False, True]]
    assert (demos.arms.tolist(), demos.rewards.tolist()) == (["a2", "b"], [5, 7])
    assert "'price', 'age'" in " ".join(log.notes)


@pytest.mark.parametrize(
    "table",
    [
        LONG,
        WIDE,
        changed("chosen", ["a2", "a2", "a2", "b", "b"]),
        changed("chosen", ["", "x", "", "Yes", None]),
        pd.concat(
            [
                LONG.assign(available=1),
                pd.DataFrame([{"decision": 2, "arm": "a10", "available": 0}]),
            ]
        ),
    ],
)
def test_every_layout_gives_the_same_features(table):
    log = read_log(table, **BOTH)
    assert log.bandit(curves=False).feature_names == (
        *("constant[a2]", "constant[a10]", "constant[b]", "price"),
        *("age[a2]", "age[a10]", "age[b]"),
    )
    assert log.demos()[0].features.tolist() == [
        [[1, 0, 0, -1, -10, 0, 0], [0, 1, 0, 1, 0, -10, 0], [0, 0, 1, 0, 0, 0, -10]],
        [[1, 0, 0, 2, 10, 0, 0], [0, 0, 0, 0, 0, 0, 0], [0, 0, 1, -2, 0, 0, 10]],
    ]
    assert np.diag(log.bandit(prior_mean=0, curves=False).prior_cov) == pytest.approx(
        np.array([1, 1, 1, 1 / 2, 2 / 100, 2 / 100, 2 / 100]) / 3
    )
    assert len(Problem.of(log.bandit(), log.demos(), log.history()).rows.arms) == 4


@pytest.mark.parametrize(
    ("table", "new", "pulls"),
    [
        (LONG, {"arm": ["b", "a2"], "price": [1, 5], "age": 50}, LONG[3:]),
        (WIDE, WIDE.iloc[1].drop(["arm", "reward"]), WIDE[1:]),
    ],
)
def test_new_decisions_and_pulls_are_encoded_as_the_log_is(table, new, pulls):
    log = read_log(table, **BOTH)
    (demos,), options = log.demos(), log.options(new)
    np.testing.assert_array_equal(options["features"], demos.features[1])
    np.testing.assert_array_equal(options["available"], demos.available[1])
    np.testing.assert_array_equal(log.history(pulls).features, demos.features[1:, 2])


def test_availability_may_have_a_column_for_each_arm():
    table = WIDE.drop(columns="available").assign(a2_av=1, a10_av=[1, 0], b_av="yes")
    log = read_log(table, arms=["a2", "a10", "b"], available_column="av", **BOTH)
    assert log.demos()[0].available.tolist() == [[True, True, True], [True, False, True]]
    assert log.options(table[1:])["available"].tolist() == [True, False, True]


def test_each_expert_may_number_their_own_decisions():
    log = read_log(pd.concat([LONG.assign(expert="z"), LONG[:3].assign(expert="y")]))
    demos = log.demos({"z": Expert(beta=2.0)})
    assert [(d.name, len(d), d.expert.beta) for d in demos] == [("y", 1, None), ("z", 2, 2.0)]


def test_a_table_of_arms_gives_order_and_features():
    arms = pd.DataFrame({"arm": ["c", "b", "a"], "size": [1, 2, 6], "one": 1, "text": "?"})
    table = pd.DataFrame({"arm": ["a", "b"], "reward": [2, 4]})
    with pytest.raises(InputError, match=r"row 0: 'text'.*`features`"):
        read_log(table, arms=arms)
    log = read_log(table, arms=arms, features="size,one")
    bandit = log.bandit(curves=False)
    assert bandit.names == ("c", "b", "a") and bandit.feature_names == ("(intercept)", "size")
    assert bandit.actions.tolist() == [[1, -2], [1, -1], [1, 3]]
    assert bandit.prior_mean.tolist() == [3, 0] and "'one' never varies" in " ".join(log.notes)
    assert read_log(table, arms=arms, features="").bandit().is_independent
    assert read_log(table[["arm"]], arms=arms, features="size").bandit(curves=False).dim == 1
    assert read_log(table, arms=arms, features="size", constants=True).bandit(curves=False).dim == 4


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (changed("chosen", [1, 1, 0, 1, 0]), {}, r"row 1: decision '1' .* already \(row 0\)"),
        (changed("chosen", [0, 1, 0, 0, 0]), {}, "row 3: decision '2' has no chosen row"),
        (changed("chosen", [0, 2, 0, 1, 0]), {}, "row 1: 'chosen' is '2'"),
        (changed("available", [1, 1, 1, 0, 1]), {}, "row 3: the chosen arm 'b' was not on offer"),
        (WIDE.assign(available=["a2", "a2;a10"]), {}, "row 1: the chosen arm 'b' was not on"),
        (WIDE.assign(available=["a2", None]), {}, "row 1: the chosen arm 'b' was not on"),
        (WIDE, {"arms": ["a2", "b"]}, "row 0: unknown arm 'a10'"),
        (changed("arm", list("abacd")), {}, "row 2: 'a' is in this decision twice"),
        (changed("price", [1, 2, None, 4, 5]), BOTH, "row 2: 'price' has no value"),
        (LONG, {"context": "price"}, "row 1: 'price' changes within a decision"),
        (LONG, {"features": "cost"}, "no column 'cost' for `features`"),
        (LONG, {"available_column": "av"}, "no column 'av'"),
        (WIDE, {"available_column": "av"}, "'av_a2'"),
        (WIDE, {"features": "age"}, "`context`"),
        (LONG.drop(columns="decision"), {}, "`decision_column`.*`layout='wide'`"),
        (LONG.drop(columns="chosen"), {}, "`chosen_column`.*`layout='wide'`"),
        (LONG, {"arms": ["b", "b "]}, "twice"),
        (LONG, {"arm_column": "arm", "expert_column": "arm"}, "two purposes"),
        (
            pd.DataFrame({"arm": range(2001), "x": range(2001)}),
            {"context": ["x"]},
            "past the limit",
        ),
        (pd.DataFrame({"arm": range(500), "x": range(500)}), {"context": "x"}, "past the limit"),
    ],
)
def test_refusals_say_where(table, options, message):
    with pytest.raises(InputError, match=message):
        read_log(table, **options)


def test_the_default_priors():
    def log(*rewards):
        return read_log(pd.DataFrame({"arm": np.arange(len(rewards)) % 2, "reward": rewards}))

    bandit = log(2, 6, 10, None).bandit()
    priors = bandit.prior_mean, bandit.prior_scale, bandit.noise_sd
    assert [(p.loc, p.scale) for p in priors] == [(6, 8), (np.log(4), 1), (np.log(2), 1.5)]
    fixed = {"noise_sd": 3, "prior_mean": 0, "prior_sd": 2}
    bandit = log(2, 6).bandit(**fixed)
    assert (bandit.noise_sd, bandit.prior_mean[0], bandit.prior_scale) == (3, 0, 2)
    assert "inferred" not in " ".join(log(2, 6).assumptions(**fixed))
    assert log(1, 0, 0, 0).bandit().prior_mean.loc == pytest.approx(np.log(0.3 / 0.7))
    assert log(8, 8).bandit().noise_sd.low == log(8).bandit().noise_sd.low == 4
    bandit = log(None).bandit()
    assert (bandit.noise_sd, bandit.prior_mean[0], bandit.prior_scale) == (1, 0, 1)
    assert "arbitrary scale" in log(None).assumptions()[0]
    with pytest.raises(InputError, match=r"reward.{1,2}gaussian"):
        log(0, 1).bandit(noise_sd=1)
    with pytest.raises(InputError, match=r"prior.sd.* must be above 0"):
        log(2, 6).bandit(prior_sd=0)


def implied(log):
    """The prior mean and covariance of every option's value, and the noise, at median scales."""
    bandit = log.bandit()
    options = bandit.expanded(np.concatenate([demos.features for demos in log.demos()]))
    options = options.reshape(-1, bandit.dim)
    cov = np.exp(2 * bandit.prior_scale.loc) * options @ bandit.prior_cov @ options.T
    return options @ bandit.prior_mean, cov, np.exp(bandit.noise_sd.loc)


@SEEDED
@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-100, 100), st.booleans(), st.randoms())
def test_units_and_row_order_do_not_change_the_model(
    power, feature_power, shift, constants, random
):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "expert": np.repeat(list("pqrs"), 3),
            "decision": 1,
            "arm": list("abc") * 4,
            "chosen": np.eye(3)[[0, 2, 1, 0]].ravel(),
            "age": rng.normal(size=4).repeat(3),
            "price": rng.normal(size=12),
            "reward": rng.normal(size=12),
        }
    )
    scale, unit = 10**power, 10**feature_power
    other = table.assign(
        reward=scale * (table.reward + shift),
        price=unit * (table.price - shift),
        age=(table.age + shift) / unit,
    ).iloc[random.sample(range(12), 12)]
    (mean, cov, noise), found = (
        implied(read_log(t, constants=constants, **BOTH)) for t in (table, other)
    )
    np.testing.assert_allclose(found[0] / scale - shift, mean, atol=1e-9)
    np.testing.assert_allclose(found[1] / scale**2, cov, atol=1e-9)
    assert found[2] / scale == pytest.approx(noise)


def test_the_mode_choice_file_gives_greenes_coefficients():
    path = Path(__file__).parents[2] / "shared" / "data" / "modechoice.csv"
    if not path.exists():
        pytest.skip("the mode choice data are not beside the repository")
    log = read_log(
        path, decision_column="individual", arm_column="mode", features="gc,ttme", context="hinc"
    )
    (demos,) = log.demos()
    # Greene has no constant for the car, and income only for air.
    features, chosen = demos.features[..., [0, 1, 2, 4, 5, 6]], demos.arms.astype(int) - 1
    fit = minimize(
        lambda theta: -log_softmax(features @ theta, 1)[np.arange(210), chosen].sum(), np.zeros(6)
    )
    assert fit.fun == pytest.approx(199.128, abs=1e-3)
    assert fit.x[3:] == pytest.approx([-0.015501, -0.096125, 0.013287], abs=1e-5)
