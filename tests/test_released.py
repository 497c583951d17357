"""What a release stored still opens, and goes on as it would have."""

import io
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl_its as its
from ppl_its.runtime import compiling, executables
from ppl_its.samplers import carried_nuts

import cases
import released
import released_2
import released_3

EXPECTED = json.loads((released.FOLDER / "expected.json").read_text())
EXPECTED_2 = json.loads((released_2.FOLDER / "expected.json").read_text())
EXPECTED_3 = json.loads((released_3.FOLDER / "expected.json").read_text())


def as_table(text):
    return pd.read_csv(io.StringIO(text))


def assert_same_summary(table, expected):
    theirs = pd.DataFrame(expected)
    gaps = (table["mean"].to_numpy() - theirs["mean"]) / theirs["sd"]
    assert gaps.abs().max() < 0.25
    np.testing.assert_allclose(table["sd"], theirs["sd"], rtol=0.15)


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
@pytest.mark.slow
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
    assert loaded._memory.knowledge.target.rewards.clicks.tolist() == [2, 1, 0]
    np.testing.assert_allclose(loaded.posterior().mode, fresh.posterior().mode, atol=1e-9)


def test_a_study_of_01ba503_is_found_whole_and_says_so_when_it_is_extended(tmp_path):
    shutil.copytree(released_2.FOLDER, tmp_path, dirs_exist_ok=True)
    result = its.sweep(**released_2.study(), out=tmp_path)
    np.testing.assert_array_equal(result["regret"], EXPECTED_2["study"])
    smaller = {"over": {"policy": ["thompson"]}, "methods": ["partial"], "num_runs": 6}
    with pytest.warns(UserWarning, match="0.1.0"):
        more = its.sweep(**released_2.study() | smaller, out=tmp_path)
    np.testing.assert_array_equal(more["regret"].squeeze()[:4], result["regret"][0, 0])


@pytest.mark.parametrize("name", cases.slow(["misfolded", "forgetful", "updated"], "updated"))
def test_an_agent_of_format_2_opens_whole_and_can_be_saved_again(name, tmp_path):
    expected = EXPECTED_2[name]
    agent = its.Agent.load(released_2.FOLDER / f"{name}.its", resume=True)
    agent.save(tmp_path / "agent")
    for each in (agent, its.Agent.load(tmp_path / "agent", resume=True)):
        journal = each.journal().drop(columns="time").to_csv(index=False)
        pd.testing.assert_frame_equal(as_table(journal), as_table(expected["journal"]))
        assert each.health.items() >= expected["health"].items()
        if "summary" in expected:
            assert_same_summary(each.summary(num_draws=4000), expected["summary"])


def test_rows_that_01ba503_folded_wrongly_are_folded_again():
    agent, log = its.Agent.load(released_2.FOLDER / "misfolded.its"), released_2.sales_log()
    cells = agent.journal().dropna().groupby(["segment", "arm"]).reward.agg(["mean", "size"])
    for (segment, arm), (rate, size) in cells[cells["size"] > 300].iterrows():
        mean = agent.summary(**log.options({"segment": segment})).loc[arm, "mean"]
        assert abs(mean - rate) < np.sqrt(rate * (1 - rate) / size)
    assert (cells["size"] > 300).sum() >= 2


def test_a_posterior_of_01ba503_has_the_groups_and_variables_of_todays():
    theirs = xr.open_datatree(released_2.FOLDER / "posterior.nc", engine="h5netcdf")
    ours = its.fit(*released_2.small_problem()).to_arviz()
    for name, group in theirs.children.items():
        assert set(group.data_vars) <= set(ours[name].data_vars)
    assert theirs["posterior"]["theta"].shape == (2, 20, 3)


@pytest.mark.parametrize("name", ["pending", "changed"])
def test_an_agent_of_format_3_opens_whole_and_goes_on_as_it_would_have(name, tmp_path):
    assert_opens_whole_and_goes_on(name, tmp_path)


