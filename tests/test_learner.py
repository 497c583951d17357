"""`Agent` and `simulate` are one learner: with the same randomness and rewards, the same arms."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import ppl_its as its
from ppl_its.agent import deciding, programs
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
        return programs.stream_key(jnp.array(deciding._key(SEED, number)), 0)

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
        pytest.param(its.NUTS().online(), "gittins", None, marks=pytest.mark.slow),
    ],
    ids=[*CLASSES, "indifferent", "floor and half-life", "a pool"],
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
def test_a_rule_that_scores_all_arms_alike_plays_each_as_often():
    world = its.Scenario(num_arms=4, horizon=400)
    arms = its.simulate(world, method="partial", policy=indifferent, num_runs=1, record=["arm"])
    shares = np.bincount(arms["arm"].values[0], minlength=4) / 400
    assert np.abs(shares - 0.25).max() < MAX_Z * np.sqrt(0.25 * 0.75 / 400)
