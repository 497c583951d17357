"""How the package runs: compiling, cores, progress and files."""
