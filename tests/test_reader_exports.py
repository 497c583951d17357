"""Exports from surveys, labelling tools, experiments and A/B tests are read as they were meant."""

import io
import json
from datetime import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

import ppl_its as its
from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import Encoding, read_log, read_with, write_csv
from ppl_its.problem.problem import read_like

EXPORTS = Path(__file__).parent / "fixtures" / "logs" / "exports"
LABELS = {"arm_column": "choice", "expert_column": "annotator", "task_column": "id"}
TOTALS = {"reward_column": "conversions", "trials_column": "users"}
MAX_Z = 4


def read(text, **options):
    return read_log(pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False), **options)


def choices(log):
    return [log.arms[arm] for arm in log.decisions.chosen]


def means(log):
    return pd.Series(log.decisions.rewards).groupby(choices(log)).mean().to_dict()


def restored(log):
    return Encoding.from_data(json.loads(json.dumps(log.encoding.to_data(), allow_nan=False)))


def rewarded(values, times=5):
    return pd.DataFrame({"reward": list(values) * 2 * times}).assign(arm=lambda x: x.index % 2)


def logit_values(log):
    """The arms' values that make the log's choices most likely, less their mean."""
    data = log.decisions

    def loss(values):
        logits = np.where(data.options.available, values, -np.inf)
        return -log_softmax(logits, 1)[range(len(log)), data.chosen].sum()

    found = minimize(loss, np.zeros(len(log.arms))).x
    return pd.Series(found - found.mean(), log.arms)


# Codes for no answer


def test_a_rating_of_minus_99_stops_the_reader_until_it_is_declared():
    path = EXPORTS / "rating_minus_99.csv"
    with pytest.raises(InputError, match=r"row 2: '-99' under 'reward'.*`missing`"):
        read_log(path)
    for missing in (-99, "-99", [-99.0, "refused"], "refused,-99"):
        log = read_log(path, missing=missing)
        assert sorted(means(log).values()) == pytest.approx([4.22, 5.37], abs=0.005)
        assert len(log) == 300
    later = read_with(restored(log), pd.DataFrame({"arm": log.arms, "reward": [-99, "Refused"]}))
    assert np.isnan(later.decisions.rewards).all()
    assert np.nanmin(read_log(path, missing="").decisions.rewards) == -99


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (range(1, 6), 99),
        (range(11), 999),
        (range(1, 8), -9),
        ([0, 1], -99),
        ([0, 1], 98),
        (range(0, 101, 5), -99),
        (np.linspace(-3, 3, 20), -999),
        (np.linspace(0.2, 3, 20), 9999),
        (np.linspace(40, 120, 20), 999.9),
    ],
)
def test_other_plain_codes_among_rewards(values, code):
    table = rewarded([*values, code])
    with pytest.raises(InputError, match=f"'{code}' under 'reward' looks like a code"):
        read_log(table)
    assert np.nanmax(abs(read_log(table, missing=[code]).decisions.rewards)) == max(values)


def test_a_second_code_must_be_declared_too_unless_the_list_is_closed():
    table = rewarded([1, 2, 3, 4, 5, -98, -99])
    with pytest.raises(InputError, match="'-98'"):
        read_log(table, missing=-99)
    assert np.nanmin(read_log(table, missing=[-99, ""]).decisions.rewards) == -98


@pytest.mark.parametrize("code", [-1, 9])
def test_a_short_code_beside_a_scale_warns(code):
    with pytest.warns(InferenceWarning, match=f"'{code}' under 'reward'.*may be a code"):
        assert code in read_log(rewarded([1, 2, 3, 4, 5, code])).decisions.rewards


@pytest.mark.parametrize(
    "values",
    [
        [-1, 0, 1],
        [-1, 1],
        [-1, 0.5, 2.5, 4],
        range(-9, 10),
        range(1, 10),
        range(1, 100),
        range(-99, 100, 3),
        [0, 99],
        [0, 9, 19, 99],
        [0, 49, 99, 999],
        [1, -99],
        [-1, 0, 99],
    ],
)
def test_real_rewards_may_look_like_codes(values):
    assert set(read_log(rewarded(values)).decisions.rewards) == set(values)


