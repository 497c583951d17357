import dataclasses
import json
import math
import os
from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_its as its
from ppl_its.simulation.runs import Runner
from ppl_its.simulation.settings import Experiment

import cases

FIVE = its.Scenario(num_arms=5)
# The tests of sweeps play this shape too.
SHORT = its.Scenario(horizon=20)
LINEAR = its.Scenario(num_arms=20, dim=5)


def final(world, method, num_runs, **options):
    return its.simulate(world, method=method, num_runs=num_runs, **options)["regret"][:, -1].values


def z_score(regrets, mean, error):
    return (regrets.mean() - mean) / math.hypot(regrets.std() / math.sqrt(len(regrets)), error)


# Found independently of this package; NUTS is held to the regret of exact draws.
@pytest.mark.parametrize(
    ("world", "method", "num_runs", "mean", "error"),
    [
        (FIVE, "uninformed", 1000, 37.3, 0.3),
        (FIVE, "partial", 1000, 34.1, 0.2),
        (FIVE, "nuts", 200, 10.2, 0.4),
        pytest.param(FIVE, "bootstrap", 200, 8.1, 0.3, marks=pytest.mark.slow),
        pytest.param(
            FIVE.replace(beta=1, lam=math.inf), "nuts", 200, 23.8, 0.6, marks=pytest.mark.slow
        ),
        pytest.param(LINEAR, "partial", 500, 56.2, 0.3, marks=pytest.mark.slow),
        pytest.param(LINEAR, "nuts", 200, 23.4, 0.6, marks=pytest.mark.slow),
    ],
)
def test_regret_matches_the_reference(world, method, num_runs, mean, error):
    assert abs(z_score(final(world, method, num_runs), mean, error)) < 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A chain that never moves, and does not say so."""

    def init(self, key, evidence):
        return its.Bootstrap().draw(key, (), evidence)[0]

    def draw(self, key, state, evidence):
        return state, state, {}


@pytest.mark.slow
def test_a_frozen_chain_is_reported_and_fails_the_reference_check():
    with pytest.warns(its.InferenceWarning, match="did not move"):
        result = its.simulate(FIVE, method=Frozen(), num_runs=1000)
    assert (result["stuck"] == 999).all()
    assert z_score(result["regret"][:, -1].values, 10.2, 0.4) > 3


def test_a_run_is_the_same_whatever_the_number_of_runs_or_the_batching():
    few = its.simulate(FIVE, num_runs=3, batch_size=1)
    many = its.simulate(FIVE, num_runs=11, batch_size=4, record_steps=[10, 1000])
    np.testing.assert_array_equal(few["regret"].sel(step=[10, 1000]), many["regret"][:3])
    assert not np.array_equal(few["regret"], its.simulate(FIVE, num_runs=3, seed=1)["regret"])
    assert few["regret"].dims == ("run", "step")
    assert (few["regret"].diff("step") >= 0).all()
    assert json.loads(few.attrs["settings"])["assume"][0]["lam"] == 10
    assert "numpyro" in json.loads(few.attrs["versions"])


@pytest.mark.slow
def test_the_vectorised_program_of_an_accelerator_plays_the_same_runs():
    steps = np.array([1000])
    runner = Runner(Experiment(FIVE, "partial"), batch_size=4, vectorised=True)
    regrets = np.concatenate([batch["regret"][:, 0] for batch in runner.play(range(6), steps)])
    np.testing.assert_allclose(regrets, final(FIVE, "partial", 6))


@pytest.mark.slow
def test_nuts_has_the_same_regret_in_the_vectorised_program():
    """Rounding parts the two chains, so they agree only within Monte Carlo error."""
    world, runs = FIVE.replace(horizon=100), 200
    runner = Runner(Experiment(world, "nuts"), batch_size=runs, vectorised=True)
    with mock.patch.dict(os.environ, PPL_ITS_FUSE="off"):  # as on an accelerator
        (batch,) = runner.play(range(runs), np.array([world.horizon]))
    gaps = batch["regret"][:, 0] - final(world, "nuts", runs)
    assert abs(gaps.mean()) <= 4 * gaps.std() / math.sqrt(runs) + 1e-6
    assert not batch["stuck"].any()


@pytest.mark.slow
def test_methods_meet_the_same_worlds_logs_and_noise():
    first, second = (its.simulate(SHORT, method=m, num_runs=50) for m in ("partial", "bootstrap"))
    np.testing.assert_array_equal(first["arms_shown"], second["arms_shown"])
    no_log = SHORT.replace(num_demos=0)
    np.testing.assert_array_equal(final(no_log, "partial", 20), final(no_log, "uninformed", 20))


def test_other_competence_compiles_nothing(compilations):
    final(FIVE, "nuts", 1)
    compilations.clear()
    final(FIVE.replace(beta=-2, lam=math.inf), "nuts", 3, assume=its.Expert(beta=1, lam=0.5))
    assert not compilations


@pytest.mark.parametrize(
    ("settings", "chance"),
    [
        ({"beta": 0}, 1 - 0.8**10),
        ({"epsilon": 0.9}, 1 - (0.9 * 0.8) ** 10),
        ({"epsilon": 0.9, "beta": -1}, 1 - (1 - 0.9 / 5) ** 10),
        ({"epsilon": 0.0, "lam": 0}, 0.2),
    ],
)
def test_the_best_arm_is_shown_as_often_as_the_policy_implies(settings, chance):
    world = SHORT.replace(**{"lam": math.inf} | settings)
    shown = its.simulate(world, method="partial", num_runs=1000)["best_shown"].mean()
    assert abs(shown - chance) < cases.MAX_Z * math.sqrt(chance * (1 - chance) / 1000)


@pytest.mark.slow
def test_an_estimated_beta_is_recorded_with_its_bound():
    result = its.simulate(
        SHORT, method="bootstrap", assume=its.Expert(beta="entropy", lam=10), num_runs=40
    )
    one_arm = result["arms_shown"] == 1
    assert 0 < one_arm.sum() < 40
    np.testing.assert_array_equal(result["beta_at_bound"][:, 0], one_arm)
    np.testing.assert_allclose(result["beta_estimate"][one_arm], 50 / math.sqrt(0.8))


def gain(world, num_runs, assume=None):
    """How many standard errors informed TS lies below partially informed TS."""
    saved = final(world, "partial", num_runs) - final(world, "nuts", num_runs, assume=assume)
    return saved.mean() / (saved.std() / math.sqrt(num_runs))


@pytest.mark.slow
def test_choices_help_in_a_contextual_bandit_with_clicks():
    world = its.Scenario(num_arms=4, dim=3, contextual=True, reward="bernoulli", horizon=60)
    assert gain(world, 100) > 3


@pytest.mark.slow
def test_inferred_trust_gains_from_a_good_expert_and_survives_a_contrary_one():
    assert gain(FIVE, 100, its.Expert()) > 3
    contrary = FIVE.replace(beta=-5, lam=math.inf)
    learned = its.simulate(contrary, assume=its.Expert(), num_runs=30)
    on_faith = final(contrary, "nuts", 30, assume=its.Expert(beta=5, lam=10))
    assert learned["regret"][:, -1].mean() < on_faith.mean() / 10
    assert learned["well_informed"].mean() < 0.5


def assert_same_mean(first, second):
    error = second.std() / math.sqrt(len(second))
    assert abs(z_score(first, second.mean(), error)) < cases.MAX_Z


@pytest.mark.slow
def test_costs_are_the_mirror_image_of_rewards():
    world = SHORT.replace(costs=True, prior_mean=3.0)
    result = its.simulate(world, method="bootstrap", num_runs=1000, record=["arm", "theta"])
    theta = result["theta"].values
    paid = np.take_along_axis(theta, result["arm"].values, 1)
    np.testing.assert_allclose(result["regret"], (paid - theta.min(1, keepdims=True)).cumsum(1))
    mirrored = its.simulate(SHORT.replace(prior_mean=-3.0), method="bootstrap", num_runs=1000)
    assert_same_mean(result["regret"].values[:, -1], mirrored["regret"].values[:, -1])
    assert_same_mean(result["best_shown"].values, mirrored["best_shown"].values)


@pytest.mark.slow
def test_each_arm_pays_with_its_own_noise_and_the_learner_knows_it():
    ratios = [1e-3, 1, 1, 1, 30]
    world = SHORT.replace(noise_sd=2.0, noise_ratios=ratios, beta=0)
    result = its.simulate(world, method="partial", num_runs=1000, record=["arm", "reward", "theta"])
    arms, theta = result["arm"].values, result["theta"].values
    noise = result["reward"].values - np.take_along_axis(theta, arms, 1)
    squares = (noise / (2 * np.take(ratios, arms))) ** 2
    assert abs(squares.mean() - 1) < cases.MAX_Z * math.sqrt(2 / squares.size)
    # Under its own prior and noise, Thompson sampling plays each arm as often as that is best.
    for arm in range(5):
        gaps = 1.0 * (arms[:, -1] == arm) - (theta.argmax(1) == arm)
        assert abs(z_score(gaps, 0, 0)) < cases.MAX_Z


def optimist(bandit, demos, history):
    theta = numpyro.sample("theta", dist.Normal(jnp.arange(bandit.dim) / 2, 0.5).to_event(1))
    its.likelihood(theta, bandit, demos, history)


@pytest.mark.slow
def test_a_whole_model_is_the_learners_in_simulate_and_in_a_stored_sweep(tmp_path):
    options = {"methods": ["nuts"], "num_runs": 500, "out": tmp_path}
    whole = its.sweep(SHORT, model=optimist, **options)["regret"].values[0]
    np.testing.assert_array_equal(whole[:5, -1], final(SHORT, "nuts", 5, model=optimist))
    # The same model by its keywords, and the true one, which must not get the stored runs.
    keywords = {"prior_mean": np.arange(5) / 2, "prior_scale": 0.5}
    alike = its.simulate(SHORT, num_runs=500, assume_bandit=keywords)["regret"].values
    true = its.sweep(SHORT, **options)["regret"].values[0]
    for step in (0, -1):
        assert abs(z_score((whole - alike)[:, step], 0, 0)) < cases.MAX_Z
    assert z_score((whole - true)[:, -1], 0, 0) > cases.MAX_Z


@dataclasses.dataclass(frozen=True)
class GivesUp:
    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        return {"theta": jnp.full(5, jnp.nan)}, state, {"failed": True}


@pytest.mark.slow
def test_a_sampler_with_no_draw_gives_nan_and_a_warning():
    with pytest.warns(its.InferenceWarning, match="no draw to give in 2 of 2 runs"):
        assert np.isnan(final(SHORT, GivesUp(), 2)).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: its.Scenario(beta=[1, 2], lam=[1, 2, 3]), "one entry for each expert"),
        (lambda: its.Scenario(contextual=True), "needs dim"),
        (lambda: its.Scenario(epsilon=2), "between 0 and 1"),
        (lambda: its.Scenario(costs=1), "costs must be True or False"),
        (lambda: its.Scenario(noise_ratios=[1, 2]), "for each of the 5 arms"),
        (lambda: its.simulate(FIVE, model="mine"), "must be a NumPyro model function"),
        (lambda: its.simulate(FIVE, method="mcmc"), "choose from uninformed"),
        (lambda: its.simulate(FIVE, record_steps=[1001]), "from 1 to the horizon"),
        (lambda: its.simulate(FIVE, assume=[its.Expert()] * 2), "list of 1"),
        (lambda: its.simulate(FIVE, method="bootstrap", assume=its.Expert()), "use 'nuts'"),
    ],
)
def test_bad_settings_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
