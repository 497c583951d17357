"""The `ppl-its` command. Its modules import JAX and pandas only inside functions, for `--help`."""

from ppl_its.cli.app import main

__all__ = ["main"]
