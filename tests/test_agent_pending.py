"""Whether an outcome counts never depends on its value: in seeded worlds, and through `Agent`."""

import itertools
import runpy
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ppl_its as its
from ppl_its.evaluation.usable_rows import usable_rows

from cases import MAX_Z

DAY = 86_400.0
played = runpy.run_path(str(Path(__file__).parents[1] / "validation" / "pending.py"))["played"]


@pytest.mark.parametrize("clicks", [True, False])
def test_late_and_lost_outcomes_leave_the_intervals_right_and_cost_little(clicks):
    world, seeds = {"clicks": clicks, "lost": 0.01}, range(1000, 1200)
    least = 0.9 - MAX_Z * np.sqrt(0.9 * 0.1 / (2 * len(seeds)))
    own, told = played(seeds, world), played(seeds, world, told=True)
    assert min(own.cover_in_all.min(), told.cover.min()) > least
    assert played(seeds, world, naive=True).cover_in_all.min() < least
    assert own.regret < 1.5 * told.regret
    assert own.regret < 1.5 * played(seeds, world, forgets_lost=True).regret


def test_prompt_gaussian_outcomes_count_although_half_are_lost():
    world, seeds = {"clicks": False, "lost": 0.5, "is_late": False}, range(1000, 1050)
    assert played(seeds, world).regret < 1.5 * played(seeds, world, forgets_lost=True).regret


@pytest.fixture
def set_day():
    start = time.time()
    now = [start]
    with mock.patch("time.time", lambda: now[0]):
        yield lambda day: now.insert(0, start + DAY * day)


def clicker(prior_mean=0.0, **options):
    bandit = its.Bandit.independent(3, reward="bernoulli", prior_mean=prior_mean)
    return its.Agent(bandit, seed=0, **options)


def outcomes(agent):
    return [agent.health[name] for name in ("counted", "waiting", "pending")]


def test_sales_alone_soon_warn_and_a_refund_does_not_make_them_count():
    agent = clicker(prior_mean=-2.0)
    sold = agent.decide(500).decision_id[::20]
    agent.observe(sold, 1)
    agent.observe(sold.iloc[-1], 0, replace=True)
    assert outcomes(agent) == [0, 25, 475]
    with pytest.warns(its.InferenceWarning, match="not learning from 25 .*call expire.*wait="):
        agent.decide(1)
    agent.expire(0)
    assert outcomes(agent) == [501, 0, 0]


def test_customers_who_refuse_at_once_do_not_stand_for_those_who_stay_silent(set_day):
    agent, rng = clicker(prior_mean=-2.0), np.random.default_rng(0)
    for day in range(6):
        set_day(day)
        with warnings.catch_warnings(action="error"):
            ids, luck = agent.decide(1000).decision_id, rng.random(1000)
        agent.observe(ids[luck < 0.15], luck[luck < 0.15] < 0.05)
        agent.expire("3 days")
        assert agent.health["counted"] == 1000 * max(0, day - 2)
    table = agent.summary()
    assert (np.abs(table["mean"] - 0.05) < MAX_Z * table["sd"]).all()


def test_a_few_lost_outcomes_and_a_batch_that_is_never_reported_stop_nothing():
    agent = clicker()
    agent.decide(400)
    for _ in range(3):
        agent.observe(agent.decide(300).decision_id[np.arange(300) % 100 != 50], np.arange(297) % 2)
    assert outcomes(agent) == [891, 0, 409]


def test_under_a_wait_outcomes_count_as_time_passes_also_after_loading(set_day, tmp_path):
    set_day(0)
    agent = clicker(wait="3 days")
    agent.observe(agent.decide(100).decision_id[np.arange(100) % 5 > 0], np.arange(80) % 2)
    agent.save(tmp_path / "agent")
    set_day(2)
    assert outcomes(agent) == [0, 80, 20]
    assert outcomes(its.Agent.load(tmp_path / "agent", wait="1 day")) == [80, 0, 20]
    set_day(4)
    assert agent.summary()["sd"].max() < 0.13
    assert outcomes(agent) == outcomes(its.Agent.load(tmp_path / "agent")) == [80, 0, 20]


