import atexit
import gc
import os
import random
import shutil
import tempfile
from unittest import mock

import jax
import pytest

# ArviZ 0.23 writes a stamp file into one of these on import, on which parallel workers would race.
os.environ["HOME"] = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="ppl-its-tests-")
atexit.register(shutil.rmtree, os.environ["HOME"], ignore_errors=True)
os.environ["MPLBACKEND"] = "Agg"
# Workers and subprocesses inherit this, so one run compiles each program once.
if not os.environ.get("PPL_ITS_CACHE"):
    os.environ["PPL_ITS_CACHE"] = tempfile.mkdtemp(prefix="ppl-its-programs-")
    atexit.register(shutil.rmtree, os.environ["PPL_ITS_CACHE"], ignore_errors=True)

# A test's own `jax.jit`, and each operation outside a program, takes far longer to compile than to
# run. The package sets its own level and emitters for its programs.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
# These passes of LLVM take a third of the time to compile, and do not speed our programs up. JAX
# can turn them off only for a whole process, so the package leaves them on.
idle_passes = "xla_cpu_disable_loop_unrolling"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    idle_passes += ",-disable-lsr,-disable-licm-promotion,-disable-machine-licm"
os.environ["XLA_FLAGS"] += f" --xla_backend_extra_options={idle_passes}"
# Tracing makes so many objects that Python, by default, spends a tenth of it looking for cycles.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def trace_patched_code(request):
    """The key that skips tracing reads our source files, and so cannot see a patch."""
    if "monkeypatch" in request.fixturenames:
        patch = request.getfixturevalue("monkeypatch")
        patch.setattr("ppl_its.runtime.keys.of_call", lambda *_, **__: None)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles anything."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def no_news_of_waits():
    """Whether a wait is long enough for a line on standard error depends on the machine."""
    from ppl_its.runtime import progress

    progress._QUIET = 3600.0


@pytest.fixture(autouse=True)
def repeatable_fresh_seeds():
    """A loaded, copied or merged agent still gets a new seed, but the same one in every run."""
    with mock.patch("secrets.randbits", random.Random(0).getrandbits):
        yield
