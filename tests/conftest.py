import os
import tempfile

# ArviZ 0.23 writes a stamp file on import, on which parallel workers would race.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="ppl-its-tests-")
os.environ["MPLBACKEND"] = "Agg"
