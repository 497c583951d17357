"""The promises of docs/agent.md, each on a case in which it is easy to break."""

import copy
import itertools
import math
import time
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl_its as its

from cases import MAX_Z

EXPERT = its.Expert(beta=0.5, lam=1.0)
HOLDS_BACK = pytest.mark.filterwarnings("ignore:The agent is not learning")
RATES = {("home", "a"): 0.2, ("home", "b"): 0.17, ("office", "a"): 0.1, ("office", "b"): 0.12}


def customers(rng, count):
    segments = rng.choice(["home", "office"], count)
    return pd.DataFrame({"segment": segments, "age": rng.uniform(20, 70, count)})


def bought(rng, rows, arms):
    return rng.random(len(rows)) < [RATES[cell] for cell in zip(rows.segment, arms, strict=True)]


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    rows = customers(rng, 60).assign(arm=rng.choice(["a", "b"], 60))
    return its.read_log(rows.assign(reward=bought(rng, rows, rows.arm)), context=["segment", "age"])


def seller(log, **options):
    return its.Agent.from_log(log, expert=EXPERT, prior_sd=1.0, seed=0, **options)


def clicker(**options):
    return its.Agent(its.Bandit.independent(3, reward="bernoulli"), **{"seed": 0} | options)


def assert_same_belief(draws, reference):
    assert (np.abs(draws.mean(0) - reference.mean(0)) < 0.25 * reference.std(0)).all()
    np.testing.assert_allclose(draws.std(0), reference.std(0), rtol=0.15)


def belief(agent):
    return agent._decider.fresh_draws(2000)["theta"]


@pytest.mark.parametrize("order", ["sales first", "zeros first", "in pieces"])
@pytest.mark.slow
def test_clicks_with_a_context_give_the_full_fit_in_any_order(log, order):
    rng, agent = np.random.default_rng(1), seller(log)
    rows = customers(rng, 4000)
    made = agent.decide(rows)
    ids, sold = made.decision_id, bought(rng, rows, made.arm)
    if order == "sales first":
        agent.observe(ids[sold], 1)
        agent.expire(0)
    else:
        pieces = [~sold, sold]
        if order == "in pieces":
            pieces = np.array_split(np.lexsort((rows.age, sold)), 40)
        for piece in pieces:
            agent.observe(ids.to_numpy()[piece], sold[piece])
    assert_same_belief(belief(agent), full_fit(log, tuple(made.arm), tuple(sold), rows))


_FITS = {}


def full_fit(log, arms, sold, rows):
    """The agents above have one seed, and so one set of decisions."""
    if (arms, sold) not in _FITS:
        features = log.encoding.encode(rows).features
        history = its.History(list(arms), np.array(sold, float), features=features)
        post = its.fit(log.bandit(prior_sd=1.0), log.demos(EXPERT), history)
        _FITS[arms, sold] = post.theta.reshape(-1, features.shape[-1])
    return _FITS[arms, sold]


@pytest.mark.parametrize("family", ["negative_binomial", "student_t"])
@pytest.mark.slow
def test_one_large_update_far_from_the_prior_gives_the_full_fit(family):
    rng = np.random.default_rng(2)
    arms = rng.integers(3, size=3000)
    means = np.array([100.0, 106.0, 95.0])[arms]
    if family == "student_t":
        bandit = its.Bandit.independent(3, reward=family, prior_scale=100.0, noise_sd=20.0)
        rewards = means + 20 * rng.standard_t(4, 3000)
    else:
        bandit = its.Bandit.independent(3, reward=family, prior_scale=3.0)
        rewards = rng.negative_binomial(2, 2 / (2 + means))
    agent = its.Agent(bandit, seed=0)
    agent.update(arms, rewards)
    # With so many rewards, a full fit is the likelihood's peak and its Fisher information.
    each = pd.Series(rewards).groupby(arms)
    if family == "student_t":
        peak = each.apply(lambda x: stats.t.fit(x, fdf=4, fscale=20)[1])
        variance = 20**2 * (4 + 3) / (4 + 1)
    else:
        peak, variance = np.log(each.mean()), 1 / each.mean() + 1 / 2
    reference = rng.normal(peak, np.sqrt(variance / each.size()), (100_000, 3))
    assert_same_belief(belief(agent), reference)


