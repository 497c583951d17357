import errno
import json
import math
import pathlib
import shutil
import subprocess
import sys
import threading

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl_its as its
from ppl_its.runtime.fingerprint import fingerprint
from ppl_its.simulation import executors
from ppl_its.simulation.regret import regret_table
from ppl_its.simulation.study_file import read_study

WORLD = its.Scenario(horizon=20)
FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "study_v1"
assert_identical = xr.testing.assert_identical


class Guess:
    """Ignores the data."""

    def __init__(self, shift=0.0):
        self.shift = shift

    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        theta = jax.random.normal(key, (evidence.dim,))
        return {"theta": theta.at[0].add(self.shift)}, state, {}


def counted(**arguments):
    """A sweep's result, and how many runs it had to play."""
    calls = []
    defaults = {"world": WORLD, "over": {"beta": [1, 5]}, "methods": ["partial"], "num_runs": 6}
    result = its.sweep(**defaults | arguments, progress=lambda *counts: calls.append(counts))
    assert calls[-1][0] == calls[-1][1]
    return result, calls[0][1] - calls[0][0]


def pieces(folder):
    return sorted(folder.glob("pieces/*/*.npz"))


@pytest.mark.slow
def test_the_numbers_are_those_of_simulate_and_a_baseline_is_played_once(tmp_path):
    over = {"beta": [1, 5], "assume.lam": [1, math.inf], "assume.beta": [2, "mle"]}
    result, played = counted(over=over, methods=["partial", "bootstrap"], seed=4, record_steps=4)
    assert result["regret"].dims == ("method", *over, "run", "step")
    assert played == 6 * (2 + 8)
    for method, beta, lam, assumed in [
        ("partial", 1, math.inf, "mle"),
        ("bootstrap", 5, 1, 2),
        ("bootstrap", 1, math.inf, "mle"),
    ]:
        alone = its.simulate(
            WORLD.replace(beta=beta),
            method=method,
            assume=its.Expert(beta=assumed, lam=lam),
            num_runs=6,
            seed=4,
            record_steps=4,
        )
        cell = result.sel(
            {"method": method, "beta": beta, "assume.lam": lam, "assume.beta": str(assumed)}
        )
        for name in result:
            np.testing.assert_array_equal(cell[name], alone.get(name, np.nan))
    assert json.loads(result.attrs["settings"])["over"] == over
    result.to_netcdf(tmp_path / "result.nc")
    assert_identical(xr.load_dataset(tmp_path / "result.nc"), result)


@pytest.mark.slow
def test_labelled_assumptions_and_the_unswept_truth():
    experts = {"truth": None, "same": its.Expert(beta=5, lam=10), "wary": its.Expert(beta=5, lam=1)}
    named, played = counted(over={"assume": experts}, methods={"b": its.Bootstrap()})
    assert played == 2 * 6
    swept, _ = counted(over={"assume.lam": [10, 1]}, methods=["bootstrap"])
    np.testing.assert_array_equal(named["regret"][:, 1:], swept["regret"])


@pytest.mark.slow
def test_values_that_are_not_numbers_get_text_labels():
    over = {"epsilon": [None, 0.5], "lam": [[1.0], math.inf]}
    result, _ = counted(over=over)
    assert result["epsilon"].values.tolist() == ["None", "0.5"]
    alone = its.simulate(WORLD.replace(epsilon=0.5, lam=1), method="partial", num_runs=6)
    np.testing.assert_array_equal(
        result["regret"].sel(epsilon="0.5", lam="[1]")[0], alone["regret"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"over": {"betta": [1]}}, "cannot sweep 'betta'"),
        ({"over": {"beta": 1}}, "must be a list"),
        ({"over": {"beta": []}}, "is empty"),
        ({"over": {"beta": [1, 1.0]}}, "twice"),
        ({"over": {"lam": [1, -1]}}, "lam must be at least 0.*lam=-1"),
        ({"over": {"horizon": [20, 30]}}, "play the longest"),
        ({"over": {"assume": [None]}}, "dict from labels"),
        ({"over": {"assume.beta": [[1, 2]]}}, "one for each expert"),
        ({"over": {"assume.trust": [0.9]}, "assume": its.Expert(lam=1)}, "no effect"),
        ({"over": {"assume.trust": [0.5]}, "methods": ["partial", "bootstrap"]}, "infer beta, lam"),
        ({"methods": ["partial", "nut"]}, "unknown 'nut'"),
        ({"methods": [Guess(0), Guess(1)]}, "'Guess' twice"),
        ({"methods": []}, "is empty"),
        ({"num_runs": 10**9}, "past the limit"),
        ({"executor": 2}, "executor must be|needs Dask"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(arguments, message, tmp_path):
    with pytest.raises((its.InputError, its.SamplerError), match=message):
        counted(**arguments, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_cluster_without_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(its.InputError, match=r"ppl-its\[dask\]"):
        counted(executor="tcp://127.0.0.1:8786")


@pytest.mark.slow
def test_failed_runs_warn_with_their_setting_also_when_read_back(tmp_path):
    for expected in (6, 0):
        with pytest.warns(its.InferenceWarning, match="Guess at beta=2: .* no draw"):
            _, played = counted(over={"beta": [2]}, methods=[Guess(math.nan)], out=tmp_path)
        assert played == expected


@pytest.mark.slow
def test_a_rerun_plays_only_what_is_missing(tmp_path):
    assert counted(out=tmp_path)[1] == 12
    assert counted(out=tmp_path)[1] == 0
    larger = {"over": {"beta": [5, 2, 1]}, "methods": ["bootstrap", "partial"], "num_runs": 110}
    result, played = counted(out=tmp_path, **larger)
    assert played == 6 * 110 - 12
    assert_identical(result, counted(**larger)[0])
    fewer, played = counted(out=tmp_path, num_runs=9)
    assert played == 0
    assert_identical(fewer, counted(num_runs=9)[0])


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"record_steps": [3, 20]},
        {"world": WORLD.replace(noise_sd=1.5)},
        {"assume": its.Expert(beta=1, lam=2)},
    ],
)
@pytest.mark.slow
def test_other_settings_share_no_piece(change, tmp_path):
    counted(out=tmp_path, methods=["bootstrap"])
    assert counted(out=tmp_path, methods=["bootstrap"], **change)[1] == 12


