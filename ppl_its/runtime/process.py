"""What the package must know of its process: its libraries' versions and state, and any fork.

It imports none of those libraries. Only here are their private names read, each with a fallback.
"""

import functools
import importlib.metadata
import os
import sys
from typing import TYPE_CHECKING

from ppl_its._version import __version__

if TYPE_CHECKING:
    from numpyro.primitives import Messenger

_installed = functools.cache(importlib.metadata.version)
_owner: list[int] = []  # the process in which JAX started


def library_versions() -> dict[str, str]:
    """The versions that a result is computed with."""
    libraries = ("jax", "jaxlib", "numpyro", "numpy")
    return {"ppl_its": __version__} | {name: _installed(name) for name in libraries}


def jax_has_started() -> bool:
    """Whether JAX has started its threads. False if that cannot be told."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def active_handlers() -> "list[Messenger]":
    """NumPyro's effect handlers, the innermost first. Empty if they cannot be found."""
    return getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", [])[::-1]


def _before_fork() -> None:
    # The user's own code may have started it, as making a NumPyro distribution does.
    if not _owner and jax_has_started():
        _owner.append(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


def refuse_fork() -> None:
    """Note that this process uses JAX, and raise if its parent already had when it forked."""
    if not _owner:
        _owner.append(os.getpid())
    if _owner[0] != os.getpid():
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX hangs in a fork. Make or "
            "load the agent after forking (for gunicorn, without --preload), or start workers with "
            "multiprocessing.get_context('spawn'), to which an agent can be passed."
        )