def test_a_wait_does_not_make_silent_failures_pass_for_lost_ones():
    agent = clicker(wait=0)
    agent.observe(agent.decide(100).decision_id[np.arange(100) % 5 > 0], 1)
    assert outcomes(agent) == [0, 80, 20]


@pytest.mark.filterwarnings("ignore:The agent is not learning")
def test_jobs_that_end_first_do_not_stand_for_the_others_in_any_order_of_merging(set_day):
    agent, rng = its.Agent(its.Bandit.independent(3), seed=0), np.random.default_rng(0)
    jobs = []
    for day in range(10):
        set_day(day)
        made = agent.decide(60)
        lengths = np.where(made.arm == 0, 2, np.where(rng.random(60) < 0.3, 8, 0))
        jobs += zip(made.decision_id, day + lengths, strict=True)
        if day == 9:
            other = its.Agent.merge([agent])
        ended = [name for name, end in jobs if end == day]
        agent.observe(ended, rng.normal(size=len(ended)))
        assert agent.health["counted"] == 60 * max(0, day - 7)
    for pair in itertools.permutations([agent, other]):
        assert outcomes(its.Agent.merge(pair)) == outcomes(agent)


@pytest.mark.parametrize("sales", [np.ones(200), np.linspace(5, 50, 200)], ids=["1", "amounts"])
@pytest.mark.filterwarnings("ignore:.*contradict")
def test_sales_alone_do_not_pass_for_gaussian_outcomes_that_were_lost(sales):
    agent = its.Agent(its.Bandit.independent(3), seed=0)
    agent.observe(agent.decide(1000).decision_id[::5], sales)
    with pytest.warns(its.InferenceWarning, match="not learning from 200"):
        agent.decide(1)


def test_one_lost_outcome_stops_nothing_where_the_log_has_an_arm_that_paid_zero():
    rng, means = np.random.default_rng(0), np.array([0.0, 0.5, 0.0])
    demos = its.Demonstrations([0, 1, 2], [0.0, 1.0, 0.0], expert=its.Expert(beta=2.0, lam=3.0))
    agent = its.Agent(its.Bandit.independent(3), demos, seed=0)
    for day in range(20):
        made = agent.decide(200).drop(index=[] if day else 7)
        agent.observe(made.decision_id, rng.normal(means[made.arm]))
    assert outcomes(agent) == [3999, 0, 1]
    assert (made.arm == 1).mean() > 0.98


@pytest.mark.parametrize(
    ("clicks", "lost", "wait"),
    [(True, 0.0, None), (True, 0.2, "4 days"), (False, 0.0, None)],
    ids=["rare and slow sales", "a wait", "durations"],
)
@pytest.mark.filterwarnings("ignore:The agent is not learning", "ignore:The latest rewards")
def test_evaluate_counts_the_outcomes_that_the_agent_does(clicks, lost, wait, set_day, tmp_path):
    rng, events = np.random.default_rng(0), []
    agent = clicker(-2.0, wait=wait) if clicks else its.Agent(its.Bandit.independent(3), seed=0)
    for day in range(10):
        set_day(day)
        ids = agent.decide(300).decision_id[rng.random(300) >= lost]
        rewards = rng.random(len(ids)) < 0.015 if clicks else rng.normal(size=len(ids))
        events += zip(ids, rewards, day + 3 * (rewards > 0.5), strict=True)
        today = [(name, reward) for name, reward, comes in events if comes == day]
        agent.observe(*zip(*today, strict=True))
        assert not clicks or day >= 3 or agent.health["counted"] == 0
    assert min(outcomes(agent)) > 0
    agent.journal().sample(frac=1, random_state=0).to_csv(tmp_path / "journal.csv", index=False)
    found = usable_rows(its.read_log(tmp_path / "journal.csv"))
    assert (len(found.rows), found.doubts) == (agent.health["counted"], [])


@pytest.mark.slow
def test_expire_presumes_no_cost_by_itself():
    agent = its.Agent(its.Bandit.independent(3, costs=True), seed=0)
    agent.decide(1)
    with pytest.raises(its.InputError, match="has cost"):
        agent.expire(0)
    assert agent.expire(0, reward=2.0) == 1
    assert agent.journal().cost.tolist() == [2]
