"""A change to one line of `model/model.py` reaches everything that runs, with no other edit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import norm

import ppl_its as its

import cases

REWARD_LINE = "values = pulled_values(spec, thetas, pulls, table.actions)"
# Rewards now double a·θ, and share a shift, which is a new site.
NEW_LINE = (
    "values = 2 * pulled_values(spec, thetas, pulls, table.actions)"
    ' + numpyro.sample("shift", dist.Normal(5.0, 0.5))'
)
ARMS, REWARDS = [0, 0, 1, 0], [7.2, 6.4, 4.1, 6.9]
LATER_ARMS, LATER_REWARDS = [2, 2, 1], [8.0, 7.5, 3.0]

PROBLEM = f"""
import json
import numpy as np
import ppl_its as its

bandit = its.Bandit.independent(3)
demos = its.Demonstrations({ARMS}, {REWARDS}, expert=its.Expert(beta=2, lam=3))
"""
EVERYTHING = f"""{PROBLEM}
post = its.fit(bandit, demos)
agent = its.Agent(bandit, demos, seed=0)
agent.update({LATER_ARMS}, {LATER_REWARDS})
world = its.Scenario(num_arms=3, beta=2, lam=3, num_demos=4, horizon=30)
runs = its.simulate(world, num_runs=60, record=["arm", "reward", "theta"])
calibration = its.calibrate(bandit, demos, num_datasets=200, num_draws=19)
found = {{
    "theta": post.theta,
    "fitted": post.summary()["mean"],
    "live": agent.summary(num_draws=2000)["mean"],
    **{{name: runs[name] for name in ("arm", "reward", "regret")}},
    "true_theta": runs["theta"],
    "calibrated": calibration.passed,
    "quantities": calibration.table.index,
}}
print(json.dumps({{name: np.asarray(x).tolist() for name, x in found.items()}}))
"""


def run_changed(folder, line, new_line, script):
    shutil.copytree(Path(its.__file__).parent, folder / "ppl_its")
    model = folder / "ppl_its" / "model" / "model.py"
    source = model.read_text(encoding="utf-8")
    assert source.count(line) == 1
    model.write_text(source.replace(line, new_line), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def changed_posterior(arms, rewards):
    """By importance sampling: the reference for θ, and the mean and the sd of the arms' means."""
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(3_000_000, 3))
    means = 2 * theta + rng.normal(5.0, 0.5, (len(theta), 1))
    belief = theta + rng.normal(size=theta.shape) / 3
    log_weights = log_softmax(2 * belief, axis=1)[:, ARMS].sum(1)
    log_weights += norm.logpdf(rewards, means[:, arms]).sum(1)
    of_means = cases.weighted_reference(means, log_weights, np.eye(3))
    return cases.weighted_reference(theta, log_weights, np.eye(3)), of_means


def assert_means_match(found, reference, effective_draws):
    error = reference["sd"] * np.sqrt(1 / effective_draws + 1 / reference["effective_draws"])
    assert (np.abs(found - reference["mean"]) < cases.MAX_Z * error).all()


@pytest.mark.slow
def test_a_new_term_reaches_a_fit_an_agent_a_simulation_and_a_calibration(tmp_path):
    found = run_changed(tmp_path, REWARD_LINE, NEW_LINE, EVERYTHING)

    of_theta, of_means = changed_posterior(ARMS, REWARDS)
    cases.assert_matches(np.array(found["theta"]), np.eye(3), of_theta)
    assert_means_match(found["fitted"], of_means, 1000)
    later = changed_posterior(ARMS + LATER_ARMS, REWARDS + LATER_REWARDS)[1]
    assert_means_match(found["live"], later, 500)

    # The worlds pay by the new line, and the learner, who knows it, finds the best arm.
    theta, arms = np.array(found["true_theta"]), np.array(found["arm"])
    pulled = np.take_along_axis(theta, arms, 1)
    shifts = (np.array(found["reward"]) - 2 * pulled).mean(1)
    assert abs(shifts.mean() - 5) < cases.MAX_Z * np.sqrt((0.25 + 1 / 30) / len(shifts))
    gaps = 2 * (theta.max(1, keepdims=True) - pulled)
    np.testing.assert_allclose(found["regret"], gaps.cumsum(1), atol=1e-4)
    at_random = 2 * (theta.max(1) - theta.mean(1)).mean()
    assert gaps[:, -10:].mean() < 0.1 * at_random

    assert found["calibrated"]
    assert "shift" in found["quantities"]


@pytest.mark.slow
def test_samplers_that_restate_the_paper_refuse_a_changed_model(tmp_path):
    script = f"""{PROBLEM}
try:
    its.fit(bandit, demos, sampler="bootstrap")
except its.SamplerError as error:
    print(json.dumps(str(error)))
"""
    line = "return apply(options, take_rows(thetas, whose))"
    assert "use 'nuts'" in run_changed(tmp_path, line, f"{line}.clip(max=100.0)", script)


def test_the_model_as_it_stands_takes_the_fast_route():
    assert isinstance(its.evidence(its.Bandit.independent(3)), its.Evidence)
