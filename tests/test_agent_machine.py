"""An agent's calls in any order, against a plain list of what happened.

The list, and the sums that it should give, use nothing of the package.
"""

import copy
import itertools
import math
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from scipy.special import expit

import ppl_its as its

ARMS, SEGMENTS = ["a", "b"], ["home", "office"]
LOG = pd.DataFrame(
    {"segment": SEGMENTS * 4, "arm": ["a", "a", "b", "b"] * 2, "reward": [1, 0, 0, 1, 0, 0, 1, 1]}
)
WHICH, SEEDS = st.integers(0, 2), st.integers(0, 2**16)


@dataclass(frozen=True)
class Event:
    """A decision. The logged ones come before all others."""

    order: int
    segment: str
    chosen: str
    played: str
    reward: float = math.nan
    reports: int = 0  # 0 while the reward is pending or presumed
    is_kept: bool = True


@dataclass
class Replica:
    agent: its.Agent
    events: dict = field(default_factory=dict)


class Machine(RuleBasedStateMachine):
    def __init__(self, reward, context, half_life, limit, folder):
        super().__init__()
        self.half_life, self.limit, self.folder = half_life, limit, folder
        self.outcomes = [0.0, 1.0] if reward == "bernoulli" else [0.0, 1.0, 2.0]
        self.mean = expit if reward == "bernoulli" else np.asarray
        table = LOG if context else LOG.drop(columns="segment")
        self.log = its.read_log(table, context="segment" if context else None, reward=reward)
        self.features = {
            x: self.log.options({"segment": x})["features"] if context else np.eye(2)
            for x in SEGMENTS
        }
        agent = its.Agent.from_log(
            self.log,
            expert=its.Expert(beta=1.0, lam=1.0),
            sampler="bootstrap",
            half_life=half_life,
            max_decisions=limit,
            seed=0,
            prior_sd=1.0,
            prior_mean=0.0,
            noise_sd=1.0 if reward == "gaussian" else None,
        )
        agent.expire("1 day")
        self.replicas, self.orders = [Replica(agent)], itertools.count()

    def one(self, which):
        return self.replicas[which % len(self.replicas)]

    def keep_to_the_limit(self, events):
        kept = sorted((x for x in events if events[x].is_kept), key=lambda x: events[x].order)
        for name in kept[: -self.limit]:
            reward = np.nan_to_num(events[name].reward)
            events[name] = replace(events[name], is_kept=False, reward=reward)

    @rule(which=WHICH, count=st.integers(1, 6), seed=SEEDS, own_ids=st.booleans())
    def decide(self, which, count, seed, own_ids):
        replica, orders = self.one(which), [next(self.orders) for _ in range(count)]
        segments = np.random.default_rng(seed).choice(SEGMENTS, count)
        rows = pd.DataFrame({"segment": segments, "order": orders})
        made = replica.agent.decide(rows, ids="order" if own_ids else None)
        if own_ids:
            pd.testing.assert_frame_equal(replica.agent.decide(rows, ids="order"), made)
        for name, arm, order, segment in zip(
            made.decision_id, made.arm, orders, segments, strict=True
        ):
            assert name not in replica.events
            replica.events[name] = Event(order, segment, arm, arm)
        self.keep_to_the_limit(replica.events)

    @rule(which=WHICH, seed=SEEDS, corrects=st.booleans(), overrules=st.booleans())
    def observe(self, which, seed, corrects, overrules):
        replica, rng = self.one(which), np.random.default_rng(seed)
        events = replica.events
        names = [name for name in events if rng.random() < (0.6 if events[name].is_kept else 0.02)]
        names = [x for x in names if corrects or not events[x].reports or rng.random() < 0.1]
        names = [names[at] for at in rng.permutation(len(names))]
        rewards = rng.choice(self.outcomes, len(names))
        arms = rng.choice(ARMS, len(names)) if overrules else [events[x].played for x in names]
        new = {
            name: replace(old, reward=reward, played=arm, reports=old.reports + 1)
            for name, reward, arm in zip(names, rewards, arms, strict=True)
            if not (old := events[name]).reports or (old.reward, old.played) != (reward, arm)
        }
        options = {"replace": corrects} | ({"arm": arms} if overrules else {})
        contradicts = not corrects and any(events[name].reports for name in new)
        if contradicts or not all(events[name].is_kept for name in names):
            with pytest.raises(its.InputError, match="nothing was observed"):
                replica.agent.observe(names, rewards, **options)
        else:
            replica.agent.observe(names, rewards, **options)
            events.update(new)

    @rule(which=WHICH)
    def expire(self, which):
        replica = self.one(which)
        silent = [name for name, x in replica.events.items() if math.isnan(x.reward)]
        assert replica.agent.expire(0) == len(silent)
        replica.events.update({x: replace(replica.events[x], reward=0.0) for x in silent})

    @rule(which=WHICH, resume=st.booleans())
    def save_and_load(self, which, resume):
        replica = self.one(which)
        replica.agent.save(self.folder / "agent")
        seed = None if resume else next(self.orders)
        loaded = its.Agent.load(self.folder / "agent", resume=resume, seed=seed)
        self.replicas = [*self.replicas[-2:], Replica(loaded, dict(replica.events))]

    @rule(order=st.permutations(range(3)), count=st.integers(2, 3))
    def merge(self, order, count):
        parts, events = [self.one(which) for which in order[:count]], {}
        clashes = False
        for name in {name for part in parts for name in part.events}:
            known = [part.events[name] for part in parts if name in part.events]
            best = max(known, key=lambda x: (x.reports, not math.isnan(x.reward)))
            rivals = {(x.reward, x.played) for x in known if x.reports == best.reports > 0}
            events[name], clashes = replace(best, is_kept=True), clashes or len(rivals) > 1
        has_dropped = any(not x.is_kept for part in parts for x in part.events.values())
        try:
            agent = its.Agent.merge([part.agent for part in parts], seed=0)
        except its.InputError:
            assert clashes or has_dropped
            return
        assert not clashes
        self.keep_to_the_limit(events)
        self.replicas = [*self.replicas[-2:], Replica(agent, events)]

    @invariant()
    def the_journal_has_the_last_decisions(self):
        for replica in self.replicas:
            kept = [(name, x) for name, x in replica.events.items() if x.is_kept]
            kept.sort(key=lambda item: item[1].order)
            journal = replica.agent.journal()
            assert journal.decision_id.tolist() == [name for name, _ in kept]
            assert journal.arm.tolist() == [x.played for _, x in kept]
            np.testing.assert_array_equal(journal.reward, [x.reward for _, x in kept])
            assert journal.propensity.isna().tolist() == [x.played != x.chosen for _, x in kept]
            assert "order" not in journal

    @invariant()
    def the_belief_is_that_of_the_list(self):
        for replica in self.replicas:
            if not any(math.isnan(x.reward) for x in replica.events.values()):
                self.check_belief(replica.agent, replica.events)

    def teardown(self):
        for replica in self.replicas:
            agent = copy.deepcopy(replica.agent)
            agent.expire(0)
            self.check_belief(agent, replica.events)

    def check_belief(self, agent, events):
        """The slope of the rewards' log-likelihood at two points, and the choices' weight."""
        events = sorted(events.values(), key=lambda x: x.order)
        ages = np.array([len(events)] * len(LOG) + list(range(len(events)))[::-1])
        weights = 0.5 ** (ages / (self.half_life or math.inf))
        pulls = [*zip(LOG.segment, LOG.arm, strict=True), *((x.segment, x.played) for x in events)]
        design = np.array([self.features[segment][ARMS.index(arm)] for segment, arm in pulls])
        rewards = np.nan_to_num([*LOG.reward, *(x.reward for x in events)])
        evidence = agent._memory.knowledge.weighted()
        assert evidence.choices.counts.sum() == pytest.approx(weights[: len(LOG)].sum())
        for theta in np.random.default_rng(0).normal(size=(2, design.shape[1])):
            expected = (weights * (rewards - self.mean(design @ theta))) @ design
            np.testing.assert_allclose(slope(evidence.rewards, theta), expected, atol=1e-8)


def slope(rewards, theta):
    if not hasattr(rewards, "trials"):
        return rewards.slope(theta)
    design = np.asarray(rewards.features)
    return (rewards.clicks - rewards.trials * expit(design @ theta)) @ design


@pytest.mark.parametrize(
    ("reward", "context", "half_life", "limit"),
    [
        ("gaussian", False, None, 8),
        pytest.param("gaussian", True, 5, 1000, marks=pytest.mark.slow),
        pytest.param("bernoulli", True, None, 8, marks=pytest.mark.slow),
        pytest.param("bernoulli", False, 5, 1000, marks=pytest.mark.slow),
    ],
)
def test_any_order_of_calls_gives_the_belief_of_what_happened(reward, context, half_life, limit):
    quick = settings(
        max_examples=12,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    # Each call is a moment later than the last, however coarse the machine's clock.
    moments = itertools.count(1_700_000_000)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        mock.patch("time.time", lambda: float(next(moments))),
    ):
        arguments = reward, context, half_life, limit, Path(folder)
        run_state_machine_as_test(lambda: Machine(*arguments), settings=quick)