def assert_rates(agent, rate):
    table = agent.summary()
    assert (np.abs(table["mean"] - rate) < MAX_Z * table["sd"]).all()
    return table


@pytest.mark.slow
def test_a_half_life_counts_from_the_decision_and_not_from_the_report():
    rng, agent = np.random.default_rng(3), clicker(half_life=20_000)
    for _ in range(2):
        made = agent.decide(50_000)
        agent.observe(made.decision_id[rng.random(50_000) < 0.1], 1)
        agent.expire(0)
    assert assert_rates(agent, 0.1)["sd"].min() < 0.005


@pytest.mark.parametrize("expires", [True, pytest.param(False, marks=HOLDS_BACK)])
def test_sales_that_come_at_once_wait_for_the_silence_that_comes_days_later(expires):
    rng, agent, now = np.random.default_rng(4), clicker(), time.time()
    days = []
    for day in range(6):
        with mock.patch("time.time", lambda day=day: now + 86_400.0 * day):
            made = agent.decide(600)
            sold = rng.random(600) < 0.1
            agent.observe(made.decision_id[sold], 1)
            days.append(made.decision_id[~sold])
            if expires:
                agent.expire("3 days")
            elif day >= 3:
                agent.observe(days[day - 3], 0)
        table = assert_rates(agent, 0.1)
        assert (table["sd"].min() < 0.03) == (day >= 3)


@HOLDS_BACK
@pytest.mark.slow
def test_sales_alone_do_not_make_every_arm_perfect_once_the_journal_is_full():
    rng, agent = np.random.default_rng(5), clicker(max_decisions=50)
    with pytest.warns(its.InferenceWarning, match="dropped before their outcome"):
        for _ in range(1500):
            made = agent.decide(1)
            if rng.random() < 0.1:
                agent.observe(made.decision_id, 1)
    assert assert_rates(agent, 0.1)["sd"].min() < 0.03


def test_a_late_sale_replaces_a_presumed_zero_also_between_replicas():
    agent = clicker()
    ids = agent.decide(4).decision_id
    other = copy.deepcopy(agent)
    agent.expire(0)
    other.observe(ids[1], 1)
    agent.observe(ids[2:], [1, 0])
    for pair in itertools.permutations([agent, other]):
        merged = its.Agent.merge(pair)
        assert merged.journal().reward.tolist() == [0, 1, 1, 0]
        assert merged._memory.knowledge.target.rewards.clicks.sum() == 2


def test_merging_loses_nothing_that_one_replica_no_longer_keeps():
    first = clicker(max_decisions=1000)
    shared = first.decide(600).decision_id
    second = copy.deepcopy(first)
    first.observe(shared, np.arange(600) % 2)
    later = first.decide(450).decision_id
    second.observe(second.decide(9).decision_id, np.arange(9) % 2)
    merged = [its.Agent.merge(pair) for pair in itertools.permutations([first, second])]
    pd.testing.assert_frame_equal(*(agent.journal() for agent in merged))
    for agent in merged:  # The last nine wait for the older decisions.
        assert (agent.health["counted"], agent.health["waiting"]) == (600, 9)
        agent.observe(later, np.arange(450) % 2)
        assert "1059 rewards" in repr(agent)


