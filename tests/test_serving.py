"""From a raw table to live decisions: batches, late outcomes, replicas and drift."""

import copy
import math
import multiprocessing
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import ppl_its as its

from cases import MAX_Z

KNOWN = {"expert": its.Expert(beta=2.0, lam=3.0), "noise_sd": 1.0, "prior_sd": 1.0}
BEST = {"retail": "1", "trade": "2"}


def customers(count, seed=0):
    rng = np.random.default_rng(seed)
    rows = {"segment": rng.choice([*BEST], count), "age": rng.uniform(20, 70, count)}
    return pd.DataFrame(rows, pd.RangeIndex(count) * 3 + 10)


def pay(rows, arms, seed=0):
    return np.random.default_rng(seed).normal(2.0 * (rows.segment.map(BEST) == arms.astype(str)))


def export(count, seed=0):
    rows, rng = customers(count, seed), np.random.default_rng(seed + 1)
    arms = np.where(
        rng.random(count) < 0.7, rows.segment.map(BEST).astype(int), rng.integers(1, 4, count)
    )
    rows = rows.assign(arm=arms, expert="ana")
    return rows.assign(reward=pay(rows, rows.arm, seed + 2))


@pytest.fixture(scope="module")
def log():
    return its.read_log(export(60), context=["segment", "age"])


@pytest.fixture
def agent(log):
    return its.Agent.from_log(log, seed=0, **KNOWN)


def sums(agent):
    rewards = agent._memory.knowledge.target.rewards
    return np.concatenate(
        [rewards.gram, rewards.slope(0 * rewards.origin), rewards.count], axis=None
    )


def reloaded(agent, tmp_path, **options):
    agent.save(tmp_path / "agent")
    return its.Agent.load(tmp_path / "agent", **options)


