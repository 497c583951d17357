"""examples/informed_ts.py shares no code with the package, and has the same posterior."""

import ast
import contextlib
import re
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import ppl_its as its

import cases

SOURCE = (Path(__file__).parents[1] / "examples" / "informed_ts.py").read_text(encoding="utf-8")
BANDIT, DEMOS, HISTORY = cases.problem("five_arms")


def loaded(source=SOURCE):
    module = types.ModuleType("informed_ts")
    exec(compile(source, "informed_ts.py", "exec"), vars(module))
    return module


def broken(right, wrong):
    assert SOURCE.count(right) == 1
    return loaded(SOURCE.replace(right, wrong))


def data_for(script):
    """The reference problem, with rows to spare as in the middle of a run."""
    case = cases.REFERENCE["five_arms"]
    (log,), history, actions = case["experts"], case["history"], np.array(case["actions"])
    pulled = np.vstack([actions[log["arms"] + history["arms"]], np.zeros((4, 5))])
    rewards = np.array(log["rewards"] + history["rewards"] + [0.0] * 4)
    return script.Data(actions, log["beta"], log["lam"], np.array(log["arms"]), pulled, rewards)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_it_imports_nothing_from_the_package():
    imports = [x for x in ast.walk(ast.parse(SOURCE)) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [x for x in imports if "ppl_its" in ast.unparse(x)]


def test_its_posterior_is_the_librarys_unless_its_likelihood_is_broken():
    ours = its.fit(BANDIT, DEMOS, HISTORY, num_draws=2500).theta

    def compare(script):
        theirs = np.asarray(script.run_nuts(0, data_for(script), num_draws=10_000))
        cases.assert_same_distribution(theirs[None], ours)

    compare(loaded())
    halved = broken("logits = data.beta *", "logits = data.beta / 2 *")
    with pytest.raises(AssertionError):
        compare(halved)


@pytest.mark.slow
def test_its_bootstrap_is_the_librarys_unless_its_loss_is_broken():
    ours = its.fit(BANDIT, DEMOS, HISTORY, sampler="bootstrap", num_draws=5000).theta

    def compare(script):
        rng, data = np.random.default_rng(0), data_for(script)
        theirs = np.array([script.bootstrap(rng, data) for _ in range(1000)])
        cases.assert_same_distribution(theirs[None], ours)

    compare(loaded())
    unperturbed = broken("-2 * shake.weights @", "-2 * jnp.ones(10) @")
    with pytest.raises(AssertionError):
        compare(unperturbed)


@pytest.mark.slow
def test_its_algorithm_1_has_the_librarys_regret():
    script = loaded()
    script.HORIZON = 50
    theirs = np.array([script.play(script.partially_informed, seed)[-1] for seed in range(200)])
    result = its.simulate(its.Scenario(horizon=50), method="partial", num_runs=1000)
    ours = result["regret"].sel(step=50).to_numpy()
    error = np.sqrt(theirs.var() / len(theirs) + ours.var() / len(ours))
    assert abs(theirs.mean() - ours.mean()) < cases.MAX_Z * error


@pytest.mark.slow
def test_it_plays_every_learner_and_draws_the_plot(tmp_path, capsys):
    script = loaded()
    script.HORIZON, script.NUM_RUNS = 3, 2
    # It would switch the whole process to float64.
    with contextlib.chdir(tmp_path), mock.patch("numpyro.enable_x64"):
        script.main()
    assert len(re.findall(r"regret +\d+\.\d ±", capsys.readouterr().out)) == 4
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")
