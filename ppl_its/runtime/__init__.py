"""How the package runs: compiling, cores, progress and files."""

import time

# All code that is traced is imported after this, so a source file that is older is what runs.
IMPORTED_AT = time.time()