@pytest.mark.slow
def test_own_samplers_compile_once_and_share_no_piece(tmp_path, monkeypatch):
    monkeypatch.setenv("PPL_ITS_CACHE", "off")
    compiled, original = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *xs: compiled.append(1) or original(*xs)
    )
    sampler = Guess(100.0)
    first, _ = counted(methods=[sampler], out=tmp_path)
    assert len(compiled) == 1
    sampler.shift = -100.0
    second, played = counted(methods=[sampler], out=tmp_path)
    assert played == 12
    assert not np.allclose(first["regret"], second["regret"])


SOURCE = """
import dataclasses, functools, jax, jax.numpy as jnp, numpy as np, numpyro.distributions as dist
import ppl_its as its
SCALE = 1.5
@jax.jit
def helper(x, power=2):
    return x**power * SCALE if "a" in {"a", "b", "c"} else helper(x)
def adding(amount):
    return lambda x: x + amount
class Base(its.Sampler):
    def init(self, key, evidence):
        return jnp.zeros(3)
@dataclasses.dataclass(frozen=True)
class Mine(Base):
    parts: tuple
    def draw(self, key, state, evidence):
        return {"theta": helper(state) - 4}, state, {}
sampler = Mine((
    np.arange(5000) == 2500, adding(7), functools.partial(jnp.clip, min=8), jax.grad(adding(9)),
    dist.Normal(0, 11.0), its.Bootstrap(max_steps=12), jax.random.key(13),
))
"""


def fingerprint_of(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return fingerprint(namespace["sampler"])


def test_a_fingerprint_follows_all_that_a_sampler_uses():
    edits = ["1.5", "power=2", "zeros(3", "- 4", "2500", "(7", "=8", "(9", "11.0", "=12", "(13"]
    sources = [SOURCE, *(SOURCE.replace(edit, edit + "1") for edit in edits)]
    assert len(set(map(fingerprint_of, sources))) == len(sources)
    with pytest.raises(its.InputError, match="cannot tell whether Guess has changed"):
        fingerprint(Guess(threading.Lock()))


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_a_new_process_and_after_use():
    script = "from ppl_its.runtime.fingerprint import fingerprint\n" + SOURCE
    script += "helper(1.0); print(fingerprint(sampler))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert printed.decode().strip() == fingerprint_of("# A comment.\n" + SOURCE)


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "misplaced"])
@pytest.mark.slow
def test_a_damaged_piece_is_played_again(damage, tmp_path):
    whole, _ = counted(out=tmp_path)
    victim, other = pieces(tmp_path)
    content = bytearray(victim.read_bytes())
    content[300] ^= damage == "flip"
    victim.write_bytes(content[: {"cut": 500, "empty": 0}.get(damage)])
    if damage == "misplaced":
        victim.unlink()
        shutil.copy(other, victim.parent)
    mended, played = counted(out=tmp_path)
    assert played == 6
    assert_identical(mended, whole)
    assert counted(out=tmp_path)[1] == 0


@pytest.mark.parametrize("stop", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.slow
def test_a_full_disk_or_an_interrupt_loses_nothing_finished(stop, tmp_path, monkeypatch):
    write, threads = pathlib.Path.write_bytes, threading.active_count()

    def fail_at_the_second(path, content):
        if not pieces(tmp_path):
            return write(path, content)
        write(path, content[:100])
        raise stop

    with monkeypatch.context() as patch, pytest.raises(type(stop)) as caught:
        patch.setattr(pathlib.Path, "write_bytes", fail_at_the_second)
        counted(out=tmp_path)
    assert isinstance(stop, KeyboardInterrupt) or "so far are kept" in str(caught.value)
    assert threading.active_count() <= threads
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1
    resumed, played = counted(out=tmp_path)
    assert played == 6
    assert_identical(resumed, counted()[0])


@pytest.mark.slow
def test_pieces_of_other_versions_are_kept_and_a_mixture_warns(tmp_path, monkeypatch):
    old = executors.library_versions() | {"jax": "0.1"}
    with monkeypatch.context() as patch:
        patch.setattr(executors, "library_versions", lambda: old)
        counted(out=tmp_path)
    assert json.loads(counted(out=tmp_path)[0].attrs["versions"]) == old
    with pytest.warns(its.InferenceWarning, match="jax 0.1 and"):
        assert counted(out=tmp_path, num_runs=7)[1] == 2


@pytest.mark.slow
def test_a_study_stored_in_format_1_is_still_read(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    arguments, _ = read_study(tmp_path / "study.toml")
    stored, played = counted(**arguments, out=tmp_path)
    assert played == 0
    expected = pd.read_csv(FIXTURE / "regret.csv", index_col=[0, 1])
    pd.testing.assert_frame_equal(regret_table(stored, baseline="partial"), expected)
    # If a seed's worlds change, stored runs no longer pair with new ones: raise pieces.FORMAT.
    fresh, _ = counted(**arguments)
    xr.testing.assert_equal(*(x[["arms_shown", "best_shown"]] for x in (stored, fresh)))
