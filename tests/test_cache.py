"""Compiled programs on disk. `restart` stands in for a new process, except where one is started."""

import dataclasses
import functools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density

import ppl_its as its
from ppl_its.runtime import cache, compiling, executables, fusing, keys, linalg, pytrees
from ppl_its.runtime.compiling import compiled, compiled_all, float64, result_shapes, tracing
from ppl_its.runtime.keys import of_call
from ppl_its.samplers.contract import Adapter

X = np.arange(3.0)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, trace_patched_code):
    monkeypatch.setenv("PPL_ITS_CACHE", str(tmp_path / "programs"))
    restart()
    monkeypatch.setattr(keys, "of_call", of_call)
    monkeypatch.setattr(keys, "IMPORTED_AT", time.time())
    return tmp_path / "programs"


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], compiling._trace
    monkeypatch.setattr(compiling, "_trace", lambda *x, **k: seen.append(1) or trace(*x, **k))
    return seen


def restart():
    compiling._programs.values.clear()
    executables._executables.values.clear()


@float64
def run(function, static, *arguments):
    restart()
    return jax.tree.map(np.array, compiled(function, static, *arguments)(*arguments))


def scale(factor, x):
    return factor * x


def ours():
    """A call that holds nothing but the package's code."""
    return run(linalg.each, linalg.transpose, np.array([[0.0, 1.0], [2.0, 3.0]])).tolist()


TRANSPOSED = [[0, 2], [1, 3]]


@float64
def test_each_effort_has_its_level_and_its_own_program(monkeypatch):
    levels, original = [], jax.stages.Lowered.compile

    def compile_and_note(lowered, options):
        levels.append(options.get("xla_backend_optimization_level"))
        return original(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_and_note)
    for _ in range(2):
        restart()
        for effort in compiling.Effort:
            compiled(linalg.each, linalg.transpose, np.eye(2), effort=effort)
    assert levels == ([0, 1, 3] if jax.default_backend() == "cpu" else [None])


def test_threads_that_want_the_same_program_compile_it_once(compilations, monkeypatch):
    both_have_traced, build = threading.Barrier(2, timeout=120), compiling._build

    def build_together(plan):
        both_have_traced.wait()
        return build(plan)

    monkeypatch.setattr(compiling, "_build", build_together)
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(float64(lambda _: compiled(scale, 2.0, X)), range(2)))
    assert programs[0].executable is programs[1].executable
    assert len(compilations) == 1


@float64
def test_shapes_are_traced_once_for_each_shape_and_setting():
    calls = []

    def repeat(times, x):
        calls.append(times)
        return jnp.tile(x, times)

    asked = [(2, X), (2, X + 1), (3, X), (2, X[:2]), (2, X.astype(int))]
    found = [result_shapes(repeat, times, x) for times, x in asked]
    assert [x.size for x in found] == [6, 6, 9, 4, 6]
    assert found[-1].dtype == np.int64
    assert calls == [2, 3, 2, 2]


def test_a_users_program_is_traced_again_and_not_compiled(compilations, traces):
    assert run(scale, 2.0, X).tolist() == run(scale, 2.0, X).tolist() == [0, 2, 4]
    assert (len(compilations), len(traces)) == (1, 2)


def test_our_own_program_is_not_even_traced(compilations, traces):
    assert ours() == ours() == TRANSPOSED
    assert (len(compilations), len(traces)) == (1, 1)


def test_an_edit_of_our_source_costs_a_trace(compilations, traces, monkeypatch):
    ours()
    monkeypatch.setattr(keys, "_source_digest", lambda: "edited")
    assert ours() == TRANSPOSED
    assert (len(compilations), len(traces)) == (1, 2)


def test_source_that_changed_after_import_is_not_taken_for_the_running_code(traces, monkeypatch):
    ours()
    monkeypatch.setattr(keys, "IMPORTED_AT", 0.0)
    ours()
    assert len(traces) == 2


def test_a_jax_setting_rules_out_the_shortcut(traces):
    ours()
    with jax.default_matmul_precision("highest"):
        ours()
    assert len(traces) == 2


def test_a_users_numpyro_handler_does_not_act_on_our_programs():
    def density(_, x):
        return log_density(lambda: numpyro.sample("x", dist.Normal(), obs=x), (), {}, {})[0]

    with numpyro.handlers.scale(scale=2.0):
        assert run(density, None, np.zeros(())) == pytest.approx(-0.5 * np.log(2 * np.pi))