def test_labelling_functions_that_abstain():
    path = EXPORTS / "abstain_minus_one.csv"
    roles = {"arm_column": "label", "expert_column": "lf", "task_column": "item"}
    with pytest.raises(InputError, match="'-1' under 'label' looks like a code"):
        read_log(path, **roles)
    log = read_log(path, missing=-1, **roles)
    assert (log.arms, len(log)) == (("0", "1"), (pd.read_csv(path).label >= 0).sum())
    votes = pd.Series(log.decisions.chosen).groupby(log.decisions.tasks.astype(int)).mean()
    truth = pd.read_csv(path).groupby("item").truth.first()
    assert ((votes > 0.5) == truth).sum() >= 35
    assert read_log(path, arms=[-1, 0, 1], missing=-1, **roles).arms == ("-1", "0", "1")


@pytest.mark.parametrize(
    "names",
    [(1, 2, 3, -99), (1, 2, 3, 99), ("cat", "dog", -1), ("a", "b", "Refused"), ("a", "b", "-")],
)
def test_plain_codes_among_arms(names):
    table = pd.DataFrame({"arm": names * 5})
    with pytest.raises(InputError, match=f"'{names[-1]}' under 'arm' looks like a code"):
        read_log(table)
    assert len(read_log(table, missing=[names[-1]])) == len(table) - 5
    assert len(read_log(table, missing=[])) == len(read_log(table, arms=names)) == len(table)


@pytest.mark.parametrize(
    ("names", "reward"),
    [((-1, 0, 1), 2.5), ((-1, 1), None), (range(-2, 3), None), ((9, 19, 99), None)],
)
def test_real_arms_may_look_like_codes(names, reward):
    table = pd.DataFrame({"arm": [*names] * 5, "gain": reward})
    assert len(read_log(table, reward_column="gain").arms) == len(names)


def test_minus_one_beside_other_labels_only_warns():
    with pytest.warns(InferenceWarning, match="'-1' under 'arm'"):
        assert read_log(pd.DataFrame({"arm": [-1, 0, 1] * 5})).arms == ("0", "1", "-1")


# Averages


def summarised(rows, by):
    return rows.groupby(by).reward.agg(["mean", "std", "sem", "count"]).reset_index()


def baskets(sizes=(40, 25, 1)):
    rng = np.random.default_rng(0)
    arm = np.repeat(list("abc"), sizes)
    return pd.DataFrame({"arm": arm, "reward": rng.normal(20 + (arm == "b"), 3)})


def sums(log):
    """All that a Gaussian likelihood reads of each arm's rewards."""
    data = log.decisions
    return [np.bincount(data.chosen, data.counts * data.rewards**power) for power in range(3)]


@pytest.mark.parametrize("options", [{}, {"sd_column": "std"}, {"sem_column": "sem"}])
def test_averages_give_the_likelihood_and_the_priors_of_their_rows(options):
    rows = read_log(baskets())
    log = read_log(
        summarised(baskets(), "arm"), reward_column="mean", count_column="count", **options
    )
    np.testing.assert_allclose(sums(log), sums(rows))
    assert log.assumptions() == rows.assumptions() and log.experts == ()
    ours, theirs = log.bandit(), rows.bandit()
    for name in ("prior_mean", "prior_scale", "noise_sd"):
        one, other = getattr(ours, name), getattr(theirs, name)
        assert type(one) is type(other)
        assert (one.loc, one.scale) == pytest.approx((other.loc, other.scale))


