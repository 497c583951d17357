"""An agent whose log shows no units learns them from its own rewards."""

import copy
import runpy
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_its as its
from ppl_its.agent import units
from ppl_its.agent.arms import Arms
from ppl_its.problem import Problem, Rows

from cases import MAX_Z

STUDY = runpy.run_path(str(Path(__file__).parents[1] / "validation" / "cold_start.py"))
ARMS = STUDY["ARMS"]
CHOICES = pd.DataFrame({"arm": np.repeat(ARMS, [2, 3, 28, 3, 4])})
LOG = its.read_log(CHOICES)


def priors(agent):
    bandit = agent.problem.bandit
    return bandit.prior_mean.loc, bandit.prior_scale.loc, bandit.noise_sd.rate


@pytest.mark.parametrize(("kind", "bound"), [("random", 1.25), ("good", 1.0), ("one row", 1.25)])
@pytest.mark.slow
def test_the_regret_is_that_of_conjugate_sampling_in_any_units(kind, bound):
    worlds = enumerate(list(STUDY["UNITS"].values()) * 6, 500)
    own, baseline = np.transpose([STUDY["regrets"](kind, x, seed, 200) for seed, x in worlds])
    excess = own - bound * baseline
    assert excess.mean() < 2 * excess.std() / np.sqrt(len(excess))


@pytest.mark.slow
def test_the_choices_say_as_much_in_any_units():
    """One arm's rewards show the units, and nothing of the arms' order."""
    before = its.Agent.from_log(LOG, seed=0).summary(num_draws=4000)["prob_best"]
    assert before["c"] > 0.4
    for level, sd in [(0.001, 1e-4), (1e6, 1e5)]:
        agent = its.Agent(LOG.bandit(), LOG.demos(), seed=0)
        agent.update(["a"] * 20, level + sd * np.tile([-1, 1], 10))
        table = agent.summary(num_draws=4000)
        assert abs(table["mean"]["a"] - level) < MAX_Z * sd / np.sqrt(20)
        assert abs(table["prob_best"]["c"] - before["c"]) < MAX_Z * np.sqrt(2 * 0.25 / 1000)


@pytest.mark.slow
def test_the_belief_is_the_same_in_any_order_after_a_correction_a_merge_and_a_file(tmp_path):
    rng = np.random.default_rng(0)
    arms = rng.integers(5, size=400)
    rewards = rng.normal(1e6 + 30.0 * arms, 10)
    names = np.array(ARMS)[arms]
    at_once = its.Agent.from_log(LOG, seed=0)
    one, other = copy.deepcopy(at_once), copy.deepcopy(at_once)
    at_once.update(names, rewards)

    singly = its.Agent.from_log(LOG, seed=0, max_decisions=10)  # Most end in its archive.
    for row in rewards.argsort():
        singly.update(names[row], rewards[row])
    one.update(names[1:200], rewards[1:200])
    other.update(names[200:], rewards[200:])
    wrong = other.decide(1).decision_id
    with pytest.warns(its.InferenceWarning, match="lie far below"):
        other.observe(wrong, 0.001, arm=names[0])
    other.observe(wrong, rewards[0], replace=True)
    singly.save(tmp_path / "agent")
    loaded = its.Agent.load(tmp_path / "agent", resume=True)
    assert [loaded.select() for _ in range(20)] == [singly.select() for _ in range(20)]

    expected = pd.Series(rewards).groupby(arms).agg(["mean", "sem"])
    sd = expected["sem"].to_numpy()
    for agent in (at_once, singly, loaded, its.Agent.merge([one, other])):
        assert priors(agent) == priors(at_once)
        table = agent.summary()
        assert (np.abs(table["mean"].to_numpy() - expected["mean"].to_numpy()) < 0.25 * sd).all()
        np.testing.assert_allclose(table["sd"], sd, rtol=0.15)


def from_its_parts(log, *, curves, seed):
    return its.Agent(log.bandit(curves=curves), log.demos(), seed=seed)


