"""Other libraries' algorithms as samplers: one of each kind."""

import pickle
from dataclasses import replace

import blackjax
import numpy as np
import pytest
from numpyro.infer import BarkerMH, autoguide

import ppl_its as its

from cases import assert_same_distribution
from faulty import BANDIT, DEMOS

MALA = its.from_blackjax(blackjax.mala, step_size=0.02)
KINDS = [
    MALA,
    its.from_blackjax(blackjax.sgld, step_size=0.005),
    its.from_blackjax(blackjax.meanfield_vi, coordinates="whitened"),
    its.from_blackjax(blackjax.adaptive_tempered_smc, num_particles=100),
    its.from_numpyro(BarkerMH),
    its.from_numpyro(autoguide.AutoNormal),
]


@pytest.mark.parametrize("sampler", KINDS, ids=lambda x: x.name)
@pytest.mark.slow
def test_each_kind_conforms(sampler):
    assert its.check_sampler(sampler, num_draws=400) is None


@pytest.mark.parametrize(
    "sampler",
    [
        its.from_blackjax(blackjax.hmc, num_integration_steps=3, steps=2),
        its.from_blackjax(blackjax.mgrad_gaussian, covariance=np.eye(4) + 0.5, mean=0.3),
    ],
    ids=["tuned", "about a Gaussian"],
)
@pytest.mark.slow
def test_a_kernel_that_we_set_up_follows_the_posterior(sampler):
    found, exact = (its.fit(BANDIT, DEMOS, sampler=x) for x in (sampler, "exact"))
    assert not found.approximate
    assert_same_distribution(found.theta, exact.theta)


@pytest.mark.slow
def test_pathfinder_finds_a_gaussian_posterior():
    history = its.History(list("abc") * 5, np.sin(np.arange(15)))
    sampler = its.from_blackjax(blackjax.pathfinder)
    found, exact = (its.fit(BANDIT, None, history, sampler=x) for x in (sampler, "exact"))
    assert found.approximate
    assert_same_distribution(found.theta, exact.theta)


@pytest.mark.slow
def test_an_agent_with_an_outside_sampler_is_saved_and_copied(tmp_path):
    agent = its.Agent(BANDIT, replace(DEMOS, expert=its.Expert(lam=2.0)), sampler=MALA, seed=0)
    for noise in np.random.default_rng(0).standard_normal(60):
        arm = agent.select()
        agent.update(arm, BANDIT.actions["abc".index(arm)] @ [0.0, 2.0] + noise)
    agent.save(tmp_path / "agent.its")
    with pytest.raises(its.InputError, match="pass it again"):
        its.Agent.load(tmp_path / "agent.its")
    loaded = its.Agent.load(tmp_path / "agent.its", sampler=MALA, resume=True)
    copied = pickle.loads(pickle.dumps(agent))
    assert [x.select() for x in (agent, loaded, copied)] == ["b"] * 3


def test_names_say_which_coordinates_and_which_draws_are_approximate():
    assert KINDS[2].name == "blackjax.meanfield_vi (whitened)"
    assert [x.name for x in KINDS if not x.approximate] == ["blackjax.mala", "numpyro.BarkerMH"]


@pytest.mark.parametrize(
    ("make", "given", "options", "message"),
    [
        (its.from_blackjax, blackjax.mala, {}, "needs step_size"),
        (its.from_blackjax, blackjax.mala, {"step_size": 1, "step": 2}, "cannot take 'step'"),
        (its.from_blackjax, blackjax.mclmc, {"L": 3.0}, "cannot take 'L'"),
        (its.from_blackjax, blackjax.nuts, {"coordinates": "ours"}, "'model' or 'whitened'"),
        (its.from_blackjax, blackjax.nuts, {"steps": 0}, "steps must be"),
        (its.from_blackjax, blackjax.orbital_hmc, {}, "none of these"),
        (its.from_blackjax, "mala", {}, "none of these"),
        (its.from_numpyro, BarkerMH(potential_fn=abs), {}, "takes the class"),
        (its.from_numpyro, BarkerMH, {"stepsize": 1}, "stepsize"),
    ],
)
def test_bad_input(make, given, options, message):
    with pytest.raises(its.InputError, match=message):
        make(given, **options)