def test_averages_by_expert_keep_the_choices_and_each_arms_noise():
    rows = baskets((60, 50, 40)).assign(expert=lambda x: x.index % 2)
    rows["reward"] *= np.where(rows.arm == "c", 10, 1)
    table = summarised(rows, ["expert", "arm"])
    log = read_log(table, cost_column="mean", count_column="count")
    assert [demos.size for demos in log.demos()] == [75, 75] and log.costs
    expected = read_log(rows, cost_column="reward").bandit().prior_cov.diagonal()
    assert expected[2] > 50  # The noisy arm's prior is wider.
    assert log.bandit().prior_cov.diagonal() == pytest.approx(expected, rel=0.02)
    np.testing.assert_allclose(sums(read_with(restored(log), table)), sums(log))
    assert len(read_with(restored(log), rows.rename(columns={"reward": "mean"}))) == 150


def test_a_standard_error_is_recognised_beside_its_count():
    roles = {"arm_column": "arm_name", "reward_column": "mean", "count_column": "n"}
    n, total, squares = sums(read_log(EXPORTS / "means_with_sem.csv", **roles))
    assert total / n == pytest.approx([20.1, 20.6, 21.0])
    assert np.sqrt((squares - total**2 / n) / (n - 1) / n) == pytest.approx([0.9] * 3)


@pytest.mark.slow
def test_a_fit_to_averages_is_as_unsure_as_their_standard_errors():
    roles = {"arm_column": "arm_name", "reward_column": "mean", "count_column": "n"}
    log = read_log(EXPORTS / "means_with_sem.csv", **roles)
    post = its.fit(log.bandit(prior_sd=100), log.demos())  # A prior that hardly counts.
    draws = np.random.default_rng(0).normal([20.1, 20.6, 21.0], 0.9, (200_000, 3))
    error = MAX_Z / np.sqrt(1000)  # At least a quarter of the draws are effective.
    assert post.summary().sd.tolist() == pytest.approx([0.9] * 3, rel=error / np.sqrt(2))
    assert post.prob_best == pytest.approx(np.bincount(draws.argmax(1)) / 200_000, abs=error / 2)


MEANS = pd.DataFrame({"arm": ["a", "b"], "mean": [2.5, 3.5], "n": [30, 40], "sd": [1.0, 2.0]})


def test_the_spread_goes_with_its_own_metric():
    table = MEANS.rename(columns={"mean": "avgRevenue", "sd": "revenue_stdev"}).assign(age_sd=9)
    log = read_log(table, reward_column="avgRevenue", count_column="n")
    assert log.encoding.schema.columns["sd"] == "revenue_stdev"


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (MEANS.drop(columns="sd"), {}, "looks like an average.*`sd_column=''`"),
        (MEANS.rename(columns={"sd": "variance"}), {}, "looks like an average"),
        (MEANS.drop(columns="n"), {"count_column": None}, "'sd' is the spread.*`count_column`"),
        (MEANS.assign(sd=[1, None]), {}, "row 1: 'sd' has no value"),
        (MEANS.assign(sd=[1, -2]), {}, "row 1: 'sd' is below 0"),
        (MEANS, {"reward": "poisson"}, "averages are read as Gaussian"),
        (MEANS, {"sd_column": "sd", "sem_column": "sd"}, "not both"),
        (MEANS.assign(metric_name=["sales", "time"]), {}, "'sales', 'time'; keep the rows of one"),
    ],
)
def test_averages_that_would_mislead_are_refused(table, options, message):
    with pytest.raises(InputError, match=message):
        read_log(table, **{"reward_column": "mean", "count_column": "n"} | options)


# Periods


def daily():
    return pd.read_csv(EXPORTS / "daily_totals_shifting_traffic.csv")


def gap_within_days(table):
    """The inverse-variance mean of the days' log odds ratios, and its standard error."""
    sales = table.pivot(index="date", columns="variant", values="conversions")
    rest = table.pivot(index="date", columns="variant", values="users") - sales
    weights = 1 / (1 / sales + 1 / rest).sum(axis=1)
    odds = np.log(sales / rest)
    return np.average(odds.new - odds.control, weights=weights), weights.sum() ** -0.5


