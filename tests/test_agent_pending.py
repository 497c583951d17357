"""Whether an outcome counts never depends on its value.

The worlds are played by conjugate Thompson sampling on what the rule lets count, so that there can
be hundreds of them. The cases after those go through `Agent`.
"""

import itertools
import time
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import ndtri

import ppl_its as its
from ppl_its.agent.pending import Reports, Terms, mature

from cases import MAX_Z

STEPS, LONGEST, DAY = 40, 8, 86_400.0


class World(NamedTuple):
    """Two arms, drawn from the prior. A delay is in steps, by arm and by low or high outcome."""

    clicks: bool
    means: np.ndarray
    delays: np.ndarray
    batch: int
    lost: float
    seed: int

    @classmethod
    def of(cls, seed, *, clicks, lost, is_late=True):
        rng = np.random.default_rng(seed)
        means = rng.beta(2, 12, 2) if clicks else rng.normal(0, 0.5, 2)
        delays = rng.uniform(1, LONGEST, (2, 2)) * (rng.random((2, 2)) < 0.7) * is_late
        return cls(clicks, means, delays, rng.choice([5, 20, 60]), lost, seed)

    def posterior(self, arms, rewards):
        counts, sums = np.bincount(arms, minlength=2), np.bincount(arms, rewards, 2)
        if not self.clicks:
            return sums / (4 + counts), (4.0 + counts) ** -0.5
        mean = (2 + sums) / (14 + counts)
        return mean, np.sqrt(mean * (1 - mean) / (15 + counts))

    def play(self, *, told=False, forgets_lost=False, naive=False):
        """The regret, and at each step the share of the arms that their 90% intervals cover."""
        rng, size = np.random.default_rng([self.seed, 1]), STEPS * self.batch
        times = 1.0 * np.arange(STEPS).repeat(self.batch)
        luck, pace, fate = rng.random((3, size))
        arms, rewards, comes = np.zeros(size, int), np.zeros(size), np.zeros(size)
        counted, cover = np.zeros(0, int), []
        for step, new in enumerate(np.arange(size).reshape(STEPS, -1)):
            mean, sd = self.posterior(arms[counted], rewards[counted])
            cover.append((abs(mean - self.means) < 1.645 * sd).mean())
            arms[new] = rng.normal(mean, sd, (len(new), 2)).argmax(1)
            means = self.means[arms[new]]
            rewards[new] = luck[new] < means if self.clicks else means + ndtri(luck[new])
            delay = self.delays[arms[new], 1 * (rewards[new] > 0)] * (0.5 + pace[new] / 2)
            comes[new] = np.where(fate[new] < self.lost, np.inf, step + delay.astype(int))
            rows = np.flatnonzero((times <= step) & ~(forgets_lost & np.isinf(comes)))
            has_come = comes[rows] <= step
            delays = np.where(has_come, comes[rows] - times[rows], 0.0)
            terms = Terms(
                step + 0.5, int(self.delays.max()) if told else None, None, not self.clicks
            )
            end = mature(Reports(times[rows], arms[rows], ~has_come, delays), terms).size
            counted = rows[has_come] if naive else rows[:end][has_come[:end]]
        return (self.means.max() - self.means[arms]).sum(), np.array(cover)


def played(count, first=0, *, world, **how):
    runs = [World.of(seed, **world).play(**how) for seed in range(first, first + count)]
    regrets, covers = zip(*runs, strict=True)
    return np.mean(regrets), np.mean(covers, 0)


@pytest.mark.parametrize("clicks", [True, False])
def test_late_and_lost_outcomes_leave_the_intervals_right_and_cost_little(clicks):
    world, count = {"clicks": clicks, "lost": 0.01}, 200
    error = np.sqrt(0.9 * 0.1 / (2 * count))
    regret, cover = played(count, world=world)
    told, told_cover = played(count, world=world, told=True)
    # Until a late one has come, Gaussian outcomes that are missing look like lost ones.
    promised = cover if clicks else cover[LONGEST:]
    assert min(promised.min(), told_cover.min()) > 0.9 - MAX_Z * error
    assert played(count, world=world, naive=True)[1].min() < 0.9 - MAX_Z * error
    assert regret < 1.5 * told
    assert regret < 1.5 * played(count, world=world, forgets_lost=True)[0]


def test_prompt_gaussian_outcomes_count_although_half_are_lost():
    world = {"clicks": False, "lost": 0.5, "is_late": False}
    assert played(50, world=world)[0] < 1.5 * played(50, world=world, forgets_lost=True)[0]


@pytest.fixture
def set_day(monkeypatch):
    start = time.time()
    return lambda day: monkeypatch.setattr(time, "time", lambda: start + DAY * day)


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


@pytest.mark.slow
def test_expire_presumes_no_cost_by_itself():
    agent = its.Agent(its.Bandit.independent(3, costs=True), seed=0)
    agent.decide(1)
    with pytest.raises(its.InputError, match="has cost"):
        agent.expire(0)
    assert agent.expire(0, reward=2.0) == 1
    assert agent.journal().cost.tolist() == [2]
