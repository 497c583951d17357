"""`evaluate` and the report on each kind of fit, against values that are worked out by hand."""

from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import t

import ppl_its as its
from ppl_its.report.checks import check_choices, check_rewards
from ppl_its.report.findings import Findings

from cases import MAX_Z
from segmented import Page
from shapes import FRUIT, stores

EXPERT = its.Expert(beta=2, lam=3)
ROWS = 120


class Case(NamedTuple):
    table: pd.DataFrame  # with a row for each decision
    log: its.Log
    posterior: its.Posterior
    means: np.ndarray  # (draws, decisions, K)
    sds: np.ndarray | float = 1.0  # of each arm's rewards


def fruit(sds=1.0):
    rng = np.random.default_rng(0)
    arms = rng.permutation(np.repeat([0, 1, 2], [60, 36, 24]))
    rewards = rng.normal([0.6, 0.3, 0.1], sds, (ROWS, 3))[range(ROWS), arms]
    return pd.DataFrame({"arm": np.array(FRUIT)[arms], "reward": rewards})


def case_of(table, log, mean_of=lambda draws: draws["theta"], *, sds=1.0, model=None, **bandit):
    bandit = its.Bandit.independent(FRUIT, **bandit)
    posterior = its.fit(bandit, log.demos(EXPERT), model=model)
    means = np.repeat(mean_of(posterior.draws)[:, None], ROWS, axis=1)
    return Case(table, log, posterior, means, sds)


def costs():
    table = fruit().assign(reward=lambda x: -x.reward)
    return case_of(table, its.read_log(table, cost_column="reward"), costs=True)


def noise_ratios():
    table = fruit([0.5, 1.0, 3.0])
    return case_of(table, its.read_log(table), sds=[0.5, 1.0, 3.0], noise_ratios=[0.5, 1.0, 3.0])


def counts():
    table = fruit().round()
    return case_of(table, its.read_log(table.value_counts().reset_index(), count_column="count"))


def doubled(value):
    return dist.Normal(2 * value + numpyro.sample("shift", dist.Normal(0, 0.1)), 1.0)


def a_part():
    def mean_of(draws):
        return 2 * draws["theta"] + draws["shift"][:, None]

    return case_of(fruit(), its.read_log(fruit()), mean_of, reward=doubled)


def falling(bandit, demos, history):
    steps = numpyro.sample("steps", dist.Normal(0.3, 0.5).expand([3]))
    theta = numpyro.deterministic("theta", 1.0 - jnp.cumsum(steps))
    its.likelihood(theta, bandit, demos, history, prior_scale=1.0)


def a_whole_model():
    def mean_of(draws):
        return 1 - draws["steps"].cumsum(1)

    return case_of(fruit(), its.read_log(fruit()), mean_of, model=falling)


def tasks():
    table = stores()
    log = its.read_log(table, task_column="store")
    posterior = its.fit(log.bandit(), log.demos())
    places = [posterior.tasks.index(store) for store in table.store]
    return Case(table, log, posterior, posterior.draws["theta"][:, places])


SLOW = [pytest.param(make, marks=pytest.mark.slow) for make in (a_part, a_whole_model, tasks)]


@pytest.fixture(scope="module", params=[costs, noise_ratios, counts, *SLOW])
def case(request):
    return request.param()


def taken(case):
    """(draws, decisions): the mean reward of each logged arm."""
    return case.means[:, range(len(case.table)), case.table.arm.map(FRUIT.index)]


def few_rows_warn(case):
    """Each store has only eight."""
    if "store" in case.table:
        return pytest.warns(its.InferenceWarning, match="of the 48 rewards")
    return nullcontext()


def error_of(draws, count):
    """The Monte Carlo error of the mean of `count` of the draws, against that of them all."""
    return draws.std() / np.sqrt(count)


def test_evaluate_values_each_row_by_the_fit(case):
    with few_rows_warn(case):
        found = its.evaluate(case.log, [0.5, 0.3, 0.2], posterior=case.posterior)
    direct = (case.means @ [0.5, 0.3, 0.2]).mean(1)
    assert found.value["logged"] == pytest.approx(case.table.reward.mean())
    assert abs(found.value["model"] - direct.mean()) < MAX_Z * error_of(direct, 1000)
    assert found.low["dr"] < direct.mean() < found.high["dr"]

    if "belief" in case.posterior.draws:
        logits = case.posterior.draws["belief"][:, 0] * (-2 if case.log.costs else 2)
        weights = [0.5, 0.3, 0.2] / softmax(logits, axis=1)
        ips = weights[:, case.table.arm.map(FRUIT.index)] @ case.table.reward / ROWS
    else:
        terms = case.posterior.to_arviz()["log_likelihood"]["choices"].to_numpy()
        rows = case.table.sort_values("expert", kind="stable")
        chances = rows.arm.map(dict(zip(FRUIT, [0.5, 0.3, 0.2], strict=True))).to_numpy()
        ips = chances / np.exp(terms.reshape(-1, len(rows))) @ rows.reward / len(rows)
    assert abs(found.value["ips"] - ips.mean()) < MAX_Z * error_of(ips, 1000)