def gap_at_the_mode(log):
    """Of the second arm over the first, under the default prior at its median scale."""
    bandit, history = log.bandit(), log.history()
    design = bandit.actions[log.decisions.chosen] if history.features is None else history.features
    precision = np.linalg.inv(np.exp(2 * bandit.prior_scale.loc) * bandit.prior_cov)
    theta = bandit.prior_mean.copy()
    for _ in range(20):
        rates = expit(design @ theta)
        slope = design.T @ (history.counts * (history.rewards - rates))
        bend = design.T * (history.counts * rates * (1 - rates)) @ design + precision
        theta += np.linalg.solve(bend, slope - precision @ (theta - bandit.prior_mean))
    return np.diff(bandit.actions @ theta)[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.assign(date=pd.to_datetime(x.date)),
        lambda x: x.assign(date=x.date.str.replace("-", "").astype(int)),
        lambda x: x.assign(date=x.index // 2).rename(columns={"date": "Day"}),
        lambda x: x.rename(columns={"date": "when"}),
        lambda x: x.assign(week=x.index // 14, launch_date=x.variant.map({"new": "2025-01-01"})),
    ],
)
def test_totals_by_date_compare_the_arms_within_each_day(change):
    log = read_log(change(daily()), **TOTALS)
    gap, error = gap_within_days(daily())
    assert abs(gap_at_the_mode(log) - gap) < error / 2 and gap > 5 * error
    assert log.bandit().actions.tolist() == np.eye(2, 16).tolist()
    assert "14 periods" in " ".join(log.assumptions())


def test_periods_may_be_switched_off_and_a_date_for_each_arm_is_none():
    assert read_log(daily(), period_column="", **TOTALS).bandit().is_independent
    assert read_log(daily().iloc[[0, 3]], **TOTALS).bandit().is_independent
    rows = rewarded([0, 1, 1]).assign(date=lambda x: x.index // 10)
    assert read_log(rows).bandit().is_independent
    assert read_log(rows, period_column="date").bandit().dim == 2 + 3


def test_later_rows_need_no_period_and_a_new_arm_keeps_the_periods_prior():
    log = read_log(daily(), **TOTALS)
    encoding = restored(log)
    assert encoding.encode(pd.DataFrame({"user": [1]})).features is None
    assert read_with(encoding, daily().drop(columns="date")).history().features is None
    np.testing.assert_array_equal(
        read_with(encoding, daily()).history().features, log.history().features
    )
    grown, kept = encoding.with_arm("third")
    cov = grown.bandit(log.bandit()).prior_cov
    np.testing.assert_allclose(cov[np.ix_(kept, kept)], log.bandit().prior_cov)
    journal = encoding.journal(None, [1, 2], ["new", "control"], [0.5, 0.5], [1, 0])
    assert len(read_log(pd.concat([daily(), journal]), **TOTALS)) == len(log) + 2


def test_running_totals_warn():
    table = daily()
    table[["users", "conversions"]] = table.groupby("variant")[["users", "conversions"]].cumsum()
    with pytest.warns(InferenceWarning, match="running totals"):
        read_log(table, **TOTALS)


@pytest.mark.slow
def test_a_fit_an_evaluation_a_report_and_an_agent_crown_the_arm_that_wins_each_day(tmp_path):
    log = read_log(daily(), **TOTALS)
    post = its.write_report(log, tmp_path / "page.html")
    assert post.summary().prob_best["new"] > 0.99 and post.prob_best[1] > 0.99
    assert "most likely to be the best is &#39;new" in (tmp_path / "page.html").read_text()
    gaps = post.theta[..., 1] - post.theta[..., 0]
    gap, error = gap_within_days(daily())
    assert abs(gaps.mean() - gap) < error / 2 and gaps.std() == pytest.approx(error, rel=0.1)
    by_day = daily().groupby("date").users.sum().to_numpy()
    for arm, days in daily().groupby("variant"):
        values = its.evaluate(log, arm, posterior=post).value
        rate = np.average(days.conversions / days.users, weights=by_day)
        assert values["ips"] == pytest.approx(rate) and abs(values["dr"] - rate) < 0.001
    agent = its.Agent.from_log(log, seed=0)
    decided = agent.decide(20)
    assert set(decided.arm) == {"new"}
    agent.observe(decided.decision_id, 0)
    agent.save(tmp_path / "agent")
    assert its.Agent.load(tmp_path / "agent", seed=0).summary().prob_best["new"] > 0.99


def test_arms_in_tasks_get_their_noise_from_within_the_tasks():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"store": np.arange(1200) // 20, "arm": np.arange(1200) % 2})
    values = rng.normal(size=(60, 2))[table.store, table.arm] * np.where(table.arm, 1, 30)
    equal = read_log(table.assign(reward=rng.normal(values)), task_column="store")
    assert equal.bandit().prior_cov.diagonal().tolist() == [1, 1]
    table["reward"] = rng.normal(values, np.where(table.arm, 5, 1))
    # The prior's variance grows by what the ratio of the noises' variances has over 3.
    quiet, noisy = read_log(table, task_column="store").bandit().prior_cov.diagonal()
    assert quiet == 1 and abs(np.log((noisy + 2) / 25)) < 2 * MAX_Z / np.sqrt(540)


# Best and worst, and numbered sides

BLOCKS = {"expert_column": "id", "decision_column": "block", "arm_column": "item"}


def test_best_and_worst_choices():
    path = EXPORTS / "best_worst.csv"
    for option in ("chosen_column", "rank_column"):
        with pytest.raises(InputError, match="`best_worst_column`"):
            read_log(path, **BLOCKS, **{option: "value"})
    table = pd.read_csv(path)
    worded = table.assign(value=table.value.map({1: "Best", -1: "Worst"}))
    for source in (path, worded):
        order = logit_values(read_log(source, best_worst_column="value", **BLOCKS)).sort_values()
        assert (order.index[-1], order.index[0]) == ("battery", "weight")


def test_best_and_worst_choices_recover_the_values_that_made_them():
    rng = np.random.default_rng(0)
    values, count = np.array([1.0, 0.3, -0.3, -1.0]), 3000
    marks = np.zeros((count, 4), int)
    best = (values + rng.gumbel(size=marks.shape)).argmax(1)
    marks[range(count), best] = 1
    marks[
        range(count), np.where(marks, -np.inf, rng.gumbel(-values, size=marks.shape)).argmax(1)
    ] = -1
    table = pd.DataFrame(marks).reset_index(names="decision").melt("decision", var_name="arm")
    found = logit_values(read_log(table, best_worst_column="value"))
    chances = softmax(values)  # The best choices alone are less sure than both.
    assert (abs(found - values) < MAX_Z / np.sqrt(count * chances * (1 - chances))).all()


def test_best_and_worst_with_gaps():
    table = pd.DataFrame({"decision": np.repeat([1, 2, 3], 4), "arm": list("wxyz") * 3})
    table["value"] = [1, 0, -1, None, 0, 0, 0, 0, 0, 0, -1, None]
    log = read_log(table, best_worst_column="value")
    assert choices(log) == list("wxwx")
    offered = ["".join(np.array(log.arms)[row]) for row in log.decisions.options.available]
    assert offered == ["wxy", "xy", "wy", "xy"]
    with pytest.raises(InputError, match="row 0: 'value' is '2'; use 1 for the best"):
        read_log(table.assign(value=2), best_worst_column="value")


def test_numbered_sides():
    path = EXPORTS / "numbered_sides.json"
    table = pd.read_json(path)
    winners = table.generator_1.where(table.preference == 1, table.generator_2).tolist()
    assert choices(read_log(path, chosen_column="preference", layout="pairs")) == winners
    assert choices(read_log(path)) == winners and len(winners) == 40
    named = table.set_axis(["Q5", "Q2", "pick"], axis=1).astype({"pick": float})
    assert choices(read_log(named, side_columns=["Q5", "Q2"], chosen_column="pick")) == winners
    from_zero = table.set_axis(["m0", "m1", "winner"], axis=1).assign(winner=table.preference - 1)
    assert choices(read_log(from_zero, side_columns="m0,m1")) == winners


def test_named_sides_have_features_ties_gaps_and_a_journal():
    table = pd.DataFrame({"first": list("xyzx"), "second": list("yzxz"), "size_1": 1, "size_2": 3})
    table["winner"] = ["second", 1.5, None, -99]
    options = {"side_columns": ["first", "second"], "features": "size", "missing": -99}
    log = read_log(table, **options)
    assert choices(log) == ["y", "y", "z"]
    np.testing.assert_array_equal(
        restored(log).encode(table[:1]).features[0], log.demos()[0].features[0]
    )
    journal = log.encoding.journal(table[:1], [1], ["x"], [0.5], [2.0])
    assert choices(read_log(pd.concat([table, journal]), **options)) == ["y", "y", "z", "x"]
    with pytest.raises(InputError, match="row 0: the winner is '0'; give 'x', 'y', '1', '2'"):
        read_log(table.assign(winner=[0, 1, 0, 1]), **options)
    with pytest.raises(InputError, match="needs two columns"):
        read_log(table, side_columns="first")


# Rows that are no decisions


def test_a_surveys_further_headers(tmp_path):
    path = EXPORTS / "survey_three_headers.csv"
    table = pd.read_csv(path)
    table.drop(index=1).to_excel(tmp_path / "two.xlsx", index=False)
    for source in (path, table, table[["Q1"]], table.assign(wave="May"), tmp_path / "two.xlsx"):
        log = read_log(source, arm_column="Q1")
        assert (log.arms, len(log)) == (("Basic", "Plus", "Pro"), 30)
    assert len(read_log(path, arm_column="Which plan would you pick?")) == 30
    rows = "".join(f"{at},{'ab'[at % 2]}\n" for at in range(6))
    assert read("Respondent ID,Plan\n,Response\n" + rows, arm_column="Plan").arms == ("a", "b")


def test_a_first_row_with_a_fault_is_no_header():
    rows = "a,1\nb,2\na,3\nb,4\n"
    with pytest.raises(InputError, match=r"row 0: 'reward' is 'oops'.*`missing`"):
        read("arm,reward\na,oops\n" + rows)
    assert len(read("arm,reward\nc,NA\n" + rows)) == 5
    assert len(read("arm,reward\nc,refused\n" + rows, missing="refused")) == 5
    with pytest.warns(InferenceWarning, match="1 further header row"):
        assert len(read("arm,reward\nname,EUR\n" + rows)) == 4


def test_rows_that_hold_no_choice():
    roles = {"arm_column": "key_resp.keys", "reward_column": "points"}
    log = read_log(EXPORTS / "lab_task_instruction_rows.csv", expert_column="participant", **roles)
    assert len(log) == 30 and "Skipped 2 rows" in " ".join(log.notes)
    wide = pd.DataFrame({"item": [1, 2], "ann": ["cat", None], "bo": ["dog", "cat"]})
    melted = wide.melt("item", var_name="expert", value_name="arm")
    assert choices(read_log(melted, task_column="item")) == ["cat", "dog", "cat"]
    paid = pd.DataFrame({"arm": ["a", None, None, "b"], "reward": [1, 0, 5, 2]})
    assert len(read_log(paid.drop(index=2))) == len(read_log(paid, missing="")) == 2
    with pytest.raises(InputError, match="row 2: 'arm' is empty beside a reward"):
        read_log(paid)
    with pytest.raises(InputError, match="no rows are left once each row with no answer"):
        read_log(paid, missing=["a", "b", ""])


@pytest.mark.parametrize("chosen", [[0, 1, -99, -99, 1, 0], ["y", "y", None, None, "x", "x"]])
def test_a_decision_that_nobody_answered(chosen):
    table = pd.DataFrame({"decision": [1, 1, 2, 2, 3, 3], "arm": list("xy") * 3, "chosen": chosen})
    assert choices(read_log(table, missing=-99)) == ["y", "x"]


def test_repeated_records():
    path = EXPORTS / "repeated_annotations.csv"
    for source in (
        path,
        *(pd.read_csv(path).drop(columns=x) for x in ("annotation_id", "created_at")),
    ):
        with pytest.warns(InferenceWarning, match="36 repeated records.*`repeats="):
            assert len(read_log(source, **LABELS)) == 36
    assert len(read_log(path, repeats="drop", **LABELS)) == 36
    assert len(read_log(path, repeats="keep", **LABELS)) == 72


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"date": "2024-05-01"},
        {"id": np.arange(60) // 12},
        {"user_id": np.arange(60) % 6},
        {"time": pd.Timestamp("2024-05-01") + pd.to_timedelta(np.arange(60) // 9, "s")},
        {"event_id": np.arange(60)},
    ],
)
def test_decisions_may_really_repeat(columns):
    assert len(read_log(rewarded([0, 0, 1], 10).assign(**columns))) == 60


def test_a_decision_keeps_an_id_that_tells_it_apart():
    table = pd.DataFrame({"id": [1, 1, 2], "arm": list("aba"), "order_id": list("xyz")})
    assert read_log(table).decisions.ids.tolist() == list("xyz")
    assert read_log(table.drop(columns="order_id")).decisions.ids is None
    options = read_log(table.assign(chosen=[0, 1, 1]), decision_column="id")
    assert options.decisions.ids.tolist() == [1, 2]


def test_a_later_table_with_only_some_of_the_tasks_columns_has_no_tasks():
    table = pd.DataFrame({"expert": ["p", "q"], "block": 1, "arm": ["a", "b"]})
    log = read_log(table, task_column=["expert", "block"])
    later = read_with(log.encoding, table.drop(columns="block"))
    assert (log.tasks, later.tasks, later.experts) == (("p/1", "q/1"), (), ("p", "q"))


def test_lists_as_arms():
    path = EXPORTS / "several_labels_in_cell.csv"
    with pytest.raises(InputError, match=r"row 8: .*lists several arms"):
        read_log(path, **LABELS)
    both = [json.dumps({"choices": x}) for x in (["cat", "dog"], ["dog", "cat"])]
    assert read_log(path, missing=both, **LABELS).arms == ("cat", "dog")
    for cell in ("cat|dog", "dog,cat", "cat; dog", "cat,owl", "['cat', 'owl']"):
        with pytest.raises(InputError, match=r"row 2: .*lists several arms"):
            read_log(pd.DataFrame({"arm": ["cat", "dog", cell]}))


def test_a_list_of_one_arm_is_that_arm():
    cells = ["cat", ["dog"], "['dog']", {"choices": ["cat"]}, '{"choices": ["cat"]}', [], "[]"]
    assert choices(read_log(pd.DataFrame({"arm": cells}))) == ["cat", "dog", "dog", "cat", "cat"]
    assert choices(read_log(pl.DataFrame({"arm": [["a"], [], ["b"]]}))) == ["a", "b"]


@pytest.mark.parametrize(
    ("names", "reward"),
    [
        (["Paris, TX", "Paris", "[control]", "[0, 10)"], None),
        ([(1, 2), (2, 1)], None),
        (["mail", "sms", "mail|sms"], 2),
    ],
)
def test_real_arms_may_look_like_lists(names, reward):
    assert set(read_log(pd.DataFrame({"arm": names, "reward": reward})).arms) == {*map(str, names)}


def test_a_workers_pay_is_no_reward():
    table = pd.read_csv(EXPORTS / "worker_pay_as_reward.csv")
    roles = {"arm_column": "Answer.logo", "expert_column": "WorkerId"}
    plain = table.drop(columns="HITId")
    by_batch = table.assign(Reward=["$0.10", "$0.15"] * 45)
    for source in (table, by_batch, plain, plain.assign(Reward="$1.00")):
        log = read_log(source, **roles)
        assert np.isnan(log.decisions.rewards).all() and "fixed payment" in " ".join(log.notes)
        assert np.isnan(read_like(log.bandit(), source[:3]).decisions.rewards).all()
    assert pd.Series(choices(log)).mode()[0] == "round"
    assert (read_log(table, reward_column="Reward", **roles).decisions.rewards == 0.1).all()


@pytest.mark.parametrize("values", [[0], [1], [0, 9.5], [9.5, None]])
def test_rewards_that_hardly_vary_are_rewards(values):
    assert np.nanmax(read_log(rewarded(values)).decisions.rewards) == max(
        filter(None, values), default=0
    )


# Types, folders and names

POLARS = pl.DataFrame({"arm": list("abab"), "reward": [1.0, 2.0, 3.0, 4.0], "part": [7, 7, 10, 10]})
LISTS = [["a", "b"], ["b"], ["a"], ["b", "c"]]


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(LISTS),
        pl.Series(LISTS, dtype=pl.List(pl.Categorical)),
        pl.Series([2**100] * 4, dtype=pl.Int128),
        pl.Series([123456789] * 4).cast(pl.Time),
        pl.Series([time(1, 2)] * 4),
        pl.Series([{"tags": x} for x in LISTS]),
        pl.Series([object()] * 4, dtype=pl.Object),
    ],
)
def test_a_polars_column_that_is_not_read_may_have_any_type(column):
    log = read_log(POLARS.with_columns(errors=column))
    assert means(log) == {"a": 2, "b": 3} and "'part', 'errors'" in " ".join(log.notes)


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["c", "b", "a"])])
def test_polars_lists_say_what_was_on_offer(kind, tmp_path):
    frame = POLARS.with_columns(
        pl.col("arm").cast(kind), available=pl.Series(LISTS, dtype=pl.List(kind))
    )
    frame.write_ipc(tmp_path / "log.arrow")
    frame.write_parquet(tmp_path / "log.parquet")
    for source in (frame, tmp_path / "log.arrow", tmp_path / "log.parquet"):
        available = read_log(source).demos()[0].available
        assert available.astype(int).tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize("keys", [["part"], ["arm"], ["arm", "part"]])