@pytest.mark.slow
def test_replicas_keep_each_others_arms_and_demonstrations():
    bandit = its.Bandit.independent(["a", "b"])
    demos = its.Demonstrations(["a"], [0.1], expert=EXPERT, name="ana")
    first = its.Agent(bandit, demos, sampler="bootstrap", seed=0)
    first.retire_arm("b")
    second = copy.deepcopy(first)
    second.add_arm("b")
    for replica, arm, reward in ((first, "c", 0.5), (second, "d", -0.5)):
        replica.add_arm(arm)
        replica.update([arm] * 50, 4 * reward + np.tile([-1.0, 1.0], 25))
        replica.add_demos(its.Demonstrations(["a"], [reward], expert=EXPERT, name="ana"))
    tables = []
    for group in ([first, second], [second, its.Agent.merge([second, first]), first]):
        merged = its.Agent.merge(group)
        assert merged.experts()["decisions"].to_dict() == {"ana": 3}
        assert "103 rewards" in repr(merged)
        tables.append(merged.summary())
    assert tables[0].index.tolist() == ["a", "b", "c", "d"]
    np.testing.assert_allclose(tables[0]["mean"][2:], [100 / 51, -100 / 51], atol=0.03)
    pd.testing.assert_frame_equal(*tables)


def test_the_journal_keeps_the_last_decisions_row_by_row():
    agent = clicker(max_decisions=100)
    made = agent.decide(100).decision_id.tolist()
    with pytest.warns(its.InferenceWarning, match="1 decisions were dropped"):
        made += agent.decide(1).decision_id.tolist()
    assert agent.journal().decision_id.tolist() == made[1:]


def test_an_agent_that_is_loaded_for_each_request_plays_at_its_propensities(tmp_path):
    clicker().save(tmp_path / "agent")
    made = pd.concat(its.Agent.load(tmp_path / "agent").decide(1) for _ in range(45))
    assert made.arm.nunique() == 3
    assert made.decision_id.is_unique
    resumed = [its.Agent.load(tmp_path / "agent", resume=True).decide(9).arm for _ in range(2)]
    assert resumed[0].equals(resumed[1])


@pytest.mark.parametrize("seed", [0, 1])
def test_the_callers_own_seed_shares_no_stream_with_the_agents(seed):
    arms = clicker(seed=seed).decide(6000).arm
    rates = pd.Series(np.random.default_rng(seed).random(6000) < 0.1).groupby(arms)
    assert (np.abs(rates.mean() - 0.1) < MAX_Z * np.sqrt(0.09 / rates.size())).all()


def test_outcomes_in_a_series_or_a_dict_are_matched_by_id():
    for kind in (pd.Series, dict):
        agent = its.Agent(its.Bandit.independent(3), seed=0)
        ids = agent.decide(3, ids=[30, 10, 20]).decision_id
        agent.observe(ids, kind({10: 0.1, 20: 0.2, 30: 0.3}))
        assert agent.journal().reward.tolist() == [0.3, 0.1, 0.2]
    with pytest.raises(its.InputError, match="neither these ids"):
        agent.observe(ids, pd.Series({"x": 0.1, "y": 0.2, "z": 0.3}))


@pytest.mark.parametrize("wait", ["P1M", "1 month", "1,5 days", -1, "soon"])
def test_a_wait_that_could_be_misread_is_refused(wait):
    with pytest.raises(its.InputError, match="older_than"):
        clicker().expire(wait)


@pytest.mark.slow
def test_a_retried_request_gets_the_same_decision_and_an_id_serves_one_row(log):
    agent, rows = seller(log), customers(np.random.default_rng(6), 20).assign(order=range(20))
    before = pd.Timestamp.now("UTC")
    made = agent.decide(rows[:12], ids="order", keep="order")
    again = agent.decide(rows[::-1], ids=rows.order[::-1], keep=["order"])
    pd.testing.assert_frame_equal(again.loc[made.index], made)
    journal = agent.journal()
    assert sorted(journal.decision_id) == sorted(journal.order) == list(range(20))
    assert journal.time.between(before.floor("ms"), pd.Timestamp.now("UTC")).all()
    with pytest.raises(its.InputError, match="used for another row"):
        agent.decide(rows[1:2], ids=[0])


