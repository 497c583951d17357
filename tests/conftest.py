import os
import tempfile

import pytest

# ArviZ 0.23 writes a stamp file on import, on which parallel workers would race.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="ppl-its-tests-")
os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles anything."""
    from jax import monitoring

    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    monitoring.register_event_duration_secs_listener(listen)
    yield events
    monitoring.unregister_event_duration_listener(listen)