@pytest.mark.slow
def test_a_tasks_agent_of_format_3_does_so_while_no_step_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(carried_nuts, "MAX_HALVINGS", 0)
    monkeypatch.setattr(compiling, "_programs", executables.Recent())
    assert_opens_whole_and_goes_on("of_a_task", tmp_path)


def assert_opens_whole_and_goes_on(name, tmp_path):
    expected, offer = EXPECTED_3[name], released_3.offer(name)
    agent = its.Agent.load(released_3.FOLDER / f"{name}.its", resume=True)
    agent.save(tmp_path / "agent")
    for each in (agent, its.Agent.load(tmp_path / "agent", resume=True)):
        journal = as_table(each.journal().to_csv(index=False))
        pd.testing.assert_frame_equal(journal, as_table(expected["journal"]))
        assert each.health.items() >= expected["health"].items()
        assert repr(each) == expected["repr"]
        assert_same_summary(each.summary(**offer, num_draws=4000), expected["summary"])
        # A chain magnifies another machine's rounding, so only its first steps must be the same.
        assert [each.select(**offer) for _ in range(10)] == expected["selections"][:10]


def test_the_pending_outcomes_of_format_3_count_once_they_have_come():
    agent = its.Agent.load(released_3.FOLDER / "pending.its")
    journal = agent.journal()
    assert "90 rewards" in repr(agent)
    agent.observe(journal.decision_id[journal.reward.isna()], 0)
    assert "110 rewards" in repr(agent)


@pytest.mark.parametrize(("name", "shape"), [("one_task", (3,)), ("tasks", (6, 3))])
def test_a_posterior_of_5ecefbe_opens_in_arviz(name, shape):
    import arviz as az

    theta = az.from_netcdf(released_3.FOLDER / f"{name}.nc").posterior["theta"]
    assert theta.shape == (2, 20, *shape)
    np.testing.assert_array_equal(theta, EXPECTED_3[name])


@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")  # They have only 40 draws.
@pytest.mark.slow
def test_posteriors_of_5ecefbe_have_the_groups_variables_and_axes_of_todays():
    for name, posterior in released_3.posteriors().items():
        theirs = xr.open_datatree(released_3.FOLDER / f"{name}.nc", engine="h5netcdf")
        ours = posterior.to_arviz()
        for group in theirs.children.keys() - {"sample_stats"}:  # Those are the sampler's own.
            for variable, values in theirs[group].data_vars.items():
                assert dict(ours[group][variable].sizes) == dict(values.sizes)


def test_a_study_of_5ecefbe_is_found_whole(tmp_path):
    shutil.copytree(released_3.FOLDER / "study", tmp_path, dirs_exist_ok=True)
    calls = []
    result = its.sweep(**released_3.study(), out=tmp_path, progress=lambda *x: calls.append(x))
    assert [done / total for done, total in calls] == [1]
    np.testing.assert_array_equal(result["regret"], EXPECTED_3["study"])


def test_a_benchmark_of_5ecefbe_is_found_whole_under_its_own_versions(tmp_path):
    """A row is known by the versions too, and holds times, which no rerun would repeat."""
    shutil.copytree(released_3.FOLDER / "benchmark", tmp_path, dirs_exist_ok=True)
    versions = "ppl_its.laboratory.benchmarking.library_versions"
    with mock.patch(versions, return_value=EXPECTED_3["versions"]):
        found = as_table(its.benchmark(**released_3.BENCHMARK, out=tmp_path).to_csv())
    expected = as_table(EXPECTED_3["benchmark"])
    pd.testing.assert_frame_equal(found[expected.columns], expected)


@pytest.mark.slow
def test_a_priors_leaves_and_digest_are_the_same_in_every_process():
    script = """
import jax, numpyro.distributions as dist
from ppl_its.problem.serialising import describe
from ppl_its.runtime.pytrees import ordered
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
