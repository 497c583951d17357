"""`evaluate` on journals that a learner collected, and on totals whose traffic shifted."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ppl_its as its
from ppl_its.evaluation.estimators import steadied
from ppl_its.evaluation.usable_rows import usable_rows

from cases import MAX_Z

JOURNALS = runpy.run_path(str(Path(__file__).parents[1] / "validation" / "journals.py"))
World = JOURNALS["World"]


def journal(world, seed=0):
    return JOURNALS["play"](world, 1, np.random.default_rng(seed))[0].table


@pytest.mark.parametrize(
    "world",
    [World((0, 0.3, 0.4), 600, batch=5), World((0.3, 0.45), 400, True, 20, "segment", 0.05)],
    ids=["numbers", "clicks in segments"],
)
def test_intervals_cover_the_worst_arm_where_nothing_warns(world):
    runs = 150
    found = JOURNALS["outcomes"](world, runs, np.random.default_rng(0))
    quiet = found[~found.warned].groupby("case")
    held = quiet[JOURNALS["ESTIMATORS"]].mean()
    for case in ("worst", "best"):
        assert quiet.size()[case] > 0.8 * runs
        assert (held.loc[case] > 0.9 - 2 * np.sqrt(0.09 / quiet.size()[case])).all(), held
    # With plain weights, the results that pass are those in which the arm was lucky.
    errors = quiet.error.mean() / quiet.error.sem()
    assert errors["worst"] < 2 < errors["worst, plain weights"], errors


def test_the_adaptive_weights_look_only_at_the_past():
    table = journal(World((0, 0.3), 300))
    arms = table.arm.to_numpy()
    other = np.r_[arms[:200], 1 - arms[200:]]
    chances = np.full((300, 2), 0.5)
    ratios = (steadied(np.ones(300), arms, chances) / steadied(np.ones(300), other, chances))[:200]
    for arm in (0, 1):  # The future changes only the mean that they are divided by.
        assert np.ptp(ratios[arms[:200] == arm]) < 1e-12


def test_a_journal_counts_in_the_order_of_its_times():
    table = journal(World((0, 0.3, 0.3), 300))
    known = {"noise_sd": 1.0, "prior_mean": 0.0, "prior_sd": 1.0}
    found = []
    for rows in (table, table.sample(frac=1, random_state=0)):
        log = its.read_log(rows, arms=range(3))
        posterior = its.fit(log.bandit(**known), log.demos(), sampler="bootstrap")
        found.append(its.evaluate(log, "0", posterior=posterior))
    pd.testing.assert_frame_equal(*found, rtol=1e-4)
    assert "weights are adaptive" in " ".join(found[0].attrs["notes"])

    pulls = np.flatnonzero(table.arm == 0)
    starts = [pulls[at - 4] if at > 3 else -1 for at in range(len(pulls))]
    rates = np.minimum(np.arange(len(pulls)) + 1, 4) / (pulls - starts + 1)
    expected = np.average(table.reward[pulls], weights=np.sqrt(rates) / table.propensity[pulls])
    assert found[0].value[["ips", "snips", "dr"]].tolist() == pytest.approx([expected] * 3)


@pytest.mark.parametrize("kind", ["fixed", "fixed by segment", "one batch", "people's"])
def test_other_logs_keep_their_plain_weights(kind):
    table = journal(World((0, 0.3), 200, context="segment"))
    assert len(usable_rows(its.read_log(table, context="segment")).adaptive) == 200
    table = {
        "fixed": table.assign(propensity=np.where(table.arm == 0, 0.3, 0.7)),
        "fixed by segment": table.assign(propensity=np.where(table.segment == "mid", 0.3, 0.7)),
        "one batch": table.assign(time=table.time[0]),
        "people's": table.drop(columns="by_policy"),
    }[kind]
    log = its.read_log(table, context="segment", propensity_column="propensity")
    assert not len(usable_rows(log).adaptive)


@pytest.mark.slow
def test_daily_totals_are_weighted_within_their_day(tmp_path):
    users = np.array([[9000, 1000], [5000, 5000], [1000, 9000]])
    rates = np.array([0.2, 0.1, 0.05])[:, None] * [1.0, 1.2]  # Sales fall as `new` is rolled out.
    days = np.repeat(["2025-01-01", "2025-01-02", "2025-01-03"], 2)
    table = pd.DataFrame({"date": days, "arm": ["control", "new"] * 3, "users": users.ravel()})
    table["sales"] = (users * rates).round().ravel()
    log = its.read_log(table, reward_column="sales", trials_column="users", period_column="date")
    posterior = its.fit(log.bandit(prior_mean=-2.0, prior_sd=1.0), log.demos(), sampler="bootstrap")
    its.write_report(log, tmp_path / "page.html", posterior=posterior, sampler="bootstrap")
    found = its.evaluate(log, "new", posterior=posterior)
    assert found.value["ips"] == pytest.approx(rates[:, 1].mean())
    assert abs(found.value["model"] - rates[:, 1].mean()) < MAX_Z * np.sqrt(0.14 / 15_000)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "most likely to be the best is &#39;new&#39;" in page
    assert "2025-01-02" not in page.partition("<h2>Diagnostics")[0]
