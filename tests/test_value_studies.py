"""`Bandit(value=)` in simulated worlds, replays, calibration and comparisons."""

import json

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import norm
from test_value import BANDIT, CHOSEN, DEMOS, DOSES, GRID, PAID, PULLED, peak, peaks

import ppl_its as its

from cases import MAX_Z


class FromThePrior:
    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        return {"theta": jax.random.normal(key, (evidence.dim,))}, state, {}


def squared(theta, options):
    return theta[0] ** 2 * options[..., 0]


def test_a_scenarios_value_needs_features_and_allows_no_estimate_of_beta():
    with pytest.raises(its.InputError, match="a value needs dim"):
        its.Scenario(value=squared)
    with pytest.raises(its.InputError, match="assume another beta"):
        its.simulate(its.Scenario(dim=1, value=squared), assume=its.Expert(beta="mle"))


@pytest.mark.slow
def test_a_scenario_pays_by_its_value_and_the_learner_knows_it():
    # Each feature is 1 or -1, so any draw of θ prefers the right arm, and a wrong one costs 2 θ².
    world = its.Scenario(dim=1, num_arms=2, value=squared, contextual=True, horizon=50)
    policy = its.Thompson(floor=0.4)
    result = its.simulate(world, method=FromThePrior(), policy=policy, record="theta", num_runs=40)
    errors = np.diff(result.regret, prepend=0) / (2 * result.theta.to_numpy() ** 2)
    np.testing.assert_allclose(errors, errors.round(), atol=1e-9)
    chance = 0.4 / 2 / 2  # A random arm is the other one, and the two differ.
    assert abs(errors.mean() - chance) < MAX_Z * np.sqrt(chance * (1 - chance) / errors.size)


@pytest.mark.slow
def test_a_replay_pays_by_its_bandits_value():
    bandit = its.Bandit.contextual(2, value=peak, num_features=1)
    features = np.tile(DOSES, (len(CHOSEN), 1, 1))
    demos = its.Demonstrations(CHOSEN, features=features, expert=DEMOS.expert)
    truth = np.array([0.5, 0.6])
    replay = its.Replay(bandit, [truth], [demos], horizon=200)
    result = its.simulate(replay, method=FromThePrior(), record=["arm", "reward"], num_runs=5)
    means = peak(truth, DOSES)
    earned = means[result.arm]
    np.testing.assert_allclose(result.regret, (means.max() - earned).cumsum(1), atol=1e-9)
    assert abs((result.reward - earned).mean()) < MAX_Z / np.sqrt(earned.size)
    assert json.loads(result.attrs["settings"])["scenario"]["value"]["part"] == "peak"


@pytest.mark.slow
def test_a_comparison_accepts_the_posterior_under_the_value_and_not_the_prior():
    prior = norm.logpdf(GRID).sum(1)
    likelihood = norm.logpdf(PAID, peaks()[:, PULLED]).sum(1)
    likelihood += log_softmax(2 * peaks(), 1)[:, CHOSEN].sum(1)
    rng = np.random.default_rng(0)

    def draws(log_density):
        nodes = rng.choice(GRID, (4, 1000), p=softmax(log_density))
        return its.Draws(nodes + rng.uniform(-1 / 60, 1 / 60, nodes.shape))  # within their cells

    entrants = {"right": draws(prior + likelihood), "prior": draws(prior)}
    table = its.compare(BANDIT, DEMOS, its.History(PULLED, PAID), samplers=entrants)
    assert "differs" not in table.verdict["right"]
    assert "chances of being best" in table.verdict["prior"]


@pytest.mark.slow
def test_calibration_under_a_value_passes_nuts_and_sees_ignored_choices():
    template = (BANDIT, DEMOS, its.History(PULLED, PAID))
    assert its.calibrate(*template, num_datasets=200, thin=2).passed
    ignorant = its.calibrate(*template, sampler=FromThePrior(), num_datasets=200)
    assert not ignorant.table.passed["log p(choices | theta)"]
