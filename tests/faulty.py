"""Samplers with known faults, which `compare` and `calibrate` must catch, and small problems."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax, random

import ppl_its as its

import shapes

BANDIT = its.Bandit([[1.0, 0.0], [0.0, 1.0], [-0.7, -0.7]], names=["a", "b", "c"])
DEMOS = its.Demonstrations(
    list("aabaca"), [1.0, 1.5, 0.0, np.nan, -0.5, np.nan], expert=its.Expert(beta=1.5, lam=2.0)
)
# Costs, with a noise for each arm, and counted rows.
COSTLY = (
    BANDIT.replace(costs=True, noise_ratios=[0.5, 1.0, 3.0], prior_mean=[-3.0, 3.0]),
    replace(DEMOS, arms=list("aab"), rewards=[-2.5, -1.5, np.nan], counts=[2, 2, 2]),
    its.History(list("bcc"), [2.0, -1.5, 4.5], counts=[1, 2, 1]),
)


def stores(table=None):
    """The bandit and the logs of several tasks."""
    log = its.read_log(shapes.stores() if table is None else table, task_column="store")
    return log.bandit(), log.demos()


@dataclass(frozen=True)
class FromThePrior:
    """Importance sampling, or with `weighs=False` its proposal alone."""

    weighs: bool = True

    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        sample = evidence.prior_sample(key)
        info = {"log_weight": evidence.log_likelihood(sample)} if self.weighs else {}
        return sample, state, info


@dataclass(frozen=True)
class IgnoresChoices:
    """θ given the rewards alone, and each belief from its prior given θ.

    With β = 0 that is the posterior. `memory` makes it an AR(1) chain with the same distribution.
    """

    memory: float = 0.0
    gives_belief: bool = True
    approximate = False

    def init(self, key, evidence):
        return random.normal(key, (1 + len(evidence.fixed.lam), evidence.dim))

    def draw(self, key, state, evidence):
        state = self.memory * state + (1 - self.memory**2) ** 0.5 * self.init(key, evidence)
        factor = evidence.conditional()
        point = factor.centre._replace(
            theta=factor.centre.theta + factor.root @ state[0], error=state[1:]
        )
        return evidence.sample(point) if self.gives_belief else {"theta": point.theta}, state, {}


@dataclass(frozen=True)
class TooNarrow:
    """Exact draws, pulled 20% of the way to their mean."""

    def init(self, key, evidence):
        def step(state, key):
            sample, state, _ = its.Exact().draw(key, state, evidence)
            return state, sample["theta"]

        start = its.Exact().init(key, evidence)
        state, draws = lax.scan(step, start, random.split(key, 100))
        return state, draws.mean(0)

    def draw(self, key, state, evidence):
        sample, inner, info = its.Exact().draw(key, state[0], evidence)
        return {"theta": state[1] + 0.8 * (sample["theta"] - state[1])}, (inner, state[1]), info


@dataclass(frozen=True)
class Tempered:
    """A random walk on the density raised to `power`."""

    power: float

    def init(self, key, evidence):
        frame = evidence.frame()
        return frame, jnp.zeros(frame.size)

    def draw(self, key, state, evidence):
        frame, z = state

        def step(z, key):
            move, accept = random.split(key)
            new = z + 0.8 * random.normal(move, z.shape)
            gain = frame.log_density(new, evidence) - frame.log_density(z, evidence)
            return jnp.where(jnp.log(random.uniform(accept)) < self.power * gain, new, z), None

        z, _ = lax.scan(step, z, random.split(key, 40))
        return frame.sample(z, evidence), (frame, z), {}


@dataclass(frozen=True)
class GivesUp(IgnoresChoices):
    """Has no draw wherever θ's first entry is likely above `limit`, and always diverges."""

    limit: float = -np.inf

    def draw(self, key, state, evidence):
        sample, state, _ = super().draw(key, state, evidence)
        failed = evidence.conditional().centre.theta[0] > self.limit
        theta = jnp.where(failed, jnp.nan, sample["theta"])
        return {"theta": theta}, state, {"failed": failed, "diverging": True}


def careless(demos):
    """The same log from an expert whose choices say nothing, where `IgnoresChoices` is right."""
    return replace(demos, expert=its.Expert(beta=0.0, lam=2.0))