@pytest.mark.filterwarnings("ignore:The log cannot tell")
def test_informed_plays_its_folds_by_the_same_model(case):
    # Each fold is given the whole fit here, so that the answer is known and nothing compiles.
    with mock.patch("ppl_its.evaluation.offpolicy.fit_quietly", return_value=case.posterior) as fit:
        found = its.evaluate(case.log, "informed", posterior=case.posterior, folds=2)
    model = falling if "steps" in case.posterior.draws else None
    assert [call.kwargs["model"] for call in fit.call_args_list] == [model] * 2
    best = case.means.argmin(2) if case.log.costs else case.means.argmax(2)
    played = case.means.mean(0)[range(len(case.table)), best].mean(1)
    error = np.hypot(error_of(played, 1000), error_of(case.means.mean((1, 2)), 250))
    assert abs(found.value["model"] - played.mean()) < MAX_Z * error


def test_the_reports_lift_and_checks_follow_from_the_draws(case):
    sign = -1 if case.log.costs else 1
    best = (sign * case.means.mean(0)).argmax(1)
    lifts = (case.means[:, range(len(best)), best] - taken(case)).mean(1)
    found = Findings.of(case.log, case.posterior).segments.overall
    assert abs(found["mean"] - lifts.mean()) < MAX_Z * error_of(lifts, 500)

    rewards = check_rewards(case.posterior).table
    noise = case.posterior.draws.get("noise_sd", np.array(case.sds)[None])
    variances = np.broadcast_to(np.mean(noise**2, axis=0), 3)
    for arm, name in enumerate(FRUIT):
        own = (case.table.arm == name).to_numpy()
        means = taken(case)[:, own].mean(1)
        sd = np.sqrt(means.var() + variances[arm] / own.sum())
        row = rewards.loc[name]
        assert (row.rows, row.observed) == pytest.approx((own.sum(), case.table.reward[own].mean()))
        # The errors of a median and of a 90% range from 400 replicas are 0.063 and 0.145 sds.
        assert abs(row.middle - means.mean()) < MAX_Z * 0.063 * sd
        assert abs(row.high - row.low - 3.29 * sd) < MAX_Z * 0.145 * sd

    choices = check_choices(case.posterior)
    shares = case.table.assign(expert=case.table.get("expert", case.log.experts[0]))
    shares = shares.groupby("expert").arm.value_counts(normalize=True)
    np.testing.assert_allclose(choices.table.observed[shares.index], shares)
    assert choices.outside.sum() <= 1


@pytest.mark.slow
def test_the_page_has_the_fits_own_numbers(case, tmp_path):
    has_tasks = "store" in case.table
    sampler = "nuts" if has_tasks or "shift" in case.posterior.draws else "bootstrap"
    its.write_report(case.log, tmp_path / "page.html", posterior=case.posterior, sampler=sampler)
    page = Page(tmp_path / "page.html")
    assert {"Arms", "Experts", "Choices", "Diagnostics"} <= set(page.texts)
    assert ("The best arm in each task" in page.texts) == has_tasks
    assert ("without the choices" in page.texts) == ("steps" not in case.posterior.draws)
    for arm, name in enumerate(FRUIT):
        labels = [case.table.store[0], name] if has_tasks else [name]
        row = next(x for x in page.rows if x[: len(labels)] == labels)[len(labels) :]
        assert float(row[0]) == pytest.approx(case.means[:, 0, arm].mean(), abs=0.005)


def test_a_noisy_arm_gets_a_wide_interval_though_its_rewards_happen_to_agree():
    table = fruit([0.5, 1.0, 0.01]).assign(p=lambda x: x.arm.map(x.arm.value_counts() / ROWS))
    log = its.read_log(table, propensity_column="p")
    posterior = case_of(table, log, noise_ratios=[0.5, 1.0, 3.0]).posterior
    with pytest.warns(its.InferenceWarning, match="equivalent of only 24.0"):
        found = its.evaluate(log, "lime", posterior=posterior).loc["dr"]
    expected = t.ppf(0.95, 23) * 3 / np.sqrt(24 * (ROWS - 1) / ROWS)
    assert found.high - found.value == pytest.approx(expected)


@pytest.mark.slow
def test_a_crowd_is_reported_by_task_over_its_own_contexts(tmp_path):
    table = stores().drop(columns="reward").assign(warm=np.arange(48) % 3 == 0)
    log = its.read_log(table, task_column="store", context="warm")
    options = {"num_chains": 2, "num_draws": 100}
    with pytest.warns(its.InferenceWarning, match="effective draws"):
        posterior = its.fit(log.bandit(), log.demos(EXPERT), **options)
    arms = Findings.of(log, posterior).arms
    features = log.encoding.features(log.decisions.options)
    for store, rows in table.groupby("store"):
        chances = posterior.predict(features[rows.index], task=store)
        np.testing.assert_allclose(arms.prob_best[store], chances.mean(0))
        each = [posterior.summary(x, task=store) for x in features[rows.index]]
        for column in ("mean", "prob_preferred"):
            np.testing.assert_allclose(arms[column][store], np.mean([x[column] for x in each], 0))
    its.write_report(log, tmp_path / "page.html", posterior=posterior)
    page = Page(tmp_path / "page.html")
    assert {"What these people prefer", "Coefficients", "Choices"} <= set(page.texts)
