"""The package in its users' processes: imports, forks, threads, and code that they bring."""

import itertools
import json
import subprocess
import sys
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_its as its
from ppl_its.runtime import process
from ppl_its.runtime.fingerprint import fingerprint

import cases

IMPORTS = ["import arviz", "import numpyro.distributions as dist", "import ppl_its as its"]
ORDERS = list(itertools.permutations(IMPORTS))
FIT = """
bandit = its.Bandit.independent(2, noise_sd=dist.LogNormal(0.0, 0.1))
post = its.fit(bandit, history=its.History([0, 1] * 8, [3.0, -1.0, 1.0, -3.0] * 4), num_draws=300)
print(post.summary()["prob_best"].idxmax(), post.to_arviz().posterior["theta"].shape)
"""


def output_of(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("order", cases.slow(ORDERS, *ORDERS[1:-1]), ids="; ".join)
def test_a_fit_works_in_every_order_of_imports(order):
    assert output_of("\n".join(order) + FIT) == "0 (4, 300, 2)"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_after_a_distribution_was_made_gets_the_error_and_does_not_hang():
    script = """
import os, numpyro.distributions as dist, ppl_its as its
expert = its.Expert(lapse=dist.Beta(1.0, 9.0))
if os.fork():
    os.wait()
else:
    try:
        its.Agent(its.Bandit.independent(2), its.Demonstrations([0], expert=expert))
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
"""
    assert "forked after JAX had started" in output_of(script)


@pytest.mark.slow
def test_a_part_may_close_over_a_large_complex_matrix():
    matrix = np.exp(1j * np.arange(900.0)).reshape(30, 30)

    def prior(dim):
        return dist.Normal(jnp.abs(jnp.asarray(matrix)).mean() + jnp.zeros(dim), 0.1).to_event(1)

    post = its.fit(its.Bandit.independent(2, prior=prior), sampler="elliptical")
    np.testing.assert_allclose(post.summary()["mean"], 1, atol=0.02)


@pytest.mark.slow
def test_a_part_that_reads_a_file_is_never_served_the_old_answer(tmp_path):
    def prior(dim):
        return dist.Normal(jnp.full(dim, float((tmp_path / "mean").read_text())), 0.1).to_event(1)

    (tmp_path / "mean").write_text("0")
    bandit = its.Bandit.independent(2, prior=prior)
    for mean in (1.0, 5.0):
        (tmp_path / "mean").write_text(str(mean))
        post = its.fit(bandit, sampler="elliptical")
        np.testing.assert_allclose(post.summary()["mean"], mean, atol=0.02)


@pytest.mark.slow
def test_a_stored_sweep_is_played_again_when_its_part_reads_other_numbers(tmp_path):
    def prior(dim):
        return dist.Normal(jnp.zeros(dim), float((tmp_path / "sd").read_text())).to_event(1)

    def regret(sd):
        (tmp_path / "sd").write_text(str(sd))
        world, calls = its.Scenario(num_arms=2, horizon=1, prior=prior), []
        options = {"assume_bandit": {"prior": None}, "num_runs": 8, "out": tmp_path}
        result = its.sweep(
            world, methods=["uninformed"], progress=lambda *x: calls.append(x), **options
        )
        return float(result["regret"].sum()), calls[0][0]

    (small, _), (large, found) = regret(1.0), regret(2.0)
    assert (large, found) == (pytest.approx(2 * small), 0)
    assert small > 0
    assert regret(1.0) == (small, 8)


def test_what_a_users_code_may_hold_of_ours_keeps_its_digest():
    """Stored studies are found by those. The file was written by the code of 5ecefbe."""
    path = Path(__file__).parent / "fixtures" / "released_digests.json"
    released = json.loads(path.read_text(encoding="utf-8"))
    assert {name: fingerprint(eval(f"its.{name}"))[:12] for name in released} == released


def test_only_the_command_line_changes_the_filters_of_warnings():
    paths = Path(its.__file__).parent.rglob("*.py")
    sources = [x.read_text(encoding="utf-8") for x in paths if x.parent.name != "cli"]
    for call in ("catch_warnings", "simplefilter", "filterwarnings", "field_size_limit"):
        assert not any(call in text for text in sources), call


def test_without_the_private_names_there_is_a_fallback(monkeypatch):
    jnp.zeros(1)
    handler = numpyro.handlers.seed(rng_seed=0)
    with handler:
        assert process.active_handlers() == [handler]
    assert process.jax_has_started()
    monkeypatch.setattr(process, "sys", types.SimpleNamespace(modules={}))
    assert (process.jax_has_started(), process.active_handlers()) == (False, [])

    def model():
        theta = numpyro.sample("theta", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
        its.likelihood(theta, its.Bandit.independent(2), its.Demonstrations([0]))

    with pytest.warns(its.InferenceWarning, match="prior_scale="):
        numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()


def test_one_of_our_samplers_gives_the_same_draws_from_a_users_module():
    class Theirs(its.NUTS):
        pass

    bandit, demos = (
        its.Bandit.independent(3),
        its.Demonstrations([0, 0, 1], [1.0, 0.2, -0.4], expert=its.Expert(beta=1.0, lam=2.0)),
    )
    ours, theirs = (its.fit(bandit, demos, sampler=x()).theta for x in (its.NUTS, Theirs))
    np.testing.assert_array_equal(ours, theirs)
