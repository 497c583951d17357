"""`Agent` and `simulate` are one learner: with the same randomness and rewards, the same arms."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import ppl_its as its
from ppl_its.agent import programs
from ppl_its.policies.registry import CLASSES
from ppl_its.simulation import playing

from cases import MAX_Z

STEPS, SEED = 30, 7
BANDIT = its.Bandit.independent(4)
DEMOS = its.Demonstrations([0, 2, 2], [0.1, 0.5, None], expert=its.Expert(beta=1.0, lam=2.0))


class Unpadded:
    """An agent pads the evidence for our samplers, which then take other random numbers."""

    def __init__(self, sampler):
        self.init, self.draw = sampler.init, sampler.draw
        if hasattr(sampler, "frame_position"):
            self.frame_position = sampler.frame_position


def indifferent(key, outlook):
    return jnp.zeros(len(outlook.offered))


@pytest.fixture
def with_the_agents_keys(monkeypatch):
    keys_of = playing.keys_of

    def stream(number):
        return programs.stream_key(jnp.array(programs.key_of(SEED, number)), 0)

    def keys(key, number):
        ours = {"init": random.fold_in(stream(programs.START), 0), "draw": stream(programs.DECIDE)}
        return keys_of(key, number)._replace(**ours)

    monkeypatch.setattr(playing, "keys_of", keys)


@pytest.mark.parametrize(
    ("sampler", "policy", "half_life"),
    [
        *((its.Bootstrap(), name, None) for name in CLASSES),
        (its.Bootstrap(), indifferent, None),
        (its.Bootstrap(), its.Thompson(floor=0.3), 5),
        (its.NUTS().online(), "gittins", None),
        (its.NUTS().online(), "thompson", None),
    ],
    ids=[*CLASSES, "indifferent", "floor and half-life", "a pool", "the default pair"],
)
@pytest.mark.slow
def test_an_agent_plays_the_arms_of_a_simulation(sampler, policy, half_life, with_the_agents_keys):
    world = its.Replay(BANDIT, [[0.1, 0.3, 0.0, 0.2]], [DEMOS], horizon=STEPS)
    options = {"policy": policy, "half_life": half_life}
    run = its.simulate(
        world, method=Unpadded(sampler), num_runs=1, record=["arm", "reward"], **options
    )
    arms, rewards = (run[name].values[0].tolist() for name in ("arm", "reward"))
    agent = its.Agent(BANDIT, DEMOS, sampler=Unpadded(sampler), seed=SEED, horizon=STEPS, **options)
    played = []
    for reward in rewards:
        played.append(agent.select())
        agent.update(played[-1], reward)
    assert played == arms
    assert len(set(arms)) > 1


@pytest.mark.slow
def test_default_agents_play_each_arm_as_often_as_default_simulations():
    """Here nothing is patched, and the agents' problem is padded."""
    bandit, means, runs = its.Bandit.independent(3), np.array([0.0, 0.6, 0.3]), 150
    demos = its.Demonstrations([0, 2, 2], [0.1, 0.5, None])
    world = its.Replay(bandit, [means], [demos], horizon=STEPS)
    simulated = its.simulate(world, num_runs=4 * runs, record=["arm"])["arm"].values
    rng, live = np.random.default_rng(0), np.empty((runs, STEPS), int)
    for run in range(runs):
        agent = its.Agent(bandit, demos, seed=run)
        for step in range(STEPS):
            live[run, step] = arm = agent.select()
            agent.update(arm, rng.normal(means[arm]))
    # Each arm's share of each third of a run.
    shares = [np.eye(3)[x].reshape(len(x), 3, -1, 3).mean(2) for x in (simulated, live)]
    error = np.sqrt(sum(x.var(0) / len(x) for x in shares))
    assert (np.abs(shares[0].mean(0) - shares[1].mean(0)) < MAX_Z * error).all()


@pytest.mark.slow
def test_a_rule_that_scores_all_arms_alike_plays_each_as_often():
    world = its.Scenario(num_arms=4, horizon=400)
    arms = its.simulate(world, method="partial", policy=indifferent, num_runs=1, record=["arm"])
    shares = np.bincount(arms["arm"].values[0], minlength=4) / 400
    assert np.abs(shares - 0.25).max() < MAX_Z * np.sqrt(0.25 * 0.75 / 400)
