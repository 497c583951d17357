"""A log's curves, pairs and remainders, and the scales of its tasks."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import ppl_its as its
from ppl_its.io.encoding import Encoding
from ppl_its.posterior.medians import fix_at_medians
from ppl_its.problem import limits
from ppl_its.runtime.compiling import float64

from cases import LOGS, MAX_Z, jit_once


def doses():
    return its.read_log(LOGS / "dose_peak.csv", arms=LOGS / "dose_arms.csv")


def customers(rows=300, arms=3, seed=0):
    rng = np.random.default_rng(seed)
    columns = {"age": rng.uniform(18, 80, rows), "income": rng.lognormal(10, 1, rows)}
    columns["region"] = rng.choice([*"nsw"], rows)
    return pd.DataFrame(columns).assign(arm=np.arange(rows) % arms, reward=rng.normal(size=rows))


def read(table):
    return its.read_log(table, context=["age", "income", "region"])


def test_the_lines_come_first_and_stay_as_they_are():
    log = read(customers())
    bent, lines = log.bandit(), log.bandit(curves=False)
    assert bent.block_names == (
        *("curve(age)", "curve(income)"),
        *("age × income", "age × region", "income × region"),
    )
    assert lines.blocks is None and log.bandit(prior_sd=1.0).dim == lines.dim == bent.num_plain
    assert log.bandit(prior_sd=1.0, curves=True).dim == bent.dim
    assert bent.feature_names[: lines.dim] == lines.feature_names
    np.testing.assert_array_equal(bent.prior_cov[: lines.dim, : lines.dim], lines.prior_cov)
    with pytest.raises(its.InputError, match="True or False"):
        log.bandit(curves="no")


def test_rows_decisions_and_pulls_get_the_same_features():
    table = customers()
    log = read(table)
    bandit = log.bandit()
    features = bandit.encoding.encode(table).features
    np.testing.assert_allclose(bandit.expanded(log.demos()[0].features), features)
    pulls = log.history().in_order(bandit, "history").features
    np.testing.assert_allclose(pulls, features[range(len(table)), table.arm])
    stored = Encoding.from_data(json.loads(json.dumps(bandit.encoding.to_data())))
    np.testing.assert_array_equal(stored.encode(table).features, features)


def test_a_curve_has_no_straight_part_and_no_units():
    table = customers()

    def curve(table):
        bandit = read(table).bandit()
        is_own = np.array(bandit.blocks) == "curve(income)"
        return bandit.encoding.encode(table).features[:, :, is_own].sum(1)[:, ::3]

    terms = curve(table)
    assert terms.var(0).sum() == pytest.approx(1)
    np.testing.assert_allclose(terms.T @ np.c_[table.income / 1e4, np.ones(300)], 0, atol=1e-7)
    np.testing.assert_allclose(curve(table.assign(income=table.income / 1e9 + 7)), terms, atol=1e-5)


@pytest.mark.parametrize("shape", [np.square, np.sqrt, lambda x: np.tanh(3 * (x - 2))])
def test_the_curves_terms_can_draw_the_usual_shapes(shape):
    x = np.linspace(0.5, 4, 60)
    table = pd.DataFrame({"arm": range(60), "reward": shape(x)})
    bandit = its.read_log(table, arms=table[["arm"]].assign(dose=x)).bandit()
    design = bandit.actions[:, np.array(bandit.blocks) != "remainder"]
    missed = shape(x) - design @ np.linalg.lstsq(design, shape(x), rcond=None)[0]
    assert missed.std() < 0.05 * shape(x).std()


def test_pairs_go_first_with_a_note_and_no_log_passes_a_limit():
    log = read(customers(arms=12))
    assert log.bandit().block_names == ("curve(age)", "curve(income)")
    assert "left out: 'age × income'" in " ".join(log.assumptions())
    table = customers(rows=20, arms=20)
    crowded = its.read_log(table, context=["age", "income"], arms=range(600))
    assert crowded.bandit().dim == crowded.bandit(curves=False).dim > limits.MAX_DIM - 600


def test_among_many_arms_those_with_rewards_keep_their_own_remainders():
    arms = pd.DataFrame({"arm": range(500), "size": np.sqrt(range(500))})
    table = pd.DataFrame({"arm": [*range(0, 500, 5)] * 2, "reward": np.sin(range(200))})
    bandit = its.read_log(table, arms=arms).bandit()
    remainders = bandit.actions[:, np.array(bandit.blocks) == "remainder"]
    sharers = remainders @ remainders.sum(0)
    assert (remainders.sum(1) == 1).all()
    assert (sharers[::5] == 1).all() and np.median(sharers) > 1


@pytest.mark.parametrize("experts", [20, 50])
def test_where_a_crowd_leaves_little_room_the_pairs_go_before_the_remainders(experts):
    levels = {"base": "abcd", "ligand": "abcdefghijkl", "solvent": "abcd", "stirring": "abc"}
    arms = pd.MultiIndex.from_product(map(list, levels.values()), names=levels)
    arms = arms.to_frame(index=False).assign(arm=range(576))
    rows = np.arange(1000)
    table = pd.DataFrame({"arm": rows % 500, "expert": rows % experts, "reward": np.sin(rows)})
    bandit = its.read_log(table, arms=arms, features=list(levels)).bandit()
    assert bandit.block_names == (*map(" × ".join, combinations(levels, 2)), "remainder")
    assert experts * bandit.dim**2 <= 1_000_000


@pytest.mark.parametrize(("count", "least"), [(60, 1e-4), (400, 0.2)], ids=["own", "shared"])
def test_a_few_exact_repeats_cannot_drive_the_noise_to_nothing(count, least):
    rng = np.random.default_rng(0)
    arms = pd.DataFrame({"arm": range(count), "dose": rng.random(count)})
    tried = np.r_[:50, :3]
    table = pd.DataFrame({"arm": tried, "reward": rng.normal(size=count)[tried]})
    noise = its.read_log(table, arms=arms, features="dose").bandit().noise_sd
    assert 0.95 * least < noise.support.lower_bound / table.reward.std() <= 0.25

    table.loc[52, "reward"] += 0.1
    noise = its.read_log(table, arms=arms, features="dose").bandit().noise_sd
    assert noise.support.lower_bound == 0


def test_blocks_are_checked():
    with pytest.raises(its.InputError, match="for each of θ's 2 entries"):
        its.Bandit(np.eye(2), blocks=["a"])
    with pytest.raises(its.InputError, match="ties entries of different blocks"):
        its.Bandit(np.eye(2), blocks=["a", None], prior_cov=[[1, 0.5], [0.5, 1]])


@pytest.mark.slow
def test_a_love_of_the_middle_does_not_drown_what_choices_say_of_another_column():
    arms = pd.MultiIndex.from_product([[1.0, 2.0, 3.0], list("abcd")], names=["dose", "brand"])
    arms = arms.to_frame(index=False).assign(arm=range(12))
    table = pd.DataFrame({"arm": np.tile([4, 5, 4, 6, 4], 6), "expert": np.repeat(range(6), 5)})
    log = its.read_log(table, arms=arms, features=["dose", "brand"], order_column="")
    post = its.fit(log.bandit(), log.demos())
    assert post.samples["block_scale"].max() < 1
    means = post.summary()["mean"].to_numpy().reshape(3, 4)
    assert (means.argmax(0) == 1).all() and (means.argmax(1) == 0).all()


@pytest.mark.slow
@float64
def test_a_bend_that_only_the_choices_show_still_centres_the_frame_on_a_large_scale():
    arms = pd.MultiIndex.from_product([[1.0, 2.0, 3.0], list("abcd")], names=["dose", "brand"])
    arms = arms.to_frame(index=False).assign(arm=range(12))
    rng = np.random.default_rng(0)
    centre = jit_once(lambda x: x.frame().sample(np.zeros(x.frame().size), x)["block_scale"][0])

    def scale_of_the_curve(liking):
        arm = rng.gumbel(np.repeat([0, liking, 0], 4), size=(1200, 12)).argmax(1)
        table = pd.DataFrame({"arm": arm, "expert": np.arange(1200) % 6})
        table["reward"] = rng.normal(arm % 4)
        log = its.read_log(table, arms=arms, features=["dose", "brand"], order_column="")
        return centre(its.evidence(log.bandit(), log.demos()))

    # Most of the prior's mass lies near 0.02.
    assert scale_of_the_curve(0) < 0.05 and scale_of_the_curve(2) > 0.1


@pytest.mark.slow
def test_the_peak_of_the_doses_is_found_on_the_rewards_alone():
    log = doses()
    post = its.fit(log.bandit(), history=log.history())
    truth = 10 - (np.arange(1, 9) - 5) ** 2 / 2
    table = post.summary()
    assert table.prob_best.idxmax() == "d5" and table.sd.max() < 0.2
    assert (np.abs(table["mean"] - truth) < MAX_Z * table.sd).all()
    slope = post.coefficients().loc["dose"]
    assert list(post.coefficients().index) == ["(intercept)", "dose"]
    assert abs(slope["mean"] - np.polyfit(range(8), truth, 1)[0]) < MAX_Z * slope.sd
    assert len(post.coefficients(bends=True)) == post.theta.shape[-1]

    bandit, _, notes = fix_at_medians(log.bandit(), history=log.history())
    fixed = its.fit(bandit, history=log.history(), sampler="bootstrap").summary()
    assert "block_scale, arm_noise" in notes[0]
    assert (np.abs(fixed["mean"] - table["mean"]) < table.sd / 2).all()


@pytest.mark.slow
def test_an_effect_that_is_u_shaped_in_age_picks_the_right_offer():
    log = its.read_log(LOGS / "age_bend.csv", context="age")
    table = its.fit(log.bandit(), history=log.history()).summary(**log.options({"age": 49}))
    assert table.prob_best["old"] > 0.95
    assert abs(table["mean"]["new"] + 0.4) < MAX_Z * table.sd["new"]
    assert table.sd.max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 10])
def test_large_and_small_stores_each_get_intervals_of_their_own_scale(factor):
    table = pd.read_csv(LOGS / "store_sizes.csv")
    table.loc[table.truth > 50, ["reward", "truth"]] *= factor
    log = its.read_log(table.drop(columns="truth"), task_column="store")
    found = its.fit(log.bandit(), history=log.history()).summary()
    truth = table.groupby(["store", "arm"]).truth.first().reindex(found.index)
    for among, noise in ((truth < 50, 1), (truth > 50, 10 * factor)):
        covered = ((found.low < truth) & (truth < found.high))[among]
        assert covered.mean() > 0.9 - 3 * np.sqrt(0.09 / len(covered))
        assert 0.6 < found.sd[among].mean() / (noise / np.sqrt(15)) < 1.1