def test_a_folder_whose_files_hold_their_keys_too(keys, tmp_path):
    POLARS.write_parquet(folder := tmp_path / "run=1" / "log", partition_by=keys, mkdir=True)
    log = read_log(folder, task_column="part")
    assert (means(log), log.tasks, len(log)) == ({"a": 2, "b": 3}, ("7", "10"), 4)
    assert not any("Ignored" in note for note in log.notes)


def test_a_delta_lake_folder_is_refused(tmp_path):
    POLARS.write_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match=r"Delta Lake.*read_delta"):
        read_log(tmp_path)


def test_a_name_in_a_workbook_is_no_escape(tmp_path):
    names = ("banner_x0050_b", "banner_x1080_a")
    pd.DataFrame({"arm": names}).to_excel(tmp_path / "log.xlsx")
    assert read_log(tmp_path / "log.xlsx").arms == names


@pytest.mark.parametrize("code", ["\x1b[31m", "\x07", "\x08\x08"])
def test_a_short_file_with_terminal_codes_is_text(code, tmp_path):
    names = (f"{code}red", "plain")
    pd.DataFrame({"arm": names}).to_csv(tmp_path / "log.csv", index=False)
    assert set(read_log(tmp_path / "log.csv").arms) == set(names)


def test_a_written_csv_is_harmless_when_it_is_printed(tmp_path):
    name = "é\x1b[2J\x9b1m\x08\u202e"
    frame = pd.DataFrame({name: [name]}, pd.MultiIndex.from_tuples([(name, 1)], names=[name, "n"]))
    write_csv(frame, tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert text.count(r"é\x1b[2J\x9b1m\x08\u202e") == 4 and "".join(text.splitlines()).isprintable()
