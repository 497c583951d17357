"""What a release stored still opens, and goes on as it would have."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ppl_its as its

import released

EXPECTED = json.loads((released.FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", released.studies())
def test_a_released_study_is_found_whole(name, tmp_path):
    shutil.copytree(released.FOLDER, tmp_path, dirs_exist_ok=True)
    calls = []
    result = its.sweep(
        **released.studies()[name], out=tmp_path, progress=lambda *x: calls.append(x)
    )
    assert [done / total for done, total in calls] == [1]
    np.testing.assert_array_equal(result["regret"], EXPECTED[name])


@pytest.mark.parametrize("name", ["crowd", "clicks", "replay"])
def test_new_runs_meet_the_released_worlds_and_noise(name):
    """These methods make no Markov chain, which would magnify a change in rounding."""
    arguments = released.studies()[name]
    result = its.sweep(**arguments | {"methods": arguments["methods"][:1]})
    np.testing.assert_allclose(result["regret"][0], EXPECTED[name][0], atol=1e-9)


def test_a_released_agent_makes_the_decisions_that_it_would_have():
    agent = its.Agent.load(released.FOLDER / "contexts.its", resume=True)
    assert [agent.select(features=released.FEATURES) for _ in range(40)] == EXPECTED["contexts.its"]


@pytest.mark.slow
def test_a_released_click_agent_keeps_its_counts():
    loaded, fresh = its.Agent.load(released.FOLDER / "clicks.its"), released.agents()["clicks"][0]
    assert loaded._memory.knowledge.evidence.rewards.clicks.tolist() == [2, 1, 0]
    np.testing.assert_allclose(loaded.posterior().mode, fresh.posterior().mode, atol=1e-9)


def test_a_priors_leaves_and_digest_are_the_same_in_every_process():
    script = """
import jax, numpyro.distributions as dist
from ppl_its.problem.serialising import describe
from ppl_its.runtime.ordering import ordered
prior = dist.FoldedDistribution(dist.StudentT(3.0, 1.0, 2.0))
same = ordered(prior).distribution().log_prob(1.0) == prior.log_prob(1.0)
print(describe(prior), jax.tree.leaves(ordered(prior)), same)
"""
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed in "123"
    ]
    (output,) = {run.communicate()[0] for run in runs}
    assert output.endswith("True\n")