def test_raw_rows_in_any_order_get_the_right_arms_at_their_propensities(agent, log, tmp_path):
    rows = customers(400, 5)
    twin = reloaded(agent, tmp_path, resume=True)
    made = agent.decide(rows)
    assert made.index.equals(rows.index)
    assert made.decision_id.is_unique
    assert (made.arm == rows.segment.map(BEST)).mean() > 0.9
    again = twin.decide(rows[["age", "segment"]].assign(email="x"))
    pd.testing.assert_frame_equal(made.iloc[:, 1:], again.iloc[:, 1:])
    assert "email" not in twin.journal()

    row = pd.DataFrame({"segment": ["never seen"], "age": [40.0]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made, options = agent.decide(row.loc[[0] * 4000]), log.options(row)
    fresh = agent.probabilities(**options, num_draws=20_000)
    for arm, part in made.groupby("arm"):
        chance = part.propensity.iloc[0]
        assert abs(len(part) / 4000 - chance) < MAX_Z * math.sqrt(chance / 4000)
        assert abs(fresh[agent.arms.index(arm)] - chance) < MAX_Z * math.sqrt(chance / 500)


def test_outcomes_count_once_in_any_order_and_across_a_restart(agent, log, tmp_path):
    rows, alone = customers(12, 1), copy.deepcopy(agent)
    made = agent.decide(rows)
    rewards = pd.Series(pay(rows, made.arm), rows.index)
    agent.observe(made.decision_id[8:], rewards[8:][::-1])
    agent = reloaded(agent, tmp_path)
    before = sums(agent)
    for ids, values, message in [
        ([made.decision_id.iloc[0], "d0-1"], [1.0, 1.0], "'d0-1' is unknown"),
        (made.decision_id[7:9].tolist(), [1.0, 9.0], "already has the reward"),
        (made.decision_id.iloc[[0, 0]].tolist(), [1.0, 2.0], "already has the reward 1"),
        (made.decision_id.iloc[0], math.nan, "finite"),
    ]:
        with pytest.raises(its.InputError, match=message):
            agent.observe(ids, values)
    assert (sums(agent) == before).all()
    agent.observe(made.decision_id[::-1], rewards)
    for label, row in rows.iterrows():
        alone.update(int(made.arm[label]), rewards[label], **log.options(row))
    np.testing.assert_allclose(sums(agent), sums(alone), atol=1e-8)


def test_silence_can_mean_no_reward_and_memory_is_bounded():
    agent = its.Agent(its.Bandit.independent(3), seed=0, max_decisions=10)
    first = agent.decide(6)
    agent.observe(first.decision_id[:2], 1.0)
    assert (agent.expire("1 hour"), agent.expire(0), agent.expire(0)) == (0, 4, 0)
    assert agent.journal().reward.tolist() == [1, 1, 0, 0, 0, 0]
    second = agent.decide(6)
    with pytest.warns(its.InferenceWarning, match="2 decisions were dropped"):
        agent.decide(6)
    assert len(agent.journal()) == 10
    with pytest.raises(its.InputError, match="older than the 10"):
        agent.observe(second.decision_id[0], 1.0)


def test_the_journal_is_a_log_whose_choices_are_no_experts(agent, tmp_path):
    rows = customers(30, 2)
    made = pd.concat([agent.decide(rows[:1]), agent.decide(rows[1:][["age", "segment"]])])
    agent.observe(made.decision_id[:20], pay(rows, made.arm)[:20])
    journal = agent.journal()
    pd.testing.assert_frame_equal(reloaded(agent, tmp_path).journal(), journal)
    assert journal[["segment", "age"]].to_numpy().tolist() == rows.to_numpy().tolist()
    journal.to_csv(tmp_path / "journal.csv", index=False)
    again = its.read_log(tmp_path / "journal.csv", context=["segment", "age"])
    (demos,) = again.demos()
    assert (again.experts, demos.expert.lam, np.isfinite(demos.rewards).sum()) == ((), 0, 20)


@pytest.mark.slow
def test_newer_decisions_of_people_give_the_evidence_of_the_whole_log(log):
    (whole,) = log.demos(KNOWN["expert"])
    first = replace(
        whole, **{k: getattr(whole, k)[:50] for k in ("arms", "rewards", "features", "rows")}
    )
    bandit = log.bandit(noise_sd=1.0, prior_sd=1.0)
    agent, reference = (its.Agent(bandit, x, sampler="bootstrap", seed=0) for x in (first, whole))
    agent.add_demos(export(60)[50:])
    assert agent.experts().decisions.to_dict() == {"ana": 60}
    np.testing.assert_allclose(agent.posterior().mode, reference.posterior().mode, atol=1e-8)


@pytest.mark.slow
def test_a_new_arm_has_coefficients_of_its_own_and_pending_outcomes_still_count(agent, log):
    rows = customers(300, 3)
    pending = agent.decide(rows)
    assert agent.add_arm(4) == "4"
    agent.observe(pending.decision_id, pay(rows, pending.arm))
    for _, row in rows[:60].iterrows():
        agent.update(4, 3.0 if row.segment == "trade" else -1.0, **log.options(row))
    made = agent.decide(rows)
    assert (made.arm == rows.segment.map(BEST | {"trade": "4"})).mean() > 0.95
    assert len(its.read_log(agent.journal(), context=["segment", "age"])) == 600


def test_replicas_merge_to_one_agent_that_saw_everything(agent, tmp_path):
    rows = customers(30, 4)
    pending = agent.decide(rows[:10])
    one, two = (reloaded(agent, tmp_path, seed=seed) for seed in (1, 2))
    alone, features = copy.deepcopy(agent), np.arange(agent.problem.bandit.dim) / 10
    for replica, at in ((one, slice(6)), (two, slice(4, 9)), (alone, slice(9))):
        replica.observe(pending.decision_id[at], np.arange(10.0)[at] / 5)
    for replica, reward in ((one, 0.5), (two, 0.5), (agent, 1.5)):
        replica.update("1", reward, features=features)
        alone.update("1", reward, features=features)
    later = two.decide(rows[10:])
    both = its.Agent.merge([one, two, agent])
    for merged in (both, its.Agent.merge([two, both, one, both, agent])):
        np.testing.assert_allclose(sums(merged), sums(alone), atol=1e-8)
        assert len(merged.journal()) == 30
    both.observe(later.decision_id, 0.0)
    one.observe(pending.decision_id.iloc[8], 7.0)
    with pytest.raises(its.InputError, match="already has the reward"):
        its.Agent.merge([one, two])


def test_strangers_and_replicas_that_have_parted_too_far_are_refused():
    bandit = its.Bandit.independent(3)
    first, stranger = (its.Agent(bandit, seed=0, max_decisions=2) for _ in range(2))
    with pytest.raises(its.InputError, match="different origins"):
        its.Agent.merge([first, stranger])
    replicas = [copy.deepcopy(first) for _ in range(2)]
    for number, replica in enumerate(replicas * 3):
        replica.observe(replica.decide(1).decision_id, math.sin(number))
    with pytest.raises(its.InputError, match="merge them more often"):
        its.Agent.merge(replicas)


def test_a_pickled_agent_is_a_replica_with_randomness_of_its_own():
    agent = its.Agent(its.Bandit.independent(3), seed=0)
    agent.observe(agent.decide(6).decision_id, np.sin(range(6)))
    twin = pickle.loads(pickle.dumps(agent))
    pd.testing.assert_frame_equal(agent.journal(), twin.journal())
    np.testing.assert_array_equal(sums(agent), sums(twin))
    assert not agent.decide(200).arm.equals(twin.decide(200).arm)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_agent_in_a_forked_child_raises_at_once():
    agent, context = (
        its.Agent(its.Bandit.independent(3), seed=0),
        multiprocessing.get_context("fork"),
    )
    ours, theirs = context.Pipe()

    def child():
        try:
            agent.select()
        except RuntimeError as error:
            theirs.send(str(error))

    process = context.Process(target=child, daemon=True)
    process.start()
    assert ours.poll(60)
    assert "spawn" in ours.recv()


@pytest.mark.slow
def test_a_half_life_weighs_rewards_and_choices_by_their_age():
    demos = its.Demonstrations([0] * 8, [1.0, -1.0] * 4, expert=its.Expert(beta=2.0, lam=3.0))
    agent = its.Agent(its.Bandit.independent(3), demos, seed=0, half_life=2)
    agent.update(1, 0.5)
    agent.update([2, 1, 1], [0.3, -0.2, 0.1])
    evidence = agent._memory.knowledge.weighted()
    np.testing.assert_allclose(evidence.rewards.gram.diagonal(), [2, 0.5**1.5 + 0.5**0.5 + 1, 0.5])
    assert evidence.choices.counts.sum() == pytest.approx(2)
    agent.update(
        [1] * 100, np.tile([1.0, -1.0], 50)
    )  # All is forgotten, so arms 0 and 2 are alike again.
    chances = agent.probabilities(num_draws=4000)
    assert abs(chances[0] - chances[2]) < MAX_Z / math.sqrt(4000)


@pytest.mark.slow
def test_after_a_jump_one_agent_recovers_within_five_half_lives_and_the_other_warns(log):
    def lift(agent, best, seed):
        rows = customers(50, seed)
        made = agent.decide(rows)
        right = made.arm == rows.segment.map(best)
        agent.observe(made.decision_id, np.random.default_rng(seed).normal(2.0 * right))
        return right.mean() - 1 / 3

    jumped, agent = (
        {"retail": "3", "trade": "1"},
        its.Agent.from_log(log, seed=0, half_life=200, **KNOWN),
    )
    before = [lift(agent, BEST, seed) for seed in range(30)]
    after = [lift(agent, jumped, seed) for seed in range(30, 50)]
    assert np.mean(after[-5:]) > 0.9 * np.mean(before[-10:])
    agent = its.Agent.from_log(log, seed=0, **KNOWN)
    assert np.mean([lift(agent, BEST, seed) for seed in range(30)]) > 0.6
    with pytest.warns(its.InferenceWarning, match="half_life"):
        [lift(agent, jumped, seed) for seed in range(30, 33)]


@pytest.mark.parametrize("batch", [20, 3000])
@pytest.mark.slow
def test_folded_clicks_keep_their_size_and_nearly_the_exact_posterior(batch):
    rng, theta = np.random.default_rng(0), np.array([-2.0, 1.0])
    features = np.column_stack([np.ones(6000), rng.normal(size=6000)])
    clicks = rng.random(6000) < expit(features @ theta)
    agent = its.Agent(its.Bandit.contextual(2, reward="bernoulli"), sampler="bootstrap", seed=0)
    for at in np.arange(6000).reshape(-1, batch):
        agent.update(0 * at, clicks[at], features=features[at])
    assert agent._memory.knowledge.target.rewards.num_rows == 256

    def loss(x):
        return np.logaddexp(0, features @ x).sum() - clicks @ features @ x + x @ x / 2

    mode = minimize(loss, theta).x
    rates = expit(features @ mode)
    sd = np.sqrt(np.diag(np.linalg.inv((features.T * rates * (1 - rates)) @ features + np.eye(2))))
    table = agent.summary(features=np.eye(2), num_draws=4000)
    logits = agent._decider.fresh_draws(4000)["theta"]
    # Folding is an approximation, so these bound its bias.
    assert (np.abs(logits.mean(0) - mode) < 0.5 * sd).all()
    np.testing.assert_allclose(logits.std(0), sd, rtol=0.1)
    np.testing.assert_allclose(table["mean"], expit(logits).mean(0))
