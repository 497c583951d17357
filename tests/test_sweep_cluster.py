"""A real scheduler and two worker processes, on the loopback address."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import jax
import pytest
import xarray as xr

import ppl_its as its
from ppl_its.cli import main
from ppl_its.simulation import executors

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")]

WORLD = its.Scenario(horizon=20)
STUDY = {"over": {"beta": [1, 2, 5, 10]}, "methods": ["partial"], "num_runs": 250}
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:

        def start(role, *arguments):
            home = tmp_path_factory.mktemp(role)
            log = stack.enter_context((home / "log").open("w"))
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOOPBACK, *arguments]
            process = stack.enter_context(subprocess.Popen(command, cwd=home, stderr=log))
            stack.callback(process.kill)
            return process

        contact = ["--scheduler-file", str(folder / "scheduler.json")]
        scheduler = start("scheduler", "--port", "0", *contact)
        options = ["--no-nanny", "--nthreads", "2", "--local-directory", str(folder)]
        workers = [start("worker", *contact, *options) for _ in range(2)]
        while not (folder / "scheduler.json").exists():
            assert scheduler.poll() is None
            time.sleep(0.1)
        # A default client would make xarray lock its files through the scheduler.
        client = distributed.Client(scheduler_file=contact[1], timeout=120, set_as_default=False)
        stack.callback(client.close)
        client.wait_for_workers(2, timeout=120)
        yield SimpleNamespace(client=client, address=client.scheduler.address, workers=workers)


@pytest.fixture(scope="module")
def local():
    return its.sweep(WORLD, **STUDY)


def test_workers_give_the_same_numbers_and_compile_once_for_each_shape(cluster):
    class Guess:  # Local, so that it travels by value, as from a script or a notebook.
        def init(self, key, evidence):
            return ()

        def draw(self, key, state, evidence):
            return {"theta": jax.random.normal(key, (evidence.dim,))}, state, {}

        def online(self):
            return type(self)()

    def count_compilations(dask_worker):
        its.evidence(its.Bandit.independent(2))  # A process's first target also checks the model.
        original, calls = jax.stages.Lowered.compile, []
        dask_worker.compilations = calls
        os.environ["PPL_ITS_CACHE"] = "off"
        jax.stages.Lowered.compile = lambda *xs: calls.append(1) or original(*xs)

    cluster.client.run(count_compilations)
    study = STUDY | {"methods": ["partial", Guess()]}
    result = its.sweep(WORLD, **study, executor=cluster.client)
    xr.testing.assert_identical(result, its.sweep(WORLD, **study))
    counts = cluster.client.run(lambda dask_worker: len(dask_worker.compilations))
    assert len(counts) == 2
    assert all(1 <= count <= 2 for count in counts.values())


@pytest.mark.parametrize("library", ["jax", "ppl_its"])
def test_workers_with_other_versions_are_refused(cluster, library, monkeypatch):
    ours = executors.library_versions() | {library: "0.0"}
    monkeypatch.setattr(executors, "library_versions", lambda: ours)
    with pytest.raises(its.InputError, match=f"worker.* has {library} .* this machine 0.0"):
        its.sweep(WORLD, **STUDY, executor=cluster.client)


def test_a_killed_driver_is_resumed_from_the_command_line(cluster, local, tmp_path, capsys):
    driver = f"""
import os, signal, ppl_its as its
def progress(done, total):
    if done >= 300:
        os.kill(os.getpid(), signal.SIGKILL)
its.sweep(its.Scenario(horizon=20), **{STUDY}, out=".", executor={cluster.address!r},
          progress=progress)
"""
    killed = subprocess.run([sys.executable, "-c", driver], cwd=tmp_path, timeout=300)
    assert killed.returncode == -signal.SIGKILL
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("pieces/*/*.npz")}
    assert 3 <= len(kept) < 12

    study = tmp_path / "study.toml"
    study.write_text(
        'methods = ["partial"]\nnum_runs = 250\nscenario.horizon = 20\nover.beta = [1, 2, 5, 10]'
    )
    flags = ["--out", str(tmp_path), "--scheduler", cluster.address, "--json"]
    assert main(["sweep", str(study), *flags]) == 0
    assert len(json.loads(capsys.readouterr().out)["regret"]) == 4
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result.nc"), local)


def test_a_sweep_survives_the_loss_of_a_busy_worker(cluster, local):
    def die_within_the_next_piece(pid):
        import os

        if os.getpid() == pid:
            executors.Runner = lambda experiment: os.kill(pid, signal.SIGKILL)

    cluster.client.run(die_within_the_next_piece, cluster.workers[0].pid)
    xr.testing.assert_identical(its.sweep(WORLD, **STUDY, executor=cluster.client), local)
    assert cluster.workers[0].wait(60) == -signal.SIGKILL