@pytest.mark.parametrize("start", [its.Agent.from_log, from_its_parts])
@pytest.mark.slow
def test_a_log_whose_features_carry_no_level_gets_one(start, tmp_path):
    rng = np.random.default_rng(1)
    arms = pd.DataFrame({"arm": ARMS, "size": [1.0, 2.0, 5.0, 3.0, 4.0]})
    log = its.read_log(CHOICES, arms=arms)
    agent = start(log, curves=False, seed=0)
    means = dict(zip(ARMS, 5000 + 20 * arms["size"], strict=True))
    own_features = log.encoding.actions()
    for arm in ARMS * 8:
        agent.update(arm, rng.normal(means[arm], 10))
    agent.save(tmp_path / "agent")
    table = its.Agent.load(tmp_path / "agent").summary(features=own_features)
    assert (np.abs(table["mean"] - pd.Series(means)) < MAX_Z * table["sd"]).all()
    assert table["sd"].max() < 5


@pytest.mark.slow
def test_a_large_problem_takes_its_chain_along_into_new_units():
    arms = pd.DataFrame({"arm": range(3000), "size": np.linspace(0, 1, 3000)})
    log = its.read_log(pd.DataFrame({"arm": [2999, 2500, 2800]}), arms=arms)
    agent = its.Agent(log.bandit(), log.demos(its.Expert(beta=None, lam=1.0)), seed=0)
    agent.update([0, 0], [1e6, 1e6 + 5])
    agent.select()
    rng = np.random.default_rng(0)
    for arm, mean in ((0, 1e6), (2999, 1e6 + 5000)):
        agent.update([arm] * 400, rng.normal(mean, 100, 400))
    table = agent.summary(num_draws=400).iloc[[0, -1]]
    assert (np.abs(table["mean"] - [1e6, 1e6 + 5000]) < MAX_Z * table["sd"]).all()
    np.testing.assert_allclose(table["sd"], 100 / np.sqrt(400), rtol=0.4)


def test_only_what_nothing_has_settled_is_learned():
    everything = {"prior_mean", "prior_scale", "noise_sd", "noise_spread"}
    one_row = its.read_log(pd.DataFrame({"arm": ["a"], "reward": [55.0]}), arms=ARMS)
    assert LOG.bandit().guessed == one_row.bandit().guessed == everything
    assert LOG.bandit(prior_mean=3.0, noise_sd=2.0).guessed == {"prior_scale"}
    assert LOG.bandit(beta=2.0).guessed == everything - {"prior_scale"}
    assert LOG.bandit().replace(noise_sd=2.0).guessed == {"prior_mean", "prior_scale"}
    assert not LOG.bandit().replace(prior_cov=4.0).guessed
    assert not its.read_log(CHOICES.assign(reward=np.sin(range(40)))).bandit().guessed
    given = LOG.bandit(prior_mean=3.0, prior_sd=2.0, noise_sd=1.0)
    assert units.opening(given) is given


@pytest.mark.parametrize(
    ("family", "mean", "level"), [("bernoulli", 0.003, -5.8), ("poisson", 3000, 8.0)]
)
def test_clicks_and_counts_get_their_level_on_the_scale_of_their_link(family, mean, level):
    bandit = its.read_log(CHOICES, reward=family).bandit()
    assert bandit.guessed == {"prior_mean", "prior_scale"}
    rng = np.random.default_rng(0)
    rewards = rng.poisson(mean, 5000) if family == "poisson" else rng.random(5000) < mean
    tally = units.Tally.empty(5).add(Rows(np.arange(5000) % 5, 1.0 * rewards, None))
    found = units.Units.of(tally, bandit.family)
    assert abs(found.centre - level) < 1 and found.spread == 1


def test_what_other_tasks_showed_keeps_its_logits_in_the_new_units():
    guessed = LOG.bandit().guessed | {units.RECORD}
    common, lean = np.arange(5.0), np.ones(5)
    bandit = units.opening(LOG.bandit().replace(prior_mean=common, guessed=guessed))
    problem = Problem.of(bandit, LOG.demos(its.Expert(beta=dist.LogNormal(0.7, 0.2), lean=lean)))
    found = units.in_units(problem, Arms.of(bandit, None), guessed, units.Units(55.0, 8.0, 3.0))
    (expert,) = found.experts
    logits = np.exp(expert.beta.loc) * (found.bandit.prior_mean - 55 + expert.lean)
    np.testing.assert_allclose(logits, np.exp(0.7) * (common + lean))