def test_an_overruled_decision_and_a_refund_count_as_what_really_happened():
    agent = its.Agent(its.Bandit.independent(["a", "b"]), seed=0)
    made = agent.decide(2)
    other = "b" if made.arm[0] == "a" else "a"
    agent.observe(made.decision_id, [1.0, 2.0], arm=[other, None])
    with pytest.raises(its.InputError, match="replace=True"):
        agent.observe(made.decision_id[1], 0.0)
    agent.observe(made.decision_id[1], 0.0, replace=True)
    journal = agent.journal()
    assert (journal.arm[0], journal.propensity.isna().tolist()) == (other, [True, False])
    totals = agent._memory.knowledge.target.rewards.slope(np.zeros(2))
    np.testing.assert_allclose(totals, [other == "a", other == "b"], atol=1e-12)


def options(rng, decisions, items=("p", "q", "r")):
    rows = pd.DataFrame(itertools.product(range(decisions), items), columns=["decision", "arm"])
    return rows.assign(quality=rng.normal(size=len(rows)), email="someone@example.org")


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(7)
    rows = options(rng, 80)
    chosen = rows.groupby("decision").quality.transform("max") == rows.quality
    rewards = (2 * rows.quality + rng.normal(size=len(rows))).where(chosen)
    return its.read_log(rows.assign(chosen=1 * chosen, reward=rewards), features="quality")


def shopkeeper(shop):
    return its.Agent.from_log(shop, expert=EXPERT, prior_sd=1.0, noise_sd=1.0, seed=0)


@pytest.mark.slow
def test_a_column_that_was_neither_read_nor_asked_for_is_not_stored(shop, tmp_path):
    agent, rows = shopkeeper(shop), options(np.random.default_rng(8), 3)
    agent.decide(rows.assign(sku="kept"), keep="sku")
    agent.save(tmp_path / "agent")
    with (tmp_path / "agent").open("rb") as file:
        payload = file.read().split(b"\n", 3)[3]
    (tmp_path / "agent.npz").write_bytes(payload)
    header = np.load(tmp_path / "agent.npz")["header"].tobytes()
    assert (b"kept" in header, b"example.org" in header) == (True, False)
    assert set(its.Agent.load(tmp_path / "agent").journal().sku) == {"kept"}


def test_the_best_k_options_come_at_their_propensities():
    agent = its.Agent(its.Bandit.independent(3), seed=0)
    agent.update([0, 1, 2, 2] * 2, [1.0, 0.5, 0.0, -0.5, 0.8, 0.1, 0.2, 0.1])
    made = agent.decide(3000, k=2)
    assert made.position.tolist() == [1, 2] * 3000
    assert (made.groupby(level=0).arm.nunique() == 2).all()
    for _, part in made.groupby("arm"):
        chance = part.propensity.iloc[0]
        assert abs(len(part) / 3000 - chance) < MAX_Z * math.sqrt(chance * (1 - chance) / 3000)
    agent.observe(made.decision_id.iloc[:2], [0.3, 0.4])
    assert (agent.health["waiting"], agent.health["pending"]) == (2, 5998)


@pytest.mark.slow
def test_a_candidate_that_the_log_never_showed_is_judged_by_its_features(shop):
    agent, rows = shopkeeper(shop), options(np.random.default_rng(9), 50, ("p", "new", "q"))
    rows["quality"] = np.where(rows.arm == "new", 4.0, -1.0)
    with warnings.catch_warnings(action="error"):
        made = agent.decide(rows, k=2)
    assert (made.arm[made.position == 1] == "new").mean() > 0.9
    agent.observe(made.decision_id[made.arm == "new"], np.random.default_rng(0).normal(8, 1, 50))
    assert agent.arms == ["p", "q", "r", "new"]
    assert len(agent.journal()) == 300
