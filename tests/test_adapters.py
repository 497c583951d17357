"""Other libraries' algorithms as samplers: one of each kind."""

import pickle
from dataclasses import dataclass, replace

import blackjax
import jax
import numpy as np
import pytest
from numpyro.infer import BarkerMH, autoguide

import ppl_its as its
from ppl_its.samplers.registry import resolve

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
        its.from_blackjax(blackjax.nuts, inverse_mass_matrix=np.eye(4) + 0.5, steps=2),
        its.from_blackjax(blackjax.mgrad_gaussian, covariance=np.eye(4) + 0.5, mean=0.3),
    ],
    ids=["tuned", "about a Gaussian"],
)
@pytest.mark.slow
def test_a_kernel_that_we_set_up_follows_the_posterior(sampler):
    found, exact = (its.fit(BANDIT, DEMOS, sampler=x) for x in (sampler, "exact"))
    assert not found.approximate
    assert_same_distribution(found.theta, exact.theta)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(blackjax.hmc, {"num_integration_steps": 3}), (blackjax.nuts, {"step_size": 0.1})],
    ids=["tuned", "as given"],
)
def test_a_number_stands_for_a_diagonal_mass_matrix_and_a_wrong_size_is_refused(kind, options):
    def traced(mass):
        sampler = its.from_blackjax(kind, inverse_mass_matrix=mass, **options)
        with jax.enable_x64(True):
            target = its.evidence(BANDIT, DEMOS).final()
            return jax.eval_shape(sampler.init, jax.random.key(0), target).own

    assert traced(0.5) == traced([0.5] * 4)
    with pytest.raises(its.InputError, match=r"shape \(3, 3\), and the sampler moves 4"):
        traced(np.eye(3))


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


@dataclass(frozen=True)
class Weighted:
    """Draws of N(0, 4 I), weighted to N(0, I). Those in the far tail, which weigh little, fail."""

    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        theta = 2 * jax.random.normal(key, (2,))
        square = (theta**2).sum()
        return {"theta": theta}, state, {"log_weight": -3 / 8 * square, "failed": square > 25}


def test_weighted_draws_can_be_traced_to_their_statistics_and_lose_no_fault():
    with pytest.warns(its.InferenceWarning, match="did not converge"):
        post = its.fit(BANDIT, sampler=Weighted())
    own = np.take_along_axis(post.stats["log_weight"], post.stats["source_draw"], 1)
    np.testing.assert_allclose(own, -3 / 8 * (post.theta**2).sum(-1))
    # One draw in 23 fails, so some of a decision's 256 candidates do, but hardly the one it takes.
    with jax.enable_x64(True):
        online = resolve(Weighted()).online()
        sample, _, info = jax.jit(online.draw)(jax.random.key(0), (), its.evidence(BANDIT))
        assert info["failed"]
        assert (sample["theta"] ** 2).sum() < 25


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
        (its.from_blackjax, blackjax.nuts, {"inverse_mass_matrix": -1.0}, "a positive number"),
        (its.from_blackjax, blackjax.nuts, {"inverse_mass_matrix": np.ones((2, 2))}, "definite"),
        (its.from_blackjax, blackjax.nuts, {"inverse_mass_matrix": "dense"}, "a positive number"),
        (its.from_blackjax, blackjax.orbital_hmc, {}, "none of these"),
        (its.from_blackjax, "mala", {}, "none of these"),
        (its.from_numpyro, BarkerMH(potential_fn=abs), {}, "takes the class"),
        (its.from_numpyro, BarkerMH, {"stepsize": 1}, "stepsize"),
    ],
)
def test_bad_input(make, given, options, message):
    with pytest.raises(its.InputError, match=message):
        make(given, **options)
