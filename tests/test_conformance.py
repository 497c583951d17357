from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import ppl_its as its
from ppl_its.samplers.registry import CLASSES

from faulty import IgnoresChoices


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_every_built_in_sampler_conforms(name):
    assert its.check_sampler(name) is None


@dataclass(frozen=True)
class Malformed:
    """A cheap sampler with one fault of form."""

    fault: str

    def init(self, key, evidence):
        return jnp.zeros(1)

    def draw(self, key, state, evidence):
        theta = random.normal(key, (evidence.dim,))
        match self.fault:
            case "is pure":
                theta += np.random.default_rng().normal(size=evidence.dim)
            case "float64":
                theta = theta.astype(jnp.float32)
            case "site names and shapes":
                return {"theta": theta, "belief": theta}, state, {}
            case "stable state":
                state = jnp.append(state, 0.0)
            case "works under jit and vmap":
                theta = theta if theta[0] > 0 else -theta
        return {"theta": theta}, state, {}


@pytest.mark.parametrize(
    "fault",
    ["is pure", "float64", "site names and shapes", "stable state", "works under jit and vmap"],
)
def test_a_fault_of_form_is_named_alone(fault):
    assert failures(Malformed(fault)) == {fault}


class IgnoresKeys(Malformed):
    def draw(self, key, state, evidence):
        return {"theta": jnp.zeros(evidence.dim)}, state, {}


@dataclass(frozen=True)
class Narrow:
    """Exact draws, pulled 20% of the way to the mode."""

    approximate = False

    def init(self, key, evidence):
        return its.Exact().init(key, evidence)

    def draw(self, key, state, evidence):
        sample, state, info = its.Exact().draw(key, state, evidence)
        return {"theta": 0.8 * sample["theta"] + 0.2 * state.envelope.touch.theta}, state, info


def failures(sampler):
    with pytest.raises(AssertionError) as caught:
        its.check_sampler(sampler)
    return {line[2:].partition(":")[0] for line in str(caught.value).splitlines()[1:]}


def test_a_sampler_that_never_moves_fails():
    expected = {"different keys differ", "does not freeze", "follows new rewards"}
    assert expected <= failures(IgnoresKeys(""))


def test_a_sampler_that_ignores_the_choices_fails():
    assert "uses the choices" in failures(IgnoresChoices())


@pytest.mark.slow
def test_a_spread_that_is_a_fifth_too_small_fails():
    assert failures(Narrow()) == {"agrees with the posterior", "agrees with the posterior online"}
