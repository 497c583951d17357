import dataclasses
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest

import ppl_its as its
from ppl_its.simulation.runs import Runner

import cases

FIVE = its.Scenario(num_arms=5)
LINEAR = its.Scenario(num_arms=20, dim=5)


def final(world, method, num_runs, **options):
    return its.simulate(world, method=method, num_runs=num_runs, **options)["regret"][:, -1].values


def z_score(regrets, mean, error):
    return (regrets.mean() - mean) / math.hypot(regrets.std() / math.sqrt(len(regrets)), error)


# Found independently of this package; NUTS is held to the regret of exact draws.
@pytest.mark.parametrize(
    ("world", "method", "num_runs", "mean", "error"),
    [
        pytest.param(FIVE, "uninformed", 1000, 37.3, 0.3, marks=pytest.mark.slow),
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
    runner = Runner(FIVE, "partial", None, seed=0, batch_size=4, vectorised=True)
    regrets = np.concatenate([batch["regret"][:, 0] for batch in runner.play(range(6), steps)])
    np.testing.assert_allclose(regrets, final(FIVE, "partial", 6))


@pytest.mark.slow
def test_nuts_has_the_same_regret_in_the_vectorised_program():
    """Rounding parts the two chains, so they agree only within Monte Carlo error."""
    runner = Runner(FIVE, "nuts", None, seed=0, batch_size=100, vectorised=True)
    (batch,) = runner.play(range(100), np.array([1000]))
    gaps = batch["regret"][:, 0] - final(FIVE, "nuts", 100)
    assert abs(gaps.mean()) <= 4 * gaps.std() / 10 + 1e-6
    assert not batch["stuck"].any()


@pytest.mark.slow
def test_methods_meet_the_same_worlds_logs_and_noise():
    first, second = (its.simulate(FIVE, method=m, num_runs=50) for m in ("partial", "bootstrap"))
    np.testing.assert_array_equal(first["arms_shown"], second["arms_shown"])
    no_log = FIVE.replace(num_demos=0)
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
@pytest.mark.slow
def test_the_best_arm_is_shown_as_often_as_the_policy_implies(settings, chance):
    world = FIVE.replace(**{"lam": math.inf} | settings)
    shown = its.simulate(world, method="partial", num_runs=1000)["best_shown"].mean()
    assert abs(shown - chance) < cases.MAX_Z * math.sqrt(chance * (1 - chance) / 1000)


@pytest.mark.slow
def test_an_estimated_beta_is_recorded_with_its_bound():
    result = its.simulate(
        FIVE, method="bootstrap", assume=its.Expert(beta="entropy", lam=10), num_runs=40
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


@dataclasses.dataclass(frozen=True)
class GivesUp:
    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        return {"theta": jnp.full(5, jnp.nan)}, state, {"failed": True}


@pytest.mark.slow
def test_a_sampler_with_no_draw_gives_nan_and_a_warning():
    with pytest.warns(its.InferenceWarning, match="no draw to give in 2 of 2 runs"):
        assert np.isnan(final(FIVE, GivesUp(), 2)).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: its.Scenario(beta=[1, 2], lam=[1, 2, 3]), "one entry for each expert"),
        (lambda: its.Scenario(contextual=True), "needs dim"),
        (lambda: its.Scenario(epsilon=2), "between 0 and 1"),
        (lambda: its.simulate(FIVE, method="mcmc"), "choose from uninformed"),
        (lambda: its.simulate(FIVE, record_steps=[1001]), "from 1 to the horizon"),
        (lambda: its.simulate(FIVE, assume=[its.Expert()] * 2), "list of 1"),
        (lambda: its.simulate(FIVE, method="bootstrap", assume=its.Expert()), "use 'nuts'"),
    ],
)
def test_bad_settings_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