@pytest.mark.parametrize("size", [3, 5000])
def test_programs_that_differ_only_in_a_constant_are_kept_apart(size):
    for value in (1.0, 2.0):
        table = np.arange(float(size))
        table[size // 2] = value
        assert run(lambda _, i, t=table: jnp.asarray(t)[i], None, np.int64(size // 2)) == value


def test_programs_that_differ_only_in_the_argument_they_ignore_are_kept_apart():
    for which in (0, 1):
        assert run(lambda i, *xs: xs[i] + 1, which, X, -X)[2] == (3, -1)[which]


def test_a_loaded_program_takes_and_gives_the_structures_of_this_call():
    for name in "ab":
        assert run(lambda n, d: (d[n] + 1,), name, {name: X})[0].tolist() == [1, 2, 3]


@dataclasses.dataclass(frozen=True)
class Own(its.Bootstrap):
    pass


@pytrees.pytree
class Holder:
    array: np.ndarray
    part: object = pytrees.static()


@functools.wraps(linalg.transpose)
def disguised(matrix):
    return matrix


@pytest.mark.parametrize(
    "foreign",
    [scale, disguised, functools.partial(scale, 1), Adapter(Own()), Own, object(), jnp.sin],
)
def test_nothing_of_the_users_is_described(foreign, monkeypatch):
    monkeypatch.setattr(Holder, "__module__", linalg.__name__)
    monkeypatch.setattr(linalg, "Holder", Holder, raising=False)
    harmless = Holder(X, linalg.transpose)
    assert keys.describe((harmless, jax.tree.structure(harmless))) is not None
    in_a_field = Holder(X, foreign)
    for value in (foreign, {"a": [foreign]}, in_a_field, jax.tree.structure(in_a_field)):
        assert keys.describe(value) is None


def test_our_samplers_and_plain_data_are_told_apart():
    values = [Adapter(its.Exact()), Adapter(its.Exact(budget=2)), Adapter(its.NUTS())]
    values += [1, 1.0, True, "1", (1,), [1], np.ones(1), np.zeros(1)]
    assert len({keys.describe(x) for x in values} - {None}) == len(values)


def test_the_order_of_a_distributions_fields_is_part_of_the_key(monkeypatch):
    structure = jax.tree.structure(dist.Gamma(1.0, 2.0))
    before, fields = keys.describe(structure), dist.Gamma.gather_pytree_data_fields()
    monkeypatch.setattr(dist.Gamma, "gather_pytree_data_fields", lambda: fields[::-1])
    assert before not in (None, keys.describe(structure))


@pytest.mark.parametrize("change", ["flags", "processor", "version"])
def test_other_surroundings_compile_again(change, compilations, monkeypatch):
    ours()
    if change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    elif change == "processor":
        monkeypatch.setattr(keys, "_processor", lambda: ["another"])
    else:
        monkeypatch.setattr("jaxlib.__version__", "99")
    assert ours() == TRANSPOSED
    assert len(compilations) == 2


@pytest.mark.parametrize("which", [min, max], ids=["shortcut", "program"])
@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "gone", "unloadable"])
def test_a_damaged_entry_is_mended(which, damage, folder, traces):
    ours()
    path = which(folder.iterdir(), key=lambda x: x.stat().st_size)
    content = path.read_bytes()
    if damage == "gone":
        path.unlink()
    elif damage == "unloadable":
        cache.write(path.stem, b"whole, and no program")
    else:
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        path.write_bytes({"empty": b"", "cut": content[:-40], "flipped": flipped}[damage])
    assert ours() == ours() == TRANSPOSED
    assert len(traces) == 2


@posix
def test_what_others_could_have_written_is_not_loaded(folder, compilations, caplog, monkeypatch):
    run(scale, 2.0, X)
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    run(scale, 2.0, X)
    assert (len(compilations), entry.stat().st_mode & 0o777) == (2, 0o600)
    folder.chmod(0o770)
    for _ in range(2):
        run(scale, 2.0, X)
    assert (len(compilations), caplog.text.count("chmod 700")) == (4, 1)
    anothers = os.stat_result((0o100600, 0, 0, 1, os.geteuid() + 1, 0, 0, 0, 0, 0))
    assert not cache._is_private(anothers)


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    first, second, third = (digit * 64 for digit in "123")
    content = np.random.default_rng(0).bytes(10_000)  # which cannot be compressed
    for age, key in enumerate((first, second)):
        cache.write(key, content)
        os.utime(folder / f"{key}.its-cache", (age, age))
    (folder / "notes.txt").write_bytes(bytes(30_000))
    cache.read(first)
    cache.write(third, content)
    assert {path.stem for path in folder.iterdir()} == {first, third, "notes"}


def test_writers_and_readers_at_once_see_whole_entries(folder):
    def work(number):
        cache.write("a" * 64, bytes([number]) * 100_000)
        return cache.read("a" * 64)

    with ThreadPoolExecutor(4) as pool:
        seen = [x for x in pool.map(work, range(40)) if x is not None]
    assert {(len(x), len(set(x))) for x in seen} == {(100_000, 1)}
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("value", ["off", "0", "file/below"])
def test_without_a_folder_everything_is_compiled(value, tmp_path, compilations, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PPL_ITS_CACHE", value)
    (tmp_path / "file").touch()
    assert ours() == ours() == TRANSPOSED
    assert (len(compilations), list(tmp_path.iterdir())) == (2, [tmp_path / "file"])


def test_a_read_only_folder_still_serves(compilations, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    ours()
    for name in ("utime", "mkdir", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    assert (ours(), run(scale, 2.0, X)[1], len(compilations)) == (TRANSPOSED, 2, 2)


def test_a_program_with_a_callback_is_not_kept(folder):
    for function in (np.sin, np.cos):
        result = run(lambda f, x: jax.pure_callback(f, x, x), function, X.astype(np.float32))
        np.testing.assert_allclose(result, function(X), rtol=1e-6)
    assert list(folder.glob("*")) == []


def test_a_pair_compiles_under_the_tracing_lock_even_if_fusing_is_refused(monkeypatch):
    monkeypatch.setattr(fusing, "is_wanted", lambda: True)
    monkeypatch.setattr(fusing, "OPTIONS", {"no_such_option": ""})
    with tracing, jax.enable_x64(True):
        start, step = compiled_all(scale, 2.0, (X,), lambda x: [(lambda n, x: x + n, (x,))])
        assert step(start(X)).tolist() == [2, 4, 6]


def test_a_loaded_batch_of_lapack_calls_still_runs_one_at_a_time(compilations):
    stack = np.stack([np.eye(2, dtype=np.float32)] * 3)
    for _ in range(2):
        restart()
        program = compiled(lambda _, x: jnp.linalg.cholesky(x), None, stack)
        assert program.executable.batches_lapack
    assert len(compilations) == 1


SCRIPT = """
import jax, numpy as np
from ppl_its.runtime import compiling, executables, linalg
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
trace = compiling._trace
compiling._trace = lambda *x, **k: print("traced") or trace(*x, **k)
matrix = 4 * np.eye(20)
print(compiling.compiled(linalg.each, linalg.covariance_root, matrix)(matrix)[0, 0])
"""


def test_a_new_process_with_two_devices_calls_lapack_without_tracing_or_noise():
    for expected in (["traced", "0.5"], ["0.5"]):
        done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
        assert (done.stdout.split(), done.stderr, done.returncode) == (expected, "", 0)


def test_a_program_from_the_users_own_jax_cache_is_not_stored_again(tmp_path):
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    forget = "compiling._programs.values.clear(); executables._executables.values.clear()\n"
    script = SCRIPT + forget + SCRIPT.splitlines()[-1]
    for ours_is in ("off", str(tmp_path / "programs")):
        variables = os.environ | theirs | {"PPL_ITS_CACHE": ours_is}
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=variables)
        assert done.stdout.count(b"0.5") == 2, done.stderr


KEYS = """
import jax, numpy as np, ppl_its as its
from ppl_its.runtime.compiling import compiled
its.fit(its.Bandit.independent(2), sampler="bootstrap", progress=False)
key = jax.random.key(0)
compiled(lambda _, key: jax.random.split(key, 3), None, key)(key)
for shape in [(), (3,)]:
    jax.jit(lambda key: jax.random.poisson(key.ravel()[0], 1.0))(jax.random.split(key, shape))
"""


@pytest.mark.slow
def test_no_stored_program_holds_the_type_of_a_random_key(folder):
    """A copy of that type, once unpickled, breaks `jax.random.poisson` for the whole process."""
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", KEYS], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    entries = [cache.read(path.stem) for path in folder.iterdir()]
    assert entries and not any(b"PRNGImpl" in entry for entry in entries)
